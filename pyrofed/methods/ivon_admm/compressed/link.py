"""The server's side: it compresses each request, and reads the replies as those of a plain round.

Its own mean m_g and its precision stay exact, and are the result. It sends C(m_g − m̂), by which
everyone moves m̂.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from pyrofed.gaussians.families import Natural
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.ivon_admm.compressed.channel import CARRIED
from pyrofed.methods.ivon_admm.compressed.factors import Factoring
from pyrofed.methods.ivon_admm.compressed.messages import Changes, CompressedCheck, CompressedRound
from pyrofed.methods.ivon_admm.mean_penalty import MeanPenaltyReply
from pyrofed.methods.minibatch.iterates import Consensus
from pyrofed.methods.minibatch.messages import Check, TrainingRound
from pyrofed.methods.protocol import EVERY_EXCHANGE, Progress, Server
from pyrofed.methods.start_search import ServerStep


@record("CompressedLink")
class Link:
    """What the two sides had heard of each other after the last round that stands."""

    #: m̂, and the sum of the c_k.
    mean: Tensor
    duals: Tensor


def compressed(server: Server, progress: Progress, link: Link | None) -> Progress:
    """With its request compressed. Without a ``link``, clients start afresh."""
    if isinstance(progress.request, TrainingRound):
        request: Any = _round(server, progress.request, link)
    elif isinstance(progress.request, Check) and link is not None:
        request = _check(server, progress, link)
    else:
        return progress
    return replace(progress, request=request, memory=replace(progress.memory, link=link))


def server_step(step: ServerStep, server: Server, progress: Progress, total: Any) -> Progress:
    """``step`` is that of a plain round."""
    request = progress.request
    before = after = getattr(progress.memory, "link", None)
    if isinstance(request, CompressedRound):
        request = request.heard(server.method, before and before.mean)
        report, changes, *others = total
        changes = map_tensors(Tensor.double, changes)
        after = Link(request.loc, changes.dual if before is None else before.duals + changes.dual)
        reply = _reply(progress.memory.consensus, after, changes, server.method.damping)
        total = report, reply, *others
    elif isinstance(request, CompressedCheck):
        request = request.plain
    new = step(server, replace(progress, request=request), total)
    if new.undo:
        after = before if new.undo < EVERY_EXCHANGE else None
    return compressed(server, new, after)


def _reply(old: Consensus, link: Link, changes: Changes, damping: float) -> MeanPenaltyReply:
    """The change in the sum of the parts (R_k m_k + v_k, R_k)."""
    origin = link.mean.double().lerp(old.shared.loc, CARRIED)
    shift = changes.strength * origin + changes.dual / damping + link.duals
    return MeanPenaltyReply(Natural(shift, changes.strength) - old.total, changes.curvature)


def _round(server: Server, plain: TrainingRound, link: Link | None) -> CompressedRound:
    empty = plain.loc.new_zeros(1, 0)
    hollow = replace(
        plain, loc=empty, precision=empty, start=None if plain.start is None else empty
    )
    request = CompressedRound(hollow, Factoring.of(server.prior.shared))
    precision = request.factoring.pack(plain.shared.precision) or b""
    if link is None:
        mean = request.factoring.whole.pack(plain.loc)
    else:
        variance = 1 / request.factoring.unpack(precision, empty)
        mean, _ = request.downlink(server.method).send(link.mean, plain.loc, variance, plain.seed)
    return replace(request, mean=mean or b"", precision=precision)


def _check(server: Server, progress: Progress, link: Link) -> CompressedCheck:
    state = progress.memory
    empty = link.mean.new_zeros(1, 0)
    hollow = replace(progress.request, loc=empty, trusted=empty)
    request = CompressedCheck(hollow, Factoring.of(server.prior.shared), state.units)
    point = (state.standard or progress.outcome.gaussian).loc.to(link.mean)
    return replace(request, change=request.channel.send(link.mean, point, point, server.seed)[0])

"""The test for an estimate that runs off to infinity, as it does when the classes are separated.

The slope and the curvature then vanish together, so the residual says nothing. But at a mode the
loss rises on both sides, and here it does not. So clients evaluate their loss along a few lines
through the estimate. It is infinite if, along one of them, the loss levels off ahead and rises
behind. A direction that the data leaves open is level on both sides, and passes.

The lines move only entries that no prior and no penalty holds back, and only towards an unbounded
end of their support. A fit in which all such entries have settled needs no test.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.gaussians.noise import normals
from pyrofed.io.records import record
from pyrofed.methods.fedcef import wire
from pyrofed.methods.fedcef.penalties import FAR
from pyrofed.methods.fedcef.workers import INTEGRAL_TOLERANCE
from pyrofed.methods.protocol import Party, Request, Server, require_due
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.supports import base_support
from pyrofed.solvers.regulariser import Regulariser
from pyrofed.training.epochs import Epochs
from pyrofed.training.minibatch.minibatches import Minibatches
from pyrofed.training.trainer import stacked

#: The multiples of a direction at which the loss is evaluated, both ahead and behind.
DISTANCES = tuple(2.0**power for power in range(-2, 8))
#: The most entries that get a line of their own. Four more lines move entries together.
MOST_SINGLE_LINES = 8
#: An entry has not settled if the later rounds made this share of its whole way,
UNSETTLED_SHARE = 0.01
#: or if the curvature along it has fallen to this share of the first one measured.
COLLAPSED_SHARE = 0.01
#: In nats. The data can tell two points apart if their losses differ by this much.
CLEAR_RISE = 1.0
#: A level stretch of a line varies by less than this share of the fall that leads to it, and by
#: less than this many nats. Before a finite mode, the loss falls and rises again on one scale.
LEVEL_SHARE = 0.1
LEVEL_NATS = 1e-3
#: A mode's loss changes by more than this over half of the way back, or its place means nothing.
PLATEAU_NATS = 0.05
#: A change in the loss, in nats, that an inexact direction can explain.
NEGLIGIBLE = 1e-6


@record("LineRequest")
class LineRequest(Request):
    """Asks for the loss on all rows at a point, and at `DISTANCES` along some directions."""

    dim: int
    point: bytes
    directions: tuple[bytes, ...]

    def evaluations(self, server: Server) -> int:
        require_due(self.dim == server.dim and 0 < len(self.directions) <= MOST_SINGLE_LINES + 4)
        return self._points

    @property
    def _points(self) -> int:
        return len(self.directions) * (1 + 2 * len(DISTANCES))

    def read(self, vector: bytes) -> Tensor:
        return wire.unpack_vector(vector, self.dim, torch.float64).to(torch.get_default_device())

    def answer(self, party: Party, state: Any) -> tuple[Any, list[bytes]]:
        ahead = torch.tensor(DISTANCES)
        distances = torch.cat([torch.zeros(1), ahead, -ahead])[:, None]
        lines = [self.read(self.point) + distances * self.read(d) for d in self.directions]
        losses = torch.cat([_losses(party.likelihood, points) for points in lines], 1)
        return state, list(map(wire.pack_floats, losses.nan_to_num(FAR, FAR, FAR).clamp(-FAR, FAR)))

    def expand(self, method: Any, message: Any) -> tuple[Tensor]:
        wire.check(isinstance(message, bytes), "it is not a string of bytes")
        return (wire.unpack_floats(message, self._points, torch.float64)[None],)

    def reply_form(self, server: Server) -> tuple[Tensor]:
        return (torch.zeros(1, self._points, dtype=torch.float64, device="cpu"),)


def _losses(likelihood: Likelihood | Minibatches, points: Tensor) -> Tensor:
    """(clients, points), each summed over all of the client's rows."""
    if isinstance(likelihood, Likelihood):
        return likelihood.losses(INTEGRAL_TOLERANCE).values(points[None])
    points = points.to(likelihood.dtype)
    losses = torch.zeros(len(likelihood), len(points))
    for total, holding in zip(losses, likelihood.holdings(), strict=True):
        plan = Epochs(1).plan(holding, np.random.default_rng(0), independent=False)
        gradients = holding.gradients
        parts = points.split(len(points) if gradients.batches_clients else 1)
        for batch in zip(stacked([plan.index]), stacked([plan.weights]).to(points), strict=True):
            means = [gradients.values(p, *(t.expand(len(p), -1) for t in batch)) for p in parts]
            total += torch.cat(means).double() * holding.rows / len(plan)
    return losses


@record("Trajectory")
class Trajectory:
    """Where a fit has been. Vectors are (1, dim)."""

    start: Tensor
    #: Two earlier estimates, and the round of the later one. They are kept ever further apart.
    earlier: tuple[Tensor, ...] = ()
    kept_at: int = 0
    #: The diagonal of the first preconditioner.
    first_curvature: Tensor | None = None
    #: The entries along which a later one has been far flatter.
    collapsed: Tensor | None = None
    rounds: int = 0

    def extended(self, point: Tensor, curvature: Tensor) -> Trajectory:
        rounds = self.rounds + 1
        first = curvature if self.first_curvature is None else self.first_curvature
        # Without a preconditioner nothing is known, and one long step may have reached a plateau.
        collapsed = (curvature < COLLAPSED_SHARE * first) | (curvature.numel() == 1)
        if self.collapsed is not None:
            collapsed = collapsed | self.collapsed
        path = replace(self, first_curvature=first, collapsed=collapsed, rounds=rounds)
        if rounds < 1.3 * self.kept_at:
            return path
        return replace(path, earlier=(*self.earlier[-1:], point), kept_at=rounds)


def lines_to_test(
    prior: Prior, regulariser: Regulariser, path: Trajectory, point: Tensor
) -> LineRequest | None:
    """None if no entry can be running off."""
    if path.collapsed is None:
        return None
    travel = point - path.start
    share = ((point - path.earlier[0]) / travel).abs().nan_to_num(0, 0, 0)
    is_suspect = (share > UNSETTLED_SHARE) | path.collapsed
    if not is_suspect.any():
        return None
    is_free = _is_unheld(prior, regulariser, point, travel.sign())
    is_suspect &= is_free
    if not is_suspect.any():
        return None
    ranked = (is_suspect * (share + path.collapsed))[0].argsort(descending=True, stable=True)
    singles = ranked[: min(int(is_suspect.sum()), MOST_SINGLE_LINES)]
    directions = [travel * (torch.arange(point.shape[1]) == entry) for entry in singles]
    if is_suspect.sum() > 1:
        # Under complete separation the whole estimate grows. Otherwise the later moves lead out.
        directions.append(travel * is_free)
        directions += [(point - earlier) * is_suspect for earlier in path.earlier]
        # Indicators of a factor's levels run off by equal amounts, which noise would blur.
        longest = (travel * is_suspect).abs().max()
        directions.append((travel * is_suspect / longest).round() * longest)
    packed = tuple(wire.pack_vector(direction[0]) for direction in directions if direction.any())
    return LineRequest(point.shape[1], wire.pack_vector(point[0]), packed)


def _is_unheld(prior: Prior, regulariser: Regulariser, point: Tensor, signs: Tensor) -> Tensor:
    """The entries that nothing but the data keeps from going on for ever in these directions."""
    anywhere = prior.centre + 0.1 * normals((1, 1, prior.shared.dim), seed=0)
    has_no_prior = prior.proper()[0].gradients(anywhere)[1][0] == 0
    far = 1e30 * signs
    is_unheld = has_no_prior & (regulariser.prox(far, 1e30) == far) & (signs != 0)
    parts = (prior.shared.unpack(vector[0]) for vector in (is_unheld, point, signs))
    unheld, values, directions = parts  # the first are views
    for name in prior.shared.shapes:
        site = prior.sites[name]
        if site.transform is None or base_support(site.message["fn"].support) is constraints.real:
            continue
        for entry in map(tuple, unheld[name].nonzero()):
            # Towards a finite edge of the support, the site's value stops changing.
            step = torch.zeros_like(values[name])
            step[entry] = 100 * directions[name][entry]
            change = site.transform(values[name] + 2 * step) - site.transform(values[name] + step)
            unheld[name][entry] = change.abs().max() > 1
    return is_unheld


def diagnose(
    server: Server, request: LineRequest, losses: Tensor, dtype: torch.dtype
) -> str | None:
    """Why there is no finite estimate, given the clients' summed losses. None if there may be."""
    lines = losses.view(len(request.directions), -1)
    rounding = 8 * torch.finfo(dtype).eps * (float(lines[0, 0].abs()) + server.rows)
    noise = NEGLIGIBLE + rounding + INTEGRAL_TOLERANCE * server.clients * server.integrates
    moved = [
        request.read(direction) != 0
        for direction, line in zip(request.directions, lines, strict=True)
        if _levels_off(line[1:] - line[0], noise) or _ends_in_rounding(line[1:] - line[0], noise)
    ]
    if not moved:
        return None
    # The lines that move the fewest entries are the plainest explanation.
    entries = torch.stack(moved)
    counts = entries.sum(1)
    labels = _labels(server.prior, entries[counts == counts.min()].any(0))
    return (
        f"there is no finite estimate of {labels}. The likelihood keeps rising towards infinity, "
        "as it does when predictors separate the outcomes or a level has no events. Give "
        "each a prior, such as a Normal one, or a penalty"
    )


def _levels_off(changes: Tensor, noise: float) -> bool:
    """Whether the loss is level from some distance to four times that, but rises as far behind."""
    ahead, behind = changes.chunk(2)
    stretches = ahead.unfold(0, 3, 1)
    highest = stretches.amax(1)
    allowed = noise + (-LEVEL_SHARE * highest).clamp(0, LEVEL_NATS)
    is_level = (highest <= noise) & (highest - stretches.amin(1) <= allowed)
    return bool((is_level & (behind[2:] > CLEAR_RISE + noise)).any())


def _ends_in_rounding(changes: Tensor, noise: float) -> bool:
    """Whether the fit went along a plateau until the loss could no longer be computed.

    The loss is then level for half of the way back, clearly higher at the start, and wild ahead.
    """
    ahead, behind = changes.chunk(2)
    whole_way = DISTANCES.index(1.0)
    is_level = (behind[:whole_way].abs() <= PLATEAU_NATS + noise).all()
    return bool(is_level and CLEAR_RISE + noise < behind[whole_way] < ahead[whole_way].abs())


def _labels(prior: Prior, chosen: Tensor, most: int = 10) -> str:
    labels = [
        repr(f"{name}[{','.join(map(str, index))}]" if index else name)
        for name, entries in prior.shared.unpack(chosen).items()
        for index in entries.nonzero().tolist()
    ]
    rest = f" and {len(labels) - most} more entries" if len(labels) > most else ""
    return ", ".join(labels[:most]) + rest

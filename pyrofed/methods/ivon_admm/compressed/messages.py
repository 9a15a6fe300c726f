"""A round and a final check in compressed messages, and how clients answer them.

Client k trains from the server's mean and precision as it has heard them, m̂ and Ŝ. As in FedCEF, it
corrects its steps by c_k, which is what the server has heard of its dual v_k. Then

    v_k ← c_k + ½ (v_k − c_k) + γ R_k (m_k − m̂)
    Δ_k = C(v_k − c_k),   c_k ← c_k + Δ_k

It sends Δ_k, and the factors of its curvature and of its penalty's strength R_k. That step uses R_k
as the server will read it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import for_each, map_tensors, record
from pyrofed.methods.fedcef import wire
from pyrofed.methods.fedcef.compressors import Quantise, RandomK, TopK
from pyrofed.methods.ivon_admm.compressed.channel import CARRIED, Channel
from pyrofed.methods.ivon_admm.compressed.factors import Factoring
from pyrofed.methods.minibatch.iterates import Trained
from pyrofed.methods.minibatch.messages import Check, TrainingRound
from pyrofed.methods.protocol import Party, Request, Server, require_due
from pyrofed.training.minibatch.units import Units
from pyrofed.training.trainer import Group

#: A sparse downlink has as many entries as all the clients send, up to this share of the vector.
MOST_DOWNLINK = 0.1


@record("CompressedChanges")
class Changes:
    """What a client's vectors stand for, each (1, dim). All are NaN if its training overflowed."""

    #: Δ_k and R_k.
    dual: Tensor
    strength: Tensor
    #: Of its summed loss.
    curvature: Tensor


@record("CompressedRound")
class CompressedRound(Request):
    #: Its vectors are empty, and keep only their type.
    plain: TrainingRound
    factoring: Factoring
    #: The change in m̂, or all of it in 16 bits if clients start afresh. And the factors of Ŝ.
    mean: bytes = b""
    precision: bytes = b""

    def downlink(self, method: Any) -> Channel:
        compressor = method.compressor
        if type(compressor) in (TopK, RandomK):
            fraction = min(self.plain.clients * compressor.fraction, MOST_DOWNLINK)
            compressor = replace(compressor, fraction=max(compressor.fraction, fraction))
        return Channel(compressor, self.factoring)

    @property
    def of_curvature(self) -> Factoring:
        """An untempered fit's variances are the posterior's, so each curvature is sent."""
        return self.factoring if self.plain.is_tempered else self.factoring.whole

    def heard(self, method: Any, mean: Tensor | None) -> TrainingRound:
        """The round that it stands for, to those who knew this m̂."""
        precision = self.factoring.unpack(self.precision, self.plain.loc)
        if mean is None:
            mean = self.factoring.whole.unpack(self.mean, precision)
        else:
            mean = self.downlink(method).read(self.mean, 1 / precision, mean.to(precision))
        start = None if self.plain.start is None else mean
        return replace(self.plain, loc=mean, precision=precision, start=start)

    def answer(self, party: Party, state: Any) -> tuple[Any, list[Any]]:
        mean, own = (None, None) if state is None else (state[0][:1], state[1])
        request = self.heard(party.method, mean)
        sender = _Sender(party.method, self)
        own, ((report, _, *others),) = request.answer(replace(party, method=sender), own)
        # The other parts are already sums, so they go with the first client's vectors.
        sums = [(report, *others), map_tensors(torch.zeros_like, (report, *others))]
        messages = [(sender.sent[i], *sums[i > 0]) for i in range(len(party.likelihood))]
        return (for_each(request.loc, len(messages)), own), messages

    def expand(self, method: Any, message: Any) -> Any:
        vectors, report, *others = message
        like = self.plain.loc
        if vectors is None:
            return report, Changes(*[like.new_full((1, self.factoring.dim), math.nan)] * 3), *others
        wire.check([type(part) for part in vectors] == [bytes] * 3, "it is not three vectors")
        strength = self.factoring.unpack(vectors[1], like)
        wire.check(strength.min() >= 0, "a precision is negative")
        dual = Channel(method.compressor, self.factoring).read(vectors[0], strength)
        return report, Changes(dual, strength, self.of_curvature.unpack(vectors[2], like)), *others

    def reply_form(self, server: Server) -> Any:
        zeros = self.plain.loc.new_zeros(1, server.dim)
        report, _, *others = replace(self.plain, loc=zeros).reply_form(server)
        return report, Changes(zeros, zeros, zeros), *others

    def evaluations(self, server: Server) -> int:
        zeros = _zeros_if_due(server, self.factoring)
        return replace(self.plain, loc=zeros, precision=zeros, start=None).evaluations(server)


@dataclass(frozen=True)
class _Sender:
    """Stands in for the method in a plain round, and keeps each client's vectors as bytes."""

    method: Any
    request: CompressedRound
    #: By the clients' positions.
    sent: dict[int, tuple[bytes | None, ...] | None] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.method, name)

    def initial_state(self, zeros: Tensor) -> Any:
        """The penalty's own state has c_k for its dual, and v_k in the place of its part."""
        return replace(self.method.initial_state(zeros), part=zeros)

    def train(self, group: Group, state: Any, request: TrainingRound) -> Trained:
        local = self.method.penalty.minimise(group, state, request)
        factoring = self.request.factoring
        channel = Channel(self.method.compressor, factoring)
        known = state.dual.clone()
        wanted = known.lerp(state.part, CARRIED)
        for i, (position, holding) in enumerate(zip(group.positions, group.holdings, strict=True)):
            own = slice(i, i + 1)
            change = None
            if strength := factoring.pack(local.rho[own]):
                rho = factoring.unpack(strength, known)
                wanted[own].addcmul_(rho, local.gap[own], value=self.method.damping)
                seed = derive_seed(request.seed, holding.name)
                change, known[own] = channel.send(known[own], wanted[own], rho, seed)
            vectors = change, strength, self.request.of_curvature.pack(local.extra[own])
            self.sent[position] = None if None in vectors else vectors
        return Trained(local.mean, replace(local.state, dual=known, part=wanted), None)


@record("CompressedCheck")
class CompressedCheck(Request):
    """The last point is sent as its difference from m̂, to 8 bits. The loss at m̂ sets the limit."""

    #: Its vectors are empty.
    plain: Check
    factoring: Factoring
    units: Units | None
    change: bytes | None = None

    @property
    def channel(self) -> Channel:
        return Channel(Quantise(8), self.factoring)

    def answer(self, party: Party, state: Any) -> tuple[Any, list[Any]]:
        assert self.change is not None
        mean = state[0][:1]
        points = [self.channel.read(self.change, mean, mean), mean]
        if self.units is not None:
            points = [self.units.point(party.likelihood.shared, p[0])[None] for p in points]
        return replace(self.plain, loc=points[0], trusted=points[1]).answer(party, state)

    def reply_form(self, server: Server) -> Any:
        return replace(self.plain, loc=self.plain.loc.new_zeros(1, server.dim)).reply_form(server)

    def evaluations(self, server: Server) -> int:
        zeros = _zeros_if_due(server, self.factoring)
        return replace(self.plain, loc=zeros, trusted=zeros).evaluations(server)


def _zeros_if_due(server: Server, factoring: Factoring) -> Tensor:
    """With other shapes, a reply could hold more than the method documents."""
    is_own = factoring == Factoring.of(server.prior.shared)
    require_due(server.method.compressor is not None and is_own)
    return torch.zeros(1, server.dim)

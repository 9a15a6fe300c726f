"""Packing clients of unequal size into batches, and choosing the evaluator that is right."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import EVALUATORS, Batch, Evaluator, gradient
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program
from pyrofed.model.runs.rows import Rows

#: A call's fixed cost is worth about this many rows of padding.
CALL_COST = 400
#: Rows in a batch. With more, too few draws fit in a call to make use of matrix products.
BATCH_ROWS = 8192
#: A phrase in vmap's error → what the model did.
_OBSTACLES = {
    ".item()": "the model reads a Python number from a tensor",
    "control flow": "the model branches on a tensor's value",
    "dynamic shape": "the model selects by a mask, or its shapes depend on values",
    "doesn't have storage": "the model turns a tensor into a list or a NumPy array",
    "index_put_": "the model assigns into a tensor by a mask or an index",
    "random operation": "the model draws an initial value on every run",
}


@dataclass(frozen=True, eq=False)
class Member:
    """A client's rows, or a stretch of them, with what plain Pyro gave at a probe point."""

    client: int
    bound: Bound
    #: Unconstrained values of the continuous local sites at that point.
    local: dict[str, Tensor]
    #: Local site → the axis of its value that runs over rows.
    local_axes: dict[str, int]
    #: The log likelihood and its gradient in the shared sites. Members that were read
    #: together have the same tensor here, which is of their sum.
    reference: Tensor
    work: int


@dataclass(frozen=True, eq=False)
class Packed:
    batch: Batch
    #: The client of each member.
    clients: Tensor
    #: (members, local dim): where the search for the local sites' mode starts.
    start: Tensor
    #: Shared values at which every member's density is known to be well behaved.
    theta: Tensor


@dataclass(frozen=True, eq=False)
class Packer:
    program: Program
    shared: Layout
    rows: Rows
    #: Whether every term belongs to one row, so that a large client can be cut into stretches.
    divisible: bool
    #: The probe point.
    theta: Tensor

    def fastest(self, members: Sequence[Member]) -> tuple[list[Packed], str]:
        """Batches under the fastest evaluator that agrees with plain Pyro, and a note on it."""
        reason = "the clients' data cannot be padded to one shape"
        for evaluator, packer, variant in self._options(members):
            try:
                packed = list(packer.pack(variant, evaluator))
                unpadded = evaluator.over_clients and packer.rows.axes is None
                if (unpadded or variant is not members) and len(packed) >= len(members) > 1:
                    continue  # no two clients share a batch, so nothing is gained
                if _agrees(packed, members, self.theta):
                    note = "" if evaluator.over_clients else f" ({reason})"
                    return packed, evaluator.name + note
                reason = "a faster way disagreed with plain Pyro"
            except Exception as error:
                if not evaluator.over_draws:
                    raise
                reason = _obstacle(error)
        raise ModelError(
            f"The model gives different results for the same values on {members[0].bound.owner}. "
            "It must not keep state between runs."
        )

    def _options(
        self, members: Sequence[Member]
    ) -> Iterator[tuple[Evaluator, Packer, Sequence[Member]]]:
        whole = replace(self, rows=replace(self.rows, axes=None))
        packers = [whole] if self.rows.axes is None else [self, whole]
        stacking = [evaluator for evaluator in EVALUATORS if evaluator.over_clients]
        for packer, variant in product(packers, [*self._with_tensors(members), members]):
            yield from ((evaluator, packer, variant) for evaluator in stacking)
        yield from ((e, whole, members) for e in EVALUATORS if not e.over_clients)

    def _with_tensors(self, members: Sequence[Member]) -> Iterator[list[Member]]:
        """Integers that differ between clients, such as counts of events, stack as tensors."""
        keys = [
            key
            for key, value in members[0].bound.arguments.items()
            if type(value) is int
            and key not in self.rows.counts
            and any(member.bound.arguments[key] != value for member in members)
        ]
        if keys:
            yield [
                replace(
                    m, bound=m.bound.given({k: torch.tensor(m.bound.arguments[k]) for k in keys})
                )
                for m in members
            ]

    def pack(self, members: Sequence[Member], evaluator: Evaluator) -> Iterator[Packed]:
        if not evaluator.over_clients:
            groups = [[member] for member in members]
        else:
            alike = defaultdict(list)
            for piece in (piece for member in members for piece in self._pieces(member)):
                alike[self._key(piece)].append(piece)
            groups = [group for pieces in alike.values() for group in self._by_size(pieces)]
        return (self._stack(group, evaluator) for group in groups)

    def _pieces(self, member: Member) -> list[Member]:
        count = self.rows.count(member.bound)
        if not self.divisible or self.rows.axes is None or count <= BATCH_ROWS:
            return [member]
        pieces = math.ceil(count / BATCH_ROWS)
        return [
            replace(
                member,
                bound=self.rows.take(member.bound, slice(first, last)),
                work=member.work * (last - first) // count,
            )
            for first, last in pairwise(count * i // pieces for i in range(pieces + 1))
        ]

    def _key(self, member: Member) -> Hashable:
        """Members with equal keys differ at most in their numbers of rows."""
        padded = self.rows.axes is not None
        varying = (*self.rows.arguments, *self.rows.counts) if padded else ()
        arguments = tuple(
            value.shape if isinstance(value, Tensor) else value
            for key, value in member.bound.arguments.items()
            if isinstance(value, Tensor | int) and key not in varying
        )
        local = [
            (n, v.shape)
            for n, v in member.local.items()
            if not padded or n not in member.local_axes
        ]
        return arguments, tuple(local)

    def _by_size(self, members: list[Member]) -> Iterator[list[Member]]:
        members = sorted(members, key=lambda member: -self.rows.count(member.bound))
        sizes = [self.rows.count(member.bound) for member in members]
        for first, last in cheapest_cuts(sizes):
            step = max(1, BATCH_ROWS // sizes[first])
            yield from (members[i : min(i + step, last)] for i in range(first, last, step))

    def _stack(self, members: list[Member], evaluator: Evaluator) -> Packed:
        sizes = torch.tensor([self.rows.count(member.bound) for member in members])
        real = None
        if sizes.min() < sizes.max():
            real = torch.arange(int(sizes.max())) < sizes[:, None]
            # Padding repeats a real row, since zeros can lie outside a support.
            members = [
                self._take(m, keep.cumsum(0) - 1) for m, keep in zip(members, real, strict=True)
            ]
        local = Layout.of(members[0].local)
        bounds = [member.bound for member in members]
        stacked = {}
        if len(bounds) > 1:
            stacked = {k: torch.stack([b.arguments[k] for b in bounds]) for k in bounds[0].tensors}
            if real is not None:  # as views, the padded copies take no memory of their own
                views = zip(*(tensor.unbind() for tensor in stacked.values()), strict=True)
                own = (dict(zip(stacked, tensors, strict=True)) for tensors in views)
                bounds = list(map(Bound.given, bounds, own))
        work = max(member.work for member in members)
        batch = Batch(
            self.program, evaluator, bounds, self.shared, local, work, real, self.rows.axes or {}
        )
        batch = replace(batch, stacked=stacked)
        start = torch.stack([local.pack(member.local) for member in members])
        return Packed(batch, torch.tensor([member.client for member in members]), start, self.theta)

    def _take(self, member: Member, index: Tensor) -> Member:
        local = {
            n: member.local[n].index_select(axis, index) for n, axis in member.local_axes.items()
        }
        return replace(
            member, bound=self.rows.take(member.bound, index), local=member.local | local
        )


def _obstacle(error: Exception) -> str:
    """Why `torch.vmap` failed, in our words: the error's own may quote data."""
    known = (reason for phrase, reason in _OBSTACLES.items() if phrase in str(error))
    return next(known, f"a faster way raised {type(error).__name__}")


def cheapest_cuts(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Cut falling sizes into runs, each padded to its first, at least cost in rows and calls."""
    starts = np.array([i for i in range(len(sizes)) if i == 0 or sizes[i] != sizes[i - 1]])
    heights, ends = np.array(sizes)[starts], [*starts[1:], len(sizes)]
    cost, opened = np.zeros(len(starts) + 1), []
    for j, end in enumerate(ends, 1):
        options = cost[:j] + CALL_COST + heights[:j] * (end - starts[:j])
        opened.append(int(options.argmin()))
        cost[j] = options.min()
    cuts, j = [], len(starts)
    while j:
        cuts.append((int(starts[opened[j - 1]]), int(ends[j - 1])))
        j = opened[j - 1]
    return cuts[::-1]


def _agrees(packed: Sequence[Packed], members: Sequence[Member], theta: Tensor) -> bool:
    clients = torch.tensor([member.client for member in members])
    found = torch.zeros(int(clients.max()) + 1, 1 + len(theta))
    for part in packed:
        point = theta.repeat(len(part.batch), 1, 1).requires_grad_()
        z = part.start[:, None, None] if part.start.numel() else None
        value = part.batch(point, z).reshape(-1, 1)
        found.index_add_(
            0, part.clients, torch.cat([value.detach(), gradient(value, point)[:, 0]], 1)
        )
    references = {id(member.reference): member.reference for member in members}
    places = {key: place for place, key in enumerate(references)}
    pools = torch.tensor([places[id(member.reference)] for member in members])
    found = torch.zeros(len(places), found.shape[1]).index_add_(0, pools, found[clients])
    return close(found, torch.stack(list(references.values())))


def close(found: Tensor, reference: Tensor) -> bool:
    """Equal but for the rounding that another order of summation brings."""
    slack = 1e-9 * reference.abs() + 1e-11 * reference.abs().amax(-1, keepdim=True) + 1e-11
    return bool(((found - reference).abs() <= slack).all())

"""Packing clients of unequal size into batches, and choosing the evaluator that is right."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import EVALUATORS, OVER_DRAWS, Batch, Evaluator, gradient
from pyrofed.model.runs.fastest import Obstacle, equal_to_rounding, fastest_agreeing
from pyrofed.model.runs.group_sizes import GroupAxis
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program
from pyrofed.model.runs.rows import Rows
from pyrofed.model.validation.members import (
    Member,
    group_axes,
    sizing_arguments,
    with_equal_groups,
    with_readings,
)

#: A call's fixed cost is worth about this many terms of padding, and a term this many columns.
CALL_COST = 400
TERM_COLUMNS = 20
#: Rows in a batch. With more, too few draws fit in a call to make use of matrix products.
BATCH_ROWS = 32_768
#: Wide rows make smaller batches, down to the second number of rows. Temporaries of over 32 MB
#: come fresh from the system each time, which costs more than the arithmetic on them.
BATCH_NUMBERS = 2**21
LEAST_BATCH_ROWS = 2048
#: With fewer small clients, making their groups alike costs about as much as it saves.
MANY_SMALL = 6
CANNOT_PAD = "the clients' data cannot be padded to one shape"

#: The members in another form, for this evaluator. None if they have no such form.
Variant = Callable[[Evaluator], Sequence[Member] | None]


@dataclass(frozen=True, eq=False)
class Packed:
    """A batch, with what is needed to evaluate it and to hand its results back to clients."""

    batch: Batch
    #: The client of each member.
    clients: Tensor
    #: (members, local dim): where the search for the local sites' mode starts.
    start: Tensor
    #: Shared values at which every member's density is known to be well behaved.
    theta: Tensor
    #: Of each member, with its padding.
    rows: int = 0
    row_arguments: Rows = field(default_factory=Rows)


@dataclass(frozen=True, eq=False)
class Packer:
    """Cuts large clients into stretches, pads small ones, and stacks them into batches."""

    program: Program
    shared: Layout
    rows: Rows
    #: Whether every term belongs to one row, so that a large client can be cut into stretches.
    divisible: bool
    #: The first reference point.
    theta: Tensor

    def fastest(self, members: Sequence[Member]) -> tuple[list[Packed], str]:
        """Batches under the fastest evaluator that agrees with plain Pyro, and its description."""
        agrees = partial(_agrees, members=members, theta=self.theta)
        packed, reason = fastest_agreeing(self._batched_ways(members), agrees)
        if packed is None:
            # This is plain Pyro itself, so its errors are the model's.
            packed = list(self._unpadded.pack(members, EVALUATORS[-1]))
            if not agrees(packed):
                raise ModelError(
                    "The model gives different results for the same values on "
                    f"{members[0].bound.owner}. It must not keep state between runs."
                )
        batch = packed[0].batch
        name = batch.evaluator.name
        if not batch.evaluator.over_clients:
            return packed, f"{name} ({reason or CANNOT_PAD})"
        if self.rows.axes and not batch.axes and len(packed) > 1:
            return packed, f"{name}; only clients of equal size share a batch ({reason})"
        return packed, name

    @property
    def _unpadded(self) -> Packer:
        return replace(self, rows=replace(self.rows, axes=None))

    def _batched_ways(
        self, members: Sequence[Member]
    ) -> Iterator[Callable[[], list[Packed] | None]]:
        """Each way to pack the members for `torch.vmap`, fastest first."""

        def pack(packer: Packer, variant: Variant, evaluator: Evaluator) -> list[Packed] | None:
            changed = variant(evaluator)
            if changed is None:
                return None
            packed = list(packer.pack(changed, evaluator))
            is_unpadded = evaluator.over_clients and packer.rows.axes is None
            none_share = len(packed) >= len(members) > 1
            gains_nothing = none_share and (is_unpadded or changed is not members)
            return None if gains_nothing else list(map(_with_finite_start, packed))

        def plain(_: Evaluator) -> Sequence[Member]:
            return members

        packers = [self] if self.rows.axes is None else [self, self._unpadded]
        variants: list[Variant] = [lambda _: self._with_tensors(members), plain]
        if members[0].local and sum(map(_is_small, members)) >= MANY_SMALL:
            read = cache(lambda evaluator: with_readings(members, partial(self._run, evaluator)))
            variants.append(
                lambda evaluator: None if read(evaluator) is members else read(evaluator)
            )
            if axes := group_axes(members):
                variants.insert(0, lambda evaluator: _with_padded_groups(read(evaluator), axes))
        over_clients = [evaluator for evaluator in EVALUATORS if evaluator.over_clients]
        for way in product(packers, variants, over_clients):
            yield partial(pack, *way)
        for evaluator in OVER_DRAWS:
            yield partial(pack, self._unpadded, plain, evaluator)

    def _with_tensors(self, members: Sequence[Member]) -> list[Member] | None:
        """Integers that differ between clients, such as counts of events, stack as tensors."""
        keys = [
            key
            for key, value in members[0].bound.arguments.items()
            if type(value) is int
            and key not in self.rows.counts
            and any(member.bound.arguments[key] != value for member in members)
        ]
        if not keys:
            return None
        return [
            replace(m, bound=m.bound.given({k: torch.tensor(m.bound.arguments[k]) for k in keys}))
            for m in members
        ]

    def _run(self, evaluator: Evaluator, member: Member) -> Tensor:
        return _values(self._stack([member], evaluator), self.theta[None, None])

    def pack(self, members: Sequence[Member], evaluator: Evaluator) -> Iterator[Packed]:
        if not evaluator.over_clients:
            groups = [[member] for member in members]
        else:
            alike = defaultdict(list)
            for piece in (piece for member in members for piece in self._pieces(member)):
                alike[self._key(piece)].append(piece)
            groups = [group for pieces in alike.values() for group in self._by_size(pieces)]
        return (self._stack(group, evaluator) for group in groups)

    def _columns(self, member: Member) -> int:
        arguments = member.bound.arguments
        return max(1, sum(math.prod(arguments[key].shape[1:]) for key in self.rows.arguments))

    def _most_rows(self, member: Member) -> int:
        return min(BATCH_ROWS, max(LEAST_BATCH_ROWS, BATCH_NUMBERS // self._columns(member)))

    def _pieces(self, member: Member) -> list[Member]:
        count = self.rows.count(member.bound)
        pieces = math.ceil(count / self._most_rows(member))
        if not self.divisible or self.rows.axes is None or pieces <= 1:
            return [member]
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
        row_cost = max(members[0].work / sizes[0], self._columns(members[0]) / TERM_COLUMNS)
        for first, last in cheapest_cuts(sizes, CALL_COST / row_cost):
            step = max(1, self._most_rows(members[first]) // sizes[first])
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
        clients = torch.tensor([member.client for member in members])
        return Packed(batch, clients, start, self.theta, int(sizes.max()), self.rows)

    def _take(self, member: Member, index: Tensor) -> Member:
        local = {
            n: member.local[n].index_select(axis, index) for n, axis in member.local_axes.items()
        }
        return replace(
            member, bound=self.rows.take(member.bound, index), local=member.local | local
        )


def _is_small(member: Member) -> bool:
    return member.work <= CALL_COST


def _with_padded_groups(
    members: Sequence[Member], axes: tuple[GroupAxis, ...]
) -> list[Member] | None:
    """The small members at a few common numbers of groups, if integers set those numbers."""
    by_axis = [sizing_arguments(members, axis) for axis in axes]
    if not all(by_axis):
        return None
    sizing = {key for keys in by_axis for key in keys}
    small = sorted(filter(_is_small, members), key=lambda member: -member.local_dim)
    padded = [member for member in members if not _is_small(member)]
    for first, last in cheapest_cuts([member.local_dim for member in small], CALL_COST):
        padded += with_equal_groups(small[first:last], axes, sizing)
    return padded


def _with_finite_start(part: Packed) -> Packed:
    """Effects that pad the groups come as NaN, which shows in any term that reads one."""
    is_padding = part.start.isnan()
    if not is_padding.any():
        return part
    finite = replace(part, start=part.start.masked_fill(is_padding, 0.0))
    theta = part.theta.expand(len(part.batch), 1, -1)
    if not equal_to_rounding(_values(part, theta), _values(finite, theta)):
        raise Obstacle("the model reads the effects of groups that have no rows")
    return finite


def cheapest_cuts(sizes: Sequence[int], call_cost: float) -> list[tuple[int, int]]:
    """Cut decreasing sizes into groups, each padded to its first, at least cost in rows and calls.

    ``call_cost`` is in rows. This is dynamic programming over the distinct sizes. It returns each
    group's start and end.
    """
    starts = np.array([i for i in range(len(sizes)) if i == 0 or sizes[i] != sizes[i - 1]])
    ends = [*starts[1:], len(sizes)]
    heights = np.array(sizes)[starts]
    # For the first j distinct sizes: their least cost, and where their last group then begins.
    cost = np.zeros(len(starts) + 1)
    last_group = []
    for j, end in enumerate(ends, 1):
        options = cost[:j] + call_cost + heights[:j] * (end - starts[:j])
        last_group.append(int(options.argmin()))
        cost[j] = options.min()
    cuts = []
    j = len(starts)
    while j:
        cuts.append((int(starts[last_group[j - 1]]), int(ends[j - 1])))
        j = last_group[j - 1]
    return cuts[::-1]


def _agrees(packed: Sequence[Packed], members: Sequence[Member], theta: Tensor) -> bool:
    """Whether the batches give the value and gradient of each member's reference run."""
    references = {id(member.reference): member.reference for member in members}
    places = {key: place for place, key in enumerate(references)}
    clients = torch.tensor([member.client for member in members])
    pools = clients.new_zeros(int(clients.max()) + 1)
    pools[clients] = torch.tensor([places[id(member.reference)] for member in members])
    by_pool = torch.zeros(len(places), 1 + len(theta))
    for part in packed:
        by_pool.index_add_(0, pools[part.clients], _values_and_slopes(part, theta))
    return equal_to_rounding(by_pool, torch.stack(list(references.values())))


def _values_and_slopes(part: Packed, theta: Tensor) -> Tensor:
    point = theta.repeat(len(part.batch), 1, 1).requires_grad_()
    value = _values(part, point)
    return torch.cat([value.detach(), gradient(value, point)[:, 0]], 1)


def _values(part: Packed, theta: Tensor) -> Tensor:
    z = part.start[:, None, None] if part.start.numel() else None
    return part.batch(theta, z).reshape(-1, 1)

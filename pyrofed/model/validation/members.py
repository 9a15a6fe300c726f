"""The members of batches, and how those with groups of their own are made alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.model.inputs.data import Bound
from pyrofed.model.inputs.signature import NESTED
from pyrofed.model.runs.group_sizes import OWN_SIZES, READINGS, GroupAxis, Readings, Sized


@dataclass(frozen=True, eq=False)
class Member:
    """A client's rows, or a stretch of them, with what plain Pyro gave in its reference run."""

    client: int
    bound: Bound
    #: Unconstrained values of the continuous local sites in that run.
    local: dict[str, Tensor]
    #: Local site → the axis of its value that runs over rows.
    local_axes: dict[str, int]
    #: The log likelihood and its gradient in the shared sites. Members that were run
    #: as one pool share one tensor here, which holds their sum.
    reference: Tensor
    work: int

    @property
    def local_dim(self) -> int:
        return sum(value.numel() for value in self.local.values())


def with_readings(members: Sequence[Member], run: Callable[[Member], object]) -> Sequence[Member]:
    """The members, with their readings as arguments. They are the same if the first takes none.

    ``run`` must use `torch.vmap` over the latents, which refuses a reading that depends on one.
    """
    given: list[Member] = []
    for member in members:
        taken = _readings(member, run)
        if not taken and not given:
            return members
        numbers = {f"{READINGS}{NESTED}{place}": number for place, number in enumerate(taken)}
        bound = replace(member.bound.given(numbers), model=Sized(member.bound.model))
        given.append(replace(member, bound=bound))
    return given


def _readings(member: Member, run: Callable[[Member], object]) -> list[int]:
    readings = Readings()

    # The mode must cover what it covers in `Sized`, or the order would differ.
    def model(*args: object, **kwargs: object) -> None:
        with readings:
            member.bound.model(*args, **kwargs)

    run(replace(member, bound=replace(member.bound, model=model)))
    return readings.taken


def group_axes(members: Sequence[Member]) -> tuple[GroupAxis, ...]:
    """The axes of local sites whose lengths differ between members, apart from those of rows."""
    first = members[0]
    if any(member.local.keys() != first.local.keys() for member in members):
        return ()
    return tuple(
        (name, axis)
        for name, value in first.local.items()
        for axis in range(value.dim())
        if axis != first.local_axes.get(name) and len(set(_lengths(members, (name, axis)))) > 1
    )


def _lengths(members: Sequence[Member], group_axis: GroupAxis) -> list[int]:
    name, axis = group_axis
    return [member.local[name].shape[axis] for member in members]


def sizing_arguments(members: Sequence[Member], group_axis: GroupAxis) -> Collection[str]:
    """Those that are the axis's length on every member, or its highest code on every member."""
    lengths = _lengths(members, group_axis)
    return [
        key
        for key, value in members[0].bound.arguments.items()
        if type(value) is int
        and [member.bound.arguments.get(key) for member in members]
        in (lengths, [length - 1 for length in lengths])
    ]


def with_equal_groups(
    members: Sequence[Member], axes: tuple[GroupAxis, ...], sizing: Collection[str]
) -> list[Member]:
    """Each with as many groups as any has. The added effects are masked, and their values NaN."""
    sizes = {key: max(member.bound.arguments[key] for member in members) for key in sizing}
    longest = {group_axis: max(_lengths(members, group_axis)) for group_axis in axes}

    def padded(member: Member) -> Member:
        local = dict(member.local)
        for (name, axis), length in longest.items():
            shape = list(local[name].shape)
            shape[axis] = length - shape[axis]
            local[name] = torch.cat([local[name], local[name].new_full(shape, math.nan)], axis)
        own = torch.tensor([member.local[name].shape[axis] for name, axis in axes])
        model = member.bound.model
        model = Sized(model.model if isinstance(model, Sized) else model, axes)
        bound = replace(member.bound.given({**sizes, OWN_SIZES: own}), model=model)
        longer = replace(member, bound=bound, local=local)
        return replace(longer, work=member.work + longer.local_dim - member.local_dim)

    return list(map(padded, members))

"""Finding a code of −1 for "missing", which as an index quietly picks the last group.

The test is that the model gives the same density when −1 is replaced by the last group's code. That
code is the highest in the data or, as no row need be in that group, the end of a table of effects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions.transforms import Transform
from torch.overrides import TorchFunctionMode

from pyrofed.errors import DataError
from pyrofed.gaussians.noise import uniforms
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.handlers import Chooser, Message
from pyrofed.model.runs.program import Program, at, free_values, near_centre, with_role
from pyrofed.model.runs.sites import Role

#: The latents lie this far from the prior's centre, so that groups differ and can be told apart.
SPREAD = 1e-2


def check_codes(clients: Sequence[Bound], program: Program, point: Chooser | None = None) -> None:
    """Refuse an index under which −1 gets the last group's effect.

    ``point`` gives the shared sites' values. The data need not hold the outcomes.
    """
    for key in clients[0].tensors:
        holder = next((bound for bound in clients if _has_minus_one(bound.arguments[key])), None)
        if holder is None:
            continue
        columns = [bound.arguments[key] for bound in clients]
        highest = max(int(column.nan_to_num(0, 0, 0).max()) for column in columns if column.numel())
        if _joins_last_group(holder, key, highest, program.unsummed, point):
            raise DataError(
                f"The argument {key!r} of {holder.owner} is used as an index and has a negative "
                "code, which counts from the end and so joins the last group. If it stands for a "
                "missing value, drop those rows or give them a code of their own."
            )


def _has_minus_one(column: Tensor) -> bool:
    if column.is_sparse:  # it cannot be an index
        return False
    return bool(
        column.is_signed() and column.numel() and column.amin() == -1 and (column % 1 == 0).all()
    )


def _joins_last_group(
    bound: Bound, key: str, highest: int, program: Program, point: Chooser | None
) -> bool:
    unequal = near_centre(SPREAD, 0)
    if point is not None:
        shared = free_values(program.run(bound, point), Role.SHARED)
        unequal = at(shared, unequal)
    latents, tables = _run_finding_tables(bound, program, unequal)
    column = bound.arguments[key]

    @torch.no_grad()
    def terms(code: int) -> list[Tensor] | None:
        """With ``code`` in place of −1. None if the model fails."""
        recoded = bound.given({key: column.masked_fill(column == -1, code)})
        try:
            sites = program.run(recoded, at(latents, unequal))
            scored = with_role(sites, Role.SHARED, Role.LOCAL, Role.SUMMED, Role.OBSERVED)
            return [site.log_density().nan_to_num() for site in scored.values()]
        except Exception:  # a model may reject a code in any way
            return None

    own = terms(-1)

    def acts_as(last: int) -> bool:
        if not 0 < last < _largest_value(column) or not _are_same(own, terms(last)):
            return False
        # Only an index fails on the next code. A covariate that is squared, say, does not.
        return not _are_same(own, terms(0)) and terms(last + 1) is None

    if acts_as(highest):
        return True
    ends = set(filter(acts_as, {len(table) - 1 for table in tables}))
    return any(len(table) - 1 in ends and _ends_in_a_group(table, latents) for table in tables)


def _largest_value(column: Tensor) -> float:
    return (torch.finfo if column.is_floating_point() else torch.iinfo)(column.dtype).max


def _are_same(terms: list[Tensor] | None, other: list[Tensor] | None) -> bool:
    if terms is None or other is None:
        return False
    return len(terms) == len(other) and all(map(torch.equal, terms, other))


@torch.enable_grad()
def _run_finding_tables(
    bound: Bound, program: Program, point: Chooser
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The continuous latents' values, and the tables that are indexed by −1 on their first axis."""
    latents: dict[str, Tensor] = {}

    def tracked(msg: Message, role: Role, transform: Transform) -> Tensor | None:
        free = point(msg, role, transform)
        if free is None or role is Role.SUMMED:
            return free
        latents[msg["name"]] = free.detach().requires_grad_()
        return latents[msg["name"]].clone()

    with _LookupsAtMinusOne() as lookups:
        program.run(bound, tracked, partial=True)
    return latents, [table.movedim(axis, 0) for (_, axis), table in lookups.tables.items()]


class _LookupsAtMinusOne(TorchFunctionMode):
    """Keeps each tensor that depends on a latent and is indexed by −1."""

    def __init__(self) -> None:
        super().__init__()
        #: By the tensor's `id` and the axis.
        self.tables: dict[tuple[int, int], Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") == "__getitem__" and args[0].requires_grad:
            table, index = args
            self.tables |= {(id(table), axis): table for axis in _axes_with_minus_one(index)}
        return result


def _axes_with_minus_one(index: Any) -> Iterator[int]:
    parts = [part for part in (index if type(index) is tuple else [index]) if part is not None]
    first_axis = 0
    for position, part in enumerate(parts):
        if part is Ellipsis:  # the axes after it count from the right
            first_axis = -len(parts)
        elif isinstance(part, Tensor | int) and _has_minus_one(torch.as_tensor(part)):
            yield first_axis + position


def _ends_in_a_group(table: Tensor, latents: dict[str, Tensor]) -> bool:
    """Whether the last entry is a group like the others, and not one that was added for −1.

    An added entry is a constant, a site of its own, or a summary such as the groups' mean.
    """
    leaves = list(latents.values())

    def sources(entries: Tensor) -> list[Tensor]:
        """For each latent site, which of its values the entries depend on."""
        weights = 1 + uniforms(entries.shape, seed=0)
        slopes = torch.autograd.grad(
            (weights * entries).sum(), leaves, retain_graph=True, materialize_grads=True
        )
        return [slope.nan_to_num() != 0 for slope in slopes]

    last = sources(table[-1])
    others = sources(table[:-1])
    # As in `effect[code]`: the entry has a value of its own, in the site that holds the others'.
    # If the others are constants, they are the reference level.
    is_only_effect = not any(map(torch.any, others))
    for own, theirs in zip(last, others, strict=True):
        if torch.any(own & ~theirs) and (theirs.any() or is_only_effect):
            return True
    # As in `(effect - effect.mean())[code]`: every entry depends on the same values.
    return any(map(torch.any, last)) and all(map(torch.equal, last, sources(table[-2])))

"""Renumbering a client's groups from zero, where the model sizes their effects by the highest code.

With ids near 2,000, a plate of ``ids.max() + 1`` has mostly effects that no row uses. Each
integrates to one, so the likelihood of the shared sites is the same without them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.fastest import equal_to_rounding, fastest_agreeing
from pyrofed.model.runs.program import Program, at, blamed_on, free_values, near_centre, with_role
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation.first_runs import SCORED, complete_program

#: Fewer unused codes cost less than the test does.
UNUSED = 32
#: The latents lie this far from the prior's centre, so that groups can be told apart.
SPREAD = 0.1


@dataclass(frozen=True)
class Dense:
    """A client whose groups may have been renumbered."""

    bound: Bound
    #: In order: a local site, one of its axes, the user's codes along that, and their span.
    cuts: tuple[tuple[str, int, Tensor, int], ...] = ()

    def at_users_codes(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        """Local site → (draws, *its shape under the user's codes). Unused effects are NaN."""
        draws = dict(draws)
        for name, axis, used, span in reversed(self.cuts):
            shape = list(draws[name].shape)
            shape[1 + axis] = span
            draws[name] = (
                draws[name].new_full(shape, math.nan).index_copy(1 + axis, used, draws[name])
            )
        return draws


def with_dense_codes(clients: Sequence[Bound], program: Program) -> list[Bound]:
    """Clients with the same likelihood. Their local sites' positions may not be the user's."""
    return [dense.bound for dense in renumber(clients, program)]


def renumber(clients: Sequence[Bound], program: Program) -> list[Dense]:
    sparse = [_sparse_columns(bound) if program.local else [] for bound in clients]
    first = next((bound for bound, keys in zip(clients, sparse, strict=True) if keys), None)
    if first is None:
        return list(map(Dense, clients))
    with blamed_on(first.owner):
        program, sites = complete_program(first, program)
    if with_role(sites, Role.SUMMED):
        return list(map(Dense, clients))
    sizes = {size for values in free_values(sites, Role.LOCAL).values() for size in values.shape}
    codes = {key for key, column in first.tensors.items() if _span(column) in sizes}
    renumbered = []
    for bound, keys in zip(clients, sparse, strict=True):
        dense = Dense(bound)
        for key in filter(codes.__contains__, keys):
            dense = fastest_agreeing([partial(_renumbered, dense, key, program)])[0] or dense
        renumbered.append(dense)
    return renumbered


def _span(column: Tensor) -> int:
    """The size of a table that these codes could index, or 0 if they are none."""
    if column.dim() != 1 or not len(column) or column.dtype == torch.bool:
        return 0
    return int(column.max()) + 1 if column.min() >= 0 and (column % 1 == 0).all() else 0


def _sparse_columns(bound: Bound) -> list[str]:
    spans = {key: span for key, column in bound.tensors.items() if (span := _span(column)) > UNUSED}
    return [key for key, span in spans.items() if span - len(bound.tensors[key].unique()) > UNUSED]


@torch.no_grad()
def _renumbered(client: Dense, key: str, program: Program) -> Dense | None:
    """None unless each term stays as it was, apart from the priors of the unused effects."""
    bound = client.bound
    column = bound.tensors[key]
    used, codes = column.long().unique(return_inverse=True)
    span = _span(column)
    counts = [name for name, n in bound.arguments.items() if type(n) is int and n == span]
    dense = bound.given({key: codes.to(column.dtype), **dict.fromkeys(counts, len(used))})

    def of_used(site: ModelSite, tensor: Tensor) -> Tensor:
        axes = [axis for axis, size in enumerate(tensor.shape) if size == span]
        can_drop = site.role is Role.LOCAL and _integrates_to_one(site)
        return tensor.index_select(axes[0], used) if axes and can_drop else tensor

    before = with_role(program.run(bound, near_centre(SPREAD, 0)), *SCORED)
    values = {name: of_used(s, s.free) for name, s in before.items() if s.free is not None}
    after = with_role(program.run(dense, at(values)), *SCORED)
    if before.keys() != after.keys():
        return None
    for name, site in before.items():
        old, new = of_used(site, site.log_density()), after[name].log_density()
        if old.shape != new.shape or not equal_to_rounding(new.flatten(), old.flatten()):
            return None
    cuts = [
        (name, site.free.shape.index(span), used, span)
        for name, site in before.items()
        if site.free is not None and site.free.shape != values[name].shape
    ]
    return Dense(dense, (*client.cuts, *cuts))


def _integrates_to_one(site: ModelSite) -> bool:
    is_unscaled = bool(torch.as_tensor(site.scale() == 1).all())
    return is_unscaled and not site.is_flat and site.unwrapped()[2] is True

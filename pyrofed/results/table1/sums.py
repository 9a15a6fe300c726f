"""One client's part of a Table 1: counts and sums of each variable, in all and in each group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyrofed.io.records import record

#: The figures of a number. The sums are divided by the weight, which is the count unless a study's
#: sites have scaled them so as to keep the count to themselves.
COUNT, WEIGHT, SUM, SQUARES = range(4)


@record("TableShape")
class TableShape:
    """What a table counts. Its columns are all rows, each group, and the rows without a group."""

    #: Variable → its number of levels, or 0 for a number.
    variables: dict[str, int]
    by: str | None = None
    #: The levels of ``by``.
    levels: int = 0
    #: The clients' names, if they are the groups.
    clients: tuple[str, ...] = ()

    @property
    def groups(self) -> int:
        return len(self.clients) or self.levels

    def reply_form(self) -> TableSums:
        """A variable with levels has a count for each, and then that of its missing values."""
        width = 2 + self.groups
        figures = {name: levels + 1 if levels else 4 for name, levels in self.variables.items()}
        tables = {name: torch.zeros(count, width).double() for name, count in figures.items()}
        return TableSums(torch.zeros(width).double(), tables)


@record("TableSums")
class TableSums:
    #: For each column of the table.
    rows: Tensor
    #: Variable → (figures, columns of the table). A figure that is withheld is NaN.
    figures: dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class TableRows:
    """A client's rows. Levels are indices, and a missing value is NaN."""

    client: str
    shape: TableShape
    count: int
    values: Mapping[str, Tensor]

    @cached_property
    def group(self) -> Tensor:
        """Each row's, with the number of groups for none."""
        shape = self.shape
        if shape.by is not None:
            return self.values[shape.by].nan_to_num(shape.groups).long()
        return torch.full((self.count,), shape.clients.index(self.client) if shape.clients else 0)

    def added(self, parts: Tensor) -> Tensor:
        """(figures, rows) as (figures, columns of the table)."""
        parts = parts.double()
        by_group = parts.new_zeros(len(parts), self.shape.groups + 1).index_add(
            1, self.group, parts
        )
        return torch.cat([parts.sum(1, keepdim=True), by_group], 1)

    def sums(self) -> TableSums:
        figures = {name: self._figures(name) for name in self.shape.variables}
        return TableSums(self.added(torch.ones(1, self.count))[0], figures)

    def _figures(self, name: str) -> Tensor:
        values = self.values[name]
        if levels := self.shape.variables[name]:
            return self.added(values.nan_to_num(levels) == torch.arange(levels + 1)[:, None])
        is_present = ~values.isnan()
        known = values.where(is_present, 0.0)
        return self.added(torch.stack([is_present, is_present, known, known.square()]))

"""What a study's site leaves out of a Table 1, so that no figure rests on a handful of rows.

Hiding a small count is not enough, since the margins give it back. So whole levels are hidden,
until what the margins show of them together is no longer small in any column.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.disclosure.census import Unusual, is_few
from pyrofed.io.records import map_tensors, record
from pyrofed.results.table1.sums import COUNT, WEIGHT, TableRows, TableShape, TableSums

#: What is counted of a number.
ZEROS, ONES, PRESENT, MISSING = range(4)


@record("TableCounts")
class TableCounts:
    """The counts by which a table is judged, with an entry for each of its columns."""

    rows: Tensor
    #: Variable → the count of each level and of the missing values, or those of a number.
    cells: dict[str, Tensor]
    #: Number → how nearly it has one value.
    unusual: dict[str, Unusual]

    @classmethod
    def of(cls, own: TableRows) -> TableCounts:
        sums = own.sums()
        cells = dict(sums.figures)
        unusual = {}
        for name in (name for name, levels in own.shape.variables.items() if not levels):
            values = own.values[name]
            present = ~values.isnan()
            cells[name] = own.added(torch.stack([values == 0, values == 1, present, ~present]))
            groups = [present & (own.group == group) for group in range(own.shape.groups + 1)]
            unusual[name] = Unusual.among([values[rows] for rows in (present, *groups)])
        return map_tensors(lambda tensor: tensor.long().cpu(), cls(sums.rows, cells, unusual))


@record("TallyTable")
class TableTally:
    """It travels as the census does, so that the sites alone learn the total of their counts."""

    shape: TableShape

    @classmethod
    def for_table(cls, shape: TableShape) -> TableTally:
        """Where the sites are the groups, each keeps the counts of its own to itself."""
        return cls(TableShape(shape.variables) if shape.clients else shape)

    def form(self) -> TableCounts:
        names = [*self.shape.variables, *filter(None, [self.shape.by])]
        return TableCounts.of(TableRows("", self.shape, 0, dict.fromkeys(names, torch.zeros(0))))


@dataclass(frozen=True, eq=False)
class DiscreetRows:
    """A site's rows under its rule. ``pooled`` is the total of the tally, if there was one."""

    own: TableRows
    min_cell: int
    pooled: TableCounts | None

    def sums(self) -> TableSums:
        sums = map_tensors(Tensor.cpu, self.own.sums())
        counts = self._counts()
        # Groups are hidden as levels are, and then count as one.
        merged = hidden_levels(counts.rows[1:, None], self.min_cell)
        is_hidden = torch.cat([torch.tensor([False]), merged])
        figures = {}
        for name, levels in self.own.shape.variables.items():
            cells = counts.cells[name]
            parts = torch.cat([cells[:, 1:][:, ~merged], cells[:, 1:][:, merged].sum(1, True)], 1)
            if levels:
                overall = hidden_levels(cells[:, :1], self.min_cell)
                by_group = hidden_levels(parts, self.min_cell, overall)
                table = sums.figures[name]
            else:
                is_rare = counts.unusual[name].is_rare(self.min_cell)
                overall = self._hidden_figures(cells[:, :1], is_rare[:1])
                by_group = overall | self._hidden_figures(parts, is_rare[1:])
                table = self._scaled(sums.figures[name], counts.rows, cells[PRESENT])
            hidden = torch.column_stack([overall, by_group[:, None].expand(-1, len(merged))])
            figures[name] = table.masked_fill(hidden | is_hidden, torch.nan)
        return TableSums(sums.rows.masked_fill(is_hidden, torch.nan), figures)

    def _counts(self) -> TableCounts:
        """The whole study's, except in a column to which this site alone adds."""
        if self.pooled is not None and not self.own.shape.clients:
            return map_tensors(Tensor.cpu, self.pooled)
        own = TableCounts.of(self.own)
        if self.pooled is None:
            return own

        def joined(pooled: Tensor, own: Tensor, axis: int = 0) -> Tensor:
            rest = own.narrow(axis, 1, own.shape[axis] - 1)
            return torch.cat([pooled.cpu().narrow(axis, 0, 1), rest], axis)

        return TableCounts(
            joined(self.pooled.rows, own.rows),
            {name: joined(cells, own.cells[name], 1) for name, cells in self.pooled.cells.items()},
            map_tensors(joined, self.pooled.unusual, own.unusual),
        )

    def _hidden_figures(self, cells: Tensor, is_rare: Tensor) -> Tensor:
        """Of a number, alike in all the columns whose ``cells`` these are."""
        present = cells[PRESENT]
        hides_count = is_few(cells[[PRESENT, MISSING]], self.min_cell).any()
        others = torch.stack([present, present - cells[ZEROS], present - cells[ONES]])
        hides_values = is_few(others, self.min_cell).any() | is_rare.any()
        # The share of ones would give back a count that is hidden, and so would an unscaled sum.
        is_binary = (cells[ZEROS] + cells[ONES] == present).all()
        hides_values |= hides_count & (is_binary | (self.pooled is None))
        hidden = hides_values.repeat(4)
        hidden[COUNT] = hides_count
        return hidden

    def _scaled(self, figures: Tensor, rows: Tensor, present: Tensor) -> Tensor:
        """As if no value were missing. All sites do so whatever their rules, so that they agree."""
        if self.pooled is None:
            return figures
        scaled = figures.clone()
        scaled[WEIGHT:] *= rows.double() / present.clamp(min=1)
        return scaled


def hidden_levels(cells: Tensor, min_cell: int, already: Tensor | None = None) -> Tensor:
    """Of counts (levels, groups): the levels with a small count, and enough others beside them."""
    hidden = is_few(cells, min_cell).any(1)
    if already is not None:
        hidden |= already
    # Ties go by position, so that all sites choose alike.
    for level in cells.sum(1).argsort(stable=True).tolist():
        exposed = is_few(cells[hidden].sum(0), min_cell)
        if not exposed.any():
            break
        hidden[level] |= bool(cells[level, exposed].any())
    return hidden

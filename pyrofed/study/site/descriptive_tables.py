"""A site's side of `table1`: its tally, and what the total of the tallies lets it show."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pyrofed.errors import SettingsError, SiteError
from pyrofed.model.inputs.data import Bound
from pyrofed.results.table1.discretion import DiscreetRows, TableCounts, TableTally
from pyrofed.results.table1.question import TableRequest
from pyrofed.results.table1.sums import TableRows, TableShape
from pyrofed.results.table1.variables import CLIENT, ModelColumns
from pyrofed.study.site.curves import Opener


@dataclass(frozen=True, eq=False)
class SiteTables:
    name: str
    #: The names of all the study's sites, if its terms give them.
    sites: tuple[str, ...]
    bound: Bound
    #: Its data as it came.
    table: Any
    offered: ModelColumns

    def counts(self, tally: TableTally) -> TableCounts:
        return TableCounts.of(self._rows(tally.shape))

    def agreed(self, request: TableRequest, min_cell: int, opened: Opener | None) -> DiscreetRows:
        """Without ``opened`` no other site's rows hide a patient, so the site judges its own."""
        rows = self._rows(request.shape)
        tally = TableTally.for_table(request.shape)
        return DiscreetRows(rows, min_cell, opened(tally, request.tally) if opened else None)

    def _rows(self, shape: TableShape) -> TableRows:
        """The levels must be the model's own. Chosen ones could set a single value apart."""
        try:
            by = CLIENT if shape.clients else shape.by
            due = self.offered.shape(list(shape.variables), by, self.sites or shape.clients)
        except (SettingsError, AttributeError, TypeError):
            due = None
        if due != shape:
            raise SiteError(
                "The coordinator asks for a table of other columns or levels than the model's.",
                "wrongly-shaped-request",
            )
        return self.offered.rows(self.name, self.bound, self.table, shape)

"""A site's side of `kaplan_meier`: its tallies, and the intervals that follow from their totals."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import DataError
from pyrofed.study.protocol.error_codes import RareCellError
from pyrofed.study.protocol.tallies import ExitTally, ReachTally, Tally
from pyrofed.support.limits import MOST_CELL
from pyrofed.survival.follow_up import CurveColumns, FollowedRows, times_in
from pyrofed.survival.intervals import CELLS, GROUPS, grid, has_few, kept_ends, reaches, step_for
from pyrofed.survival.life_tables import AgreedCurve, CurveRequest

OWNER = "this site"
#: It gives the total of all the sites' sealed answers to a tally.
Opener = Callable[[Tally, Any], Any]


@dataclass(frozen=True)
class SiteCurves:
    columns: Mapping[str, Any]
    min_cell: int
    opened: Opener

    def counts(self, tally: ReachTally | ExitTally) -> dict[str, Tensor]:
        """As in the census, a site counts no further than any rule can need."""
        if isinstance(tally, ReachTally):
            times = times_in(OWNER, self.columns, tally.time)
            rules = np.arange(MOST_CELL + 1) == self.min_cell
            counts = {"reaches": reaches(times, CELLS), "rules": rules.astype(int)}
        else:
            ends, _ = self._grid(tally)
            rows = self._rows(tally.columns)
            by_group = [rows.where(rows.group.to_numpy() == code) for code in range(GROUPS)]
            counts = {"exits": np.stack([own.exits(ends) for own in by_group])}
        return {k: torch.from_numpy(values.clip(max=MOST_CELL)) for k, values in counts.items()}

    def agreed(self, request: CurveRequest) -> AgreedCurve:
        names = request.columns
        reach, exits = request.tallies
        tally = ExitTally(names, reach)
        ends, least = self._grid(tally)
        total = self.opened(tally, exits)["exits"].numpy()
        kept = kept_ends(total, least)
        if has_few(total, kept, self.min_cell):
            columns = [names.event, *filter(None, [names.by])]
            raise RareCellError(
                f"This site declines. A group of the curve would have fewer than {self.min_cell} "
                "rows or events in the whole study. Compare fewer groups.",
                columns,
            )
        codes = np.flatnonzero(total.sum((1, 2)))
        return AgreedCurve(self._rows(names), tuple(ends[kept].tolist()), tuple(codes.tolist()))

    def _grid(self, tally: ExitTally) -> tuple[np.ndarray, int]:
        """Its ends, and the strictest rule among the sites."""
        total = self.opened(ReachTally(tally.columns.time), tally.reach)
        least = int(total["rules"].nonzero().max())
        return grid(step_for(total["reaches"].numpy(), least), CELLS), least

    def _rows(self, names: CurveColumns) -> FollowedRows:
        rows = FollowedRows.of(OWNER, self.columns, names)
        if names.by is None:
            return replace(rows, group=pd.Series(0, rows.group.index))
        if not np.isin(rows.group.to_numpy(float), range(GROUPS)).all():
            raise DataError(
                f"To compare its groups, column {names.by!r} must have up to {GROUPS} levels, or "
                f"hold whole numbers from 0 to {GROUPS - 1}."
            )
        return rows

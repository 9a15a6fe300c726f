"""The tallies from which the sites work out a curve's intervals, or what a figure may show.

They travel as the census does, so that only the sites can add them up.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.results.checks.requests import CountedRequest
from pyrofed.results.table1.discretion import TableTally
from pyrofed.support.limits import MOST_CELL
from pyrofed.survival.follow_up import CurveColumns
from pyrofed.survival.intervals import CELLS, GROUPS, STEPS


@record("TallyReach")
class ReachTally:
    """How far follow-up reaches, and the strictest `min_cell`."""

    time: str

    def form(self) -> dict[str, Tensor]:
        return {"reaches": torch.zeros(len(STEPS)), "rules": torch.zeros(MOST_CELL + 1)}


@record("TallyExits")
class ExitTally:
    """Each group's exits and events in each cell of the grid that follows from the first tally."""

    columns: CurveColumns
    #: All the sites' `SealedCounts` for the first.
    reach: tuple[object, ...]

    def form(self) -> dict[str, Tensor]:
        return {"exits": torch.zeros(GROUPS, 2, CELLS + 1)}


@record("TallyCheck")
class CheckTally:
    """The rows behind each count that a check or a score would give."""

    factors: tuple[str, ...]
    request: CountedRequest

    def form(self) -> Tensor:
        return self.request.counts_form()


Tally = ReachTally | ExitTally | TableTally | CheckTally

"""How many of a client's rows take part in its likelihood. A mask or a filter may hide most."""

from __future__ import annotations

import torch

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import at, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.fingerprint import reproducible_point
from pyrofed.model.validation.made_up import rows_of
from pyrofed.model.validation.report import Report

#: Each row that is found costs about two runs of the model, so the search stops at this many.
ENOUGH = 256
#: The most rows in one run.
STRETCH = 256


@torch.no_grad()
def count_active(bound: Bound, report: Report) -> int:
    """The rows that add something to the log likelihood, or all rows if `ENOUGH` of them do."""
    rows, program = rows_of(bound, report.forms), report.program.unsummed
    priors = {name for name, values in report.factors.items() if values is not None}

    def adds(part: range) -> bool:
        try:
            sites = program.run(
                rows.take(bound, torch.tensor(part)), at({}, reproducible_point(1e-2))
            )
        except Exception:  # as a time series may on one row, which shows nothing about that row
            return True
        observed = with_role(sites, Role.OBSERVED)
        return any(observed[name].log_density().any() for name in observed.keys() - priors)

    found, everything = 0, range(report.rows)
    pending = [everything[first : first + STRETCH] for first in everything[::STRETCH]]
    while pending and found < ENOUGH:
        if adds(part := pending.pop()):
            found += len(part) == 1
            pending += [part[::2], part[1::2]] if len(part) > 1 else []
    return found if found < ENOUGH else report.rows

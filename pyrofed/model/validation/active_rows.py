"""How many of a client's rows take part in its likelihood. A mask or a filter may hide most."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributions.transforms import Transform

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.handlers import Message
from pyrofed.model.runs.program import Chooser, at, with_role
from pyrofed.model.runs.rows import rows_apart
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.fingerprint import reproducible_point
from pyrofed.model.validation.made_up import rows_of
from pyrofed.model.validation.report import Report

#: Each row that is found costs a run or two of the model, so the search stops at this many.
ENOUGH = 256
#: The most rows in one run.
STRETCH = 256
#: The distances from the prior's centre to try. At the first, raw predictors can make an outcome so
#: certain that its log density rounds to zero.
RADII = (1e-2, 1e-12)


@torch.no_grad()
@rows_apart()
def count_active(bound: Bound, report: Report) -> int:
    """The rows that add something to the log likelihood, or all rows if `ENOUGH` of them do."""
    rows = rows_of(bound, report.forms)
    program = report.program.unsummed
    priors = {name for name, values in report.factors.items() if values is not None}
    points = {radius: _remembering(reproducible_point(radius)) for radius in RADII}

    def terms(part: range, radius: float) -> int:
        """How many are not zero."""
        try:
            sites = program.run(rows.take(bound, torch.tensor(part)), at({}, points[radius]))
        except Exception:  # a time series may fail on one row, and that row may still count
            return 1
        observed = with_role(sites, Role.OBSERVED)
        return sum(int(observed[n].log_density().count_nonzero()) for n in observed.keys() - priors)

    # Split each stretch that adds something, by its number of terms, until single rows are left.
    everything = range(report.rows)
    pending = [everything[first : first + STRETCH] for first in everything[::STRETCH]]
    active = 0
    while pending and active < ENOUGH:
        part = pending.pop()
        found = next(filter(None, (terms(part, radius) for radius in RADII)), 0)
        if len(part) == 1:
            active += bool(found)
        elif found:
            pieces = min(len(part), max(2, found))
            pending += [part[first::pieces] for first in range(pieces)]
    return active if active < ENOUGH else report.rows


def _remembering(choose: Chooser) -> Chooser:
    """Making a network's weights again for each row would cost far more than the run."""
    chosen: dict[tuple[str, torch.Size], Tensor | None] = {}

    def remembered(msg: Message, role: Role, transform: Transform) -> Tensor | None:
        if role is not Role.SHARED or msg["type"] != "sample":
            return choose(msg, role, transform)
        key = msg["name"], msg["fn"].batch_shape + msg["fn"].event_shape
        if key not in chosen:
            chosen[key] = choose(msg, role, transform)
        return chosen[key]

    return remembered

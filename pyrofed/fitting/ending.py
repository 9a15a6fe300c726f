"""How a fit ended, and what its caller is told of that."""

from __future__ import annotations

from pyrofed.errors import ApproximationWarning, ConvergenceError, ConvergenceWarning, warn
from pyrofed.io.records import record
from pyrofed.results.estimate import Estimate
from pyrofed.results.posterior import Posterior


@record("Ending")
class Ending:
    #: Whether the fit had a budget of rounds, so that it need not converge.
    budgeted: bool
    interrupted: bool
    broke_down: bool


def conclude(result: Posterior | Estimate, ending: Ending) -> Posterior | Estimate:
    fitted = result._record
    if ending.interrupted:
        warn("The fit was interrupted; this is the work so far.", ConvergenceWarning)
    elif not fitted.converged and not ending.budgeted:
        raise ConvergenceError(f"The fit did not converge: {fitted.stopped}.", result)
    elif ending.broke_down:
        warn(f"The fit stopped early: {fitted.stopped}.", ConvergenceWarning)
    elif fitted.corrected is not None and fitted.corrected.doubt:
        warn(f"The posterior is approximate: {fitted.corrected.doubt}.", ApproximationWarning)
    return result

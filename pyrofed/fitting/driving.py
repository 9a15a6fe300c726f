"""Driving a run to its end: the progress bar, the callback, Ctrl-C, and what to warn of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from tqdm.auto import tqdm

from pyrofed.errors import ApproximationWarning, ConvergenceError, ConvergenceWarning, warn
from pyrofed.federation.loop import ROUND
from pyrofed.fitting.run import Run
from pyrofed.io.records import record
from pyrofed.results.estimate import Estimate
from pyrofed.results.posterior import Posterior


@record
class Ending:
    #: Whether the fit had a budget of rounds, so that it need not converge.
    budgeted: bool
    interrupted: bool
    broke_down: bool


def drive(
    run: Run,
    rounds: int | None,
    scope: Callable[[], AbstractContextManager[None]],
    progress: bool,
    callback: Callable[[Any], Any] | None,
) -> tuple[Posterior | Estimate, Ending]:
    interrupted = False
    try:
        _exchange_all(run, rounds, scope, progress, callback)
    except KeyboardInterrupt:
        if not run.rounds:
            raise
        interrupted = True
    spent = f"{run.rounds} rounds were not enough"
    if rounds is None:
        spent += ". If the posterior is proper, allow more with `rounds=`"
    result = run.result("the fit was interrupted" if interrupted else spent)
    return result, Ending(rounds is not None, interrupted, bool(run.outcome.failure))


def _exchange_all(
    run: Run,
    rounds: int | None,
    scope: Callable[[], AbstractContextManager[None]],
    progress: bool,
    callback: Callable[[Any], Any] | None,
) -> None:
    steps, done = run.steps(rounds), len(run.federation.history)
    layout = "pyrofed: exchange {n} [{elapsed}{postfix}]"
    with tqdm(disable=not progress, bar_format=layout, initial=done, leave=False) as bar:
        while True:
            # The callback runs outside the scope, under the user's own defaults.
            with scope():
                stage = next(steps, None)
            if stage is None:
                return
            bar.set_postfix({"stage": stage, **run.figures}, refresh=False)
            bar.update()
            if callback is not None and stage == ROUND:
                figures = callback(run.result("the fit is still running"))
                if isinstance(figures, Mapping):
                    run.annotate({str(name): float(value) for name, value in figures.items()})


def conclude(result: Posterior | Estimate, ending: Ending) -> Posterior | Estimate:
    found = result._record
    if ending.interrupted:
        warn("The fit was interrupted; this is the work so far.", ConvergenceWarning)
    elif not found.converged and not ending.budgeted:
        raise ConvergenceError(f"The fit did not converge: {found.stopped}.", result)
    elif ending.broke_down:
        warn(f"The fit stopped early: {found.stopped}.", ConvergenceWarning)
    elif found.corrected is not None and found.corrected.doubt:
        message = f"The posterior is approximate: {found.corrected.doubt}."
        warn(message, ApproximationWarning)
    return result

"""`penalty_path`: its arguments, its exchanges and its result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyrofed.errors import ConvergenceError, ConvergenceWarning, require, warn
from pyrofed.federation.groups import Groups
from pyrofed.federation.plan import Plan
from pyrofed.fitting.run import Run
from pyrofed.formulas.coefficients import SITE
from pyrofed.formulas.model import Formula
from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.methods.fedcef.compressors import Compressor
from pyrofed.methods.fedcef.path.descent import ENDLESS, Descent, first_strength, fit_null
from pyrofed.methods.fedcef.path.folds import Folds
from pyrofed.methods.fedcef.path.jobs import Exchange, Jobs, JobsRequest, PathFedCEF
from pyrofed.methods.fedcef.path.noise import HeldNoise
from pyrofed.methods.fedcef.penalties import L1, Penalties
from pyrofed.methods.fedcef.settings import FedCEF
from pyrofed.methods.protocol import Outcome, Progress, Server
from pyrofed.methods.stages import ROUND, Figures, FitState, History, Stage
from pyrofed.model.inputs.data import Model
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.inputs.roster import Roster
from pyrofed.model.priors.prior import check_constants
from pyrofed.model.runs.scope import isolated
from pyrofed.results.estimate import Estimate
from pyrofed.results.penalty_path import PenaltyPath
from pyrofed.solvers.regulariser import Regulariser

MOST_STRENGTHS = 1000
#: A path of our own choosing falls by this factor, or by the second with more values than rows.
SPAN, WIDE_SPAN = 1e3, 1e2
NO_STUDY = (
    "A study's sites do not cross-validate. The coordinator would learn each fold's own sums. "
    "Folds of rows would then show single patients of a trait that passes `min_cell`, and folds of "
    "sites would show one site's reply in spite of the masks. Choose the strength on rows that you "
    "hold, or from what you expect of the coefficients, and `fit` the study with that."
)


def penalty_path(
    model: Model,
    clients: Any,
    *,
    penalties: Penalties | None = None,
    strengths: int | Sequence[float] = 30,
    folds: Any = 5,
    compressor: Compressor | None = None,
    tolerance: float = 1e-3,
    local: Iterable[str] | str = (),
    constants: Mapping[str, Any] | None = None,
    seed: int = 0,
    progress: bool = True,
    device: torch.device | str | None = None,
    coupled_rows: bool = False,
) -> PenaltyPath:
    """Fit by `FedCEF` at a series of penalties, and score each by cross-validation.

    A *strength* multiplies the weights of all ``penalties``, and 1 / scale of all Laplace priors.

    Args:
        model: As for `fit`.
        clients: As for `fit`, but no `Study`.
        penalties: As for `FedCEF`. For a formula, the default is a lasso on its standardised
            coefficients, without the intercept.
        strengths: Those to try, or their number. They then fall evenly, on the log scale, from the
            least that keeps every penalised entry at zero, and stop once the loss clearly rises.
        folds: The number of folds into which each client deals its rows. Or "clients", to hold out
            whole clients. Or, in the form of ``clients``, each one's fold or that of each row.
        compressor: As for `FedCEF`. None takes the fewest exchanges.
        tolerance: How near each fit comes to its mode, in standard errors.
        local: As for `fit`.
        constants: As for `fit`.
        seed: The same seed gives the same folds and the same result.
        progress: Whether to show a progress bar.
        device: Where to compute.
        coupled_rows: As for `fit`. You must then say what the ``folds`` are.

    Example:
        >>> path = penalty_path(model, clients)
        >>> path.at(path.one_se).values["beta"]
    """
    require(not isinstance(clients, Remote), NO_STUDY)
    require(callable(model), f"`model` must be callable, not a {type(model).__name__}.")
    require(isinstance(seed, int), f"`seed` must be an integer, not {seed!r}.")
    require(
        not (coupled_rows and isinstance(folds, Integral)),
        'Coupled rows cannot be dealt at random. Give `folds="clients"`, or each row\'s fold.',
    )
    wanted = _checked_strengths(strengths)
    if isinstance(model, Formula):
        model, clients = model.meet(Roster(clients))
        local = [*([local] if isinstance(local, str) else local), *model.local]
        coupled_rows = coupled_rows or model.coupled_rows
        penalties = penalties or {SITE: L1([name in _slopes(model) for name in model.coefficients])}
    roster = Roster(clients)
    scope = partial(isolated, seed, device)
    settings: dict[str, Any] = {"penalties": penalties, "batch_size": "all", "tolerance": tolerance}
    with scope():
        plan = Plan.checked(FedCEF(**settings), local, constants, seed, coupled_rows)
        check_constants([model, *roster.own_models], plan.constants)
        split = Folds.checked(folds, list(roster.clients), seed, plan.set_up.program, coupled_rows)
        method = PathFedCEF(compressor, folds=split, **settings)  # type: ignore[arg-type]
        reached = Groups(roster.loaders(model, plan.constants), method)
    run = Run(model, reached, replace(plan, method=method), scope)
    layout = "pyrofed: exchange {n} [{elapsed}]"
    bar = tqdm(disable=not progress, bar_format=layout, initial=1, leave=False)
    with bar, scope(), run.slowdowns.collecting():
        path, doubt = _follow(run, partial(_exchange, run, bar), wanted)
    if doubt:
        warn(doubt, ConvergenceWarning)
    return path


def _checked_strengths(given: Any) -> int | list[float]:
    """Their number, or else the strengths from the greatest down."""
    values = np.zeros(0)
    is_count = isinstance(given, Integral)
    if not is_count:
        with suppress(TypeError, ValueError):
            values = np.unique(np.array([float(strength) for strength in given]))
    require(
        0 < (given if is_count else len(values)) <= MOST_STRENGTHS
        and bool(((values > 0) & (values < ENDLESS)).all()),
        f"`strengths` must be a list of up to {MOST_STRENGTHS:,} positive numbers, or how many to "
        f"try, not {given!r}.",
    )
    return int(given) if is_count else values[::-1].tolist()


def _slopes(model: Formula) -> list[str]:
    return [name for name in model.coefficients if not name.endswith("Intercept")]


class _Relay(Stage):
    """Its state is the request to send, and then the total of the replies."""

    name = ROUND
    builds_on = (ROUND,)

    def pending(self, server: Server, state: JobsRequest, history: History) -> Progress:
        return Progress(state, None, None, {})

    def receive(
        self, server: Server, state: Any, sent: Progress, total: Any, history: History
    ) -> tuple[Any, Figures]:
        return total, {"jobs": len(sent.request.jobs)}


def _exchange(run: Run, bar: tqdm, jobs: Jobs) -> dict[str, Any]:
    run.loop.state = JobsRequest(jobs)
    run.loop.exchange(_Relay())
    bar.update()
    return run.loop.state


def _follow(
    run: Run, exchange: Exchange, wanted: int | list[float]
) -> tuple[PenaltyPath, str | None]:
    """The path, and any reason to doubt its best strength."""
    server = run.server
    regulariser = run.loop.state.rounds.memory.sent.regulariser
    is_penalised = regulariser.is_weighted(server.dim)
    require(
        bool(is_penalised.any()),
        "Nothing is penalised. Give some site a Laplace prior, or name it in `penalties`.",
    )
    null, trainings = fit_null(exchange, server)
    noise = HeldNoise.find(server.prior, null.point)
    noise = None if noise is None or is_penalised[noise.entry] else noise
    unit = 1.0 if noise is None else noise.factor
    strengths = wanted
    if isinstance(strengths, int):
        first = first_strength(null.progress.memory.accepted.shared) / unit
        span = SPAN if server.rows > server.dim else WIDE_SPAN
        strengths = np.geomspace(first, first / span, strengths).tolist()
    applied = [strength * unit for strength in strengths]
    descent = Descent(server, trainings, applied, noise, ends_early=isinstance(wanted, int))
    descent.run(exchange, null.point)
    notes = []
    if descent.failure:
        failed = f"did not converge at the strength {strengths[descent.end]:.4g}: {descent.failure}"
        if not descent.end:
            raise ConvergenceError(f"The path's first fit {failed}.")
        notes.append(f"The path ends early, since a fit {failed}.")
    loss, error = descent.scores()
    points = torch.cat([descent.points[place] for place in range(descent.end)])
    if noise is not None:
        points = noise.released(exchange, server.prior, points)
        notes.append(f"The loss is with {noise.site!r} as it is without the penalised entries.")
    nonzero = _nonzero(regulariser, points)[:, is_penalised].sum(1)
    table = pd.DataFrame(
        {"nonzero": nonzero.tolist(), "loss": loss.tolist(), "se": error.tolist()},
        pd.Index(strengths[: descent.end], name="strength"),
    )
    estimates = [_estimate(run, point[None]) for point in points]
    is_open = len(table) > 1 and int(loss.argmin()) == len(table) - 1
    if is_open:
        notes.append("The best strength is the weakest that was tried, so a weaker may be better.")
    path = PenaltyPath(estimates, table, _penalised_names(server, is_penalised), notes)
    return path, notes[0] if descent.failure and (is_open or len(table) == 1) else None


def _nonzero(regulariser: Regulariser, points: Tensor) -> Tensor:
    return points != (0 if regulariser.loc is None else regulariser.loc)


def _penalised_names(server: Server, is_penalised: Tensor) -> list[str]:
    sites = [name for name, own in server.prior.shared.unpack(is_penalised).items() if own.any()]
    formula = server.prior.formula
    return _slopes(formula) if isinstance(formula, Formula) and sites == [SITE] else sites


def _estimate(run: Run, point: Tensor) -> Estimate:
    outcome = Outcome(DiagonalGaussian(point, torch.ones_like(point)), converged=True)
    run.loop.state = FitState(Progress(None, outcome, None, {}))
    estimate = run.result("")
    assert isinstance(estimate, Estimate)
    return estimate

"""`fit`: set-up, the method's rounds and the correction, and the result that they give."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm

from pyrofed.density.data import Model, bind_clients, prepare_constants
from pyrofed.density.prior import agree_on_prior, check_constants
from pyrofed.density.program import Program
from pyrofed.density.scope import isolated
from pyrofed.errors import ApproximationWarning, ConvergenceError, ConvergenceWarning, require
from pyrofed.federation.clients import InProcess, Invitation
from pyrofed.federation.loop import CORRECTION, ROUND, Federation
from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.methods.base import Method, Outcome, Progress, Server
from pyrofed.methods.bayes_admm import BayesADMM
from pyrofed.methods.correction import Correction
from pyrofed.records import map_tensors, record
from pyrofed.results.estimate import Estimate
from pyrofed.results.findings import Findings
from pyrofed.results.posterior import Posterior
from pyrofed.results.result import require_count


def fit(
    model: Model,
    clients: Any,
    *,
    method: Method = BayesADMM(),  # noqa: B008 (settings are immutable)
    local: Iterable[str] | str = (),
    constants: Mapping[str, Any] | None = None,
    rounds: int | None = None,
    seed: int = 0,
    progress: bool = True,
    device: torch.device | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callable[[Any], Any] | None = None,
    coupled_rows: bool = False,
) -> Any:
    """Fit a Pyro model to all clients' data, without pooling it.

    Args:
        model: An ordinary Pyro model of one client's data.
        clients: A mapping from name to data, a sequence, or a pandas ``groupby``. Data is a
            mapping of the model's keyword arguments, a tuple of positional ones, a DataFrame
            whose columns carry the arguments' names, or a `Client`.
        method: `BayesADMM`, or one of `pyrofed.baselines`.
        local: The latent sites of which each client has its own copy, as names or patterns
            such as ``"state_*"``. All others are shared, and their prior counts once.
        constants: Public arguments of the model, the same for every client.
        rounds: A budget for the method's rounds. None runs to convergence.
        seed: The same seed gives the same result.
        progress: Whether to show a progress bar.
        device: Where to compute.
        checkpoint: A file to which each exchange is written, and from which a fit resumes.
        callback: Called after each round with the result so far. If it returns a mapping of
            numbers, they join that round's row of the history.
        coupled_rows: Allow a model in which a row's likelihood depends on the client's other rows.

    Returns:
        A `Posterior`, or an `Estimate` for a method that finds one point. After Ctrl-C it is
        the work so far.

    Raises:
        DataError: A client's data does not fit the model.
        ModelError: The model cannot be fitted across clients as it is written.
        ConvergenceError: There was no budget of rounds, and the fit could not converge.
    """
    require(callable(model), f"`model` must be callable, not a {type(model).__name__}.")
    require(
        isinstance(method, Method) and not isinstance(method, type),
        f"`method` must be a method's settings, such as BayesADMM(), not {method!r}.",
    )
    require(isinstance(seed, int), f"`seed` must be an integer, not {seed!r}.")
    if rounds is not None:
        require_count("rounds", rounds)
    names = (local,) if isinstance(local, str) else tuple(local or ())
    require(all(isinstance(name, str) for name in names), "`local` must hold the names of sites.")
    invitation = Invitation(Program(names, method.point), coupled_rows)
    with isolated(seed, device):
        run = _Run(model, clients, constants, method, invitation, seed)
    steps, stopped = run.steps(rounds), None
    with tqdm(
        disable=not progress, desc="pyrofed", unit=" exchanges", initial=1, leave=False
    ) as bar:
        try:
            # The callback runs outside the scope, under the user's own defaults.
            while stage := _isolated_next(steps, seed, device):
                bar.set_postfix(
                    {"stage": stage, **(run.state.correction or run.state.method).figures},
                    refresh=False,
                )
                bar.update()
                if callback is not None and stage == ROUND:
                    figures = callback(run.result("the fit is still running"))
                    if isinstance(figures, Mapping):
                        run.federation.history[-1].update(
                            {str(k): float(v) for k, v in figures.items()}
                        )
        except KeyboardInterrupt:
            if not run.federation.count(ROUND):
                raise
            stopped = "the fit was interrupted"
    return _conclude(run, rounds, stopped)


def _isolated_next(
    steps: Iterator[str], seed: int, device: torch.device | str | None
) -> str | None:
    with isolated(seed, device):
        return next(steps, None)


@record
class FitState:
    """The server's side of a fit."""

    method: Progress
    correction: Progress | None = None


class _Run:
    def __init__(
        self,
        model: Model,
        clients: Any,
        constants: Mapping[str, Any] | None,
        method: Method,
        invitation: Invitation,
        seed: int,
    ) -> None:
        public = prepare_constants(constants)
        bound = bind_clients(model, clients, public)
        check_constants([model, *(client.model for client in bound.values())], public)
        self.method, self.clients = method, InProcess(bound)
        self.federation = Federation(self.clients)
        self.reports = self.federation.set_up(invitation)
        prior = agree_on_prior(
            model, public, self.reports, invitation.program.local, invitation.coupled_rows
        )
        rows = sum(report.rows for report in self.reports.values())
        integrates = any(report.integrates for report in self.reports.values())
        self.server = Server(prior, len(bound), rows, integrates, seed)
        self.temperature = getattr(method, "temperature", 1.0)
        self.state = FitState(method.start(self.server))

    @property
    def outcome(self) -> Outcome:
        return self.state.method.outcome

    @property
    def gaussian(self) -> Gaussian:
        return map_tensors(lambda tensor: tensor[0], self.outcome.gaussian)

    def steps(self, rounds: int | None) -> Iterator[str]:
        """Make one exchange at a time, and name its stage."""
        budget = rounds or self.method.max_rounds(self.server)
        exchanges = self.federation.run(ROUND, self.method, self.server, self.state.method)
        while self.federation.count(ROUND) < budget and (progress := next(exchanges, None)):
            self.state = FitState(progress)
            yield ROUND
        wanted = getattr(self.method, "correct", False) and isinstance(self.gaussian, FullGaussian)
        if not (wanted and self.outcome.converged):
            return
        correction = Correction(self.temperature)
        start = self.state.correction or correction.start(
            self.server, self.gaussian, self.outcome.probe
        )
        self.state = replace(self.state, correction=start)
        for progress in self.federation.run(CORRECTION, correction, self.server, start):
            self.state = replace(self.state, correction=progress)
            yield CORRECTION

    def result(self, stopped: str) -> Posterior | Estimate:
        correction = self.state.correction
        findings = Findings(
            specification=self.server.prior.specification,
            method=repr(self.method),
            temperature=self.temperature,
            gaussian=self.gaussian,
            corrected=None if correction is None else correction.outcome,
            converged=self.outcome.converged,
            stopped=None if self.outcome.converged else self.outcome.failure or stopped,
            history=tuple(dict(row) for row in self.federation.history),
            evaluators={name: report.evaluator for name, report in self.reports.items()},
            rows=self.server.rows,
        )
        return (Estimate if self.method.point else Posterior)(self.server.prior, findings)


def _conclude(run: _Run, rounds: int | None, interrupted: str | None) -> Posterior | Estimate:
    spent = f"{run.federation.count(ROUND)} rounds were not enough"
    if rounds is None:
        spent += ". If the posterior is proper, allow more with `rounds=`"
    result = run.result(interrupted or spent)
    found = result._findings
    if interrupted:
        warnings.warn("The fit was interrupted; this is the work so far.", ConvergenceWarning, 3)
    elif not found.converged and rounds is None:
        raise ConvergenceError(f"The fit did not converge: {found.stopped}.", result)
    elif run.outcome.failure:
        warnings.warn(f"The fit stopped early: {found.stopped}.", ConvergenceWarning, 3)
    elif found.corrected is not None and found.corrected.doubt:
        message = f"The posterior is approximate: {found.corrected.doubt}."
        warnings.warn(message, ApproximationWarning, 3)
    return result

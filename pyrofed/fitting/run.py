"""A fit in progress: set-up, the method's rounds and the correction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from pyrofed.federation.checkpoint import Checkpoint
from pyrofed.federation.clients import Clients
from pyrofed.federation.loop import CHECK, CORRECTION, ROUND, Federation
from pyrofed.federation.plan import Plan
from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.io.atomic import FilePath
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.memory_estimate import needs_of
from pyrofed.methods.protocol import Outcome, Progress, Server
from pyrofed.model.inputs.data import Model
from pyrofed.model.priors.prior import agree_on_prior
from pyrofed.results.estimate import Estimate
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.posterior import Posterior, result_of
from pyrofed.results.provenance import Provenance
from pyrofed.results.storage import fingerprint


@record
class FitState:
    """The server's side of a fit."""

    method: Progress
    correction: Progress | None = None


class Run:
    def __init__(
        self, model: Model, clients: Clients, plan: Plan, checkpoint: FilePath | None
    ) -> None:
        self.plan, self.method, self.clients = plan, plan.method, clients
        self.federation = Federation(clients)
        self.reports = self.federation.set_up(plan.set_up)
        needs_of(self.method).limit.check(max(r.shared.dim for r in self.reports.values()))
        prior = agree_on_prior(model, plan.constants, self.reports, plan.local, plan.coupled_rows)
        rows = sum(report.rows for report in self.reports.values())
        integrates = any(report.integrates for report in self.reports.values())
        self.server = Server(prior, len(clients), rows, integrates, plan.seed)
        self.checkpoint = (
            None if checkpoint is None else Checkpoint(checkpoint, self._identity(plan))
        )
        if self.checkpoint and (snapshot := self.checkpoint.read()):
            self.clients.states, self.federation.history = snapshot.clients, snapshot.history
            self.state: FitState = snapshot.server
        else:
            self._reach(FitState(self.method.start(self.server)))

    def _identity(self, plan: Plan) -> dict[str, str | Tensor]:
        """What must be the same for a checkpoint to belong to this fit."""
        sites = fingerprint(self.server.prior)
        return {
            "the method or its settings": repr(self.method),
            "the seed": str(plan.seed),
            "`local` or `coupled_rows`": repr((plan.local, plan.coupled_rows)),
            **{f"the model's site {name!r}": values for name, values in sites.items()},
            **self.clients.identity(),
        }

    def _reach(self, state: FitState) -> None:
        self.state = state
        if self.checkpoint:
            self.checkpoint.write(state, self.clients.states, self.federation.history)

    @property
    def rounds(self) -> int:
        return self.federation.count(ROUND)

    @property
    def outcome(self) -> Outcome:
        return self.state.method.outcome

    @property
    def figures(self) -> dict[str, float]:
        return (self.state.correction or self.state.method).figures

    @property
    def gaussian(self) -> Gaussian:
        return map_tensors(lambda tensor: tensor[0], self.outcome.gaussian)

    def annotate(self, figures: dict[str, float]) -> None:
        """Add the user's own figures to the last row of the history."""
        self.federation.history[-1].update(figures)
        self._reach(self.state)

    def steps(self, rounds: int | None) -> Iterator[str]:
        """Make one exchange at a time, and name its stage."""
        budget = rounds or self.method.max_rounds(self.server)
        exchanges = self.federation.run(ROUND, self.method, self.server, self.state.method)
        while self.rounds < budget:
            # A noisy method can go on improving, so given a budget it is asked until that is spent.
            if (rounds is None and self.outcome.converged) or not (
                progress := next(exchanges, None)
            ):
                break
            self._reach(FitState(progress))
            yield ROUND
        yield from self._check()
        correction = self.plan.correction
        if not (correction and self.outcome.converged and isinstance(self.gaussian, FullGaussian)):
            return
        start = self.state.correction or correction.start(
            self.server, self.gaussian, self.outcome.probe
        )
        self._reach(replace(self.state, correction=start))
        for progress in self.federation.run(CORRECTION, correction, self.server, start):
            self._reach(replace(self.state, correction=progress))
            yield CORRECTION

    def _check(self) -> Iterator[str]:
        """Let a method try the point that it would return, which no round has."""
        before, history = self.state.method, self.federation.history
        if not hasattr(self.method, "check") or history[-1]["stage"] != ROUND:
            return
        if (check := self.method.check(self.server, before)) is None:
            return
        after = next(self.federation.run(CHECK, self.method, self.server, check))
        if not after.undo:  # the callback's last figures still describe the result
            history[-1] = history[-2] | history[-1]
        self._reach(FitState(after))
        yield CHECK

    def result(self, stopped: str) -> Posterior | Estimate:
        """The work so far. ``stopped`` is the reason to give if it has not converged."""
        correction = self.state.correction
        findings = FitRecord(
            specification=self.server.prior.specification,
            method=repr(self.method),
            temperature=self.outcome.temperature or self.plan.temperature,
            gaussian=self.gaussian,
            corrected=None if correction is None else correction.outcome,
            converged=self.outcome.converged,
            stopped=None if self.outcome.converged else self.outcome.failure or stopped,
            history=tuple(dict(row) for row in self.federation.history),
            evaluators={name: report.evaluator for name, report in self.reports.items()},
            rows=self.server.rows,
            provenance=Provenance.now(self.server.prior, self.plan.seed),
        )
        return result_of(self.server.prior, findings)

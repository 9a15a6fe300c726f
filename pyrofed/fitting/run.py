"""A fit in progress: its set-up, its checkpoint, and the result so far."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from pyrofed.errors import require
from pyrofed.federation.checkpoint import Checkpoint
from pyrofed.federation.clients import Clients
from pyrofed.federation.loop import Loop
from pyrofed.federation.plan import Plan
from pyrofed.fitting.ending import Ending
from pyrofed.io.atomic import FilePath
from pyrofed.io.records import map_tensors
from pyrofed.methods.protocol import Progress
from pyrofed.methods.stages import ROUND, FitState, Stage, rounds_in
from pyrofed.model.inputs.data import Model
from pyrofed.results.estimate import Estimate
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.posterior import Posterior, result_of
from pyrofed.results.provenance import Provenance
from pyrofed.results.saved.storage import fingerprint
from pyrofed.support.slowdowns import Slowdowns

Callback = Callable[[Any], Any]


class Run:
    def __init__(
        self,
        model: Model,
        clients: Clients,
        plan: Plan,
        scope: Callable[[], AbstractContextManager[None]],
        checkpoint: FilePath | None = None,
        earlier: Progress | None = None,
    ) -> None:
        """``earlier`` is how far the same model's rounds came on other rows."""
        self.plan = plan
        self.loop = loop = Loop(clients, scope, save=self._save)
        self.slowdowns = Slowdowns()
        with scope(), self.slowdowns.collecting():
            self.reports = loop.set_up(plan.set_up)
            self.server = loop.server = plan.server(model, self.reports)
            loop.factors = self.server.prior.specification.factors
            self.checkpoint = (
                None if checkpoint is None else Checkpoint(checkpoint, self._identity())
            )
            if self.checkpoint and (snapshot := self.checkpoint.read()):
                clients.states = snapshot.clients
                loop.history = snapshot.history
                loop.state = snapshot.server
            else:
                start = earlier and plan.method.start_from(self.server, earlier)
                loop.state = FitState(start or plan.method.start(self.server))
                self._save()

    def _identity(self) -> dict[str, str | Tensor]:
        """What must be the same for a checkpoint to belong to this fit."""
        sites = fingerprint(self.server.prior)
        return {
            "the method or its settings": repr(self.plan.method),
            "the seed": str(self.plan.seed),
            "`local` or `coupled_rows`": repr((self.plan.local, self.plan.coupled_rows)),
            **{f"the model's site {name!r}": values for name, values in sites.items()},
            **self.loop.clients.identity(),
        }

    def _save(self) -> None:
        if self.checkpoint:
            self.checkpoint.write(self.loop.state, self.loop.clients.states, self.loop.history)

    def finish(
        self, rounds: int | None, progress: bool = False, callback: Callback | None = None
    ) -> tuple[Posterior | Estimate, Ending]:
        """Run the method's stages to their end, or until Ctrl-C."""
        history = self.loop.history
        interrupted = False
        layout = "pyrofed: exchange {n} [{elapsed}{postfix}]"
        bar = tqdm(disable=not progress, bar_format=layout, initial=len(history), leave=False)

        def after_exchange(stage: Stage) -> None:
            latest = self.loop.state.correction or self.loop.state.rounds
            bar.set_postfix({"stage": stage.name, **latest.figures}, refresh=False)
            bar.update()
            if callback is not None and stage.name == ROUND:
                self._annotate(callback(self.result("the fit is still running")))

        try:
            with bar, self.slowdowns.collecting():
                self.loop.run(self.plan.method.stages(rounds), after_exchange)
        except KeyboardInterrupt:
            if not rounds_in(history):
                raise
            interrupted = True
        spent = f"{rounds_in(history)} rounds were not enough"
        if rounds is None:
            spent += ". If the posterior is proper, allow more with `rounds=`"
        result = self.result("the fit was interrupted" if interrupted else spent)
        broke_down = bool(self.loop.state.rounds.outcome.failure)
        return result, Ending(rounds is not None, interrupted, broke_down)

    def _annotate(self, figures: Any) -> None:
        """Add what a callback returned to the last row of the history."""
        if isinstance(figures, Mapping):
            # The stages read this column to know how far the fit has come.
            require("stage" not in figures, "A callback cannot return a figure named 'stage'.")
            self.loop.history[-1].update({str(name): float(x) for name, x in figures.items()})
            with self.loop.scope():
                self._save()

    def result(self, stopped: str) -> Posterior | Estimate:
        """The work so far. ``stopped`` is the reason to give if it has not converged."""
        server = self.server
        state = self.loop.state
        outcome = state.rounds.outcome
        fitted = FitRecord(
            specification=server.prior.specification,
            method=repr(server.method),
            temperature=server.method.temperature_for(server.rows, server.dim),
            gaussian=map_tensors(lambda tensor: tensor[0], outcome.gaussian),
            corrected=None if state.correction is None else state.correction.outcome,
            converged=outcome.converged,
            stopped=None if outcome.converged else outcome.failure or stopped,
            history=tuple(dict(row) for row in self.loop.history),
            evaluators={
                name: r.evaluator + self.slowdowns.suffix for name, r in self.reports.items()
            },
            rows=server.rows,
            provenance=Provenance.now(server.prior, server.seed),
            notes=outcome.notes,
        )
        return result_of(server.prior, fitted)

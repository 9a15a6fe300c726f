"""`run_plan`: all of a plan's analyses, on clients at hand or in a study."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from pyrofed.errors import PyrofedError, PyrofedWarning, StudyError, require, require_count, warn
from pyrofed.fitting.ending import conclude
from pyrofed.fitting.fit import fit
from pyrofed.fitting.study_fit import StudyFit
from pyrofed.io.atomic import FilePath
from pyrofed.model.inputs.clients import named_clients
from pyrofed.plans.analysis_plan import AnalysisPlan, read_plan
from pyrofed.plans.findings import Finding, Findings
from pyrofed.plans.inquiries import answer
from pyrofed.plans.rows_at_hand import RowsAtHand
from pyrofed.results.checks.comparison import ClientsByModel
from pyrofed.study.coordinator.coordinator import Coordinator, OpenStudy
from pyrofed.study.coordinator.exchanges import Deferred
from pyrofed.study.coordinator.study import Study
from pyrofed.tables.model_file import ClientFiles


def run_plan(
    plan: AnalysisPlan | FilePath,
    clients: Any,
    *,
    skip: Iterable[str] | str = (),
    rounds: int | None = None,
    progress: bool = True,
) -> Findings:
    """Run every analysis of a plan. In a study they share their exchanges.

    If an analysis fails, as a fit does that cannot converge, a warning says so and the others go
    on. A study keeps each finding, so the same call takes it up again.

    Args:
        plan: Its TOML file, or what `read_plan` gave. For a study, `study.plan`.
        clients: Each client's DataFrame, in any form that `fit` takes. Or a `Study` of this plan.
        skip: Analyses to leave out, with those that are of them.
        rounds: A budget for each fit, in place of the plan's.
        progress: Whether to show a progress bar.

    Raises:
        StudyError: A site of a study declined, failed or is still awaited.
        PyrofedError: No analysis succeeded. It is the error of the first.
    """
    if rounds is not None:
        require_count("rounds", rounds)
    if not isinstance(plan, AnalysisPlan):
        plan = read_plan(plan)
    names = _chosen(plan, [skip] if isinstance(skip, str) else list(skip))
    if isinstance(clients, Study):
        own = clients.plan
        require(
            plan is own or _essence(plan) == _essence(own),
            "The sites consented to another plan. Use `study.plan`, or `study.amend`.",
        )
        return _InStudy(clients, names, rounds).run(progress)
    given = clients if isinstance(clients, ClientFiles) else named_clients(clients)
    return _AtHand(plan, given, names, rounds).run(progress)


def _essence(plan: AnalysisPlan) -> Any:
    return plan.document.as_data(), [fit.file.sha256 for fit in plan.fits.values()]


def _chosen(plan: AnalysisPlan, skipped: list[str]) -> list[str]:
    """The fits come first, so that a question goes in the exchange after its fit's last."""
    for name in skipped:
        require(name in plan.analyses, f"The analyses are {list(plan.analyses)}, and not {name!r}.")
    inquiries = plan.document.inquiries
    asked = [name for name, inquiry in inquiries.items() if not set(inquiry.of) & set(skipped)]
    return [name for name in (*plan.fits, *asked) if name not in skipped]


class _Progression:
    """The findings so far, and the errors of the analyses that have failed."""

    def __init__(self, plan: AnalysisPlan, names: list[str], rounds: int | None) -> None:
        self.plan = plan
        self.names = names
        self.rounds = rounds
        self.found: dict[str, Finding] = {}
        self._errors: list[PyrofedError] = []

    def attempt(self, name: str, work: Callable[[str], Finding]) -> Finding:
        try:
            self.found[name] = work(name)
        except StudyError:
            raise
        except PyrofedError as error:
            self._errors.append(error)
            self.found[name] = Finding(name, self.plan.analyses[name].kind, error=str(error))
        return self.found[name]

    def inquiry(self, name: str, clients: Any, columns: Any = None) -> Finding:
        inquiry = self.plan.document.inquiries[name]
        results = {}
        for fitted in inquiry.of if inquiry.needs_results else ():
            require(self.found[fitted].error is None, f"The fit {fitted!r} has failed.")
            results[fitted] = self.found[fitted].result
        result = answer(inquiry, results, clients, self.plan.document.prob, columns)
        return Finding(name, inquiry.kind, result)

    def findings(self) -> Findings:
        findings = Findings(self.plan, self.found)
        if self._errors and not findings:
            raise self._errors[0]
        for name, finding in findings.details.items():
            if finding.error is not None:
                warn(f"The analysis {name!r} failed. {finding.error}", PyrofedWarning)
        return findings


class _AtHand(_Progression):
    def __init__(
        self,
        plan: AnalysisPlan,
        clients: dict[str, Any] | ClientFiles,
        names: list[str],
        rounds: int | None,
    ) -> None:
        super().__init__(plan, names, rounds)
        self._rows = {name: RowsAtHand(fit.file, clients) for name, fit in plan.fits.items()}

    def run(self, progress: bool) -> Findings:
        for name in tqdm(self.names, "pyrofed: analyses", disable=not progress, leave=False):
            self.attempt(name, self._fit if name in self.plan.fits else self._inquiry)
        return self.findings()

    def _fit(self, name: str) -> Finding:
        planned = self.plan.fits[name]
        rows = self._rows[name]
        result = fit(
            planned.file.model,
            rows.clients,
            **vars(planned.plan),
            rounds=self.rounds or planned.rounds,
            progress=False,
            distributed=False,
        )
        left_out = rows.left_out, rows.left_out
        return Finding(
            name, "fit", result, None, result._record.rows, left_out, len(result.history)
        )

    def _inquiry(self, name: str) -> Finding:
        inquiry = self.plan.document.inquiries[name]
        rows = [self._rows[fitted] for fitted in inquiry.of]
        if len(rows) > 1:
            return self.inquiry(name, ClientsByModel([own.clients for own in rows]))
        if inquiry.needs_results:
            return self.inquiry(name, rows[0].clients)
        return self.inquiry(name, *rows[0].described)


class _InStudy(_Progression):
    def __init__(self, study: Study, names: list[str], rounds: int | None) -> None:
        super().__init__(study.plan, names, rounds)
        self._study = study
        self._fits: dict[str, StudyFit] = {}

    def run(self, progress: bool) -> Findings:
        with self._study.opened() as coordinator:
            self._keep_finished()
            steps = [partial(self._step, coordinator, n) for n in self.names if n not in self.found]
            exchanges = coordinator.exchanges
            if steps:
                coordinator.sites(0)  # the set-up and the census of all the models
            layout = "pyrofed: exchange {n} [{elapsed}]"
            count = exchanges.ledger.entries.count
            with tqdm(disable=not progress, bar_format=layout, initial=count, leave=False) as bar:
                exchanges.together(steps, bar.update)
        return self.findings()

    def _keep_finished(self) -> None:
        """The fits that an amendment has kept. Any other goes on, or ends, from its checkpoint."""
        for place, name in enumerate(self.plan.fits):
            if name in self.names and not self._study.folder.checkpoint(place).exists():
                finding = self._study.stored.read(name)
                if finding and finding.error is None:
                    self.found[name] = finding

    def _step(self, coordinator: Coordinator, name: str) -> None:
        is_fit = name in self.plan.fits
        finding = self.attempt(name, partial(self._fit if is_fit else self._inquiry, coordinator))
        if finding.error is not None or not is_fit:
            self._study.stored.write(finding)

    def _fit(self, coordinator: Coordinator, name: str) -> Finding:
        if name not in self._fits:
            place = list(self.plan.fits).index(name)
            self._fits[name] = StudyFit(self._study, coordinator, place, self.plan.models[name])
        result, ending = self._fits[name].finish(self.rounds)
        if ending.interrupted:
            raise KeyboardInterrupt
        return self._fits[name].finding(conclude(result, ending))

    def _inquiry(self, coordinator: Coordinator, name: str) -> Finding:
        inquiry = self.plan.document.inquiries[name]
        if inquiry.needs_results and not set(inquiry.of) <= set(self.found):
            raise Deferred
        # A fit that has gone further drops what was found about its earlier result.
        if (stored := self._study.stored.read(name)) and stored.error is None:
            return stored
        places = tuple(map(list(self.plan.fits).index, inquiry.of))
        return self.inquiry(name, OpenStudy(coordinator, places))

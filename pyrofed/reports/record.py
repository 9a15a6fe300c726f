"""All that a study's report rests on. None of it needs a site, a key or a row."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from pyrofed.plans.analysis_plan import AnalysisPlan
from pyrofed.plans.document import Fit
from pyrofed.plans.findings import Findings
from pyrofed.reports.inquiries import KINDS
from pyrofed.results.result import Result
from pyrofed.results.summaries import require_probability
from pyrofed.study.coordinator.ledger import Ledger
from pyrofed.study.coordinator.study import Study
from pyrofed.study.protocol.invitation import Terms


@dataclass(frozen=True)
class StudyRecord:
    findings: Findings
    #: That of the fits' intervals.
    prob: float
    #: None if the plan was run on rows at hand.
    terms: Terms | None = None
    #: Those under the present terms.
    exchanges: int = 0

    @classmethod
    def of(cls, source: Study | Findings, prob: float | None) -> StudyRecord:
        prob = source.plan.document.prob if prob is None else prob
        require_probability(prob)
        if isinstance(source, Findings):
            return cls(source, prob)
        return cls(source.findings(), prob, source.terms, Ledger(source.folder.work).entries.count)

    @property
    def plan(self) -> AnalysisPlan:
        return self.findings.plan

    @cached_property
    def results(self) -> dict[str, Result]:
        """Of the fits that have one."""
        return {name: self.findings[name] for name in self.plan.fits if name in self.findings}

    @property
    def sites(self) -> list[str]:
        if self.terms is not None and self.terms.sites:
            return list(self.terms.sites)
        return list(dict.fromkeys(n for result in self.results.values() for n in result.evaluators))

    @cached_property
    def titles(self) -> dict[str, str]:
        """Analysis → what to call it. Two that would have one title get their names too."""
        titles = {
            name: analysis.title or (name if isinstance(analysis, Fit) else KINDS[analysis.kind][0])
            for name, analysis in self.plan.analyses.items()
        }
        if self.plan.is_one_model:
            return dict.fromkeys(titles, "The model")
        counts = list(titles.values())
        return {n: t if counts.count(t) == 1 else f"{t} ({n})" for n, t in titles.items()}

"""A site's side of the rule `min_cell`.

It judges by the total of all the sites' counts, which it adds up itself, if its reply is masked
among all of them. Otherwise it judges by its own rows, which is stricter.
"""

from __future__ import annotations

from dataclasses import field
from functools import cached_property
from typing import Any

from torch import Tensor

from pyrofed.disclosure.census import ENOUGH, Census, Questionnaire, is_few
from pyrofed.disclosure.naming import names_of
from pyrofed.disclosure.row_terms import RowTerms
from pyrofed.io.records import record
from pyrofed.model.inputs.data import Bound
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.priors.prior import Prior
from pyrofed.model.validation.report import Report
from pyrofed.results.columns import Discretion
from pyrofed.study.protocol.differences import CensusCounts
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.protocol.sealed_counts import CensusRequest


@record("Counted")
class Counted:
    questions: Questionnaire
    counts: CensusCounts

    @property
    def total(self) -> Census:
        return self.counts.cells


@record("Safeguards")
class Safeguards:
    """What a site remembers for the rules `min_cell` and `max_misfit`."""

    #: The last census that it answered.
    request: CensusRequest | None = None
    pooled: Counted | None = None
    #: Whether the site had sent sums before there was such a rule, under 0.1.0.
    is_exempt: bool = False
    #: That of points which it has refused. It answers nothing more until its rules allow this, so
    #: that its refusals cannot be used to measure its own loss.
    misfit: float = 0.0
    #: The last request for each tally, by the tally's digest. It needs them to open the totals.
    tallies: dict[str, CensusRequest] = field(default_factory=dict)


class Cells:
    def __init__(
        self, bound: Bound, report: Report, prior: Prior, likelihood: Any, rules: Rules
    ) -> None:
        self._bound = bound
        self._report = report
        self._likelihood = likelihood
        self._rules = rules
        self.questions = Questionnaire.of([report], prior)

    @cached_property
    def _terms(self) -> RowTerms:
        is_whole = isinstance(self._likelihood, Likelihood)
        start = self._likelihood.parts[0].theta if is_whole else None
        return RowTerms.of(self._bound, self._report, start)

    def answer(self, questions: Questionnaire, rows: Tensor | None = None) -> Census:
        """Of all the rows, or of those at these positions."""
        return questions.answer(self._terms if rows is None else self._terms.take(rows))

    def at_risk(self, questions: Questionnaire, total: Census) -> tuple[list[str], list[str]]:
        """The columns and the shared values that rest on fewer rows than the rule allows."""
        cells = questions.rare_cells(total, self._rules.min_cell)
        return names_of(cells, self._terms) if cells else ([], [])

    def allow_sums(self, counted: Counted, is_pooled: bool) -> None:
        self._rules.allow_cells(*self.at_risk(counted.questions, counted.total), is_pooled)

    def discretion(self, counted: Counted, is_pooled: bool) -> dict[str, Discretion]:
        """What a description of each column must leave out."""
        least = self._rules.min_cell
        total = counted.total
        rows = int(total.rows)
        hides_counts = is_few(total.missing, least) | is_few(total.present, least)
        hides_values = total.described.is_rare(least) | is_few(total.present, least)
        if not is_pooled:  # a mean needs a count, which only a census can stand in for
            hides_values |= hides_counts
        return {
            name: Discretion(
                bool(hides_values[place]),
                bool(hides_counts[place]),
                # Not by this site's own rule, since all must scale alike.
                (rows, rows - missing) if is_pooled and 0 < missing < ENOUGH else None,
            )
            for place, (name, missing) in enumerate(
                zip(counted.questions.columns, total.missing.tolist(), strict=True)
            )
        }

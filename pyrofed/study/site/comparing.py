"""A site's side of differences: two totals over nearly the same rows would show the rest.

It counts how its rows differ between the study's models, and from those under earlier terms. The
census adds the counts up, and the site then applies its rules to their totals.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyrofed.disclosure.census import ENOUGH, is_few
from pyrofed.errors import SiteError
from pyrofed.io.records import map_tensors
from pyrofed.study.protocol.differences import (
    CensusCounts,
    CensusQuestions,
    Change,
    EarlierTerms,
    earlier_terms,
)
from pyrofed.study.protocol.error_codes import RareCellError, listed
from pyrofed.study.site.cells import Counted
from pyrofed.study.site.cohorts import Cohort, count_apart, not_among, reading, row_hashes
from pyrofed.study.site.models import SiteModels

NO_ROWS = torch.zeros(0, dtype=torch.int64, device="cpu")


@dataclass(frozen=True, eq=False)
class Comparer:
    models: SiteModels
    #: By the digest of their terms.
    cohorts: dict[str, Cohort]

    @cached_property
    def present(self) -> Cohort:
        rows = {reading(m.file): row_hashes(m.row_values(), m.report.rows) for m in self.models}
        return Cohort(self.models.terms.sites, rows)

    def check_history(self) -> int:
        """Refuse terms that this site's own record contradicts, or rows that they do not allow.

        Returns the fewest sites by which totals will differ from earlier ones, as far as that is
        known before the census. Zero is none.
        """
        terms = self.models.terms
        stated = {amendment.replaces: amendment for amendment in terms.amendments}
        for digest, cohort in self.cohorts.items():
            said = stated.get(digest)
            is_true = said and said.sites == cohort.sites and said.had_sums >= cohort.has_sent_sums
            if digest != terms.digest and not is_true:
                raise SiteError(
                    "The invitation misstates the study's earlier terms.", "other-terms"
                )
        counts = [self._known_to_differ(earlier) for earlier in earlier_terms(terms)]
        return min(filter(None, counts), default=0)

    def _known_to_differ(self, earlier: EarlierTerms) -> int:
        if self._has_moved(earlier):
            return 0 if earlier.new_rows else earlier.differing(0)
        if earlier.amendment.replaces not in self.cohorts:
            raise SiteError(
                "This invitation amends a study in which this site took part, but its state is not "
                "in this folder. Put the invitation beside the old one, or name that folder with "
                "--state. If the state is lost, the coordinator must drop this site and add it.",
                "state-changed",
            )
        apart = self._apart_from(earlier)
        if earlier.new_rows:
            # With no model in common, nothing shows that more sites than this one have changed.
            return 0 if apart else 1
        if any(apart):
            raise SiteError(
                "This site's rows are not those that it gave before, and the invitation does not "
                "allow new ones. Give it the old rows, or ask for an amendment with --new-rows.",
                "data-changed",
            )
        return earlier.differing(0)

    def _has_moved(self, earlier: EarlierTerms) -> bool:
        return self.models.invitation.site.name in earlier.moved | earlier.rejoined

    def _earlier_rows(self, earlier: EarlierTerms) -> dict[str, Tensor]:
        cohort = self.cohorts.get(earlier.amendment.replaces)
        return dict.fromkeys(self.present.rows, NO_ROWS) if cohort is None else cohort.rows

    def _apart_from(self, earlier: EarlierTerms) -> list[int]:
        """For each way to read the file that both terms have, the rows that have come or gone."""
        before = self._earlier_rows(earlier)
        now = self.present.rows
        return [count_apart(now[key], before[key]) for key in now if key in before]

    def counts(self, place: int, questions: CensusQuestions) -> CensusCounts:
        """This site's answer to the census of one model."""
        model = self.models[place]
        apart = [min(self._apart(place, other), ENOUGH) for other in range(len(self.models))]
        changes = tuple(self._change(place, questions, e) for e in earlier_terms(self.models.terms))
        counts = CensusCounts(model.cells.answer(questions.cells), torch.tensor(apart), changes)
        return map_tensors(Tensor.cpu, counts)

    def own_census(self, place: int) -> Counted:
        """For a reply in which no other site's rows hide a patient."""
        cells = self.models[place].cells.questions
        return Counted(cells, self.counts(place, CensusQuestions.of(cells, self.models.terms)))

    def _apart(self, place: int, other: int) -> int:
        """Only in the columns that both models have can their sums be compared."""
        pair = self.models[place], self.models[other]
        if reading(pair[0].file) == reading(pair[1].file):
            return 0
        values = [model.row_values() for model in pair]
        common = values[0].keys() & values[1].keys()
        return count_apart(
            *(
                row_hashes({name: own[name] for name in common}, model.report.rows)
                for model, own in zip(pair, values, strict=True)
            )
        )

    def _change(self, place: int, questions: CensusQuestions, earlier: EarlierTerms) -> Change:
        model = self.models[place]
        key = reading(model.file)
        now = self.present.rows[key]
        before = self._earlier_rows(earlier)
        apart = self._apart_from(earlier)
        rows = count_apart(now, before[key]) if key in before else max(apart, default=0)
        come = not_among(now, before.get(key, now)).to(torch.get_default_device())
        added = model.cells.answer(questions.cells, come) if len(come) else questions.form().cells
        cohort = self.cohorts.get(earlier.amendment.replaces)
        has_sent = cohort is not None and cohort.has_sent_sums
        enough = max(1, self.models.rules.min_cell)
        has_changed = max(apart, default=0) >= enough and not self._has_moved(earlier)
        senders, sites, differing = torch.tensor([has_sent, has_changed, min(rows, ENOUGH)])
        return Change(senders, sites, differing, added)

    def allow_sums(self, place: int, counted: Counted) -> None:
        """Refuse a model's sums if, taken from others, they would show a few sites or rows."""
        rules = self.models.rules
        counts = counted.counts
        for other in is_few(counts.apart, rules.min_cell).nonzero()[:, 0].tolist():
            self._decline(
                f"Its rows and those of the fit {self.models.names[other]!r} differ by fewer than "
                f"{rules.min_cell}",
                "Leave those rows out of the files, or take one of the two fits out of the plan.",
            )
        for earlier, change in zip(earlier_terms(self.models.terms), counts.changes, strict=True):
            if not (earlier.differing(0) or change.senders):  # all declined, so there was no total
                continue
            rules.allow_differing_sites(earlier.differing(int(change.sites)))
            columns, values = self.models[place].cells.at_risk(counted.questions, change.added)
            if is_few(change.rows, rules.min_cell):
                problem = f"Fewer than {rules.min_cell} rows differ from those of earlier totals"
                self._decline(problem, "Wait until there are more.")
            if names := columns or values:
                problem = (
                    f"Among the rows that are new since earlier totals, fewer than "
                    f"{rules.min_cell} have some value of {listed(names)}"
                )
                self._decline(problem, "Wait until there are more.", names)

    @staticmethod
    def _decline(problem: str, remedy: str, names: list[str] | None = None) -> None:
        raise RareCellError(
            f"This site declines. {problem}, so the difference of two totals could show those "
            f"patients. {remedy} To go on as it is, each site must put this in its rules:\n"
            "min_cell = 0",
            names or (),
            "few-rows-differ",
        )

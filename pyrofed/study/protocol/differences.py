"""What a census counts beside a model's cells: the rows by which two totals would differ.

A total can be taken from that of another model, or from one under a study's earlier terms.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.disclosure.census import Census, Questionnaire
from pyrofed.io.records import map_tensors, record
from pyrofed.study.protocol.invitation import Amendment, Terms


@dataclass(frozen=True)
class EarlierTerms:
    """Terms under which sums were asked for, and what all know of the changes since."""

    #: The amendment that replaced them.
    amendment: Amendment
    #: The sites that have left or joined, and those that have done both.
    moved: frozenset[str]
    rejoined: frozenset[str]
    #: Whether the other sites may have other rows by now.
    new_rows: bool

    def differing(self, changed: int) -> int:
        """The sites in a difference, if so many of those that stayed have other rows.

        One that has rejoined may have the same rows or others, so it hides none and may be shown.
        """
        return max(len(self.moved) + changed, bool(self.rejoined))


def earlier_terms(terms: Terms) -> list[EarlierTerms]:
    found = []
    for place, amendment in enumerate(terms.amendments):
        since = terms.amendments[place:]
        before, now = frozenset(amendment.sites), frozenset(terms.sites)
        rejoined = before & now & {name for later in since for name in later.rejoining}
        new_rows = any(later.new_rows for later in since)
        if amendment.had_sums:
            found.append(EarlierTerms(amendment, before ^ now, rejoined, new_rows))
    return found


@record("Change")
class Change:
    """Of a model's rows since some `EarlierTerms`."""

    #: The sites that sent a sum then.
    senders: Tensor
    #: The sites that have stayed, and whose rows differ by enough to hide another site.
    sites: Tensor
    #: The rows that have come or gone.
    rows: Tensor
    #: Of the rows that have come.
    added: Census


@record("CensusCounts")
class CensusCounts:
    cells: Census
    #: For each of the study's models, the rows that either it or this one has, but not both.
    apart: Tensor
    changes: tuple[Change, ...]


@record("CensusQuestions")
class CensusQuestions:
    cells: Questionnaire
    models: int
    changes: int

    @classmethod
    def of(cls, cells: Questionnaire, terms: Terms) -> CensusQuestions:
        return cls(cells, len(terms.models), len(earlier_terms(terms)))

    def form(self) -> CensusCounts:
        """An answer in which every count is zero."""
        zero = torch.zeros(())
        cells = self.cells.form()
        changes = (Change(zero, zero, zero, cells),) * self.changes
        form = CensusCounts(cells, torch.zeros(self.models), changes)
        return map_tensors(lambda t: torch.zeros(t.shape, dtype=torch.int64, device="cpu"), form)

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
    #: The sites that have left, joined, or done both.
    moved: frozenset[str]
    #: Whether the other sites may have other rows by now.
    new_rows: bool


def earlier_terms(terms: Terms) -> list[EarlierTerms]:
    found = []
    for place, amendment in enumerate(terms.amendments):
        since = terms.amendments[place:]
        rejoined = {name for later in since for name in later.rejoining} & set(terms.sites)
        moved = frozenset(set(amendment.sites) ^ set(terms.sites) | rejoined)
        if amendment.had_sums:
            found.append(EarlierTerms(amendment, moved, any(later.new_rows for later in since)))
    return found


@record("Change")
class Change:
    """Of a model's rows since some `EarlierTerms`."""

    #: The sites that sent a sum then.
    senders: Tensor
    #: The sites that have stayed, and whose rows differ.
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

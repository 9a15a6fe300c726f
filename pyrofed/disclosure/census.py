"""The census: counts of rows, from whose total it follows whether a sum rests on too few.

It looks for three things: a column or an outcome that has one value in nearly all rows, a shared
value on which few rows bear, and a relation in the design that few rows break.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.disclosure.directions import relation_counts, with_telling_rows
from pyrofed.disclosure.row_terms import RowTerms
from pyrofed.disclosure.variables import (
    columns_in,
    outcome_values,
    outcomes_in,
    usual_value,
    values_in_fit,
)
from pyrofed.io.records import map_tensors, record
from pyrofed.model.priors.prior import Prior
from pyrofed.model.validation.report import Report
from pyrofed.support.limits import MOST_CELL
from pyrofed.training.minibatch.minibatches import Batching

#: A site counts no further. It is the same everywhere, so that each site's own rule can bind.
ENOUGH = MOST_CELL
#: A site hints at a column's usual value only if this many of its rows have it.
USUAL_ROWS = 5
HINT_BITS = 16
#: The most shared values whose rows are counted, and whose relations are sought.
MOST_COUNTED, MOST_RELATED = 4096, 512
#: The rows' gradients are taken in stretches of about this many numbers.
STRETCH = 2**22


@record("Unusual")
class Unusual:
    """For each of some variables: how nearly it has one value in all rows."""

    #: Those that differ from their site's usual value.
    rows: Tensor
    #: The sites that give a hint, and those among them whose hint has each bit. The bits are of a
    #: hash of the usual value, and tell whether it is the same everywhere.
    sites: Tensor
    bits: Tensor

    @classmethod
    def among(cls, variables: Sequence[Tensor]) -> Unusual:
        table = torch.tensor([_unusual(v) for v in variables], dtype=torch.int64)
        table = table.view(-1, 2 + HINT_BITS)
        return cls(table[:, 0], table[:, 1], table[:, 2:])

    def is_rare(self, min_cell: int) -> Tensor:
        agree = ((self.bits == 0) | (self.bits == self.sites[:, None])).all(1)
        return agree & (self.sites > 0) & is_few(self.rows, min_cell)


def _unusual(values: Tensor) -> list[int]:
    if not len(values):
        return [0] * (2 + HINT_BITS)
    usual = usual_value(values.double(), ENOUGH)
    others = int((values.double() != usual).sum())
    if others >= ENOUGH or len(values) - others < USUAL_ROWS:
        return [min(others, ENOUGH), *[0] * (1 + HINT_BITS)]
    # In single precision, since sites' files may hold the same code with more or fewer digits.
    digest = hashlib.sha256(struct.pack("<d", float(usual.float()) + 0.0)).digest()
    return [others, 1, *(byte % 2 for byte in digest[:HINT_BITS])]


def is_few(counts: Tensor, min_cell: int) -> Tensor:
    """A cell with no rows shows nobody."""
    return (counts > 0) & (counts < min_cell)


@record("Census")
class Census:
    """One site's counts, or their total. All but the rows stop at `ENOUGH` for each site."""

    rows: Tensor
    #: For each column, over all rows, as `describe` sees it.
    present: Tensor
    missing: Tensor
    described: Unusual
    #: For each column and then each of `outcome_values`, over the rows that the fit uses.
    fitted: Unusual
    #: For each shared value, the rows that bear on it.
    bearing: Tensor
    #: The two tables of `relation_counts`, above their diagonals.
    breaking: Tensor
    relations: Tensor


@dataclass(frozen=True)
class RareCell:
    """Something that rests on too few rows. It is of a variable, or else of shared values."""

    #: A column's or an outcome's name.
    variable: str | None = None
    #: The place of one shared value, or of the two ends of a relation.
    places: tuple[int, ...] = ()


@record("Questionnaire")
class Questionnaire:
    """What is counted. It follows from the set-up reports, and is the same at every site."""

    columns: tuple[str, ...]
    #: As `outcomes_in` gives them.
    outcomes: dict[str, int]
    #: The shared values whose rows are counted: all, or none.
    dim: int

    @classmethod
    def of(cls, reports: Sequence[Report], prior: Prior) -> Questionnaire:
        columns = {name: None for report in reports for name in columns_in(report.forms)}
        outcomes: dict[str, int] = {}
        for forms in {repr(report.forms): report.forms for report in reports}.values():
            for name, classes in outcomes_in(prior, forms).items():
                outcomes[name] = max(classes, outcomes.get(name, 0))
        # Which rows reach a network's hidden unit changes with every step, and shows no trait.
        is_network = Batching(1, networks_only=True).applies_to(prior.shared, prior.program)
        is_counted = prior.shared.dim <= MOST_COUNTED and not is_network
        return cls(tuple(columns), outcomes, prior.shared.dim if is_counted else 0)

    @property
    def pairs(self) -> Tensor:
        dim = self.dim if self.dim <= MOST_RELATED else 0
        return torch.triu_indices(dim, dim, 1, device="cpu")

    def covers(self, other: Questionnaire) -> bool:
        has_outcomes = all(self.outcomes.get(name, -1) >= n for name, n in other.outcomes.items())
        return has_outcomes and set(other.columns) <= set(self.columns) and other.dim == self.dim

    def form(self) -> Census:
        """The shapes of an answer."""
        nothing = [torch.zeros(0)]
        columns = torch.zeros(len(self.columns))
        pairs = self.pairs[0]
        described, fitted = (Unusual.among(nothing * len(n)) for n in (columns, self._variables))
        bearing = torch.zeros(self.dim)
        return Census(torch.zeros(()), columns, columns, described, fitted, bearing, pairs, pairs)

    @property
    def _variables(self) -> list[str]:
        outcomes = [name for name, classes in self.outcomes.items() for _ in range(2 + classes)]
        return [*self.columns, *outcomes]

    def answer(self, terms: RowTerms) -> Census:
        """One site's counts."""
        own = columns_in(terms.report.forms)
        lacking = torch.zeros(0)
        whole = [own[name].of(terms) if name in own else lacking for name in self.columns]
        present = [values[~values.isnan()] for values in whole]
        counts = torch.tensor([len(values) for values in present], dtype=torch.int64)
        with torch.no_grad():
            taking_part = terms.taking_part()
            fitted = [
                values_in_fit(terms, own[name], taking_part, ENOUGH) if name in own else lacking
                for name in self.columns
            ]
            sites = terms.sites(terms.theta)
            for name, classes in self.outcomes.items():
                site = None if name in terms.priors else sites.get(name)
                fitted += outcome_values(site, classes, taking_part)
        census = Census(
            torch.tensor(terms.count),
            counts.clamp(max=ENOUGH),
            (terms.count - counts).clamp(max=ENOUGH),
            Unusual.among(present),
            Unusual.among(fitted),
            *self._design_counts(terms),
        )
        return map_tensors(Tensor.cpu, census)

    def _design_counts(self, terms: RowTerms) -> tuple[Tensor, Tensor, Tensor]:
        bearing = torch.zeros(self.dim, dtype=torch.int64)
        first, last = self.pairs
        kept = None
        for design in _designs(terms) if self.dim else ():
            bearing += (design != 0).sum(0)
            if len(first):
                kept = design if kept is None else with_telling_rows(kept, design, ENOUGH)
        if kept is None:
            return bearing.clamp(max=ENOUGH), first, last  # there are no pairs
        breaking, relations = relation_counts(kept, ENOUGH)
        return bearing.clamp(max=ENOUGH), breaking[first, last], relations[first, last]

    def rare_cells(self, total: Census, min_cell: int) -> list[RareCell]:
        total = map_tensors(Tensor.cpu, total)
        pairs = zip(self._variables, total.fitted.is_rare(min_cell), strict=True)
        variables = dict.fromkeys(name for name, is_rare in pairs if is_rare)
        singles = is_few(total.bearing, min_cell).nonzero().tolist()
        ends = self.pairs.T[(total.relations > 0) & is_few(total.breaking, min_cell)].tolist()
        return [*map(RareCell, variables), *(RareCell(places=tuple(p)) for p in singles + ends)]


def _designs(terms: RowTerms) -> Iterator[Tensor]:
    """The rows' gradients, a stretch at a time. One that overflows counts as none."""
    axes = torch.eye(len(terms.theta))
    stretches = torch.arange(terms.count).split(max(STRETCH // len(axes), 4 * ENOUGH))
    parts = [terms]
    if len(stretches) > 1:
        with suppress(Exception):  # a model whose rows are coupled may need them all
            terms.take(stretches[-1]).terms(terms.theta)
            parts = [terms.take(stretch) for stretch in stretches]
    for part in parts:
        design = part.slopes(axes)
        yield design.where(design.isfinite().all(1, keepdim=True), 0.0)

"""Each row's own term of the log likelihood, and its gradient in the shared values.

In a regression that gradient is the row of the design matrix times a residual. So it shows the
design that the model really uses, with its interactions, indices and masks.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions.transforms import Transform

from pyrofed.gaussians.noise import normals
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import gradient
from pyrofed.model.runs.handlers import Chooser, Message, Sites
from pyrofed.model.runs.program import Program, at, at_centre, free_values, near_centre, with_role
from pyrofed.model.runs.rows import Rows, rows_apart
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.terms import log_terms
from pyrofed.model.validation.made_up import rows_of
from pyrofed.model.validation.report import Report

#: The distances from the prior's centre to try. At a large one, raw predictors can saturate a link.
RADII = (1e-1, 1e-3, 1e-5, 1e-7, 1e-10)


@dataclass(frozen=True, eq=False)
class RowTerms:
    """One client's rows at one point. The point matters little: only the design is read off."""

    bound: Bound
    report: Report
    #: The terms that are really priors.
    priors: Collection[str]
    theta: Tensor

    @classmethod
    def of(cls, bound: Bound, report: Report, start: Tensor | None = None) -> RowTerms:
        """At the point where most rows have a slope. ``start`` is one with a finite density."""
        priors = {name for name, values in report.factors.items() if values is not None}
        best, most = None, -1
        for theta in _points(bound, report, start):
            candidate = cls(bound, report, priors, theta)
            with suppress(torch.linalg.LinAlgError):
                (slopes,) = candidate.slopes(normals((1, len(theta)), seed=0)).T
                count = int((slopes.nan_to_num(0.0, 0.0, 0.0) != 0).sum())
                if count > most:
                    best, most = candidate, count
                if count == len(slopes):
                    break
        return best or candidate

    @property
    def rows(self) -> Rows:
        return rows_of(self.bound, self.report.forms)

    @property
    def count(self) -> int:
        return self.rows.count(self.bound)

    def take(self, index: Tensor) -> RowTerms:
        return replace(self, bound=self.rows.take(self.bound, index))

    def given(self, key: str, value: Tensor) -> RowTerms:
        return replace(self, bound=self.bound.given({key: value}))

    def sites(self, theta: Tensor) -> Sites:
        """A run with each discrete site at one value."""
        return self._run(self.report.program.unsummed, theta)

    def _run(self, program: Program, theta: Tensor) -> Sites:
        with rows_apart():
            return program.run(self.bound, self._chooser(theta))

    def _chooser(self, theta: Tensor) -> Chooser:
        return at(self.report.shared.unpack(theta), _at_mean)

    def terms(self, theta: Tensor) -> dict[str, Tensor]:
        program = self.report.program
        sites = self._run(program, theta)
        terms = log_terms(with_role(sites, Role.OBSERVED, Role.SUMMED), program)
        return {name: term for name, term in terms.items() if name not in self.priors}

    def by_row(self, term: Tensor) -> Tensor | None:
        """The sum for each row, or None if no axis runs over the rows."""
        if self.count not in term.shape:
            return None
        return term.movedim(term.shape.index(self.count), 0).reshape(self.count, -1).sum(1)

    @torch.no_grad()
    def taking_part(self) -> Tensor:
        """(rows,): False where masks hide all of a row."""
        sizes = [self.by_row(term.abs()) for term in self.terms(self.theta).values()]
        known = [size for size in sizes if size is not None]
        if not known or len(known) < len(sizes):
            return torch.ones(self.count, dtype=torch.bool)
        return torch.stack(known).sum(0) != 0

    def slopes(self, directions: Tensor) -> Tensor:
        """(units, directions). A unit is a row, or an element of a term that has picked rows."""
        theta = self.theta.clone().requires_grad_()
        terms = self.terms(theta).values()
        has_sums = self.count > 1 and any(t.numel() == 1 and t.requires_grad for t in terms)
        if has_sums:
            # A model that adds up its own rows must be given them singly, if it can take them.
            with suppress(Exception):
                return self._one_at_a_time() @ directions.T
        try:
            return _forward(self._units(list(terms)), theta, directions)
        except RuntimeError:  # an operation without a second derivative
            return self._one_at_a_time() @ directions.T

    def _units(self, terms: list[Tensor]) -> Tensor:
        by_row = torch.zeros(self.count)
        others = []
        for term in terms:
            sums = self.by_row(term)
            if sums is None:
                others.append(term.flatten())
            else:
                by_row = by_row + sums
        return torch.cat([by_row, *others])

    def _one_at_a_time(self) -> Tensor:
        theta = self.theta.clone().requires_grad_()
        gradients = []
        for row in torch.arange(self.count).split(1):
            terms = self.take(row).terms(theta).values()
            gradients.append(gradient(sum((t.sum() for t in terms), torch.zeros(())), theta))
        return torch.stack(gradients)


def _forward(outputs: Tensor, theta: Tensor, directions: Tensor) -> Tensor:
    """The Jacobian times each direction, as the derivative of a gradient in its weights."""
    weights = torch.ones_like(outputs, requires_grad=True)
    pulled = gradient(outputs * weights, theta, again=True)
    return torch.stack([gradient(pulled @ way, weights, keep=True) for way in directions], 1)


def _points(bound: Bound, report: Report, start: Tensor | None) -> Iterator[Tensor]:
    for radius in RADII:
        sites = report.program.run(bound, near_centre(radius, seed=0), until=report.shared.shapes)
        yield report.shared.pack(free_values(sites, Role.SHARED))
    if start is not None:
        yield start


def _at_mean(msg: Message, role: Role, transform: Transform) -> Tensor:
    """A local site follows its mean, so that the shared values reach the rows through it."""
    typical = at_centre(msg, role, transform)
    if role is Role.LOCAL:
        with suppress(NotImplementedError, AttributeError, RuntimeError):
            free = transform.inv(msg["fn"].mean.double()).expand_as(typical)
            return free if free.isfinite().all() else typical
    return typical

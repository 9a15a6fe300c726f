"""The checks, batches and reports of clients with one model and the same kinds of argument."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import LIKELIHOOD
from pyrofed.model.runs.program import Program, Sites, with_role
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation import made_up
from pyrofed.model.validation.codes import check_codes
from pyrofed.model.validation.coupling import TESTED_ROWS, find_coupling, verify_rows
from pyrofed.model.validation.enumeration import check_enumeration
from pyrofed.model.validation.first_runs import matched_patterns
from pyrofed.model.validation.gradient_check import check_gradients
from pyrofed.model.validation.members import Member
from pyrofed.model.validation.packing import Packed, Packer
from pyrofed.model.validation.purity import check_repeatable
from pyrofed.model.validation.reference_choice import choose_reference
from pyrofed.model.validation.reference_runs import ReferencePoints, ReferenceRun
from pyrofed.model.validation.report import Report
from pyrofed.model.validation.reported_prior import ReportedPrior

#: A model with more sites than this is told that its loop makes it slow.
MANY_SITES = 100

#: Batches, and a report for each client by its index.
Prepared = tuple[list[Packed], dict[int, Report]]


@dataclass(frozen=True, eq=False)
class SimilarClients:
    #: By index, largest first.
    clients: dict[int, Bound]
    #: A run on the largest, at the prior's centre.
    sites: Sites
    rows: Rows
    points: ReferencePoints
    runs: dict[int, ReferenceRun]

    @classmethod
    def run(
        cls,
        clients: dict[int, Bound],
        program: Program,
        sites: Sites,
        rows: Rows,
        pooled: bool = False,
    ) -> SimilarClients:
        """Make each client's reference run, which checks its data."""
        reference = choose_reference(clients, program, sites, rows, pooled)
        return cls(clients, sites, rows, reference.points, reference.runs)

    def verified(self, coupled_rows: bool) -> SimilarClients:
        """Check the model's code and prior, and test the guess of which arguments hold rows."""
        points = self.points
        check_repeatable(points.program, points.first, points.at(0))
        check_enumeration(points.first, points.program, points.at(0))
        check_codes(self._bounds, points.program, points.for_any_rows[0])
        rows, coupling = verify_rows(self.rows, self._bounds, points.program, points.for_any_rows)
        verified = replace(self, rows=rows)
        # This comes first, because a prior taken from the data couples the rows too.
        for index, bound in self.clients.items():
            verified._prior.check(bound, self.runs[index])
        if coupling is not None and not coupled_rows:
            raise coupling
        return verified

    def check_every_row(self) -> None:
        """Refuse coupled rows, wherever they are. `verified` tests only a sample."""
        points = self.points
        if coupling := find_coupling(self.rows, self._bounds, points.program, points.for_any_rows):
            raise coupling

    @property
    def is_divisible(self) -> bool:
        """Whether every term belongs to one row."""
        if with_role(self.sites, Role.LOCAL):
            return False
        return with_role(self.sites, *LIKELIHOOD).keys() <= (self._padded_rows.axes or {}).keys()

    def prepared(self, slowdowns: str = "") -> Prepared:
        """``slowdowns`` follows the evaluator's name in the reports."""
        parts, evaluator = self._pack()
        steepness = math.inf if self.points.has_edges(self.sites) else None
        is_central = self.points.start.is_centre
        parts = [
            replace(part, batch=replace(part.batch, steepness=steepness, is_central=is_central))
            for part in parts
        ]
        return parts, self._reports(evaluator + slowdowns)

    @property
    def _bounds(self) -> list[Bound]:
        return list(self.clients.values())

    @cached_property
    def _prior(self) -> ReportedPrior:
        return ReportedPrior(self.points, self.rows, with_role(self.sites, Role.OBSERVED).keys())

    @cached_property
    def _padded_rows(self) -> Rows:
        """The rows, without their axes if padding could not be masked."""
        can_pad = self.rows.axes is not None and not self._prior.sums_over_rows()
        return self.rows if can_pad else replace(self.rows, axes=None)

    def _count(self, index: int) -> int:
        return self.runs[index].count_rows(self.clients[index], self.rows)

    def _pack(self) -> tuple[list[Packed], str]:
        points = self.points
        members = self._members()
        packer = Packer(
            points.program, points.shared, self._padded_rows, self.is_divisible, points.theta
        )
        parts, evaluator = packer.fastest(members)
        (sample,) = packer.pack([self._sample(members[0])], parts[0].batch.evaluator)
        joint = replace(sample.batch, roles=(*LIKELIHOOD, Role.SHARED))
        check_gradients(joint, points.theta, sample.start[0], points.radius)
        if len(with_role(self.sites, *LIKELIHOOD)) > MANY_SITES:
            evaluator += "; slow, as it has a site for each step of a loop"
        return parts, evaluator

    def _members(self) -> list[Member]:
        # A site's value begins with its batch axes, so it has its rows where its terms do.
        axes = {
            name: len(self.sites[name].unwrapped()[0].batch_shape) + axis
            for name, axis in (self.rows.axes or {}).items()
            if self.sites[name].role is Role.LOCAL
        }
        members = []
        for index, run in self.runs.items():
            work = max(run.work, self._count(index))
            members.append(Member(index, self.clients[index], run.local, axes, run.reference, work))
        return members

    def _sample(self, member: Member) -> Member:
        if not self.is_divisible or self.rows.count(member.bound) <= TESTED_ROWS:
            return member
        bound = self.rows.take(member.bound, torch.arange(TESTED_ROWS))
        return replace(member, bound=bound, work=TESTED_ROWS)

    def _reports(self, evaluator: str) -> dict[int, Report]:
        program = self.points.program
        matched = matched_patterns(program.local, self.sites)
        # Equal parts of reports are made one object, so that they take memory once.
        distinct: dict[Any, dict[str, Any]] = {}
        reports = {}
        for index, bound in self.clients.items():
            run = self.runs[index]
            forms = made_up.forms(bound, self.rows)
            factors = self._prior.factors(bound, run.observed)
            factors_key = tuple((name, id(values)) for name, values in factors.items())
            reports[index] = Report(
                rows=self._count(index),
                forms=distinct.setdefault(repr(forms), forms),
                dtype=None if bound.dtype is None else str(bound.dtype).removeprefix("torch."),
                program=program,
                shared=self.points.shared,
                prior=self._prior.fingerprinter.prior,
                factors=distinct.setdefault(factors_key, factors),
                own_model=bound.common is not None,
                matched=matched,
                integrates=bool(run.local),
                evaluator=evaluator,
            )
        return reports

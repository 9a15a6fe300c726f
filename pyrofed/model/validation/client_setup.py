"""Checking and packing the clients that have one model and the same kinds of argument.

Checks of the data run on every client. Checks of the model run on the largest few.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from pyrofed.errors import ModelError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import LIKELIHOOD
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, Sites, blamed_on, free_values, with_role
from pyrofed.model.runs.rows import Rows, guess_rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation import checks, made_up
from pyrofed.model.validation import first_runs as reading
from pyrofed.model.validation.codes import check_codes
from pyrofed.model.validation.common_start import StartFinder
from pyrofed.model.validation.coupling import TESTED_ROWS, find_coupling, verify_rows
from pyrofed.model.validation.enumeration import check_enumeration
from pyrofed.model.validation.gradient_check import check_gradients
from pyrofed.model.validation.packing import Member, Packed, Packer
from pyrofed.model.validation.pooling import can_pool, read_pooled
from pyrofed.model.validation.purity import check_repeatable
from pyrofed.model.validation.reference_runs import (
    RADII,
    Mismatch,
    ReferencePoints,
    ReferenceRun,
    Start,
)
from pyrofed.model.validation.report import Report
from pyrofed.model.validation.reported_prior import PublicPart

#: A model with more sites than this is told that its loop makes it slow.
MANY_SITES = 100


@dataclass(frozen=True, eq=False, kw_only=True)
class Checked(Packed):
    """A batch, with what a search for a start needs to know of its cohort."""

    #: The clients by index, neither padded nor cut.
    whole: Mapping[int, Bound]


Prepared = tuple[list[Packed], dict[int, Report]]


def prepare(clients: Mapping[int, Bound], program: Program, coupled_rows: bool) -> Prepared:
    """Checked batches and a report for each client, or the first reason to refuse."""
    clients = dict(sorted(clients.items(), key=lambda item: -_size(item[1])))
    first = next(iter(clients.values()))
    with blamed_on(first.owner):
        program, sites = reading.read(first, program)
        with _unless_misspelt(program, sites):
            reading.check_roles(sites, program, first.owner)
            rows = _rows(list(clients.values()), sites)
            if found := _prepare_pooled(clients, program, sites, rows):
                return found
            cohort = _probed(clients, program, sites, rows).verified(coupled_rows)
            if not coupled_rows:
                cohort.check_every_row()
        return cohort.prepared()


def _prepare_pooled(
    clients: dict[int, Bound], program: Program, sites: Sites, rows: Rows
) -> Prepared | None:
    if not can_pool(list(clients.values()), rows, sites):
        return None
    with suppress(Exception):
        cohort = _probed(clients, program, sites, rows, pooled=True).verified(coupled_rows=False)
        if cohort.is_divisible:
            parts, reports = cohort.prepared()
            # A model that cannot be batched may treat some clients in ways that a pool hides.
            if parts[0].batch.evaluator.over_clients:
                return parts, reports
    return None


def _size(bound: Bound) -> int:
    return sum(tensor.numel() for tensor in bound.tensors.values())


@contextmanager
def _unless_misspelt(program: Program, sites: Sites) -> Iterator[None]:
    """A site left shared by a slip in ``local`` fails other checks, which would mislead."""
    try:
        yield
    except ModelError:
        reading.check_spelling(program, sites)
        raise


def _rows(bounds: list[Bound], sites: Sites) -> Rows:
    rows = guess_rows(bounds, sites)
    if empty := [bound for bound in bounds if rows.count(bound) == 0]:
        raise checks.empty_error(empty[0])
    return rows


def _probed(
    clients: dict[int, Bound], program: Program, sites: Sites, rows: Rows, pooled: bool = False
) -> _Cohort:
    bounds = list(clients.values())
    shared = Layout.of(dict(sorted(free_values(sites, Role.SHARED).items())))

    def cohort(probe: ReferencePoints) -> _Cohort:
        if pooled:
            return _Cohort(clients, read_pooled(probe, clients, rows), sites, probe, rows)
        try:
            readings = {index: probe.checked_run(bound) for index, bound in clients.items()}
        except Mismatch:
            _verify(rows, bounds, probe)  # which knows better if the site follows the rows
            raise
        return _Cohort(clients, readings, sites, probe, rows)

    def around(start: Start) -> _Cohort:
        *wider, narrowest = (ReferencePoints(program, shared, bounds[0], r, start) for r in RADII)
        for probe in wider:
            with suppress(checks.BadPoint):
                near = cohort(probe)
                if not near.is_saturated and probe.is_calm(near.count(next(iter(clients)))):
                    return near
        return cohort(narrowest)

    finder = StartFinder(program, shared, tuple(with_role(sites, Role.LOCAL)))
    try:
        central = around(Start())
    except checks.BadPoint as fault:
        if pooled:
            raise
        return around(finder.after(fault, bounds))
    if central.is_saturated and (start := finder.sound_for(bounds)) is not None:
        return around(start)
    return central


def _verify(
    rows: Rows, bounds: list[Bound], probe: ReferencePoints
) -> tuple[Rows, ModelError | None]:
    return verify_rows(rows, bounds, probe.program, [probe.alike(0), probe.alike(1)])


@dataclass(frozen=True, eq=False)
class _Cohort:
    """Clients by index, largest first. ``sites`` is a run on the first."""

    clients: dict[int, Bound]
    readings: dict[int, ReferenceRun]
    sites: Sites
    probe: ReferencePoints
    rows: Rows

    @cached_property
    def public(self) -> PublicPart:
        return PublicPart(self.probe, self.rows, with_role(self.sites, Role.OBSERVED).keys())

    @property
    def is_saturated(self) -> bool:
        return any(reading.saturated for reading in self.readings.values())

    def count(self, index: int) -> int:
        """A client's rows or, if no argument is known to hold them, its observations."""
        if self.rows.arguments:
            return self.rows.count(self.clients[index])
        return max(1, sum(self.readings[index].observed.values()))

    def verified(self, coupled_rows: bool) -> _Cohort:
        check_repeatable(self.probe.program, self.probe.first, self.probe.at(0))
        check_enumeration(self.probe.first, self.probe.program, self.probe.at(0))
        check_codes(list(self.clients.values()), self.probe.program, self.probe.alike(0))
        rows, coupling = _verify(self.rows, list(self.clients.values()), self.probe)
        cohort = replace(self, rows=rows)
        # This comes first, because a prior taken from the data couples the rows too.
        for index, bound in self.clients.items():
            cohort.public.check_prior(bound, self.readings[index])
        if coupling is not None and not coupled_rows:
            raise coupling
        return cohort

    def check_every_row(self) -> None:
        points = [self.probe.alike(0), self.probe.alike(1)]
        bounds = list(self.clients.values())
        if coupling := find_coupling(self.rows, bounds, self.probe.program, points):
            raise coupling

    @cached_property
    def _padded_rows(self) -> Rows:
        paddable = self.rows.axes is not None and not self.public.hides_rows()
        return self.rows if paddable else replace(self.rows, axes=None)

    @property
    def is_divisible(self) -> bool:
        """Whether every term belongs to one row."""
        counted, axes = with_role(self.sites, *LIKELIHOOD), self._padded_rows.axes or {}
        return not with_role(self.sites, Role.LOCAL) and counted.keys() <= axes.keys()

    def prepared(self) -> Prepared:
        parts, evaluator = self._pack()
        steepness = math.inf if self.probe.has_edges(self.sites) else None
        checked: list[Packed] = []
        for part in parts:
            batch = replace(part.batch, steepness=steepness, is_central=self.probe.start.is_centre)
            checked.append(Checked(**vars(replace(part, batch=batch)), whole=self.clients))
        return checked, self._reports(evaluator)

    def _pack(self) -> tuple[list[Packed], str]:
        members, probe, divisible = self._members(), self.probe, self.is_divisible
        packer = Packer(probe.program, probe.shared, self._padded_rows, divisible, probe.theta)
        parts, note = packer.fastest(members)
        (one,) = packer.pack([self._sample(members[0], divisible)], parts[0].batch.evaluator)
        joint = replace(one.batch, roles=(*LIKELIHOOD, Role.SHARED))
        check_gradients(joint, probe.theta, one.start[0], probe.radius)
        if len(with_role(self.sites, *LIKELIHOOD)) > MANY_SITES:
            note += "; slow, as it has a site for each step of a loop"
        return parts, note

    def _members(self) -> list[Member]:
        # A site's batch axes lead its value, so its terms' axis of rows is its value's too.
        axes = {
            name: len(self.sites[name].unwrapped()[0].batch_shape) + axis
            for name, axis in (self.rows.axes or {}).items()
            if self.sites[name].role is Role.LOCAL
        }
        return [
            Member(i, self.clients[i], r.local, axes, r.reference, max(r.work, self.count(i)))
            for i, r in self.readings.items()
        ]

    def _sample(self, member: Member, divisible: bool) -> Member:
        if not divisible or self.rows.count(member.bound) <= TESTED_ROWS:
            return member
        bound = self.rows.take(member.bound, torch.arange(TESTED_ROWS))
        return replace(member, bound=bound, work=TESTED_ROWS)

    def _reports(self, evaluator: str) -> dict[int, Report]:
        program = self.probe.program
        matched = reading.matched(program.local, self.sites)
        seen: dict[Any, Any] = {}

        def once(part: dict[str, Any], key: Any) -> dict[str, Any]:
            """Equal parts of reports are one object, so that they take memory once."""
            return seen.setdefault(key, part)

        forms = {i: made_up.forms(bound, self.rows) for i, bound in self.clients.items()}
        factors = {
            i: self.public.factors(bound, self.readings[i].observed)
            for i, bound in self.clients.items()
        }
        return {
            index: Report(
                rows=self.count(index),
                forms=once(forms[index], repr(forms[index])),
                dtype=None if bound.dtype is None else str(bound.dtype).removeprefix("torch."),
                program=program,
                shared=self.probe.shared,
                prior=self.public.fingerprinter.prior,
                factors=once(factors[index], tuple((n, id(v)) for n, v in factors[index].items())),
                own_model=bound.common is not None,
                matched=matched,
                integrates=bool(self.readings[index].local),
                evaluator=evaluator,
            )
            for index, bound in self.clients.items()
        }

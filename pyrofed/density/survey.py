"""A client's preparation: read the model, check it on the data, and report what may be shared."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.density import checks, made_up
from pyrofed.density.batch import LIKELIHOOD, gradient
from pyrofed.density.data import Bound
from pyrofed.density.gradient_check import check_gradients, lost_gradient
from pyrofed.density.layout import Layout
from pyrofed.density.packing import Member, Packed, Packer
from pyrofed.density.program import (
    Program,
    Sites,
    at,
    blamed_on,
    free_values,
    near_centre,
    total,
    with_role,
)
from pyrofed.density.reading import read
from pyrofed.density.rows import TESTED_ROWS, Rows, guess_rows, verify_rows
from pyrofed.density.sites import Role
from pyrofed.density.terms import log_terms
from pyrofed.errors import ModelError
from pyrofed.records import record

#: Probe points lie this near the prior's centre: the first distance at which nothing overflows.
RADII = (1e-2, 1e-5, 1e-8)


@record
class Report:
    """A client's reply in the set-up exchange."""

    rows: int
    forms: dict[str, Any]
    #: "float32" or "float64", as the data came; None if it has no floats.
    dtype: str | None
    program: Program
    shared: Layout
    #: Shared site → its log prior and values at the probe points, on made-up arguments.
    prior: dict[str, Tensor]
    #: Observed site that may be a prior → its values there; None if the data changes it.
    factors: dict[str, Tensor | None]
    #: The entries of ``local`` that name a site of this client's model.
    matched: tuple[str, ...]
    #: Whether the likelihood involves a numerical integral.
    integrates: bool
    evaluator: str


@dataclass(frozen=True, eq=False)
class Survey:
    """Checked batches for some clients, and those clients' reports in order."""

    parts: list[Packed]
    reports: list[Report]
    shared: Layout


def survey(clients: Sequence[Bound], program: Program, coupled_rows: bool) -> Survey:
    cohorts: dict[Hashable, dict[int, Bound]] = defaultdict(dict)
    for index, bound in enumerate(clients):
        checks.check_not_empty(bound)
        cohorts[_kind(bound)][index] = bound
    parts, reports = [], {}
    for members in cohorts.values():
        cohort = Cohort(members, program, coupled_rows)
        parts += cohort.parts
        if odd := cohort.shared.shapes.items() ^ parts[0].batch.shared.shapes.items():
            raise mismatch(min(odd)[0], cohort.first.owner, parts[0].batch.members[0].owner)
        reports |= cohort.reports
    return Survey(parts, [reports[index] for index in range(len(clients))], parts[0].batch.shared)


def _kind(bound: Bound) -> Hashable:
    def kind(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return value.dtype, value.dim(), value.shape[1:]
        return (
            type(value)
            if isinstance(value, int)
            else value
            if isinstance(value, str)
            else id(value)
        )

    return id(bound.model), tuple(sorted((k, kind(v)) for k, v in bound.arguments.items()))


class Cohort:
    """Clients with one model and the same kinds of argument.

    Checks of the data run on every client. Checks of the model run on the largest few.
    """

    def __init__(self, clients: dict[int, Bound], program: Program, coupled_rows: bool) -> None:
        def size(index: int) -> int:
            return sum(tensor.numel() for tensor in clients[index].tensors.values())

        self.clients = {index: clients[index] for index in sorted(clients, key=size, reverse=True)}
        self.first, *_ = self.clients.values()
        self.coupled_rows = coupled_rows
        with blamed_on(self.first.owner):
            self.program, self.sites, self.matched = read(self.first, program)
            self.shared = Layout.of(dict(sorted(free_values(self.sites, Role.SHARED).items())))
            self.rows = guess_rows(list(self.clients.values()), self.sites)
            for self.radius in RADII:
                try:
                    members = self._probe()
                    break
                except checks.NotFinite:
                    if self.radius == RADII[-1]:
                        raise
            self._check_model()
            members = [self._with_row_axes(member) for member in members]
            self.parts, evaluator = self._pack(members)
            self.reports = self._reports(evaluator)

    def _probe(self) -> list[Member]:
        """Run plain Pyro once on every client, at one point."""
        self.points = [self._shared_point(seed) for seed in (0, 1)]
        self.priors: dict[int, dict[str, Tensor]] = {}
        self.observed: dict[int, list[str]] = {}
        members = [self._member(index, bound) for index, bound in self.clients.items()]
        if self.radius > RADII[-1]:
            self._require_calm(float(members[0].reference[0]))
        return members

    def _shared_point(self, seed: int) -> dict[str, Tensor]:
        point = near_centre(self.radius, seed)
        sites = self.program.unsummed.run(self.first, point, until=self.shared.shapes)
        return free_values(sites, Role.SHARED)

    def _require_calm(self, value: float) -> None:
        """Checks have no power where one exploding term swamps the rest."""
        sites = self.program.run(self.first, at(self.points[1], near_centre(self.radius, 0)))
        other = float(total(log_terms(with_role(sites, *LIKELIHOOD), self.program).values()))
        if not abs(value - other) <= self.rows.count(self.first) + 0.2 * min(
            abs(value), abs(other)
        ):
            raise checks.NotFinite("", self.first)

    def _member(self, index: int, bound: Bound) -> Member:
        if self.rows.count(bound) == 0:
            raise checks.empty_error(bound)
        theta = self.shared.pack(self.points[0]).requires_grad_()
        with blamed_on(bound.owner):
            sites = self._run_checked(bound, self.shared.unpack(theta))
            if self.program.nesting is not None:
                sites = self.program.run(bound, at(free_values(sites, Role.SHARED, Role.LOCAL)))
            terms = log_terms(with_role(sites, *LIKELIHOOD), self.program)
            value = total(terms.values())
            reference = torch.cat([value.detach()[None], gradient(value, theta, keep=True)])
        if not reference.isfinite().all():
            spoilt = (
                n
                for n, t in terms.items()
                if not (t.sum() + gradient(t, theta, keep=True)).isfinite().all()
            )
            raise checks.NotFinite(next(spoilt, next(iter(terms))), bound)
        local = {name: free.detach() for name, free in free_values(sites, Role.LOCAL).items()}
        work = sum(
            math.prod(site.message["fn"].batch_shape)
            for site in with_role(sites, *LIKELIHOOD).values()
        )
        return Member(index, bound, local, {}, reference, max(work, self.rows.count(bound)))

    def _run_checked(self, bound: Bound, shared: dict[str, Tensor]) -> Sites:
        elsewhere = near_centre(self.radius, 0)

        def choose(msg: dict[str, Any], role: Role, transform: Any) -> Tensor | None:
            if role is not Role.SHARED:
                return elsewhere(msg, role, transform)
            shape = transform.inverse_shape(msg["fn"].batch_shape + msg["fn"].event_shape)
            if self.shared.shapes.get(msg["name"]) != tuple(shape):
                self._check_rows()  # which knows better if the site follows the rows
                raise mismatch(msg["name"], bound.owner, self.first.owner)
            return shared[msg["name"]]

        try:
            sites = self.program.unsummed.run(bound, choose)
        except RuntimeError:
            self._blame_numpy(bound)
            raise
        if missing := [name for name in shared if name not in sites]:
            raise mismatch(missing[0], bound.owner, self.first.owner)
        checks.check_sites(sites, bound)
        self.priors[id(bound)] = made_up.site_values(sites, Role.SHARED)
        self.observed[id(bound)] = list(with_role(sites, Role.OBSERVED))
        return sites

    def _blame_numpy(self, bound: Bound) -> None:
        """Name the site, if the model fails only when that site tracks its gradient."""
        values = free_values(self._run_at(bound, self.points[0]), Role.SHARED, Role.LOCAL)
        for name, value in values.items():
            try:
                self._run_at(bound, values | {name: value.clone().requires_grad_()})
            except RuntimeError:
                raise lost_gradient(name, bound.owner) from None

    def _run_at(self, bound: Bound, values: dict[str, Tensor]) -> Sites:
        return self.program.unsummed.run(bound, at(values, near_centre(self.radius, 0)))

    def _check_rows(self) -> Rows:
        def alike(shared: dict[str, Tensor]) -> Any:
            given, fresh = at(shared), near_centre(self.radius, 0, alike=True)

            def choose(msg: dict[str, Any], role: Role, transform: Any) -> Tensor | None:
                free = fresh(msg, role, transform)
                fits = role is Role.SHARED and self.shared.shapes.get(msg["name"]) == free.shape  # type: ignore[union-attr]
                return given(msg, role, transform) if fits else free

            return choose

        points = [alike(point) for point in self.points]
        return verify_rows(
            self.rows, list(self.clients.values()), self.program, points, self.coupled_rows
        )

    def _check_model(self) -> None:
        checks.check_repeatable(
            self.program, self.first, at(self.points[0], near_centre(self.radius, 0))
        )
        guessed = self.rows
        try:
            self.rows = self._check_rows()
        except ModelError:
            self._check_prior(guessed)  # a prior taken from the data couples rows too
            raise
        self._check_prior(self.rows)

    def _check_prior(self, rows: Rows) -> None:
        """Require that each client's prior is what the model gives on made-up arguments."""
        self.stand_ins = made_up.stand_ins(self.first, made_up.forms(self.first, rows))
        point = at(self.points[0], near_centre(self.radius, 0))
        runs = [made_up.reaches(self.program, s, self.shared.shapes, point) for s in self.stand_ins]
        found = [made_up.site_values(sites, Role.SHARED) for sites in runs if sites is not None]
        if not found:
            raise ModelError(
                f"The model of {self.first.owner} does not reach its shared sites on made-up "
                "arguments, which is how the server evaluates the prior. Pass sizes and settings "
                "in `constants`, and sample the shared sites before working on the data."
            )
        self.stand_in = next(
            s for s, sites in zip(self.stand_ins, runs, strict=True) if sites is not None
        )
        own = [(self.first, other) for other in found[1:]]
        for bound, values in own + [(b, self.priors[id(b)]) for b in self.clients.values()]:
            for name in self.shared.shapes:
                if not made_up.agree(values.get(name), found[0].get(name)):
                    raise data_in_prior(name, bound.owner)

    def _with_row_axes(self, member: Member) -> Member:
        """A site's batch axes lead its value, so its terms' axis of rows is its value's too."""
        axes = {
            name: len(self.sites[name].unwrapped()[0].batch_shape) + axis
            for name, axis in (self.rows.axes or {}).items()
            if name in member.local
        }
        return replace(member, local_axes=axes)

    def _pack(self, members: list[Member]) -> tuple[list[Packed], str]:
        counted = with_role(self.sites, *LIKELIHOOD)
        divisible = not members[0].local and counted.keys() <= (self.rows.axes or {}).keys()
        theta = self.shared.pack(self.points[0])
        packer = Packer(self.program, self.shared, self.rows, divisible, theta)
        parts, note = packer.fastest(members)
        sample = members[0]
        if divisible and self.rows.count(sample.bound) > TESTED_ROWS:
            bound = self.rows.take(sample.bound, torch.arange(TESTED_ROWS))
            sample = replace(sample, bound=bound, work=TESTED_ROWS)
        (one,) = packer.pack([sample], parts[0].batch.evaluator)
        whole = replace(one.batch, roles=(*LIKELIHOOD, Role.SHARED))
        check_gradients(whole, theta, one.start[0], self.radius)
        if len(counted) > 100:
            note += "; slow, as it has a site for each step of a loop"
        return parts, note

    def _reports(self, evaluator: str) -> dict[int, Report]:
        points = made_up.probe_points(self.program, self.stand_in, self.shared.shapes)
        prior = made_up.profile(self.program, self.stand_in, points, Role.SHARED, 0)
        candidates = made_up.data_free_terms(self.program, self.stand_ins, points, self.rows)
        reports = {}
        for index, bound in self.clients.items():
            own = (
                made_up.profile(self.program, bound, points, Role.OBSERVED, 7) if candidates else {}
            )
            factors = {
                name: candidates[name]
                if made_up.agree(own.get(name), candidates.get(name))
                else None
                for name in self.observed[id(bound)]
                if name in candidates or name in self.sites
            }
            reports[index] = Report(
                rows=self.rows.count(bound),
                forms=made_up.forms(bound, self.rows),
                dtype=None if bound.dtype is None else str(bound.dtype).removeprefix("torch."),
                program=self.program,
                shared=self.shared,
                prior=prior,
                factors=factors,
                matched=self.matched,
                integrates=bool(with_role(self.sites, Role.LOCAL)),
                evaluator=evaluator,
            )
        return reports


def mismatch(name: str, owner: str, other: str) -> ModelError:
    return ModelError(
        f"Shared site {name!r} is missing or has another shape on {owner} than on {other}. If it "
        "is sized from the data, as by a count of categories, pass that size in `constants`. If "
        "each client has its own, name it in `local`."
    )


def data_in_prior(name: str, owner: str) -> ModelError:
    return ModelError(
        f"The prior of shared site {name!r} on {owner} depends on the client's data or on a local "
        "site, through its parameters, support or size. All clients need the same prior: pass "
        "such figures in `constants`, or name the site in `local`."
    )

"""One checked run of plain Pyro on a client's data, against which faster ways are tested."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions.transforms import Transform

from pyrofed.errors import ModelError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs import edges
from pyrofed.model.runs.batch import LIKELIHOOD, gradient
from pyrofed.model.runs.handlers import Chooser, Message, Sites
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import (
    Program,
    at,
    blamed_on,
    free_values,
    near_centre,
    total,
    with_role,
)
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.terms import log_terms
from pyrofed.model.validation import checks
from pyrofed.model.validation.fingerprint import site_values
from pyrofed.model.validation.gradient_check import lost_gradient
from pyrofed.model.validation.start import Offsets, count_saturated, moved

#: Distances of the reference points from the start. The first at which nothing overflows is used.
RADII = (1e-2, 1e-5, 1e-8)
#: This far from the prior's centre, a predictor without a link function is out of range.
FAR = 1e6
#: The points' log likelihoods may differ by one nat for each row, plus this share of their size.
SIMILAR_SHARE = 0.2


class Mismatch(ModelError):
    """Two parties disagree on which shared sites there are, or on their shapes."""


def mismatch(name: str, owner: str, other: str) -> Mismatch:
    return Mismatch(
        f"Shared site {name!r} is missing or has another shape on {owner} than on {other}. If it "
        "is sized from the data, as by a count of categories, pass that size in `constants`. If "
        "each client has its own, name it in `local`."
    )


def check_shapes(own: Layout, expected: Layout, owner: str, other: str) -> None:
    if odd := own.shapes.items() ^ expected.shapes.items():
        raise mismatch(min(odd)[0], owner, other)


@dataclass(frozen=True, eq=False)
class ReferenceRun:
    """What one client's run gave."""

    #: The log likelihood and its gradient in the shared sites.
    reference: Tensor
    #: Unconstrained values of the continuous local sites.
    local: dict[str, Tensor]
    #: Shared site → its log prior and values.
    prior: dict[str, Tensor]
    #: Observed site → its number of observations, of which a factor has none.
    observed: dict[str, int]
    #: Roughly the number of elements in the run.
    work: int
    #: Whether some outcome is so unlikely that its term has no gradient.
    saturated: bool

    def count_rows(self, bound: Bound, rows: Rows) -> int:
        """The client's rows or, if no argument is known to hold them, its observations."""
        return rows.count(bound) if rows.arguments else max(1, sum(self.observed.values()))


@dataclass(frozen=True, eq=False)
class Start:
    """How far from the prior's centre the checks are made. It reveals data, so it is not sent."""

    shared: Offsets = field(default_factory=dict)
    #: By the owner of the data.
    local: Mapping[str, Offsets] = field(default_factory=dict)

    @property
    def is_centre(self) -> bool:
        return not self.shared and not any(self.local.values())

    def offsets(self, bound: Bound) -> Offsets:
        return {**self.shared, **self.local.get(bound.owner, {})}


@dataclass(frozen=True, eq=False)
class ReferencePoints:
    """Two sets of latent values, ``radius`` from the start, under the prior of client ``first``."""

    program: Program
    shared: Layout
    first: Bound
    radius: float
    start: Start = field(default_factory=Start)

    @cached_property
    def points(self) -> list[dict[str, Tensor]]:
        runs = (
            self.program.unsummed.run(self.first, self._near(seed), until=self.shared.shapes)
            for seed in (0, 1)
        )
        return [free_values(sites, Role.SHARED) for sites in runs]

    @cached_property
    def theta(self) -> Tensor:
        return self.shared.pack(self.points[0])

    def at(self, point: int) -> Chooser:
        return at(self.points[point], self._near(0))

    @property
    def for_any_rows(self) -> list[Chooser]:
        """Both points, with one value for all rows' local sites, so that rows can be selected."""
        return [self._for_any_rows(0), self._for_any_rows(1)]

    def _for_any_rows(self, point: int) -> Chooser:
        values = self.points[point]
        fresh = near_centre(self.radius, point, alike=True)
        fresh = moved(fresh, self.start.local.get(self.first.owner, {}))

        def choose(msg: Message, role: Role, transform: Transform) -> Tensor | None:
            fits = role is Role.SHARED and self._fits(msg, transform)
            return values[msg["name"]] if fits else fresh(msg, role, transform)

        return choose

    def checked_run(self, bound: Bound) -> ReferenceRun:
        """Run the model at the first point, and refuse data that it would score wrongly."""
        theta = self.theta.clone().requires_grad_()
        with blamed_on(bound.owner):
            sites = self._checked_sites(bound, self.shared.unpack(theta))
            reference = self._reference(bound, sites, theta)
        sizes = {name: math.prod(site.message["fn"].batch_shape) for name, site in sites.items()}
        observed = {
            name: 0 if isinstance(site.message["fn"], dist.Unit) else sizes[name]
            for name, site in with_role(sites, Role.OBSERVED).items()
        }
        return ReferenceRun(
            reference,
            local={name: free.detach() for name, free in free_values(sites, Role.LOCAL).items()},
            prior=site_values(sites, Role.SHARED),
            observed=observed,
            work=sum(
                math.prod(site.unwrapped()[0].batch_shape)
                for site in with_role(sites, *LIKELIHOOD).values()
            ),
            saturated=any(map(count_saturated, sites.values())),
        )

    @torch.no_grad()
    def are_comparable(self, rows: int) -> bool:
        """Whether both points have a similar likelihood. One huge term would hide any fault."""
        one, other = (
            float(total(self._terms(self.program.run(self.first, self.at(point))).values()))
            for point in (0, 1)
        )
        return abs(one - other) <= rows + SIMILAR_SHARE * min(abs(one), abs(other))

    @torch.no_grad()
    def has_edges(self, sites: Sites) -> bool:
        """Whether a latent can move a support, or take a rate or a probability out of range."""

        def outcomes(run: Sites) -> list[Any]:
            return [site.unwrapped()[0] for site in with_role(run, Role.OBSERVED).values()]

        if any(map(edges.has_moving_support, outcomes(sites))):
            return True
        if all(edges.excess(fn) is None for fn in outcomes(sites)):
            return False
        for radius, seed in product((FAR, -FAR), range(2)):
            run = self.program.unsummed.run(self.first, near_centre(radius, seed), partial=True)
            excesses = (edges.excess(fn) for fn in outcomes(run))
            if any(beyond is not None and (beyond > 0).any() for beyond in excesses):
                return True
        return False

    def _near(self, seed: int, bound: Bound | None = None) -> Chooser:
        return moved(near_centre(self.radius, seed), self.start.offsets(bound or self.first))

    def _fits(self, msg: Message, transform: Transform) -> bool:
        shape = transform.inverse_shape(msg["fn"].batch_shape + msg["fn"].event_shape)
        return self.shared.shapes.get(msg["name"]) == tuple(shape)

    def _terms(self, sites: Sites) -> dict[str, Tensor]:
        return log_terms(with_role(sites, *LIKELIHOOD), self.program)

    def _checked_sites(self, bound: Bound, shared: dict[str, Tensor]) -> Sites:
        given = at(shared, self._near(0, bound))

        def choose(msg: Message, role: Role, transform: Transform) -> Tensor | None:
            if role is Role.SHARED and not self._fits(msg, transform):
                raise mismatch(msg["name"], bound.owner, self.first.owner)
            free = given(msg, role, transform)
            # With a gradient, the checks can tell whether a latent or the data sets a support.
            if role is Role.LOCAL and free is not None:
                return free.detach().requires_grad_().clone()
            return free

        try:
            sites = self.program.unsummed.run(bound, choose)
        except RuntimeError:
            self._blame_numpy(bound)
            raise
        if missing := [name for name in shared if name not in sites]:
            raise mismatch(missing[0], bound.owner, self.first.owner)
        checks.check_sites(sites, bound)
        return sites

    def _reference(self, bound: Bound, sites: Sites, theta: Tensor) -> Tensor:
        if self.program.nesting is not None:
            sites = self.program.run(bound, at(free_values(sites, Role.SHARED, Role.LOCAL)))
        terms = self._terms(sites)
        reference = _value_and_gradient(total(terms.values()), theta)
        if not reference.isfinite().all():
            for site in with_role(sites, Role.OBSERVED).values():
                checks.check_boundary(site, bound.owner)
            finite = {
                name: int(_value_and_gradient(term.sum(), theta).isfinite().sum())
                for name, term in terms.items()
            }
            raise checks.not_finite(min(finite, key=finite.__getitem__), bound)
        return reference

    def _blame_numpy(self, bound: Bound) -> None:
        """Name the site, if the model fails only when that site tracks its gradient."""
        program = self.program.unsummed
        values = free_values(program.run(bound, self.at(0)), Role.SHARED, Role.LOCAL)
        for name, value in values.items():
            tracked = values | {name: value.clone().requires_grad_()}
            try:
                program.run(bound, at(tracked, self._near(0)))
            except RuntimeError:
                raise lost_gradient(name, bound.owner) from None


def _value_and_gradient(value: Tensor, theta: Tensor) -> Tensor:
    return torch.cat([value.detach()[None], gradient(value, theta, keep=True)])

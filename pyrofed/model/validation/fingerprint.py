"""Fingerprints: the values of a model's data-free terms at a few fixed points.

The server and the clients compare them to make sure that they have the same prior. Saved results
hold them too, so the points must never change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions.transforms import Transform

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.handlers import Chooser, Message, Sites
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, at, free_values, near_centre, with_role
from pyrofed.model.runs.sites import Role

#: The distances from the prior's centre at which parties compare.
FINGERPRINT_RADII = (0.1, 1.0, 3.0)

#: Site → a vector that tells its distribution from others.
Fingerprint = dict[str, Tensor]


def site_values(sites: Sites, role: Role) -> Fingerprint:
    """For each site with this role that can be scored: its log density, and a latent's digest."""
    values = {}
    for name, site in with_role(sites, role).items():
        fn = site.message["fn"]
        if site.free is not None and site.value.shape != fn.batch_shape + fn.event_shape:
            continue  # broadcasting would hide that its size depends on the arguments
        with suppress(Exception), torch.no_grad():  # a made-up outcome may be invalid
            latent = [] if site.free is None else _digest(site.value.flatten())
            values[name] = torch.cat([site.log_density().sum()[None], *latent])
    return values


def _digest(value: Tensor) -> list[Tensor]:
    """Enough of a value to tell two supports apart, in a size that does not grow with it."""
    return [value[:1], value.abs().sum()[None]]


def agree(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether both exist, and are equal but for rounding."""
    if a is None or b is None or a.shape != b.shape:
        return False
    return a.equal(b) or torch.allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True)


@dataclass(frozen=True, eq=False)
class Fingerprinter:
    """Takes fingerprints at shared values on which all parties with the same prior agree."""

    program: Program
    points: list[dict[str, Tensor]]
    #: The shared sites' fingerprint at those values.
    prior: Fingerprint

    @classmethod
    def of(cls, program: Program, made_up: Bound, shared: Layout) -> Fingerprinter:
        program = program.unsummed

        def visit(radius: float) -> tuple[dict[str, Tensor], Fingerprint]:
            """Only these outlive the run, which holds copies of a network's weights."""
            sites = program.run(made_up, reproducible_point(radius), until=shared.shapes)
            point = free_values(sites, Role.SHARED)
            return {name: point[name] for name in shared.shapes}, site_values(sites, Role.SHARED)

        points, parts = zip(*map(visit, FINGERPRINT_RADII), strict=True)
        values = _joined(list(parts))
        return cls(program, list(points), {name: values[name] for name in shared.shapes})

    def observed(self, bound: Bound, seed: int) -> Fingerprint:
        """The observed sites that the model reaches. ``seed`` picks the local sites' values."""
        points = (at(point, near_centre(1.0, seed)) for point in self.points)
        runs = (self.program.run(bound, point, partial=True) for point in points)
        return _joined([site_values(sites, Role.OBSERVED) for sites in runs])

    def compared(self, variants: Sequence[Bound]) -> dict[str, Tensor | None]:
        """Each observed site that two variants reach → its fingerprint, or None if they differ."""
        by_site = defaultdict(list)
        for seed, bound in enumerate(variants):
            for name, values in self.observed(bound, seed).items():
                by_site[name].append(values)
        return {
            name: first if all(agree(first, other) for other in rest) else None
            for name, (first, *rest) in by_site.items()
            if rest
        }

    def data_free(self, variants: Sequence[Bound]) -> Fingerprint:
        """Observed sites and factors that depend on neither data nor local sites."""
        return {name: v for name, v in self.compared(variants).items() if v is not None}


def reproducible_point(radius: float) -> Chooser:
    """A chooser of points that depend on no random state."""
    near = near_centre(radius, 0)

    def choose(msg: Message, role: Role, transform: Transform) -> Tensor | None:
        free = near(msg, role, transform)
        # A parameter's centre is its initial value, which may be random.
        if free is not None and msg["type"] == "param":
            return torch.full_like(free, radius)
        return free

    return choose


def _joined(parts: list[Fingerprint]) -> Fingerprint:
    """One vector for each site that is in all the parts."""
    complete = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: torch.cat([part[name] for part in parts]) for name in complete}

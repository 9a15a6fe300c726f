"""Whether a model's likelihood may have several modes, judged on made-up rows.

It is taken to have one if each term of its loss is convex along random lines within each site, and
within all the unbounded shared sites together. The lines may be straight in a site's unconstrained
values, in its own values or in their logs. A *dispersion*, which moves variances and no mean, need
only have convex log variances. Whatever cannot be told counts as a reason to search.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor
from torch.distributions import MixtureSameFamily, constraints

from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.model.priors.prior import Prior
from pyrofed.model.priors.stand_in import StandIn, Terms
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import at, with_role
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.runs.supports import base_support, declared_support

#: How far lines reach in unconstrained values. Each is tried at the centre and at zero.
WIDTHS = (0.5, 2.0, 6.0, 30.0, 300.0, 3000.0)
#: Further out, a bounded site's values are lost to rounding.
BOUNDED_WIDTH = 6.0
POINTS = 7
#: Other sites lie about this far from their centres, where a zero could switch a site off.
OFFSET = 0.5
#: Relative to the values, a bend that is only rounding.
ROUNDING = 1e-6
#: Numbers lose their digits below e to minus this.
UNDERFLOW = 700.0
#: Losses in these ranges may come from probabilities that have been clamped or have underflowed.
UNRELIABLE = ((16.0, 40.0), (UNDERFLOW, 750.0))
#: Sites with these supports are dispersions, though they may leave variances alone.
COVARIANCES = (constraints.corr_cholesky, constraints.lower_cholesky, constraints.positive_definite)


def declares_mixture(prior: Prior) -> bool:
    """Whether the model sums out a discrete site, or has a mixture distribution."""
    families = (site.unwrapped()[0] for site in prior.sites.values())
    is_summed = prior.specification.program.nesting is not None
    return is_summed or any(isinstance(fn, MixtureSameFamily) for fn in families)


def may_have_several_modes(prior: Prior, exempt: Collection[str] = ()) -> bool:
    """The sites in ``exempt`` are taken to cause none."""
    if declares_mixture(prior):
        return True
    stand_in = StandIn.of(prior, OFFSET)
    if stand_in is None:
        return True
    sites = with_role(stand_in.sites, Role.SHARED, Role.LOCAL)
    tested = {n: s for n, s in sites.items() if n not in exempt and _support(s) not in COVARIANCES}
    lines = Lines(stand_in)
    traces = lines.traces({name: lines.within(site) for name, site in tested.items()})
    if traces is None:
        return True
    idle = [name for name in tested if not any(_moves(trace.losses) for trace in traces[name])]
    dispersions = [name for name in tested if any(map(_is_dispersion, traces[name]))]
    others = [name for name in tested if name not in (*idle, *dispersions)]
    if not all(any(_is_convex_in(sites[name], t) for t in traces[name]) for name in others):
        return True
    # An idle unbounded site has met a column of zeros. A bounded one may lie beyond a kink.
    stuck = [name for name in idle if not _is_unbounded(sites[name])]
    if stuck and _reaches_likelihood(stand_in, stuck):
        return True
    unbounded = [n for n in others if n in prior.shared.shapes and _is_unbounded(sites[n])]
    if len(unbounded) < 2:
        return False
    together = lines.traces({"": [lines.straight(unbounded, math.inf)]})
    return together is None or not _is_convex(_reliable(together[""][0].losses))


@dataclass(frozen=True)
class Lines:
    """A set of lines is a tensor (lines, points, all latent values)."""

    stand_in: StandIn

    def straight(self, names: Iterable[str], longest: float) -> Tensor:
        """In the unconstrained values of these sites."""
        latents = self.stand_in.latents
        layout = Layout.of(latents)
        moved = layout.pack({n: torch.full(v.shape, n in names) for n, v in latents.items()}).bool()
        widths = torch.tensor(WIDTHS).clamp(max=longest).repeat(2)[:, None, None]
        shape = (2, len(widths), 1, layout.dim)
        offsets, directions = normals(shape, derive_seed("lines", *names))
        centres = layout.pack(latents).repeat(len(widths), 1, 1)
        centres[len(WIDTHS) :, :, moved] = 0
        # Half of the lines only start at their centres, so as to see one side more closely.
        firsts = -(torch.arange(len(widths)) % 2).double()[:, None, None]
        shares = firsts + (1 - firsts) * torch.linspace(0, 1, POINTS)[:, None]
        steps = shares * widths * directions.clamp(-2, 2)
        return centres + OFFSET * offsets + moved * steps

    def within(self, site: ModelSite) -> list[Tensor]:
        """The sets of lines for one site: in its unconstrained values, its own, and their logs."""
        if _is_unbounded(site):
            return [self.straight([site.name], math.inf)]
        assert site.transform is not None
        free = self.straight([site.name], BOUNDED_WIDTH)
        layout = Layout.of(self.stand_in.latents)
        values = site.transform(layout.unpack(free)[site.name])
        first, last = values[:, :1], values[:, -1:]
        shares = torch.linspace(0, 1, POINTS).view(-1, *[1] * (values.dim() - 2))
        sets = [free]
        for line in (first.lerp(last, shares), first.log().lerp(last.log(), shares).exp()):
            parts = layout.unpack(free) | {site.name: site.transform.inv(line)}
            sets.append(torch.cat([p.reshape(*free.shape[:2], -1) for p in parts.values()], -1))
        return sets

    def traces(self, sets: dict[str, list[Tensor]]) -> dict[str, list[Terms]] | None:
        """The terms along each set, from one batched run. None if the model fails."""
        if not sets:
            return {}
        points = torch.stack([lines for some in sets.values() for lines in some])
        is_valid = points.isfinite().all(-1, keepdim=True)
        terms = self.stand_in.terms(points.where(is_valid, 0.0).flatten(0, 2))
        if terms is None:
            return None
        fields = [part.unflatten(0, points.shape[:3]) for part in vars(terms).values()]
        fields[:3] = (part.where(is_valid, math.nan) for part in fields[:3])
        each = (Terms(*map(itemgetter(place), fields)) for place in range(len(points)))
        return {name: [next(each) for _ in some] for name, some in sets.items()}


def _support(site: ModelSite) -> constraints.Constraint:
    return base_support(declared_support(site.message["fn"]))


def _is_unbounded(site: ModelSite) -> bool:
    return _support(site) is constraints.real


def _moves(values: Tensor) -> bool:
    """Whether any of these, (lines, points, terms), changes along a line by more than rounding."""
    return bool((values.diff(dim=1).abs() > ROUNDING * (1e-3 + values[:, 1:].abs())).any())


def _is_convex(values: Tensor) -> bool:
    """False too if nothing finite moves."""
    values = values.where(values.isfinite(), math.nan)
    before, middle, after = values[:, :-2], values[:, 1:-1], values[:, 2:]
    slack = ROUNDING * (1 + before.abs() + after.abs())
    return _moves(values) and not (before - 2 * middle + after < -slack).any()


def _reliable(losses: Tensor) -> Tensor:
    for low, high in UNRELIABLE:
        losses = losses.masked_fill((losses > low) & (losses < high), math.nan)
    return losses


def _is_convex_in(site: ModelSite, trace: Terms) -> bool:
    """The density of a local site is that site's prior, which may have any shape."""
    losses = _reliable(trace.losses)
    if site.role is Role.SHARED:
        return _is_convex(losses)
    losses = losses.where(trace.is_observed, math.nan)
    return not _moves(losses) or _is_convex(losses)


def _is_dispersion(trace: Terms) -> bool:
    logs = trace.log_variances
    return not _moves(trace.means) and _is_convex(logs.where(logs > -UNDERFLOW, math.nan))


def _reaches_likelihood(stand_in: StandIn, names: list[str]) -> bool:
    """Whether sites that the made-up rows leave idle could matter for other rows."""
    leaves = {
        name: value.clone().requires_grad_(name in names)
        for name, value in stand_in.latents.items()
    }
    sites = stand_in.prior.program.run(stand_in.bound, at(leaves))
    counted = with_role(stand_in.likelihood(sites), Role.OBSERVED, Role.LOCAL).values()
    return any(site.log_prob().requires_grad for site in counted)

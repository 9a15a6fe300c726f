"""From a model's Laplace priors and a method's penalties to one `Regulariser`."""

from __future__ import annotations

import math
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.errors import ModelError, SettingsError, require
from pyrofed.methods.fedcef.penalties import FAR, Penalties, pairs
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import near_centre
from pyrofed.model.runs.sites import ModelSite
from pyrofed.model.runs.supports import base_support
from pyrofed.solvers.regulariser import LowRank, Regulariser

#: Site → the loc of its Laplace prior, and the slope of minus its log density.
Laplace = dict[str, tuple[Tensor, Tensor]]
#: Each entry's terms, at the values that mean their absence.
_ABSENT = {"slope": 0, "loc": 0, "ridge": 0, "lower": -FAR, "upper": FAR, "radius": 0, "group": 0}


def laplace_priors(prior: Prior) -> Laplace:
    names = [name for name in prior.shared.shapes if prior.sites[name].is_laplace]
    priors = {name: _loc_and_slope(prior.sites[name]) for name in names}
    for seed in range(2 if names else 0):
        with torch.no_grad():
            moved = prior.program.run(prior.made_up, near_centre(0.3, seed), partial=True)
        for name in priors.keys() & moved.keys():
            if not all(map(torch.equal, priors[name], _loc_and_slope(moved[name]))):
                raise ModelError(
                    f"The Laplace prior of site {name!r} depends on another latent site or "
                    "parameter, and soft-thresholding needs a fixed loc and scale. Fix them, or "
                    "sample a Laplace(0, 1) site and shift and scale it in the model. Or use "
                    "BayesADMM: the mode of such a hierarchy often lies at a scale of zero."
                )
    return priors


def _loc_and_slope(site: ModelSite) -> tuple[Tensor, Tensor]:
    fn, _, mask = site.unwrapped()
    loc, slope = (t.detach().double() for t in (fn.loc, site.scale() * mask / fn.scale.double()))
    return _compact(loc.expand(site.value.shape)), _compact(slope.expand(site.value.shape))


def _compact(values: Tensor) -> Tensor:
    flat = values.reshape(1, -1)
    return flat[:, :1].clone() if (flat == flat[:, :1]).all() else flat


def check_penalised_sites(prior: Prior, penalties: Penalties | None) -> None:
    for pattern, _ in pairs(penalties):
        names = _matching(prior.shared, pattern)
        require(
            bool(names),
            f"`penalties` names {pattern!r}, but the shared sites are {list(prior.shared.shapes)}.",
        )
        for name in names:
            require(
                base_support(prior.sites[name].message["fn"].support) is constraints.real,
                f"Site {name!r} is constrained, so it cannot take a penalty. Give it a prior on "
                "all real numbers, and bound it with Box.",
            )


def _matching(layout: Layout, pattern: str) -> list[str]:
    return [name for name in layout.shapes if name == pattern or fnmatchcase(name, pattern)]


def build_regulariser(layout: Layout, laplace: Laplace, penalties: Penalties | None) -> Regulariser:
    flat = {key: torch.full((layout.dim,), float(value)) for key, value in _ABSENT.items()}
    views = {key: layout.unpack(values) for key, values in flat.items()}
    low_rank = []
    start = 0
    for name, shape in layout.shapes.items():
        site: dict[str, Any] = {key: view[name] for key, view in views.items()}
        if name in laplace:
            for key, values in zip(("loc", "slope"), laplace[name], strict=True):
                site[key].view(-1).copy_(values[0])
        for pattern, penalty in pairs(penalties):
            try:
                if name in _matching(layout, pattern):
                    _add(site, penalty.terms(shape), int(flat["group"].max()))
            except SettingsError as error:
                kind = type(penalty).__name__
                raise SettingsError(f"{kind} does not suit site {name!r}: {error}.") from None
        if "nuclear" in site:
            low_rank.append(LowRank(start, (shape[0], math.prod(shape[1:])), site["nuclear"]))
        start += math.prod(shape)
    used = {key: _compact(values) for key, values in flat.items() if (values != _ABSENT[key]).any()}
    if used.keys() & {"lower", "upper"}:
        used |= {key: _compact(flat[key]) for key in ("lower", "upper")}
    if used.pop("group", None) is not None and "radius" in used:
        used["group"] = flat["group"].long()[None]
    return Regulariser(**used, groups=int(flat["group"].max()), low_rank=tuple(low_rank))


def holding(regulariser: Regulariser, entry: int, value: float, dim: int) -> Regulariser:
    """With bounds that keep one entry at a value."""
    lower, upper = (
        (torch.tensor(far) if bound is None else bound).expand(1, dim).clone()
        for bound, far in ((regulariser.lower, -FAR), (regulariser.upper, FAR))
    )
    lower[0, entry] = upper[0, entry] = value
    return replace(regulariser, lower=lower, upper=upper)


def _add(site: dict[str, Any], terms: dict[str, Any], groups: int) -> None:
    """Add in place, and refuse a sum whose proximal map is not that of its parts in turn."""
    clash = "its sum with the site's Laplace prior or other penalties has no known proximal map"
    if "slope" in terms:
        require(not (site["loc"] * terms["slope"]).any(), clash)
    if "group" in terms:
        require(not (site["group"] * terms["group"]).any(), clash)
        terms["group"] = torch.where(terms["group"] > 0, terms["group"] + groups, 0)
    for key, values in terms.items():
        if key in ("lower", "upper"):
            site[key].clamp_(**{"min" if key == "lower" else "max": values})
        else:
            site[key] = site.get(key, 0.0) + values if key == "nuclear" else site[key].add_(values)
    require(bool((site["lower"] <= site["upper"]).all()), "a lower bound lies above an upper one")
    grouped = site["group"] > 0
    boxed = (site["lower"] > -FAR) | (site["upper"] < FAR)
    uneven = site["ridge"] != site["ridge"].flatten()[:1].squeeze()
    require(not (grouped & (boxed | uneven.any() | (site["loc"] != 0))).any(), clash)
    if "nuclear" in site:
        require(not (grouped | boxed | uneven | (site["slope"] > 0)).any(), clash)

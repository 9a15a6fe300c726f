"""A run's log density as independent terms, with discrete sites summed out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.runs.program import Program, Sites
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing
from pyrofed.support import internals


@dataclass(frozen=True)
class Padding:
    """Which rows are real, and the axis (from the right) along which each site has its rows."""

    real: Tensor
    axes: Mapping[str, int]

    def hide(self, site: ModelSite, terms: Tensor) -> Tensor:
        if site.name not in self.axes:
            return terms
        real = with_trailing(self.real, -1 - self.axes[site.name])
        return torch.where(real, terms, site.masked_value())


@dataclass(frozen=True, eq=False)
class _Factor:
    """``terms`` has an axis for each of ``variables``, and then one for each level of nesting."""

    name: str
    terms: Tensor
    variables: tuple[int, ...]
    plates: Mapping[str, int]
    scale: Tensor | float


def log_terms(
    sites: Sites,
    program: Program,
    padding: Padding | None = None,
    tilts: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Tensors that sum to the sites' log density, each named after a site that it came from.

    ``tilts`` adds log weights, (values, *plates), to summed sites. The gradient with respect
    to one is that site's posterior, and an infinite one fixes its value.
    """
    nesting = program.nesting

    def jacobian(site: ModelSite) -> bool:
        # A local site is integrated out, for a point estimate too.
        return not program.point or site.role is Role.LOCAL

    hide = padding.hide if padding else lambda _, terms: terms
    if nesting is None:
        return {name: hide(site, site.log_density(jacobian(site))) for name, site in sites.items()}
    factors = [
        _factor(site, hide(site, _unscaled(site, jacobian(site))), nesting)
        for site in sites.values()
    ]
    summed = [site for site in sites.values() if site.role is Role.SUMMED]
    for site in summed:
        if tilts and site.name in tilts:
            variables = (_variable(site),)
            scale = site.message["scale"]
            factors.append(_Factor(site.name, tilts[site.name], variables, site.plates, scale))
    return {factor.name: factor.terms * factor.scale for factor in _sum_out_all(factors, summed)}


def _unscaled(site: ModelSite, jacobian: bool) -> Tensor:
    terms = site.log_prob()
    if site.free is None or not jacobian:
        return terms
    dims = site.value.dim() - len(site.unwrapped()[0].event_shape)
    return terms + site.log_jacobian(dims) / site.scale()


def _variable(site: ModelSite) -> int:
    variable = internals.own_variable(site.message)
    assert variable is not None
    return variable


def _factor(site: ModelSite, terms: Tensor, nesting: int) -> _Factor:
    if freed := site.unwrapped()[1]:
        terms = terms.flatten(-freed).sum(-1)
    terms = terms[(None,) * max(0, nesting - terms.dim())]
    dims = [dim for dim in range(-terms.dim(), -nesting) if terms.shape[dim] > 1]
    known = internals.enumerated_variables(site.message)
    if any(dim not in known for dim in dims):
        raise ModelError(
            f"Site {site.name!r} on {site.message['owner']} gains a batch dimension under "
            "enumeration that no discrete site explains. Index with `pyro.ops.indexing.Vindex`, "
            "and count dimensions from the right."
        )
    shape = [terms.shape[dim] for dim in (*dims, *range(-nesting, 0))]
    variables = tuple(known[dim] for dim in dims)
    return _Factor(site.name, terms.reshape(shape), variables, site.plates, site.message["scale"])


def _sum_out_all(factors: list[_Factor], summed: list[ModelSite]) -> list[_Factor]:
    """Sum out the discrete sites by variable elimination, innermost plates first.

    Within a plate it follows the model's order, which for a Markov chain is the forward algorithm.
    """
    order = {_variable(site): site for site in sorted(summed, key=lambda site: -len(site.plates))}
    rank = {variable: position for position, variable in enumerate(order)}
    # A factor goes in the bucket of its first variable. The last bucket is for those with none.
    buckets: list[list[_Factor]] = [[] for _ in range(len(order) + 1)]

    def place(factor: _Factor) -> None:
        buckets[min((rank[v] for v in factor.variables), default=-1)].append(factor)

    for factor in factors:
        place(factor)
    for site, touched in zip(order.values(), buckets, strict=False):
        if touched:
            place(_sum_out(site, touched, order))
    return buckets[-1]


def _sum_out(site: ModelSite, touched: list[_Factor], summed: Mapping[int, ModelSite]) -> _Factor:
    variables = tuple(dict.fromkeys([_variable(site), *(v for f in touched for v in f.variables)]))
    plates = site.plates
    scale = site.message["scale"]
    if any(not summed[v].plates.keys() <= plates.keys() for v in variables) or any(
        not plates.keys() <= factor.plates.keys() for factor in touched
    ):
        raise ModelError(
            f"Discrete site {site.name!r} on {site.message['owner']} is used outside its plate, or "
            "together with one from an unrelated plate, so it cannot be summed out."
        )
    nesting = touched[0].terms.dim() - len(touched[0].variables)
    outside = [dim for dim in range(-nesting, 0) if dim not in plates.values()]
    joint = reduce(torch.add, (_aligned(_relative(f, scale), variables, outside) for f in touched))
    return _Factor(site.name, joint.logsumexp(0), variables[1:], plates, scale)


def _relative(factor: _Factor, scale: Tensor | float) -> _Factor:
    """A scale that the discrete site shares applies after the sum; the rest applies before."""
    ratio = factor.scale / (scale + (scale == 0))
    if isinstance(ratio, Tensor) or ratio != 1:
        return replace(factor, terms=factor.terms * ratio)
    return factor


def _aligned(factor: _Factor, variables: tuple[int, ...], outside: list[int]) -> Tensor:
    terms = factor.terms.sum(outside, keepdim=True) if outside else factor.terms
    absent = [v for v in variables if v not in factor.variables]
    order = [*absent, *factor.variables]
    terms = terms[(None,) * len(absent)]
    return terms.permute(*map(order.index, variables), *range(len(order), terms.dim()))

"""Checks of one run of a model on one client's data. No message quotes the data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import MixtureSameFamily, constraints

from pyrofed.errors import DataError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import Sites
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing
from pyrofed.model.runs.supports import base_support, declared_support, moving_bounds


def check_not_empty(bound: Bound) -> None:
    tensors = [tensor for tensor in bound.tensors.values() if tensor.dim()]
    if tensors and not any(len(tensor) for tensor in tensors):
        raise empty_error(bound)


def empty_error(bound: Bound) -> DataError:
    return DataError(f"The data of {bound.owner} has no rows. Leave that client out.")


def check_sites(sites: Sites, bound: Bound) -> None:
    """Refuse what Pyro would score without complaint, but wrongly."""
    for site in sites.values():
        if site.role is Role.OBSERVED:
            _check_broadcast(site, bound)
            _check_support(site, bound.owner)
        if site.role is not Role.DERIVED:
            _check_weights(site, bound.owner)
            check_parameters(site, bound)


def _check_broadcast(site: ModelSite, bound: Bound) -> None:
    """Refuse an outcome that broadcasting repeats, except along a plate that it lacks."""
    fn, freed, _ = site.unwrapped()
    value = _batch_shape(site)
    batch = tuple(fn.batch_shape)
    plates = {dim - freed for dim in site.plates.values()}
    repeated = _stretched(value, batch)
    spare = {dim for dim in plates if dim < -len(value)}
    clash = any(1 != v != b != 1 for v, b in zip(value[::-1], batch[::-1], strict=False))
    if clash or (math.prod(value) > 1 and not spare.issuperset(repeated)):
        raise _misaligned(site, bound.owner, f"a value of shape {value}", batch)
    if not spare.issuperset(repeated) and _is_lone_row(site.value, bound):
        raise DataError(
            f"Site {site.name!r} on {bound.owner} has one outcome and a distribution of shape "
            f"{batch}, so that outcome would count {math.prod(batch)} times. If the model has a "
            "size that was fixed for the pooled data, take it from an argument: `len(y)`."
        )


def _is_lone_row(value: Tensor, bound: Bound) -> bool:
    """Whether a single value is data, and not the constant of a penalty, as in ``obs=0.0``."""
    return any(
        value.untyped_storage() is tensor.untyped_storage()
        or (value.shape[:1] == tensor.shape[:1] == (1,) and bool(value.any()))
        for tensor in bound.tensors.values()
    )


def _check_weights(site: ModelSite, owner: str) -> None:
    fn, _, mask = site.unwrapped()
    scale = site.scale()
    for kind, weights in (("mask", mask), ("scale", scale)):
        if isinstance(weights, Tensor) and site.role is Role.OBSERVED:
            scored = (_batch_shape(site), fn.batch_shape)
            if set.intersection(*(_stretched(shape, weights.shape) for shape in scored)):
                what = f"a {kind} of shape {tuple(weights.shape)}"
                raise _misaligned(site, owner, what, tuple(fn.batch_shape))
    if _violated(scale >= 0, mask) if isinstance(scale, Tensor) else not scale >= 0:
        raise DataError(f"Site {site.name!r} on {owner} has a scale that is negative or NaN.")


def _batch_shape(site: ModelSite) -> tuple[int, ...]:
    return tuple(site.value.shape[: site.value.dim() - len(site.unwrapped()[0].event_shape)])


def _stretched(shape: Sequence[int], other: Sequence[int]) -> set[int]:
    """The axes, from the right, along which broadcasting with ``other`` repeats ``shape``."""
    longer = (axis for axis in range(-len(other), 0) if other[axis] > 1)
    return {axis for axis in longer if axis < -len(shape) or shape[axis] == 1}


class Misaligned(DataError):
    """Two of a site's arrays have their rows on different axes."""


def _misaligned(site: ModelSite, owner: str, what: str, batch: tuple[int, ...]) -> Misaligned:
    return Misaligned(
        f"Site {site.name!r} on {owner} has {what} and a distribution of shape {batch}, so the "
        "rows do not line up. If one of them is a column, (N, 1), use `.squeeze(-1)`. If a size "
        "was fixed for the pooled data, take it from an argument: `len(y)`."
    )


def _violated(holds: Tensor, mask: Tensor | bool) -> bool:
    """Whether a condition fails for some element that the mask does not hide."""
    if holds.all():
        return False
    try:
        return bool((~holds & mask).any())
    except RuntimeError:  # a component's parameter, which the mask does not line up with
        return True


def _check_support(site: ModelSite, owner: str) -> None:
    fn, _, mask = site.unwrapped()
    support = declared_support(fn)
    value = site.value.double()
    if isinstance(fn, dist.Unit | dist.NanMaskedNormal | dist.NanMaskedMultivariateNormal):
        return
    if not _violated((support or constraints.real).check(value), mask):
        return
    if _violated(~value.isnan(), with_trailing(mask, len(fn.event_shape))):
        raise DataError(
            f"Site {site.name!r} on {owner} observes NaN. Drop those rows, or hide them with "
            "`pyro.poutine.mask(mask=~y.isnan())`."
        )
    outside = (
        f"Site {site.name!r} on {owner} observes a value outside the support of "
        f"{type(fn).__name__} ({type(base_support(support)).__name__.strip('_')}). "
    )
    if any(tensor.requires_grad for tensor in (value, *moving_bounds(support))):
        raise BadPoint(
            outside + "A latent site sets that support, and none of its values that were tried "
            "puts every observation inside. Check the outcome, and that site's prior."
        )
    if _violated(~_on_boundary(site), with_trailing(mask, len(fn.event_shape))):
        raise _boundary_error(site, owner)
    if isinstance(fn, dist.Binomial | dist.BetaBinomial) and _violated(
        value <= fn.total_count, mask
    ):
        raise DataError(outside + "A count is above its total: check both columns.")
    if isinstance(fn, dist.Multinomial | dist.DirichletMultinomial) and _violated(
        value.sum(-1) <= fn.total_count, mask
    ):
        raise DataError(outside + "A row's counts sum to more than `total_count`: set that.")
    raise DataError(outside + "Check how the outcome is coded.")


def _on_boundary(site: ModelSite) -> Tensor:
    """Which values lie on a fixed end of a continuous support."""
    support = base_support(declared_support(site.unwrapped()[0]))
    value = site.value
    ends = [getattr(support, end, None) for end in ("lower_bound", "upper_bound")]
    on_end = (value == 0) & (support is constraints.simplex)
    for end in ends:
        if isinstance(end, int | float) and not support.is_discrete:
            on_end = on_end | (value == end)
    return on_end


def _boundary_error(site: ModelSite, owner: str) -> DataError:
    return DataError(
        f"Site {site.name!r} on {owner} observes an outcome on the very edge of the support of "
        f"{type(site.unwrapped()[0]).__name__}, such as exactly zero or a proportion of one, where "
        "that family has no finite density. If such outcomes are rounded, treat them as censored "
        "or move them inside. If they are real, give them a probability of their own."
    )


def check_boundary(site: ModelSite, owner: str) -> None:
    """Blame the outcomes on a support's edge, if theirs are the only terms that are not finite."""
    edge = _on_boundary(site)
    finite = site.log_prob().isfinite()
    if event_dims := len(site.unwrapped()[0].event_shape):
        edge = edge.flatten(-event_dims).any(-1)
    if not finite.all() and (finite | edge).all():
        raise _boundary_error(site, owner)


def _components(fn: Any) -> Iterator[Any]:
    """A distribution, and those that it is built from."""
    yield fn
    if "base_dist" in vars(fn):
        yield from _components(fn.base_dist)
    if isinstance(fn, MixtureSameFamily):
        yield from _components(fn.component_distribution)
        yield from _components(fn.mixture_distribution)


def _parameters(outer: Any) -> Iterator[tuple[Any, str, Tensor, Any]]:
    """(distribution, name, value, constraint) for each parameter that the model gave."""
    for fn in _components(outer):
        with suppress(NotImplementedError):
            for name, constraint in fn.arg_constraints.items():
                value = vars(fn).get(name)
                if isinstance(value, Tensor) and not constraints.is_dependent(constraint):
                    yield fn, name, value, constraint


def count_invalid(site: ModelSite) -> int:
    """The elements of a site's parameters that break their constraints."""
    outer, _, mask = site.unwrapped()
    checked = (constraint.check(value) for _, _, value, constraint in _parameters(outer))
    return sum(int((~holds).sum()) for holds in checked if _violated(holds, mask))


def check_parameters(site: ModelSite, bound: Bound) -> None:
    outer, _, mask = site.unwrapped()
    for fn, name, value, constraint in _parameters(outer):
        if _violated(constraint.check(value), mask):
            if not value.isfinite().all():
                raise not_finite(site.name, bound)
            # A bound that is a tensor may be data.
            rule = "" if moving_bounds(constraint) else f": it must satisfy {constraint}"
            raise InvalidParameter(
                f"Site {site.name!r} on {bound.owner} gives {type(fn).__name__} an invalid "
                f"`{name}`{rule}."
            )


class BadPoint(DataError):
    """A fault that may lie with the latent values tried, such as an overflow."""


class InvalidParameter(BadPoint):
    """A distribution's parameter breaks its constraint."""


def not_finite(site: str, bound: Bound) -> BadPoint:
    spoilt = [key for key, tensor in bound.tensors.items() if not tensor.isfinite().all()]
    cause = (
        f"There is NaN or infinity in {' and '.join(map(repr, spoilt))}. Impute or drop those "
        "rows: a mask hides a missing outcome, but not a missing covariate."
        if spoilt
        else "Look for an outcome that the model makes impossible, as an event without exposure, "
        "and for a log of zero or a division by zero in the model."
    )
    return BadPoint(
        f"The log density of site {site!r}, or its gradient, is not finite on {bound.owner}. "
        + cause
    )

"""Supports: the maps onto them from unconstrained values, and typical values inside them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import biject_to, constraints, transforms


def declared_support(fn: Any) -> Any:
    """None for a distribution that declares none, as a user's own likelihood often does."""
    if isinstance(fn, torch.distributions.Multinomial):
        # Its own support allows one total for all rows, but its density works for any totals.
        return constraints.independent(constraints.nonnegative_integer, 1)
    try:
        support = fn.support
    except NotImplementedError:
        return None
    return None if constraints.is_dependent(support) else support


def is_discrete(fn: Any) -> bool:
    return getattr(declared_support(fn), "is_discrete", False)


def is_enumerable(fn: Any) -> bool:
    """Pyro claims that it can enumerate a distribution under `to_event`, but it cannot."""
    return fn.has_enumerate_support and not isinstance(fn, torch.distributions.Independent)


def trials(fn: Any) -> Tensor | None:
    """The totals of an enumerable family of counts, whose values may be too many to list."""
    while isinstance(fn, dist.MaskedDistribution | ExpandedDistribution):
        fn = fn.base_dist
    return getattr(fn, "total_count", None)


def from_last(fn: Any, places: int) -> Tensor:
    """The value of an enumerable distribution that lies so many places before its last."""
    most = trials(fn)
    if most is not None:
        return (most - places % (most + 1)).expand(fn.batch_shape)
    if declared_support(fn) is constraints.one_hot:
        (size,) = fn.event_shape
        value = torch.arange(size) == size - 1 - places % size
        return value.to(torch.get_default_dtype()).expand(*fn.batch_shape, size)
    values = fn.enumerate_support(expand=True)
    return values[-1 - places % len(values)]


def moving_bounds(support: Any) -> list[Tensor]:
    """The ends of a support that are parameters, as in `Uniform` and `Pareto`."""
    ends = (getattr(base_support(support), end, None) for end in ("lower_bound", "upper_bound"))
    return [end for end in ends if isinstance(end, Tensor)]


def base_support(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def bijection(support: Any) -> transforms.Transform:
    """The map from unconstrained values onto a support. Raises `NotImplementedError` if none."""
    base = base_support(support)
    if base in (constraints.lower_cholesky, constraints.positive_definite):
        return _Triangular(square=base is constraints.positive_definite)
    if base is constraints.positive or base is constraints.nonnegative:
        return transforms.ExpTransform()  # torch's adds an affine step that does nothing
    return biject_to(base)


class _Triangular(transforms.Transform):
    """A vector to a Cholesky factor L or, if ``square``, to the matrix L Lᵀ."""

    domain = constraints.real_vector
    codomain = constraints.independent(constraints.real, 2)
    bijective = True

    def __init__(self, square: bool) -> None:
        super().__init__()
        self.square = square

    def _call(self, x: Tensor) -> Tensor:
        size = self.forward_shape(x.shape)[-1]
        row = torch.arange(size)[:, None]
        column = torch.arange(size)
        lower = x[..., row * (row + 1) // 2 + torch.minimum(row, column)]
        factor = lower.tril(-1) + torch.diag_embed(lower.diagonal(dim1=-2, dim2=-1).exp())
        return factor @ factor.mT if self.square else factor

    def _inverse(self, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(y) if self.square else y
        lower = factor.tril(-1) + torch.diag_embed(factor.diagonal(dim1=-2, dim2=-1).log())
        row, column = torch.tril_indices(*y.shape[-2:])
        return lower[..., row, column]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        size = y.shape[-1]
        row = torch.arange(size)
        log_diagonal = x[..., row * (row + 3) // 2]
        if not self.square:
            return log_diagonal.sum(-1)
        return size * math.log(2) + ((size - row + 1) * log_diagonal).sum(-1)

    def forward_shape(self, shape: Any) -> Any:
        size = math.isqrt(2 * shape[-1])
        return (*shape[:-1], size, size)

    def inverse_shape(self, shape: Any) -> Any:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)


def centre(fn: Any, transform: transforms.Transform) -> Tensor:
    """A typical unconstrained value, found without sampling. Draws from vague priors overflow."""
    shape = fn.batch_shape + fn.event_shape
    for value in _typical_values(fn):
        with suppress(RuntimeError):
            free = transform.inv(value.detach().double().expand(shape))
            if free.sum().isfinite():  # unlike `isfinite`, it takes no room for a large site
                return free
    return torch.zeros(transform.inverse_shape(shape))


def _typical_values(fn: Any) -> Iterator[Tensor]:
    if isinstance(fn, torch.distributions.Independent):
        yield from _typical_values(fn.base_dist)
    if isinstance(fn, dist.MaskedDistribution):
        return
    if isinstance(fn, torch.distributions.TransformedDistribution):
        for value in _typical_values(fn.base_dist):
            yield transforms.ComposeTransform(fn.transforms)(value)
    with suppress(NotImplementedError, AttributeError):
        yield fn.mean
    with suppress(NotImplementedError, AttributeError):
        yield fn.icdf(torch.tensor(0.5))
    with suppress(AttributeError):
        yield fn.loc


def feasible(fn: Any) -> Any:
    """Some value inside the support."""
    support = base_support(declared_support(fn))
    if support is None:
        return 1.0
    if support.is_discrete:
        return getattr(support, "lower_bound", 0)
    transform = bijection(support)
    return transform(torch.zeros(transform.inverse_shape(fn.event_shape)))

"""One statement of a model, and its elementwise log density."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transforms

from pyrofed.errors import ModelError


class Role(Enum):
    SHARED = auto()
    LOCAL = auto()
    #: A discrete local site, summed out by enumeration.
    SUMMED = auto()
    OBSERVED = auto()
    #: A function of other sites: `pyro.deterministic`, or what a reparametriser leaves.
    DERIVED = auto()


@dataclass(frozen=True, eq=False)
class Site:
    """``message`` is Pyro's. A continuous latent has its unconstrained value in ``free``."""

    message: dict[str, Any]
    role: Role
    free: Tensor | None = None
    transform: transforms.Transform | None = None

    @property
    def name(self) -> str:
        return self.message["name"]

    @property
    def value(self) -> Tensor:
        return self.message["value"]

    @property
    def plates(self) -> dict[str, int]:
        """Name → dim of the vectorised plates around the site."""
        return {f.name: f.dim for f in self.message["cond_indep_stack"] if f.vectorized}

    def unwrapped(self) -> tuple[Any, int, Tensor | bool]:
        """The distribution under any `to_event` and `mask`, the dims so freed, and the mask."""
        fn, freed = self.message["fn"], 0
        mask = True if self.message["mask"] is None else self.message["mask"]
        while isinstance(fn, torch.distributions.Independent | dist.MaskedDistribution):
            if isinstance(fn, dist.MaskedDistribution):
                mask = mask & fn._mask
            else:
                freed += fn.reinterpreted_batch_ndims
                mask = with_trailing(mask, fn.reinterpreted_batch_ndims)
            fn = fn.base_dist
        return fn, freed, mask

    def scored_value(self) -> Tensor:
        """The value as `log_prob` should see it: as floats, and valid wherever it is masked."""
        fn, _, mask = self.unwrapped()
        if self.role is not Role.OBSERVED:
            return self.value
        value = self.value if isinstance(fn, dist.Categorical) else self.value.double()
        if isinstance(mask, Tensor) and not isinstance(fn, dist.Unit):
            # Masking afterwards hides a NaN from the value but not from the gradient.
            value = torch.where(with_trailing(mask, len(fn.event_shape)), value, _feasible(fn))
        return value

    def log_prob(self) -> Tensor:
        """The masked log density, unscaled, with one entry for each independent element."""
        fn, _, mask = self.unwrapped()
        if mask is False:
            terms = torch.zeros(fn.batch_shape)
        else:
            terms = fn.log_prob(self.scored_value())
        if mask is True:
            return terms
        return torch.where(torch.as_tensor(mask), terms, self.masked_value())

    def masked_value(self) -> float:
        """What a masked element counts for. A summed one must still sum to one."""
        return -math.log(len(self.value)) if self.role is Role.SUMMED else 0.0

    def scale(self) -> Tensor | float:
        return with_trailing(self.message["scale"], self.unwrapped()[1])

    def log_jacobian(self, dims: int) -> Tensor | float:
        """log |d value / d free|, summed over trailing axes until it has ``dims`` of them."""
        transform: Any = self.transform
        while isinstance(transform, transforms.IndependentTransform):
            transform = transform.base_transform
        if transform is None or transform == transforms.identity_transform:
            return 0.0
        terms = transform.log_abs_det_jacobian(self.free, self.value)
        terms = terms.flatten(dims).sum(-1) if terms.dim() > dims else terms
        if self.role is Role.LOCAL and self.message["mask"] is not None:
            mask = with_trailing(torch.as_tensor(self.message["mask"]), self.unwrapped()[1])
            terms = torch.where(mask, terms, 0.0)
        return terms

    def log_density(self, jacobian: bool = True) -> Tensor:
        """The site's elementwise share of the log joint density of unconstrained values."""
        terms, scale = self.log_prob(), self.scale()
        if isinstance(scale, Tensor) or scale != 1:
            terms = terms * scale
        change = self.log_jacobian(terms.dim()) if jacobian else 0.0
        return terms + change if isinstance(change, Tensor) else terms

    @property
    def is_flat(self) -> bool:
        fn, _, mask = self.unwrapped()
        return isinstance(fn, dist.ImproperUniform) or not torch.as_tensor(mask).any()


def with_trailing(value: Any, dims: int) -> Any:
    """Append unit axes to a tensor. Plain numbers broadcast anyway."""
    return value[(..., *[None] * dims)] if dims and isinstance(value, Tensor) else value


def base_support(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def bijection(name: str, support: Any) -> transforms.Transform:
    """The map from unconstrained values onto a support."""
    base = base_support(support)
    if base is constraints.lower_cholesky or base is constraints.positive_definite:
        return _Triangular(square=base is constraints.positive_definite)
    try:
        return biject_to(base)
    except NotImplementedError:
        raise ModelError(
            f"Site {name!r} has the support {base}, which no smooth map from unconstrained "
            "values covers. Sample an unconstrained site and transform it in the model."
        ) from None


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
        row, column = torch.arange(size)[:, None], torch.arange(size)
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
            if free.isfinite().all():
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


def _feasible(fn: Any) -> Any:
    """Some value inside the support."""
    support = base_support(fn.support)
    if support.is_discrete:
        return getattr(support, "lower_bound", 0)
    transform = bijection("", support)
    return transform(torch.zeros(transform.inverse_shape(fn.event_shape)))

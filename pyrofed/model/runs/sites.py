"""One statement of a model, and its elementwise log density."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import transforms

from pyrofed.model.runs import edges, kernels
from pyrofed.model.runs.supports import feasible
from pyrofed.support import internals


class Role(Enum):
    SHARED = auto()
    LOCAL = auto()
    #: A discrete local site, summed out by enumeration.
    SUMMED = auto()
    OBSERVED = auto()
    #: A function of other sites: `pyro.deterministic`, or what a reparametriser leaves.
    DERIVED = auto()


@dataclass(frozen=True, eq=False)
class ModelSite:
    """One statement of a run. ``message`` is Pyro's, and ``free`` an unconstrained value."""

    message: dict[str, Any]
    role: Role
    free: Tensor | None = None
    transform: transforms.Transform | None = None
    #: The mode that the model ran under, which its `log_prob` may need as well.
    mode: AbstractContextManager[Any] | None = None
    #: How fast an outcome's density falls beyond a hard edge; see `edges`.
    steepness: float | None = None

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
        """The distribution inside any `to_event` and `mask`, the axes in `to_event`, the mask."""
        fn = self.message["fn"]
        freed = 0
        mask = True if self.message["mask"] is None else self.message["mask"]
        while isinstance(fn, torch.distributions.Independent | dist.MaskedDistribution):
            if isinstance(fn, dist.MaskedDistribution):
                mask = mask & internals.mask_of(fn)
            else:
                freed += fn.reinterpreted_batch_ndims
                mask = with_trailing(mask, fn.reinterpreted_batch_ndims)
            fn = fn.base_dist
        return fn, freed, mask

    def scored_value(self) -> Tensor:
        """The value as `log_prob` should see it: as floats, and valid wherever it is masked."""
        if self.role is not Role.OBSERVED:
            return self.value
        fn, _, mask = self.unwrapped()
        value = self.value if isinstance(fn, dist.Categorical) else self.value.double()
        if isinstance(mask, Tensor) and not isinstance(fn, dist.Unit):
            # Masking afterwards hides a NaN from the value but not from the gradient.
            value = torch.where(with_trailing(mask, len(fn.event_shape)), value, feasible(fn))
        return value

    def log_prob(self) -> Tensor:
        """The masked log density, unscaled, with one entry for each independent element."""
        fn, _, mask = self.unwrapped()
        terms = torch.zeros(fn.batch_shape) if mask is False else self._score(fn)
        if mask is True:
            return terms
        return torch.where(torch.as_tensor(mask), terms, self.masked_value())

    def _score(self, fn: Any) -> Tensor:
        value = self.scored_value()
        with self.mode or nullcontext():
            if self.role is Role.OBSERVED:
                return edges.log_prob(fn, value, self.steepness)
            return kernels.log_prob(fn, value)

    def masked_value(self) -> float:
        """What a masked element counts for. An enumerated one must still sum to one."""
        enumerated = self.role is Role.SUMMED and internals.own_variable(self.message) is not None
        return -math.log(len(self.value)) if enumerated else 0.0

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
        terms = self.log_prob()
        scale = self.scale()
        if isinstance(scale, Tensor) or scale != 1:
            terms = terms * scale
        change = self.log_jacobian(terms.dim()) if jacobian else 0.0
        return terms + change if isinstance(change, Tensor) else terms

    @property
    def is_laplace(self) -> bool:
        return isinstance(self.unwrapped()[0], torch.distributions.Laplace)

    @property
    def is_flat(self) -> bool:
        fn, _, mask = self.unwrapped()
        return isinstance(fn, dist.ImproperUniform) or not torch.as_tensor(mask).any()


def with_trailing(value: Any, dims: int) -> Any:
    """Append unit axes to a tensor. Plain numbers broadcast anyway."""
    return value[(..., *[None] * dims)] if dims and isinstance(value, Tensor) else value

"""Multinomial outcomes with a total for each row, which is how a fit reads them."""

from __future__ import annotations

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.errors import ModelError
from pyrofed.model.runs.sites import ModelSite
from pyrofed.support import internals


def split_counts(totals: Tensor, probs: Tensor) -> Tensor:
    """Multinomial counts along the last axis, by halving it. Large totals cost no more."""
    size = probs.shape[-1]
    levels = [torch.nn.functional.pad(probs, (0, 2 ** (size - 1).bit_length() - size))]
    while levels[-1].shape[-1] > 1:
        levels.append(levels[-1].unflatten(-1, (-1, 2)).sum(-1))
    counts = totals[..., None] + torch.zeros_like(levels[-1])
    for whole, halves in zip(levels[:0:-1], levels[-2::-1], strict=True):
        left = torch.binomial(counts, (halves[..., ::2] / whole).nan_to_num(0.0))
        counts = torch.stack([left, counts - left], -1).flatten(-2)
    return counts[..., :size]


class RowMultinomial(dist.TorchDistribution):
    """A `Multinomial` or `DirichletMultinomial`, whose densities ignore ``total_count``."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(self, base_dist: Any, observed: Tensor | None) -> None:
        self.base_dist = base_dist
        declared = torch.as_tensor(base_dist.total_count, dtype=torch.float64)
        #: A total of one is the default, so it says nothing about the rows.
        self.has_totals = observed is not None or bool((declared != 1).any())
        sums = declared if observed is None else observed.double().sum(-1)
        self.totals = torch.where(sums >= 0, sums, declared)  # a masked row may hold anything
        shape = torch.broadcast_shapes(base_dist.batch_shape, self.totals.shape)
        super().__init__(shape, base_dist.event_shape, validate_args=False)

    @property
    def _concentration(self) -> Tensor | None:
        return getattr(self.base_dist, "concentration", None)

    @property
    def _probs(self) -> Tensor:
        alpha = self._concentration
        return self.base_dist.probs if alpha is None else alpha / alpha.sum(-1, keepdim=True)

    @property
    def mean(self) -> Tensor:
        return self.totals[..., None] * self._probs

    @property
    def variance(self) -> Tensor:
        variance = self.mean * (1 - self._probs)
        if self._concentration is None:
            return variance
        precision = self._concentration.sum(-1, keepdim=True)
        return variance * (self.totals[..., None] + precision) / (1 + precision)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(value)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        alpha = self._concentration
        if alpha is None:
            return split_counts(self.totals, self._probs.expand(shape))
        return split_counts(self.totals, dist.Dirichlet(alpha.expand(shape)).sample())


def with_row_totals(fn: Any, observed: Tensor | None) -> Any:
    """``fn`` with a `RowMultinomial` in place of any multinomial under its masks and `to_event`."""
    if isinstance(fn, torch.distributions.Multinomial | dist.DirichletMultinomial):
        return RowMultinomial(fn, observed)
    if not isinstance(fn, torch.distributions.Independent | dist.MaskedDistribution):
        return fn
    inner = with_row_totals(fn.base_dist, observed)
    if inner is fn.base_dist:
        return fn
    if isinstance(fn, dist.MaskedDistribution):
        return inner.mask(internals.mask_of(fn))
    return inner.to_event(fn.reinterpreted_batch_ndims)


def require_totals(site: ModelSite) -> None:
    fn = site.unwrapped()[0]
    if isinstance(fn, RowMultinomial) and not fn.has_totals:
        raise ModelError(
            f"Site {site.name!r} is multinomial, and nothing gives its rows' totals. Pass the "
            "outcome as any counts that sum to each row's total, or set `total_count`. If every "
            "total is one, use `OneHotCategorical`."
        )

"""Pareto-smoothed importance sampling (Vehtari et al., 2024), along the last axis."""

from __future__ import annotations

import math

import torch
from torch import Tensor

#: Above this shape, the weights' tail is too heavy for their mean to be trusted.
PARETO_LIMIT = 0.7


def smooth(log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Normalised log weights whose largest follow a fitted Pareto tail, and that tail's shape."""
    # The numbers here and in `_fit_tail` are those of the two papers.
    count = log_weights.shape[-1]
    length = math.ceil(min(count / 5, 3 * math.sqrt(count)))
    log_weights = log_weights - log_weights.amax(-1, keepdim=True)
    if length < 5:
        return log_weights.log_softmax(-1), torch.full(log_weights.shape[:-1], math.inf)
    top, order = log_weights.topk(length + 1)
    cutoff = top[..., -1:].exp()
    shape, scale = _fit_tail(top[..., :-1].flip(-1).exp() - cutoff)
    upper = (torch.arange(length) + 0.5) / length
    tail = (cutoff + scale * torch.expm1(-shape * upper.log()) / shape).log().clamp(max=0)
    fitted = tail.isfinite().all(-1, keepdim=True)
    smoothed = log_weights.scatter(-1, order[..., :-1], torch.where(fitted, tail, top[..., :-1]))
    # No tail can be fitted to weights that are all alike, or to a few that carry everything.
    unfitted = torch.where(cutoff > 0.5, -math.inf, math.inf)
    return smoothed.log_softmax(-1), torch.where(fitted, shape, unfitted)[..., 0]


def _fit_tail(excess: Tensor) -> tuple[Tensor, Tensor]:
    """Zhang and Stephens' (2009) estimate of a generalised Pareto, from rising excesses."""
    count = excess.shape[-1]
    size = 30 + math.isqrt(count)
    quartile = excess[..., int(count / 4 + 0.5) - 1, None]
    grid = 1 / excess[..., -1:] + (1 - (size / (torch.arange(size) + 0.5)).sqrt()) / (3 * quartile)
    shapes = torch.stack(
        [torch.log1p(-b[..., None] * excess).mean(-1) for b in grid.unbind(-1)], -1
    )
    likelihood = count * ((-grid / shapes).log() - shapes - 1)
    rate = (grid * likelihood.softmax(-1)).sum(-1, keepdim=True)
    shape = torch.log1p(-rate * excess).mean(-1, keepdim=True)
    return (count * shape + 5) / (count + 10), -shape / rate


def effective_size(log_weights: Tensor) -> Tensor:
    """The number of unweighted draws that would be as precise."""
    return 1 / log_weights.softmax(-1).square().sum(-1)

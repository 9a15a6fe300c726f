"""Hard edges: places where a latent site can take a finite density straight to zero.

No Gaussian keeps all its mass inside such an edge. While one is fitted, the density therefore falls
at a finite ``steepness`` beyond it. The correction then weighs draws by the true, infinite one.
"""

from __future__ import annotations

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.model.runs import kernels
from pyrofed.model.runs.supports import base_support, declared_support, moving_bounds

#: A sum of probabilities can pass one by this much.
ROUNDING = 1e-12


def has_moving_support(fn: Any) -> bool:
    support = declared_support(fn)
    return bool(moving_bounds(support)) and not support.is_discrete


def excess(fn: Any) -> Tensor | None:
    """How far a parameter is out of range, for the families whose density does not show it."""
    if kernels.is_given_probs(fn):
        return ((fn.probs - 0.5).abs() - 0.5 - ROUNDING).relu()
    return (-fn.rate).relu() if isinstance(fn, torch.distributions.Poisson) else None


def log_prob(fn: Any, value: Tensor, steepness: float | None) -> Tensor:
    """An outcome's log density. Without a ``steepness``, parameters are known to be in range."""
    if has_moving_support(fn):
        if steepness is not None and math.isfinite(steepness) and not fn.event_shape:
            return _continued(fn, value, steepness)
        # `log_prob` would stay finite off the support.
        return torch.where(fn.support.check(value), kernels.log_prob(fn, value), -math.inf)
    if steepness is None or (beyond := excess(fn)) is None:
        return kernels.log_prob(fn, value)
    if math.isinf(steepness):
        return torch.where(beyond > 0, -math.inf, kernels.log_prob(fn, value))
    return _count_continued(fn, value, steepness)


def _count_continued(fn: Any, count: Tensor, steepness: float) -> Tensor:
    """A log that falls towards an edge goes on in a straight line.

    Rows pull on these edges from both sides, so a slope of the size of their noise is enough. The
    log of a rare event, though, must stay exact down to one event in all rows.
    """
    gentle = math.sqrt(3 * steepness)
    has_events = count > 0
    least, slope = has_events / steepness, torch.where(has_events, steepness, gentle)
    if isinstance(fn, torch.distributions.Poisson):
        rate = torch.maximum(fn.rate, least)
        return kernels.log_prob(dist.Poisson(rate), count) - slope * (rate - fn.rate)
    trials = getattr(fn, "total_count", 1)
    probs = fn.probs.clamp(least, 1 - (count < trials) / gentle)
    terms = kernels.log_prob(dist.Binomial(trials, probs), count)
    return terms - trials * (slope * (probs - fn.probs).relu() + gentle * (fn.probs - probs).relu())


def _continued(fn: Any, value: Tensor, steepness: float) -> Tensor:
    """The density at the edge sets the slope, as it is also how hard a row pulls the edge in."""
    support, inside = base_support(fn.support), value
    for name, inward in (("lower_bound", math.inf), ("upper_bound", -math.inf)):
        if isinstance(end := getattr(support, name, None), Tensor):
            end = end + (end.detach().nextafter(torch.tensor(inward)) - end.detach())
            inside = torch.maximum(inside, end) if inward > 0 else torch.minimum(inside, end)
    terms = fn.log_prob(inside)
    return terms - steepness * (value - inside).abs() * terms.exp()

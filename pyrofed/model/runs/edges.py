"""Hard edges: places where a latent site can take a finite density straight to zero.

Examples are the top of `Uniform(0, top)`, and a Poisson rate that can become negative. A Gaussian
always has some mass beyond such an edge, so its expected log density would be −∞. While one is
fitted, the log density therefore falls at a finite slope beyond the edge, set by ``steepness``. The
correction then weighs its draws by the true density, which has an infinite steepness.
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
    """Whether an end of a continuous support is one of the distribution's parameters."""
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
    beyond = None if steepness is None else excess(fn)
    if steepness is None or beyond is None:
        return kernels.log_prob(fn, value)
    if math.isinf(steepness):
        return torch.where(beyond > 0, -math.inf, kernels.log_prob(fn, value))
    return _count_continued(fn, value, steepness)


def _count_continued(fn: Any, count: Tensor, steepness: float) -> Tensor:
    """A count's log density, continued as a straight line where a parameter is out of range.

    Some rows push the parameter out of range and others push it back, so a gentle slope, of the
    size of that noise, is enough. But for a row with an event, the density must stay exact down to
    a rate of one event in all rows, and so the slope there is steep.
    """
    gentle = math.sqrt(3 * steepness)
    has_events = count > 0
    least = has_events / steepness
    slope = torch.where(has_events, steepness, gentle)
    if isinstance(fn, torch.distributions.Poisson):
        rate = torch.maximum(fn.rate, least)
        return kernels.log_prob(dist.Poisson(rate), count) - slope * (rate - fn.rate)
    trials = getattr(fn, "total_count", 1)
    probs = fn.probs.clamp(least, 1 - (count < trials) / gentle)
    terms = kernels.log_prob(dist.Binomial(trials, probs), count)
    return terms - trials * (slope * (probs - fn.probs).relu() + gentle * (fn.probs - probs).relu())


def _continued(fn: Any, value: Tensor, steepness: float) -> Tensor:
    """A log density, continued as a straight line beyond the ends of its support.

    The slope is in proportion to the density at the edge, as is the likelihood's gain from moving
    that edge inwards.
    """
    support = base_support(fn.support)
    inside = value
    for name, inward in (("lower_bound", math.inf), ("upper_bound", -math.inf)):
        if isinstance(end := getattr(support, name, None), Tensor):
            # The nearest number inside the support, with the end's own gradient.
            end = end + (end.detach().nextafter(torch.tensor(inward)) - end.detach())
            inside = torch.maximum(inside, end) if inward > 0 else torch.minimum(inside, end)
    terms = fn.log_prob(inside)
    return terms - steepness * (value - inside).abs() * terms.exp()

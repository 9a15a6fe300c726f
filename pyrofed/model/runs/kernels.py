"""Densities and draws of the commonest families, in less time for each element than torch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.support import internals


def log_prob(fn: Any, value: Tensor) -> Tensor:
    kernel = _KERNELS.get(type(fn))
    if kernel is None:
        return fn.log_prob(value)
    terms = kernel(fn, value)
    return terms.expand(torch.broadcast_shapes(terms.shape, fn.batch_shape))


def sample(fn: Any) -> Tensor:
    """A draw from float32 random numbers, which are most of a prediction's cost in float64."""
    if type(fn) is dist.Normal:
        return torch.addcmul(fn.loc, fn.scale, torch.randn(fn.batch_shape, dtype=torch.float32))
    if type(fn) is dist.Bernoulli:
        probs = fn.probs.float() if is_given_probs(fn) else fn.logits.float().sigmoid()
        return (torch.rand(fn.batch_shape, dtype=torch.float32) < probs).double()
    return fn.sample()


def is_given_probs(fn: Any) -> bool:
    """Whether it counts successes, and was given ``probs``, which torch clamps into (0, 1)."""
    families = torch.distributions.Bernoulli | torch.distributions.Binomial
    return isinstance(fn, families) and internals.given_parameter(fn) is vars(fn).get("probs")


def _compact(parameter: Tensor) -> Tensor:
    """Undo broadcasting, so that a scale which all rows share has its log taken once."""
    for dim, (size, stride) in enumerate(zip(parameter.shape, parameter.stride(), strict=True)):
        if size > 1 and stride == 0:
            parameter = parameter.narrow(dim, 0, 1)
    return parameter


def _softplus(logits: Tensor) -> Tensor:
    # The default threshold, beyond which it returns its input, is accurate only for float32.
    return torch.nn.functional.softplus(logits, threshold=40)


def _normal(fn: Any, value: Tensor) -> Tensor:
    scale = _compact(fn.scale)
    residual = (value - fn.loc) * (math.sqrt(0.5) / scale)
    return (-scale.log() - math.log(2 * math.pi) / 2) - residual * residual


def _bernoulli(fn: Any, value: Tensor) -> Tensor:
    """``value`` is 0 or 1. Unlike torch's, this is finite at a certain outcome's infinite logit."""
    # The gradient of logsigmoid needs no second exponential, but on a GPU nested vmaps break it.
    if torch.is_grad_enabled() and fn.logits.is_cpu:
        return torch.nn.functional.logsigmoid((2 * value - 1) * fn.logits)
    return -_softplus((1 - 2 * value) * fn.logits)


def _binomial(fn: Any, value: Tensor) -> Tensor:
    """Unlike torch's, this has the right second derivative at a logit of zero."""
    trials = fn.total_count
    ways = (trials + 1).lgamma() - (value + 1).lgamma() - (trials - value + 1).lgamma()
    return value * fn.logits - trials * _softplus(fn.logits) + ways


def _poisson(fn: Any, count: Tensor) -> Tensor:
    """Unlike torch's, this has a gradient at a rate of zero, which zero exposure gives."""
    rate = torch.where(fn.rate > 0, fn.rate, (count == 0).to(fn.rate.dtype))
    return count * rate.log() - fn.rate - (count + 1).lgamma()


def _laplace(fn: Any, value: Tensor) -> Tensor:
    """It avoids `abs`, whose second derivative makes torch spend a second on imports."""
    scale = _compact(fn.scale)
    gap = value - fn.loc
    return -(2 * scale).log() - gap * (gap.detach().sign() / scale)


_KERNELS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    dist.Normal: _normal,
    dist.Bernoulli: _bernoulli,
    dist.Binomial: _binomial,
    dist.Poisson: _poisson,
    dist.Laplace: _laplace,
}

"""Densities and draws of the commonest families, in less time for each element than torch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions.utils import probs_to_logits

from pyrofed.support import internals

#: With more, a mixture's components fill an axis that is long enough to be fast.
FEW_COMPONENTS = 12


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


def _softplus(logits: Tensor, beta: float = 1) -> Tensor:
    # The default threshold, beyond which it returns its input, is accurate only for float32.
    return torch.nn.functional.softplus(logits, beta, threshold=40)


def _normal(fn: Any, value: Tensor) -> Tensor:
    return _weighted_normal(0.0, fn.loc, _compact(fn.scale), value)


def _weighted_normal(log_weight: Any, loc: Tensor, scale: Tensor, value: Tensor) -> Tensor:
    residual = (value - loc) * (math.sqrt(0.5) / scale)
    return (log_weight - math.log(2 * math.pi) / 2 - scale.log()) - residual * residual


def _mixture(fn: Any, value: Tensor) -> Tensor:
    """One normal component at a time, since torch is slow along a short last axis."""
    parts, which = fn.component_distribution, fn.mixture_distribution
    if type(parts) is not dist.Normal or parts.batch_shape[-1] > FEW_COMPONENTS:
        return fn.log_prob(value)
    given = internals.given_parameter(which)
    logits = probs_to_logits(_compact(given)) if given is vars(which).get("probs") else given
    logits = _compact(logits)
    log_weights = logits.expand(*logits.shape[:-1], given.shape[-1]).log_softmax(-1)
    each = (_by_component(tensor) for tensor in (log_weights, parts.loc, parts.scale))
    terms = (_weighted_normal(w, m, s, value) for w, m, s in zip(*each, strict=True))
    return reduce(torch.logaddexp, terms)


def _by_component(parameter: Tensor) -> tuple[Tensor, ...]:
    compact = _compact(parameter)
    return compact.expand(*compact.shape[:-1], parameter.shape[-1]).unbind(-1)


def _ordered_logistic(fn: Any, level: Tensor) -> Tensor:
    """From each row's own two cutpoints, so no gradient passes through the other levels."""
    cutpoints = _compact(fn.cutpoints)
    count = fn.cutpoints.shape[-1]
    if cutpoints.numel() != count or cutpoints.shape[-1] != count:  # they differ between rows
        return fn.log_prob(level)
    # As in Pyro, a fraction is cut off and an unknown level fails. Fingerprints rely on both.
    level = level.long()
    identity = torch.eye(count + 1, dtype=cutpoints.dtype, device=level.device)
    is_level = identity.index_select(0, level.flatten()).view(*level.shape, count + 1)
    lower = is_level[..., 1:] @ cutpoints.flatten() + torch.where(level == 0, -math.inf, 0.0)
    upper = is_level[..., :-1] @ cutpoints.flatten() + torch.where(level == count, math.inf, 0.0)
    up_to, below = (upper - fn.predictor).sigmoid(), (lower - fn.predictor).sigmoid()
    return probs_to_logits(up_to - below)


def _bernoulli(fn: Any, value: Tensor) -> Tensor:
    """``value`` is 0 or 1. Unlike torch's, this is finite at a certain outcome's infinite logit."""
    # The gradient of logsigmoid needs no second exponential, but on a GPU nested vmaps break it.
    if torch.is_grad_enabled() and fn.logits.is_cpu:
        return torch.nn.functional.logsigmoid((2 * value - 1) * fn.logits)
    return _softplus((2 * value - 1) * fn.logits, beta=-1)


def _binomial(fn: Any, value: Tensor) -> Tensor:
    """Unlike torch's, this has the right second derivative at a logit of zero."""
    trials = fn.total_count
    ways = (trials + 1).lgamma() - (value + 1).lgamma() - (trials - value + 1).lgamma()
    return value * fn.logits - trials * _softplus(fn.logits) + ways


def _poisson(fn: Any, count: Tensor) -> Tensor:
    """Unlike torch's, this has a gradient at a rate of zero, which zero exposure gives."""
    rate = fn.rate.relu() + (count == 0).to(fn.rate.dtype)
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
    dist.OrderedLogistic: _ordered_logistic,
    internals.OrderedLogistic: _ordered_logistic,
    dist.MixtureSameFamily: _mixture,
}

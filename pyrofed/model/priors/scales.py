"""The location and scale of a site's prior, given the other sites."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, transforms

from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.supports import base_support, declared_support


def location_and_scale(fn: Any, transform: Any) -> tuple[Tensor, Tensor] | None:
    """Of the unconstrained values, as vectors, or None if the distribution does not tell.

    The scale of a multivariate normal is its Cholesky factor.
    """
    shape = fn.batch_shape + fn.event_shape
    while isinstance(fn, torch.distributions.Independent):
        fn = fn.base_dist
    if isinstance(fn, torch.distributions.LogNormal):
        fn, transform = fn.base_dist, transforms.identity_transform
    if isinstance(fn, torch.distributions.MultivariateNormal) and not fn.batch_shape:
        return fn.loc, fn.scale_tril
    if base_support(declared_support(fn)) is constraints.real and hasattr(fn, "scale"):
        loc = fn.loc if hasattr(fn, "loc") else fn.mean
        scale = fn.stddev if fn.event_shape else fn.scale
    else:
        try:
            mean, sd = fn.mean, fn.stddev
        except NotImplementedError:
            return None
        if transform.domain.event_dim:
            return None
        loc = transform.inv(mean)
        scale = sd / transform.log_abs_det_jacobian(loc, mean).exp()
    return loc.expand(shape).reshape(-1), scale.expand(shape).reshape(-1)


def scales_at(prior: Prior, theta: Tensor) -> dict[str, Tensor]:
    """Of each shared site that has a finite one."""
    values = prior.shared.unpack(theta)
    scales = {}

    def choose(name: str, fn: Any, transform: transforms.Transform) -> Tensor:
        known = location_and_scale(fn, transform)
        if known is not None and all(part.isfinite().all() for part in known):
            scales[name] = known[1]
        return values[name]

    prior.log_density_choosing(theta, choose)
    return scales

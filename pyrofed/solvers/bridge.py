"""The normalising constant of a density from its own draws, by bridge sampling."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from pyrofed.gaussians.noise import normals

ITERATIONS = 30
DRAWS = 2048


def log_normaliser(
    log_density: Callable[[Tensor], Tensor], draws: Tensor, values: Tensor, seed: int
) -> tuple[float, float]:
    """Meng and Wong's (1996) estimate and its standard error, from nearly independent draws.

    A Gaussian is fitted to one half of them, and the other half is compared with it.
    ``values`` is the log density at the draws.
    """
    half = len(draws) // 2
    compared = slice(half, None, max(1, half // DRAWS))
    fitted, own = draws[:half], draws[compared]
    dim = draws.shape[1]
    centred = fitted - fitted.mean(0)
    covariance = centred.T @ centred / len(fitted)
    shrinkage = dim / (dim + len(fitted))
    covariance = covariance.lerp(covariance.diagonal().diag(), shrinkage * (dim > len(fitted) / 8))
    root = torch.linalg.cholesky_ex(covariance).L
    gaussian = MultivariateNormal(fitted.mean(0), scale_tril=root)
    other = gaussian.loc + normals(own.shape, seed) @ root.T
    at_own, at_other = (
        (at_x - gaussian.log_prob(x)).nan_to_num(-1e300, -1e300, -1e300)
        for x, at_x in ((own, values[compared]), (other, log_density(other)))
    )
    estimate = at_own.median()
    for _ in range(ITERATIONS):
        up = torch.nn.functional.logsigmoid(at_other - estimate)
        down = torch.nn.functional.logsigmoid(estimate - at_own)
        estimate = estimate + up.logsumexp(0) - down.logsumexp(0)
    variance = sum(float(terms.softmax(0).square().sum()) - 1 / len(own) for terms in (up, down))
    return float(estimate), math.sqrt(max(variance, 0.0))

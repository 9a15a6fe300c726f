"""Pieces of Bayesian-ADMM for a diagonal Gaussian of any size, which FedLap uses too."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.gaussians.noise import derive_seed
from pyrofed.methods.protocol import Server
from pyrofed.training.optimisers import Quadratic

#: The pairs of opposite draws from which the prior's derivatives are estimated.
PRIOR_PAIRS = 2
#: Stands in for the precision of a flat prior.
LEAST_PRECISION = 1e-6
#: A round leaves each precision at least this share of what it was.
LEAST_SHARE = 0.1


def prior_derivatives(server: Server, q: DiagonalGaussian, seed: int) -> tuple[Tensor, Tensor]:
    """E[∇ℓ₀] and the positive part of E[∇²ℓ₀] under q. They are exact for independent Normals."""
    # Signs have a variance of exactly one, so a few draws suffice, and none lies far out.
    rng = np.random.default_rng(derive_seed(seed, "prior"))
    signs = 2 * torch.as_tensor(rng.integers(2, size=(PRIOR_PAIRS, q.dim), dtype=bool)).double() - 1
    noise = torch.cat([signs, -signs])
    gradients = server.prior.gradients(q.draws(noise))[1]
    return gradients.mean(1), q.curvature(gradients, noise).clamp(min=0)


def at_prior(server: Server) -> DiagonalGaussian:
    """The prior, or the Gaussian that stands for it."""
    centre = server.prior.centre[None]
    unit = DiagonalGaussian(centre, torch.ones_like(centre))
    precision = prior_derivatives(server, unit, server.seed)[1].clamp(min=LEAST_PRECISION)
    return DiagonalGaussian(centre, precision)


def cavity(
    shared: DiagonalGaussian, dual: Natural, rho: float, weight: Tensor | float
) -> Quadratic:
    """What a client adds to its loss: minus the log of q_g / exp⟨η_k / ρ, T⟩, times ``weight``."""
    rest = shared.natural - dual * (1 / rho)
    return Quadratic(-weight * rest.shift, weight * rest.precision)


def towards(old: DiagonalGaussian, natural: Natural) -> DiagonalGaussian:
    """The Gaussian with this natural parameter. A precision that would fall too far is held."""
    precision = torch.maximum(natural.precision, LEAST_SHARE * old.precision)
    loc = old.loc + (natural.shift - natural.precision * old.loc) / precision
    return DiagonalGaussian(loc, precision)

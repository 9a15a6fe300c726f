"""Pieces of Bayesian-ADMM for a diagonal Gaussian of any size, which FedLap uses too."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.gaussians.noise import derive_seed
from pyrofed.methods.protocol import Server
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.initial import networks_of
from pyrofed.training.minibatch.units import Units
from pyrofed.training.optimisers import Quadratic

#: The pairs of opposite draws from which the prior's derivatives are estimated.
PRIOR_PAIRS = 2
#: Stands in for the precision of a flat prior.
LEAST_PRECISION = 1e-6
#: A round leaves each precision at least this share of what it was.
LEAST_SHARE = 0.1


def prior_derivatives(
    server: Server,
    q: DiagonalGaussian,
    seed: int,
    units: Units | None = None,
    defaults: Mapping[str, float] | None = None,
) -> tuple[Tensor, Tensor]:
    """E[∇ℓ₀] and the positive part of E[∇²ℓ₀] under q. They are exact for independent Normals.

    The priors of the sites in ``defaults`` are taken in ``units``, and their logs are multiplied.
    """
    prior, defaults = server.prior, defaults or {}
    if units is None and (precision := _known_precision(prior, defaults)) is not None:
        return (q.loc - prior.centre).mul_(precision), precision
    # Signs have a variance of exactly one, so a few draws suffice, and none lies far out.
    rng = np.random.default_rng(derive_seed(seed, "prior"))
    signs = torch.as_tensor(rng.integers(2, size=(PRIOR_PAIRS, q.dim), dtype=bool))
    slope, curvature = torch.zeros_like(q.loc), torch.zeros_like(q.loc)
    for sign in signs:  # one at a time, since a large network's prior takes much memory
        step = q.scale.where(sign, -q.scale)
        up, down = (_prior_gradient(prior, q.loc + move, units, defaults) for move in (step, -step))
        slope += up + down
        curvature += (up - down) / step
    return slope / (2 * PRIOR_PAIRS), (curvature / (2 * PRIOR_PAIRS)).clamp(min=0)


def _known_precision(prior: Prior, defaults: Mapping[str, float]) -> Tensor | None:
    """(1, dim), if the whole prior is the Normal of `bayesian`."""
    networks = networks_of(prior.sites)
    precisions = {}
    for name, shape in prior.shared.shapes.items():
        site = prior.sites[name]
        fn, _, mask = site.unwrapped()
        if name not in networks or not isinstance(fn, Normal) or mask is not True:
            return None
        power = site.scale() * defaults.get(name, 1)
        precisions[name] = (power / fn.scale[(0,) * len(shape)] ** 2).expand(shape)
    return None if prior.specification.factors else prior.shared.pack(precisions)[None]


def _prior_gradient(
    prior: Prior, point: Tensor, units: Units | None, defaults: Mapping[str, float]
) -> Tensor:
    shared = prior.shared
    point = point[0].detach().requires_grad_()
    own = shared.unpack(point)
    values = own if units is None else units.values(own) | {name: own[name] for name in defaults}
    theta = shared.pack(values)
    slopes = shared.unpack(prior.gradients(theta[None, None])[1][0, 0])
    slope = shared.pack(slopes | {name: weight * slopes[name] for name, weight in defaults.items()})
    return torch.autograd.grad(theta @ slope, point)[0][None]  # `grad_outputs` would import SymPy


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

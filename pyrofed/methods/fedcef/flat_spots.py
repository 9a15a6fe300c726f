"""Points that have no slope and yet may be no mode, and where to start again from them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.methods.protocol import Server
from pyrofed.model.runs.supports import base_support
from pyrofed.solvers.regulariser import Regulariser

#: In standard errors. A site that ends this near to where it started has not moved.
STILL = 1e-3
#: This far from its centre, a constrained entry's transform is so flat that its gradient vanishes.
#: The second start puts it back at the nearer distance.
SATURATED = 12.0
UNSATURATED = 8.0


def is_saddle(server: Server, gradient: Tensor) -> bool:
    """A matrix that multiplies other sites has no slope at all at the prior's centre."""
    slopes = server.prior.shared.unpack(gradient).values()
    return any(slope.dim() > 1 and not slope.any() for slope in slopes)


def second_start(
    server: Server, point: Tensor, curvature: Tensor, regulariser: Regulariser
) -> Tensor | None:
    """None if there is no reason to doubt that ``point`` is a mode. Vectors are (1, dim)."""
    prior = server.prior
    offset = point - prior.centre
    error = curvature.rsqrt()
    is_still = (offset.abs() < STILL * error) & ~regulariser.on_kink(point)
    is_hidden = offset.abs() > SATURATED
    still = prior.shared.unpack(is_still)  # views
    hidden = prior.shared.unpack(is_hidden)  # views
    for name in prior.shared.shapes:
        support = base_support(prior.sites[name].message["fn"].support)
        still[name] &= still[name].all()
        hidden[name] &= support is not constraints.real
    if not (is_still | is_hidden).any():
        return None
    # Sites that multiply each other, or are squared, have a saddle at zero.
    nudge = error * normals(point.shape, derive_seed(server.seed, "nudge"))
    start = torch.where(is_hidden, prior.centre + UNSATURATED * offset.sign(), point)
    return torch.where(is_still, point + nudge, start).to(point)

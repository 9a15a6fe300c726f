"""Sites that a quadratic penalty of unknown strength holds together, as it does a random walk.

Such a prior is often written as a factor, which tells nothing of its scale. So its curvature is
measured: a fixed part, plus a matrix that one scalar site multiplies.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.gaussians.noise import normals
from pyrofed.model.priors.prior import Prior

#: Of the scalar site, on its unconstrained scale.
STEP = 0.5
#: A change in curvature below this share of it is rounding.
ROUNDING = 1e-8


@dataclass(frozen=True, eq=False)
class Penalty:
    #: The scalar site, and the value of it at which the rest was measured.
    strength: str
    at: Tensor
    #: The penalty grows by exp(rate) for each unit of that site.
    rate: float
    #: The penalty's eigenvectors, as columns, and along each of them the figures below.
    axes: Tensor
    fixed: Tensor
    varying: Tensor
    loc: Tensor

    def location_and_scale(self, point: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Of the prior along the axes."""
        growth = (self.rate * (point[self.strength] - self.at)).exp().reshape(())
        return self.loc, (self.fixed + growth * self.varying).rsqrt()


def find_penalties(prior: Prior, names: Collection[str]) -> dict[str, Penalty]:
    """Of these sites. Where several scalars bear on one, the one that does so most is taken."""
    layout = prior.shared
    positions = layout.unpack(torch.arange(layout.dim))
    scalars = [name for name, position in positions.items() if position.numel() == 1]
    penalties = {}
    for name in names if scalars else ():
        own = positions[name].flatten()
        probe = normals((1, len(own)), seed=0)
        pushes = {s: _pushes(prior, own, probe, int(positions[s]))[1] for s in scalars}
        changes = {s: (push[1] - push[0]).norm() / push[0].norm() for s, push in pushes.items()}
        strength = max(scalars, key=lambda s: float(changes[s].nan_to_num(0.0)))
        if changes[strength] > ROUNDING:
            penalties[name] = _measured(prior, own, strength, int(positions[strength]))
    return penalties


def _pushes(prior: Prior, own: Tensor, moves: Tensor, scalar: int) -> tuple[Tensor, Tensor]:
    """The site's gradient at the centre, and (3, moves, values): how each move changes it.

    The first axis has the scalar at the centre, and one and two steps on.
    """
    theta = prior.centre.repeat(3, 1 + len(moves), 1)
    theta[:, 1:, own] += moves
    theta[..., scalar] += STEP * torch.arange(3)[:, None]
    gradients = prior.gradients(theta.flatten(0, 1)[None])[1].view(theta.shape)[..., own]
    return gradients[0, 0], gradients[:, 1:] - gradients[:, :1]


def _measured(prior: Prior, own: Tensor, strength: str, scalar: int) -> Penalty:
    slope, curvatures = _pushes(prior, own, torch.eye(len(own)), scalar)
    first, second = curvatures.nan_to_num(0.0, 0.0, 0.0).diff(dim=0)
    growth = float(second.norm() / first.norm())
    values, axes = torch.linalg.eigh((first + first.T) / 2)
    whole = (axes.T @ curvatures[0] @ axes).diagonal()
    varying = (values / (growth - 1)).nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
    # A flat prior leaves some axes free, and the data then set their scale.
    fixed = (whole - varying).clamp(min=ROUNDING * float(whole.max()))
    loc = prior.centre[own] @ axes - slope @ axes / (fixed + varying)
    rate = math.log(max(growth, ROUNDING)) / STEP
    return Penalty(strength, prior.centre[scalar], rate, axes, fixed, varying, loc)

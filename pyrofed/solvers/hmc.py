"""Hamiltonian Monte Carlo on many chains in lockstep, tuned from the chains as a population.

The motion under a Gaussian that fits the population is a rotation, and is taken exactly. Only the
rest of the density kicks (Shahbaba et al., 2014), so a step or two is enough where that is slight.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed, normals, uniforms
from pyrofed.io.records import choose

TARGET_ACCEPTANCE = 0.87
MAX_STEPS = 32
#: In radians. A quarter turn takes a Gaussian's draw to an independent one, and jitter shortens it.
LONGEST_STEP = 1.8
TRAJECTORY = 1.9
#: Each chain's step is shortened by a random factor down to this. A share of them is shortened far
#: more, so that no chain stays stuck where the density is stiffer than usual.
JITTER = 0.75
CAREFUL_SHARE = 0.1
CAREFUL = 0.2


class Chains(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    #: What the position stands for, which the density has computed on its way.
    draw: Tensor


#: Positions (chains, dim) → the chains there.
Density = Callable[[Tensor], Chains]


@dataclass(frozen=True)
class Metric:
    """The Gaussian whose motion is taken exactly."""

    centre: Tensor
    #: (dim, dim): a velocity is ``momentum @ root``.
    root: Tensor
    #: How many times as long as the Gaussian's period the slowest motion takes.
    reach: float

    @cached_property
    def covariance(self) -> Tensor:
        return self.root.T @ self.root

    @cached_property
    def inverse_root(self) -> Tensor:
        return torch.linalg.inv(self.root)

    @classmethod
    def of(cls, positions: Tensor, gradients: Tensor) -> Metric:
        """The geometric mean of the positions' covariance and the gradients' inverse one.

        For a Gaussian this is its covariance, exactly, from any points that span the space.
        """
        scale = (positions.std(0) / gradients.std(0)).sqrt().nan_to_num(1.0, 1.0).clamp(min=1e-150)
        offsets = (positions - positions.mean(0)) / scale
        slopes = (gradients - gradients.mean(0)) * scale
        values, vectors = torch.linalg.eigh(_covariance(slopes))
        half = vectors * values.clamp(min=1e-300).sqrt()
        spreads, axes = torch.linalg.eigh(half.T @ _covariance(offsets) @ half)
        spreads = spreads.clamp(min=1e-12)
        root = (vectors * values.clamp(min=1e-300).rsqrt()) @ axes * spreads**0.25
        # Along each axis, this is 1 for a Gaussian wherever the points lie, and more in long tails.
        along = offsets @ (half @ axes * spreads**-0.25)
        slowness = along.square().mean(0) / -(along * (slopes @ root)).mean(0)
        slowness = slowness.where(slowness > 0, math.inf).minimum(spreads.sqrt())
        reach = slowness.max().clamp(min=1).sqrt()
        return cls(positions.mean(0), root.T * scale, float(reach))

    def kick(self, offset: Tensor, gradient: Tensor) -> Tensor:
        """The acceleration that the Gaussian leaves over."""
        return offset.addmm(gradient, self.covariance)


def _covariance(centred: Tensor) -> Tensor:
    """With a little added to the diagonal, and more if there are few draws for the dimension."""
    count, dim = centred.shape
    ridge = 1e-10 if count >= 2 * dim else 0.01
    return centred.T @ centred / count + ridge * torch.eye(dim)


def transition(
    density: Density, chains: Chains, metric: Metric, step: float, seed: int
) -> tuple[Chains, Tensor]:
    """One trajectory of about a quarter of the slowest period, and each chain's acceptance rate."""
    chances = uniforms((4, len(chains.position)), derive_seed(seed, "chances"))
    care = torch.where(chances[2] < CAREFUL_SHARE, CAREFUL, 1.0)
    sizes = step * (JITTER ** chances[1] * care)[:, None]
    cos, sin = sizes.cos(), sizes.sin()
    steps = min(MAX_STEPS, int(metric.reach * TRAJECTORY / step + chances[0, 0]))
    momentum = normals(chains.position.shape, seed)
    energy = momentum.square().sum(-1) / 2 - chains.log_density

    end = chains
    offset = chains.position - metric.centre
    velocity = momentum @ metric.root
    for number in range(steps):
        kick = metric.kick(offset, end.gradient)
        velocity = velocity.addcmul(sizes, kick, value=1 if number else 1 / 2)
        offset, velocity = cos * offset + sin * velocity, cos * velocity - sin * offset
        end = density(metric.centre + offset)
    velocity = velocity.addcmul(sizes, metric.kick(offset, end.gradient), value=1 / 2)

    change = (velocity @ metric.inverse_root).square().sum(-1) / 2 - end.log_density - energy
    acceptance = (-change).exp().nan_to_num(0.0, 0.0).clamp(max=1) * end.log_density.isfinite()
    moves = chances[3] < acceptance
    return Chains(*choose(moves, tuple(end), tuple(chains))), acceptance


def tuned(step: float, acceptance: Tensor) -> float:
    """The chains' mean acceptance rate is precise enough to set the step in a few transitions."""
    rejected = max(1 - float(acceptance.mean()), 0.01)
    # Rejections grow with the square of the step until they saturate.
    factor = math.sqrt((1 - TARGET_ACCEPTANCE) / rejected) if rejected < 0.9 else 0.25
    return min(step * min(factor, 2.0), LONGEST_STEP)

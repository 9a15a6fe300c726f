"""Hamiltonian Monte Carlo on many chains in lockstep, tuned from the chains as a population."""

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

#: Positions (chains, dim) → log densities and their gradients.
Density = Callable[[Tensor], tuple[Tensor, Tensor]]
#: Positions → about those gradients, for within a trajectory. Its errors cost only acceptances.
Force = Callable[[Tensor], Tensor]

TARGET_ACCEPTANCE = 0.8
MAX_STEPS = 32
#: Each chain's step is shortened by a random factor down to this. A share of them is shortened far
#: more, so that no chain stays stuck where the density is stiffer than usual.
JITTER = 0.6
CAREFUL_SHARE = 0.1
CAREFUL = 0.13


class Chains(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor

    @classmethod
    def at(cls, density: Density, position: Tensor) -> Chains:
        return cls(position, *density(position))


@dataclass(frozen=True)
class Metric:
    #: (dim, dim): a step is ``momentum @ root``.
    root: Tensor
    #: The largest standard deviation of the draws, in its units.
    reach: float

    @cached_property
    def covariance(self) -> Tensor:
        return self.root.T @ self.root

    @classmethod
    def of(cls, positions: Tensor, gradients: Tensor) -> Metric:
        """The geometric mean of the positions' covariance and the gradients' inverse one.

        For a Gaussian this is its covariance, exactly, from any points that span the space.
        """
        scale = (positions.std(0) / gradients.std(0)).sqrt().nan_to_num(1.0, 1.0).clamp(min=1e-150)
        of_positions = _covariance(positions / scale)
        values, vectors = torch.linalg.eigh(_covariance(gradients * scale))
        half = vectors * values.clamp(min=1e-300).sqrt()
        spreads, axes = torch.linalg.eigh(half.T @ of_positions @ half)
        spreads = spreads.clamp(min=1e-12)
        root = (vectors * values.clamp(min=1e-300).rsqrt()) @ axes * spreads**0.25
        return cls(root.T * scale, float(spreads[-1] ** 0.25))


def _covariance(draws: Tensor) -> Tensor:
    """With a little added to the diagonal, and more if there are few draws for the dimension."""
    count, dim = draws.shape
    centred = draws - draws.mean(0)
    ridge = 1e-10 if count >= 2 * dim else 0.01
    return centred.T @ centred / count + ridge * torch.eye(dim)


def transition(
    density: Density, force: Force, chains: Chains, metric: Metric, step: float, seed: int
) -> tuple[Chains, Tensor]:
    """One trajectory of about a quarter of the slowest period, and each chain's acceptance rate."""
    count = len(chains.position)
    chances = uniforms((4, count), derive_seed(seed, "chances"))
    time = metric.reach * math.pi / 2 * (0.3 + float(chances[0, 0]))
    care = torch.where(chances[2] < CAREFUL_SHARE, CAREFUL, 1.0)
    sizes = step * (JITTER ** chances[1] * care)[:, None]
    steps = min(MAX_STEPS, math.ceil(time / (step * (1 + JITTER) / 2)))
    momentum = normals(chains.position.shape, seed)
    energy = momentum.square().sum(-1) / 2 - chains.log_density
    # The velocity is kept beside the sum of the kicks, which saves a matrix product at each step.
    velocity = momentum @ metric.root
    kicks = torch.zeros_like(velocity)
    position = chains.position
    for number in range(steps):
        kick = sizes * force(position) if number else sizes / 2 * chains.gradient
        kicks += kick
        velocity = velocity.addmm(kick, metric.covariance)
        position = position.addcmul(sizes, velocity)
    end = Chains.at(density, position)
    momentum = momentum + (kicks + sizes / 2 * end.gradient) @ metric.root.T
    change = momentum.square().sum(-1) / 2 - end.log_density - energy
    acceptance = (-change).exp().nan_to_num(0.0, 0.0).clamp(max=1) * end.log_density.isfinite()
    moves = chances[3] < acceptance
    return Chains(*choose(moves, tuple(end), tuple(chains))), acceptance


def tuned(step: float, acceptance: Tensor) -> float:
    """The chains' mean acceptance rate is precise enough to set the step in a few transitions."""
    rejected = max(1 - float(acceptance.mean()), 0.01)
    # Rejections grow with the square of the step until they saturate.
    factor = math.sqrt((1 - TARGET_ACCEPTANCE) / rejected) if rejected < 0.9 else 0.25
    return min(step * min(factor, 2.0), 1.5)

"""Seeded draws of the unconstrained shared sites, made when they are needed."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, Gaussian
from pyrofed.gaussians.noise import derive_seed, normals, permutation, uniforms

#: The numbers of some draws → those draws, (draws, dim).
Source = Callable[[Tensor], Tensor]

#: A Gaussian's noise is made in blocks of about this many numbers, each with a seed of its own,
#: so that a thousand draws of a large network are never in memory together.
BLOCK = 2**16
#: Beyond this many values, a diagonal Gaussian's noise is in float32.
LARGE = 2**20


def from_gaussian(q: Gaussian, seed: int) -> Source:
    if isinstance(q, DiagonalGaussian) and q.dim > LARGE:
        return _one_at_a_time(q, seed)
    size = max(1, BLOCK // q.dim)

    @lru_cache(maxsize=1)
    def block(number: int) -> Tensor:
        return normals((size, q.dim), derive_seed(seed, "sample", number))

    def source(draws: Tensor) -> Tensor:
        blocks, place = (draws // size).unique(return_inverse=True)
        noise = torch.cat([block(number) for number in blocks.tolist()])
        return q.draws(noise[place * size + draws % size])

    return source


def _one_at_a_time(q: DiagonalGaussian, seed: int) -> Source:
    """For a large network, noise in float64 would cost as much as a pass over the rows."""
    scale = q.scale.float()

    def source(draws: Tensor) -> Tensor:
        drawn = q.loc.new_empty(len(draws), q.dim)
        for row, number in zip(drawn, draws.tolist(), strict=True):
            noise = normals((q.dim,), derive_seed(seed, "sample", number), torch.float32)
            row.copy_(noise.mul_(scale)).add_(q.loc)
        return drawn

    return source


def from_weighted(
    atoms: Tensor, log_weights: Tensor, count: int, seed: int, shuffled: bool = True
) -> Source:
    """Systematic resampling, which repeats no draw more often than its weight demands.

    Unless ``shuffled``, a draw's repeats stand together. An effective size that is estimated from
    autocorrelation then comes to (Σ repeats)² / Σ repeats², as it should.
    """
    seed = derive_seed(seed, "sample")
    order = permutation(len(atoms), seed)
    marks = (uniforms((1,), seed + 1) + permutation(count, seed + 2)) / count
    picks = torch.searchsorted(log_weights[order].softmax(0).cumsum(0), marks)
    picks = picks if shuffled else picks.sort().values
    chosen = order[picks.clamp(max=len(atoms) - 1)]
    return lambda draws: atoms[chosen[draws]]

"""Seeded random numbers that leave the global generator alone."""

from __future__ import annotations

import hashlib
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pyrofed.support.limits import FULL_GUIDE


def derive_seed(*parts: object) -> int:
    """An independent seed for each purpose, the same in every process."""
    return int.from_bytes(
        hashlib.blake2b(
            repr(tuple(int(p) if isinstance(p, np.integer) else p for p in parts)).encode(),
            digest_size=7,
        ).digest()
    )


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(seed))


def normals(shape: tuple[int, ...], seed: int) -> Tensor:
    drawn = torch.randn(shape, generator=_generator(seed), dtype=torch.float64, device="cpu")
    return drawn.to(torch.get_default_device())


def uniforms(shape: tuple[int, ...], seed: int) -> Tensor:
    drawn = torch.rand(shape, generator=_generator(seed), dtype=torch.float64, device="cpu")
    return drawn.to(torch.get_default_device())


def permutation(size: int, seed: int) -> Tensor:
    drawn = torch.randperm(size, generator=_generator(seed), device="cpu")
    return drawn.to(torch.get_default_device())


def sobol(count: int, dim: int, seed: int) -> Tensor:
    """Scrambled Sobol points strictly inside the unit cube."""
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(dim, scramble=True, seed=seed)
        points = engine.draw(count, dtype=torch.float64).clamp(1e-10, 1 - 1e-10)
    return points.to(torch.get_default_device())


def balanced_normals(count: int, dim: int, seed: int) -> Tensor:
    """Antithetic standard normals, (count, dim), whose variances are exactly one.

    Given at least ``2 * dim`` of them their covariance is exactly the identity, which
    makes expectations of quadratics exact. Callers must not change the result in place.
    """
    return _balanced_normals(count // 2, dim, seed).to(torch.get_default_device())


@lru_cache(maxsize=8)
def _balanced_normals(pairs: int, dim: int, seed: int) -> Tensor:
    # Whitening is cubic in the dimension and needs more draws than dimensions.
    if dim <= min(pairs, FULL_GUIDE.most):
        half = torch.special.ndtri(sobol(pairs, dim, seed))
        left, _, right = torch.linalg.svd(half, full_matrices=False)
        half = left @ right * pairs**0.5
    else:
        half = normals((pairs, dim), seed)
        half = half / half.square().mean(0).sqrt()
    return torch.cat([half, -half])

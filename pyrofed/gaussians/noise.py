"""Seeded random numbers that leave the global generator alone."""

from __future__ import annotations

import hashlib
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from pyrofed.support.limits import WIDE

#: Two such passes make a matrix's entries look Gaussian, and a third any sum of a few of them.
MIXING_PASSES = 3
#: A wide model's draws are too large to keep between calls, but all who hold them share one copy.
_IN_USE: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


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


def normals(shape: tuple[int, ...], seed: int, dtype: torch.dtype = torch.float64) -> Tensor:
    drawn = torch.randn(shape, generator=_generator(seed), dtype=dtype, device="cpu")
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
    pairs = count // 2
    if dim <= WIDE:
        return _kept_normals(pairs, dim, seed).to(torch.get_default_device())
    key = pairs, dim, seed, torch.get_default_device()
    if (noise := _IN_USE.get(key)) is None:
        noise = _IN_USE[key] = _balanced_normals(pairs, dim, seed)
    return noise


def _balanced_normals(pairs: int, dim: int, seed: int) -> Tensor:
    if dim > pairs:
        return _scaled_normals(pairs, dim, seed)
    if dim > WIDE:
        half = _orthogonal_normals(pairs, dim, seed)
    else:
        half = torch.special.ndtri(sobol(pairs, dim, seed))
        left, _, right = torch.linalg.svd(half, full_matrices=False)
        half = left @ right * pairs**0.5
    return torch.cat([half, -half])


_kept_normals = lru_cache(maxsize=8)(_balanced_normals)


def _scaled_normals(pairs: int, dim: int, seed: int) -> Tensor:
    """Made in place, since they are most of the memory of a large diagonal guide."""
    noise = torch.empty(2 * pairs, dim, dtype=torch.float64, device="cpu")
    half, opposite = noise[:pairs], noise[pairs:]
    half.normal_(generator=_generator(seed))
    half /= torch.square(half, out=opposite).mean(0).sqrt()
    torch.neg(half, out=opposite)
    return noise.to(torch.get_default_device())


def _orthogonal_normals(pairs: int, dim: int, seed: int) -> Tensor:
    """(pairs, dim), with orthogonal columns and nearly Gaussian entries, in quadratic time.

    Each pass flips signs at random and takes the Hartley transform. Both keep columns orthogonal.
    """
    signs = normals((MIXING_PASSES, pairs), seed).sign()
    columns = torch.eye(dim, pairs, dtype=torch.float64).mul_(pairs**0.5)
    for some in columns.split(64):
        for flips in signs:
            spectrum = torch.fft.fft(some * flips, norm="ortho")
            torch.sub(spectrum.real, spectrum.imag, out=some)
    return columns.mT

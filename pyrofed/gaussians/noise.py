"""Seeded random numbers that leave the global generator alone."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from pyrofed.support.limits import WIDE

#: Two such passes make a matrix's entries look Gaussian, and a third any sum of a few of them.
MIXING_PASSES = 3
#: Torch makes normals in blocks of this many. So rows taken as many at a time are the same numbers
#: as if all were made at once.
NORMALS_BLOCK = 16


@dataclass(frozen=True, eq=False)
class WideNormals:
    """Antithetic draws that would be most of a fit's memory. Only those indexed are made whole."""

    #: (pairs, dim): the first of each pair, before it is multiplied by ``scale``.
    half: Tensor
    scale: Tensor

    def __len__(self) -> int:
        return 2 * len(self.half)

    def __getitem__(self, places: Tensor | slice) -> Tensor:
        pairs = len(self.half)
        places = torch.arange(len(self), device=self.half.device)[places]
        signs = torch.where(places < pairs, 1, -1)[:, None]
        return self.half[places % pairs].double().mul_(signs).mul_(self.scale)


#: (draws, dim), of which the second half is minus the first.
Noise = Tensor | WideNormals

#: A wide model's draws are too large to keep between calls, but all who hold them share one copy.
_IN_USE: WeakValueDictionary[object, WideNormals] = WeakValueDictionary()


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
    noise = compact_normals(count, dim, seed)
    return noise if isinstance(noise, Tensor) else noise[:]


def compact_normals(count: int, dim: int, seed: int) -> Noise:
    """`balanced_normals`, for a caller that takes a few of them at a time."""
    pairs = count // 2
    if dim <= WIDE:
        return _narrow_normals(pairs, dim, seed).to(torch.get_default_device())
    key = pairs, dim, seed, torch.get_default_device()
    if (noise := _IN_USE.get(key)) is None:
        make = _scaled_normals if dim > pairs else _orthogonal_normals
        noise = _IN_USE[key] = make(pairs, dim, seed)
    return noise


@lru_cache(maxsize=8)
def _narrow_normals(pairs: int, dim: int, seed: int) -> Tensor:
    if dim > pairs:
        half = normals((pairs, dim), seed)
        half /= half.square().mean(0).sqrt()
    else:
        half = torch.special.ndtri(sobol(pairs, dim, seed))
        left, _, right = torch.linalg.svd(half, full_matrices=False)
        half = left @ right * pairs**0.5
    return torch.cat([half, -half])


def _scaled_normals(pairs: int, dim: int, seed: int) -> WideNormals:
    """A rounded normal is as good a draw as any, so long as it is scaled after the rounding."""
    generator = _generator(seed)
    half = torch.empty(pairs, dim, dtype=torch.float16, device="cpu")
    squares = torch.zeros(dim, dtype=torch.float64, device="cpu")
    for some in half.split(NORMALS_BLOCK):
        some.copy_(torch.randn(some.shape, generator=generator, dtype=torch.float64, device="cpu"))
        for row in some:
            squares += row.double().square()
    device = torch.get_default_device()
    return WideNormals(half.to(device), (squares / pairs).rsqrt().to(device))


def _orthogonal_normals(pairs: int, dim: int, seed: int) -> WideNormals:
    """(pairs, dim), with orthogonal columns and nearly Gaussian entries, in quadratic time.

    Each pass flips signs at random and takes the Hartley transform. Both keep columns orthogonal.
    """
    signs = normals((MIXING_PASSES, pairs), seed).sign()
    columns = torch.eye(dim, pairs, dtype=torch.float64).mul_(pairs**0.5)
    for some in columns.split(64):
        for flips in signs:
            spectrum = torch.fft.fft(some * flips, norm="ortho")
            torch.sub(spectrum.real, spectrum.imag, out=some)
    return WideNormals(columns.mT, columns.new_ones(dim))

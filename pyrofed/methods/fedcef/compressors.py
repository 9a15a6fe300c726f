"""Compressors. Error feedback needs each to contract: E‖C(v) − v‖² ≤ (1 − δ) ‖v‖² with δ > 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import require, require_count, require_positive
from pyrofed.io.records import encodable
from pyrofed.methods.fedcef import wire


class Compressor:
    """The base of all compressors. A subclass needs only `compress`.

    What `compress` returns is scaled to lie as near to the vector as it can, so that it contracts,
    and its nonzero entries are sent. For a shorter code, write `encode` and `decode` instead.
    To reach separate sites, a subclass must keep each of its arguments under the same name.

    Example:
        >>> class AboveAverage(Compressor):
        ...     def compress(self, vector, seed):
        ...         return vector * (vector.abs() >= vector.abs().mean())
    """

    #: Whether it spends its bytes on some entries. Those that cannot matter are then zeroed first.
    selects: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        encodable(cls.__name__)(cls)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    def __call__(self, vector: Tensor, seed: int = 0) -> Tensor:
        """What arrives when a vector is sent."""
        return self.decode(self.encode(vector.cpu(), seed), len(vector), vector.dtype).to(vector)

    def compress(self, vector: Tensor, seed: int) -> Tensor:
        """A vector like this one, with few nonzero entries. Any randomness comes from ``seed``."""
        raise NotImplementedError

    def encode(self, vector: Tensor, seed: int) -> bytes:
        """The message for a finite vector on the CPU."""
        with torch.device("cpu"):
            kept: Any = self.compress(vector.clone(), seed)
        require(
            isinstance(kept, Tensor) and kept.shape == vector.shape,
            f"{type(self).__name__}.compress must return a tensor of the shape that it was given.",
        )
        kept = kept.detach().to(vector).nan_to_num(0, 0, 0)
        return wire.pack_vector(kept * _best_scale(kept.numpy(), vector.numpy()))

    def decode(self, message: bytes, dim: int, dtype: torch.dtype) -> Tensor:
        """The vector that a message stands for. It raises `ValueError` if there is none."""
        return wire.unpack_vector(message, dim, dtype)


def _best_scale(kept: np.ndarray, vector: np.ndarray) -> float:
    kept = kept.astype(float)
    return float(kept @ vector / square) if (square := kept @ kept) else 0.0


@dataclass(frozen=True)
class NoCompression(Compressor):
    """Every entry, in full precision."""

    selects = False

    def encode(self, vector: Tensor, seed: int) -> bytes:
        return wire.pack_floats(vector)

    def decode(self, message: bytes, dim: int, dtype: torch.dtype) -> Tensor:
        return wire.unpack_floats(message, dim, dtype)


@dataclass(frozen=True)
class _Sparsifier(Compressor):
    fraction: float = 0.01

    def __post_init__(self) -> None:
        require_positive("fraction", self.fraction, most=1)

    def count(self, dim: int) -> int:
        return max(1, math.ceil(round(self.fraction * dim, 6)))


class TopK(_Sparsifier):
    """The entries of largest magnitude.

    Args:
        fraction: The share of entries to keep, rounded up to a whole number.
    """

    def encode(self, vector: Tensor, seed: int) -> bytes:
        values = vector.numpy()
        first = len(values) - self.count(len(values))
        return wire.pack_entries(values, np.sort(np.abs(values).argpartition(first)[first:]))


class RandomK(_Sparsifier):
    """Entries drawn at random from the nonzero ones. They are not scaled up, so it contracts.

    Args:
        fraction: The share of entries to keep, rounded up to a whole number.
    """

    def encode(self, vector: Tensor, seed: int) -> bytes:
        values = vector.numpy()
        nonzero = np.flatnonzero(values)
        count = min(len(nonzero), self.count(len(values)))
        drawn = np.random.default_rng(seed).choice(nonzero, count, replace=False, shuffle=False)
        return wire.pack_entries(values, np.sort(drawn))


@dataclass(frozen=True)
class Sign(Compressor):
    """One bit for each entry: its sign, times the mean magnitude."""

    selects = False

    def encode(self, vector: Tensor, seed: int) -> bytes:
        values = vector.numpy()
        return wire.pack_scale(np.abs(values).mean(dtype=float)) + wire.pack_codes(values > 0, 1)

    def decode(self, message: bytes, dim: int, dtype: torch.dtype) -> Tensor:
        scale, rest = wire.split_scale(message, dtype)
        return torch.from_numpy(np.where(wire.unpack_codes(rest, dim, 1), scale, -scale)).to(dtype)


@dataclass(frozen=True)
class Quantise(Compressor):
    """Each entry rounded at random to one of a few even levels, then scaled so that it contracts.

    Args:
        bits: For each entry, from 2 to 8.
    """

    bits: int = 4

    selects = False

    def __post_init__(self) -> None:
        require_count("bits", self.bits)
        require(2 <= self.bits <= 8, f"`bits` must be from 2 to 8, not {self.bits}. 1 is Sign().")

    @property
    def _top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def encode(self, vector: Tensor, seed: int) -> bytes:
        values = vector.numpy()
        exact = values / (np.abs(values).max() or 1) * self._top
        noise = np.random.default_rng(seed).random(len(values))
        levels = np.floor(exact + noise).clip(-self._top, self._top)
        scale = wire.pack_scale(_best_scale(levels, values) * self._top)
        return scale + wire.pack_codes(levels + self._top, self.bits)

    def decode(self, message: bytes, dim: int, dtype: torch.dtype) -> Tensor:
        scale, rest = wire.split_scale(message, dtype)
        codes = wire.unpack_codes(rest, dim, self.bits)
        wire.check(codes.max() <= 2 * self._top, "a level is out of range")
        return torch.from_numpy((codes / self._top - 1) * scale).to(dtype)


def transmit(
    compressor: Compressor, vectors: Tensor, seeds: Sequence[int]
) -> tuple[list[bytes | None], Tensor]:
    """A message for each row, or None if it is not finite, and the rows that will arrive."""
    rows = vectors.cpu()
    messages = list[bytes | None]()
    arrived = torch.zeros_like(rows)
    are_finite = rows.sum(1).isfinite().tolist()
    for row, target, seed, is_finite in zip(rows, arrived, seeds, are_finite, strict=True):
        messages.append(message := compressor.encode(row, seed) if is_finite else None)
        if message is not None:
            target.copy_(receive(compressor, message, len(row), row.dtype))
    return messages, arrived.to(vectors.device)


def receive(compressor: Compressor, message: bytes, dim: int, dtype: torch.dtype) -> Tensor:
    """A user's own decoder is held to the same terms as ours."""
    if type(compressor).decode.__module__ == __name__:
        return compressor.decode(message, dim, dtype)
    try:
        vector = compressor.decode(message, dim, dtype).to("cpu", dtype)
    except Exception as error:
        raise ValueError(f"{type(compressor).__name__} cannot decode the message.") from error
    wire.check(vector.shape == (dim,) and vector.isfinite().all(), "it decodes to no valid vector")
    return vector


def require_compressor(compressor: object) -> None:
    require(
        isinstance(compressor, Compressor),
        "`compressor` must be a compressor such as TopK(0.01), NoCompression() or an instance of "
        f"your own subclass of Compressor, not {compressor!r}.",
    )
    kind: Any = type(compressor)
    require(
        kind.compress is not Compressor.compress or kind.encode is not Compressor.encode,
        f"{kind.__name__} must define `compress`, or else `encode` and `decode`.",
    )

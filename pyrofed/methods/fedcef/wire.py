"""Vectors as the bytes that cross the wire. A reader raises `ValueError` on anything malformed.

A reader is told how many entries to expect, so it never allocates by a size that it has read.
"""

from __future__ import annotations

import struct

import numpy as np
import torch
from torch import Tensor

_TYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype("<f4"),
    torch.float64: np.dtype("<f8"),
}
_COUNT = struct.Struct("<I")
_SCALE = struct.Struct("<d")
#: The codes of `pack_magnitudes` for each doubling, and its code for zero.
_CODES_IN_OCTAVE = 2
_ZERO_CODE = 255
_TOP = 2**15 - 1


def check(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(f"The message is malformed: {problem}.")


def split(message: bytes, length: int) -> tuple[bytes, bytes]:
    check(len(message) >= length, "it is too short")
    return message[:length], message[length:]


def pack_floats(values: Tensor) -> bytes:
    return values.cpu().numpy().astype(_TYPES[values.dtype], copy=False).tobytes()


def unpack_floats(message: bytes, count: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(_floats(message, count, dtype).copy())


def _floats(message: bytes, count: int, dtype: torch.dtype) -> np.ndarray:
    check(len(message) == count * dtype.itemsize, "its length is wrong")
    values = np.frombuffer(message, _TYPES[dtype])
    check(np.isfinite(values).all(), "a value is not finite")
    return values


def pack_halves(values: Tensor) -> bytes:
    """As bfloat16, which has the range of float32 and is right to 0.4%."""
    return values.to("cpu", torch.bfloat16).view(torch.int16).numpy().astype("<i2").tobytes()


def unpack_halves(message: bytes, count: int) -> Tensor:
    check(len(message) == 2 * count, "its length is wrong")
    codes = torch.from_numpy(np.frombuffer(message, "<i2").astype(np.int16))
    values = codes.view(torch.bfloat16).float()
    check(values.isfinite().all(), "a value is not finite")
    return values


def rounded(number: float) -> float:
    """To two digits, which take fewer bytes in a request."""
    return float(f"{number:.2g}")


def pack_scale(scale: float) -> bytes:
    return _SCALE.pack(scale)


def split_scale(message: bytes, dtype: torch.dtype = torch.float64) -> tuple[float, bytes]:
    head, rest = split(message, _SCALE.size)
    (scale,) = _SCALE.unpack(head)
    check(0 <= scale <= torch.finfo(dtype).max, "its scale is negative or not finite")
    return scale, rest


def pack_vector(vector: Tensor) -> bytes:
    """Its nonzero entries or all of them, whichever is shorter."""
    values = vector.cpu().numpy()
    return pack_entries(values, np.flatnonzero(values != 0))


def pack_entries(values: np.ndarray, index: np.ndarray) -> bytes:
    """A vector that is zero except at an ascending ``index``."""
    dim = len(values)
    kind = values.dtype.newbyteorder("<")
    if _index_bytes(len(index), dim) + len(index) * kind.itemsize < dim * kind.itemsize:
        return pack_index(index, dim) + values[index].astype(kind, copy=False).tobytes()
    dense = np.zeros(dim, kind)
    dense[index] = values[index]
    return pack_dense(torch.from_numpy(dense))


def pack_dense(vector: Tensor) -> bytes:
    return _COUNT.pack(len(vector) + 1) + pack_floats(vector)


def unpack_vector(message: bytes, dim: int, dtype: torch.dtype) -> Tensor:
    if message.startswith(_COUNT.pack(dim + 1)):
        return unpack_floats(message[_COUNT.size :], dim, dtype)
    index, rest = split_index(message, dim)
    vector = np.zeros(dim, _TYPES[dtype])
    vector[index] = _floats(rest, len(index), dtype)
    return torch.from_numpy(vector)


def _index_bytes(count: int, dim: int) -> int:
    return count + (count + (dim >> 8) + 7) // 8


def pack_index(index: np.ndarray, dim: int) -> bytes:
    """Elias-Fano coding: each low byte as it is, and the rest in unary. At 1% it takes 9.4 bits."""
    marks = np.zeros(len(index) + (dim >> 8), np.uint8)
    marks[(index >> 8) + np.arange(len(index))] = 1
    return _COUNT.pack(len(index)) + index.astype(np.uint8).tobytes() + np.packbits(marks).tobytes()


def split_index(message: bytes, dim: int) -> tuple[np.ndarray, bytes]:
    """The ascending positions with which a message starts, and the rest of it."""
    head, rest = split(message, _COUNT.size)
    (count,) = _COUNT.unpack(head)
    check(count <= dim, "it has too many entries")
    coded, rest = split(rest, _index_bytes(count, dim))
    codes = np.frombuffer(coded, np.uint8)
    (marks,) = np.unpackbits(codes[count:]).nonzero()
    check(len(marks) == count, "its positions do not match their count")
    index = (marks - np.arange(count)) << 8 | codes[:count]
    is_sound = not count or (index[-1] < dim and (index[1:] > index[:-1]).all())
    check(is_sound, "a position is repeated or out of range")
    return index, rest


def pack_positions(index: Tensor, dim: int) -> bytes:
    return pack_index(index.cpu().numpy(), dim)


def split_positions(message: bytes, dim: int) -> tuple[Tensor, bytes]:
    index, rest = split_index(message, dim)
    return torch.as_tensor(index), rest


def pack_codes(codes: np.ndarray, bits: int) -> bytes:
    """Integers below 2 ** bits, for at most eight bits."""
    if bits == 8:
        return codes.astype(np.uint8).tobytes()
    return np.packbits(np.unpackbits(codes.astype(np.uint8)[:, None], axis=1)[:, -bits:]).tobytes()


def unpack_codes(message: bytes, count: int, bits: int) -> np.ndarray:
    check(len(message) == (count * bits + 7) // 8, "its length is wrong")
    codes = np.frombuffer(message, np.uint8)
    if bits == 8:
        return codes
    digits = np.unpackbits(codes, count=count * bits).reshape(count, bits)
    return np.packbits(digits, axis=1)[:, 0] >> (8 - bits)


def pack_fixed(vector: Tensor) -> bytes:
    """Two bytes for each entry, in even steps up to the largest."""
    values = vector.cpu().numpy()
    largest = np.abs(values).max()
    return pack_scale(largest) + np.rint(values / (largest or 1) * _TOP).astype("<i2").tobytes()


def unpack_fixed(message: bytes, count: int) -> Tensor:
    largest, rest = split_scale(message, torch.float32)
    check(len(rest) == 2 * count, "its length is wrong")
    return torch.from_numpy(np.frombuffer(rest, "<i2") * (largest / _TOP))


def pack_triangle(matrix: Tensor) -> bytes:
    """The lower triangle of a square matrix."""
    return pack_fixed(matrix[tuple(torch.tril_indices(*matrix.shape))])


def unpack_triangle(message: bytes, size: int) -> Tensor:
    entries = unpack_fixed(message, size * (size + 1) // 2)
    lower = entries.new_zeros(size, size)
    lower[tuple(torch.tril_indices(size, size, device="cpu"))] = entries
    return lower


def pack_magnitudes(vector: Tensor) -> bytes:
    """Numbers that are not negative, at one byte each and to within 19%."""
    values = vector.double().cpu().numpy()
    largest = values.max()
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        codes = np.minimum(np.rint(_CODES_IN_OCTAVE * np.log2(largest / values)), _ZERO_CODE - 1)
    return pack_scale(largest) + pack_codes(np.where(values > 0, codes, _ZERO_CODE), 8)


def unpack_magnitudes(message: bytes, dim: int) -> Tensor:
    largest, rest = split_scale(message)
    codes = unpack_codes(rest, dim, 8)
    return torch.from_numpy(largest * 0.5 ** (codes / _CODES_IN_OCTAVE) * (codes != _ZERO_CODE))

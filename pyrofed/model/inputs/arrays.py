"""Arrays, columns and lists as tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

ARRAYS = (np.ndarray, pd.Series, pd.Index, pd.DataFrame, pd.api.extensions.ExtensionArray)

#: Image libraries read the range of a pixel from these types, so tensors and arrays keep them.
SMALL_INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16)


def as_tensors(value: Any) -> Any:
    """Convert the arrays of numbers in a value. Raises `TypeError` for other arrays."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, ARRAYS):
        tensor = torch.from_numpy(_numbers(value))
        # In a table, a small type is only a way to store the numbers.
        is_table = not isinstance(value, np.ndarray)
        return tensor.long() if is_table and tensor.dtype in SMALL_INTEGERS else tensor
    if type(value) is dict:
        return {key: as_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_tensors, value))
    return value


def stacked(items: list[Any]) -> Any:
    """A list of numbers, or of equally long lists of them, as one tensor. Other lists stay."""
    if not items:
        return torch.zeros(0, dtype=torch.float64)
    if all(isinstance(item, Tensor) and not item.dim() for item in items):
        return torch.stack(items)
    if any(isinstance(item, (Tensor, dict, *ARRAYS)) for item in items):
        return as_tensors(items)
    try:
        array = np.array(items)
    except ValueError:  # ragged
        return [stacked(item) if type(item) is list else item for item in items]
    return as_tensors(array)


def widened(tensor: Tensor, kept: tuple[torch.dtype, ...] = (), copy: bool = True) -> Tensor:
    """In the types that fits use. It is a copy, so that no model can change the user's data."""
    if tensor.is_complex():
        raise TypeError
    wide = torch.float64 if tensor.is_floating_point() else torch.int64
    dtype = tensor.dtype if tensor.dtype in (torch.bool, *kept) else wide
    return tensor.detach().to(torch.get_default_device(), dtype, copy=copy)


def _numbers(value: Any) -> np.ndarray:
    """A writable array of numbers, with NaN for whatever is missing."""
    if isinstance(value, pd.DataFrame):
        return np.stack([_numbers(column) for _, column in value.items()], -1)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.filled(value.astype(float), np.nan)
    # Passing a series itself is slow: NumPy looks for attributes, and pandas for such labels.
    array = np.asarray(value.values if isinstance(value, pd.Series) else value)
    if array.dtype == object:
        array = _from_objects(array)
    if array.dtype.kind not in "biuf":
        raise TypeError
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _from_objects(array: np.ndarray) -> np.ndarray:
    kind = pd.api.types.infer_dtype(array.ravel(), skipna=True)
    if kind not in ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"):
        raise TypeError
    missing = pd.isna(array)
    exact = {} if missing.any() else {"boolean": bool, "integer": int}
    return np.where(missing, np.nan, array).astype(exact.get(kind, float))

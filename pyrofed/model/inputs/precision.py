"""Running a model on data that came in a narrow type, with the meaning that it had there."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_float
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrofed.io.records import map_tensors
from pyrofed.model.inputs.arrays import SMALL_INTEGERS

#: The operations whose result can be too large, or too small, for the type of their operands.
_ARITHMETIC = {"add", "sub", "mul", "pow", "neg", "square", "abs", "matmul", "diff", "outer"}
_ARITHMETIC |= {f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")}
_ARITHMETIC |= {"rsub", "subtract", "multiply", "negative", "mm", "mv", "dot", "einsum"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_COMPARISONS |= {f"__{name}__" for name in _COMPARISONS}
_COMPARISONS |= {"greater", "greater_equal", "less", "less_equal", "not_equal"}
#: These look up each of one operand's values among all of the other's.
_LOOKUPS = {"isin", "bucketize", "searchsorted"}


class WideIntegers(TorchFunctionMode):
    """Small integers keep their type until arithmetic would wrap around, or torch rejects them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name not in _ARITHMETIC | _COMPARISONS:
            try:
                return func(*args, **kwargs)
            except (RuntimeError, IndexError):
                if works_in_place(name):
                    return func(args[0], *map_tensors(_long, args[1:]), **kwargs)
        return func(*map_tensors(_long, tuple(args)), **map_tensors(_long, kwargs))


def works_in_place(operation: str) -> bool:
    """Whether it changes its first operand, which a copy therefore cannot replace."""
    return operation == "__setitem__" or (operation.endswith("_") and not operation.endswith("__"))


def _long(tensor: Tensor) -> Tensor:
    return tensor.long() if tensor.dtype in SMALL_INTEGERS else tensor


def compares_floats(operation: str, args: Any) -> bool:
    """Whether this is a comparison that float32's rounding could decide."""
    if operation not in _COMPARISONS | _LOOKUPS or len(args) < 2:
        return False
    return all(
        value.is_floating_point()
        if isinstance(value, Tensor)
        else isinstance(value, float) and value != c_float(value).value
        for value in args[:2]
    )


def tied(operation: str, one: Any, other: Any) -> tuple[Tensor, Tensor]:
    """The operands, made equal where one is the other as float32 holds it.

    A dose of 0.1 in float32 widens to 0.10000000149, and ``dose == 0.1`` must still hold.
    """
    one, other = (torch.as_tensor(value, dtype=torch.float64) for value in (one, other))
    if operation in _LOOKUPS:
        return _rounded(one), _rounded(other)
    is_tie = (one == _rounded(other)) | (_rounded(one) == other)
    return torch.where(is_tie, other, one), other


def _rounded(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32).to(torch.float64)

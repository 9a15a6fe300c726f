"""Running models that were written for float32, or for one draw at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrofed.model.inputs.precision import compares_floats, tied, works_in_place

_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "mv", "dot", "linear", "einsum"}
_DIFFERENCES = {"sub", "__sub__", "__rsub__"}
_BUFFERS = {"zeros", "ones", "empty", "full", "eye"}
_BUFFERS |= {f"new_{n}" for n in _BUFFERS} | {f"{n}_like" for n in _BUFFERS} | {"clone"}


class Float32Detector(TorchFunctionMode):
    """Notices any float32 tensor. One times a float64 scalar is float32, without any error."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= any(
            isinstance(value, Tensor) and value.dtype == torch.float32 for value in (result, *args)
        )
        return result


class ComparisonDetector(TorchFunctionMode):
    """Notices a comparison that the rounding of float32 data could decide."""

    def __init__(self, dtypes: Collection[torch.dtype]) -> None:
        super().__init__()
        self.is_rounded = torch.float32 in dtypes
        self.seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= self.is_rounded and compares_floats(getattr(func, "__name__", ""), args)
        return func(*args, **(kwargs or {}))


class Lenient(TorchFunctionMode):
    """Makes common idioms run in float64 and under `torch.vmap`, at some cost per operation.

    Float32 tensors that a model holds or asks for are widened, as are integers in matrix
    products and booleans in differences. Comparisons allow for float32's rounding.
    Given ``batched``, a zero that carries vmap's axes, new buffers gain those axes too, so that
    the model can assign into them.
    """

    def __init__(self, batched: Tensor | None = None) -> None:
        super().__init__()
        self.batched = batched

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "float":
            return args[0].double()
        if name in ("__get__", "__set__"):
            attribute = func(*args)
            return torch.float64 if attribute is torch.float32 else attribute
        in_place = works_in_place(name)
        args = (*args[:in_place], *_widen(args[in_place:], name))
        if compares_floats(name, args):
            args = (*tied(name, *args[:2]), *args[2:])
        if name == "__setitem__" and _is_mask_fill(*args):
            args[0].masked_fill_(args[1], args[2])
            return None
        result = func(*args, **{key: _widen(value, name) for key, value in (kwargs or {}).items()})
        if self.batched is not None and name in _BUFFERS and result.is_floating_point():
            return result + self.batched
        return result


def _widen(value: Any, operation: str) -> Any:
    if isinstance(value, Tensor):
        if value.dtype == torch.bool and operation in _DIFFERENCES:
            return value.long()
        return value.double() if operation in _PRODUCTS or value.dtype == torch.float32 else value
    if type(value) in (list, tuple):
        return type(value)([_widen(item, operation) for item in value])
    return torch.float64 if value is torch.float32 else value


def _is_mask_fill(target: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == target.shape and isinstance(value, int | float)

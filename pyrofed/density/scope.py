"""The global state that models run under, set on entry and put back on exit."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro.ops import special
from pyro.poutine import runtime
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrofed.records import map_tensors


@contextmanager
def isolated(seed: int = 0, device: torch.device | str | None = None) -> Iterator[None]:
    """Run in float64 with private random state, parameters and handlers, and no validation.

    Pyro's own validation quotes data in its errors, so `checks` does that job instead.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        on_gpu = device is not None and torch.device(device).type == "cuda"
        stack.enter_context(torch.random.fork_rng(devices=[device] if on_gpu else []))
        stack.enter_context(pyro.get_param_store().scope())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_without_validation())
        stack.enter_context(_without_handlers())
        stack.enter_context(_whole_plates())
        stack.callback(setattr, special, "_SafeLog", special._SafeLog)
        special._SafeLog = _BatchedLog
        if device is not None and torch.device(device) != torch.get_default_device():
            stack.enter_context(torch.device(device))
        torch.set_default_dtype(torch.float64)
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _without_validation() -> Iterator[None]:
    in_torch = torch.distributions.Distribution._validate_args
    try:
        with pyro.distributions.validation_enabled(False):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(in_torch)


@contextmanager
def _without_handlers() -> Iterator[None]:
    """Hide the caller's handlers and plates, as when `Predictive` calls a result's guide."""
    handlers, dims = runtime._PYRO_STACK[:], runtime._DIM_ALLOCATOR._stack
    runtime._PYRO_STACK.clear()
    runtime._DIM_ALLOCATOR._stack = []
    try:
        yield
    finally:
        runtime._PYRO_STACK[:] = handlers
        runtime._DIM_ALLOCATOR._stack = dims


@contextmanager
def _whole_plates() -> Iterator[None]:
    """Ignore ``subsample_size``. No handler can: a plate rejects indices of another length."""
    original = SubsampleMessenger._subsample

    def whole(name: str, size: Any = None, subsample_size: Any = None, *rest: Any) -> Any:
        return original(name, size, None, *rest)

    SubsampleMessenger._subsample = staticmethod(whole)
    try:
        yield
    finally:
        SubsampleMessenger._subsample = staticmethod(original)


class _BatchedLog:
    """Pyro's `safe_log`, which `DiscreteHMM` uses, in a form that `torch.vmap` accepts."""

    @staticmethod
    def apply(x: Tensor) -> Tensor:
        return torch.where(x == 0, -torch.inf, x.clamp(min=torch.finfo(x.dtype).tiny).log())


_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "mv", "dot", "linear", "einsum"}
_FACTORIES = {"zeros", "ones", "empty", "full", "eye"}
_FACTORIES |= {f"new_{name}" for name in _FACTORIES} | {f"{name}_like" for name in _FACTORIES}


class Lenient(TorchFunctionMode):
    """Makes common idioms run in float64 and under `torch.vmap`, at some cost per operation.

    Float32 tensors that a model holds, and integers in matrix products, are widened. Given
    ``batched``, a zero that carries vmap's axes, new buffers gain those axes too, so that the
    model can assign into them, as `OrderedLogistic` does.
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
            return func(*args)

        def widen(tensor: Tensor) -> Tensor:
            return tensor.double() if tensor.dtype == torch.float32 or name in _PRODUCTS else tensor

        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        args = args[:in_place] + map_tensors(widen, args[in_place:])
        if name == "__setitem__" and _is_mask_fill(*args):
            args[0].masked_fill_(args[1], args[2])
            return None
        result = func(*args, **map_tensors(widen, kwargs or {}))
        if name in _FACTORIES and result.is_floating_point():
            return result.double() if self.batched is None else result.double() + self.batched
        return result


def _is_mask_fill(target: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == target.shape and isinstance(value, int | float)

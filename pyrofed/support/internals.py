"""Every private part of torch and Pyro that pyrofed reads or patches. No other file uses one.

Either library may move these in any release. tests/support/test_internals.py then names the part
that moved, and only this file has to follow. `PATCHES` lists all that we replace, and why.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import hmm
from pyro.poutine import runtime
from pyro.poutine.infer_config_messenger import InferConfigMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.reparam_messenger import ReparamMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.distributions import transform_to
from torch.nn.functional import pad
from torch.utils import _python_dispatch, _pytree

Message = Mapping[str, Any]

# What we patch while a model runs

#: The key in a site's ``infer`` that names the site which a reparametriser replaced with it.
STANDS_FOR = "_pyrofed_stands_for"

_pyros_subsample = SubsampleMessenger._subsample
_pyros_plate = SubsampleMessenger._process_message
_pyros_reparam = ReparamMessenger._pyro_sample
_pyros_ordered_logistic = dist.OrderedLogistic.__init__


def _whole_plate(name: str, size: Any = None, subsample_size: Any = None, *rest: Any) -> Any:
    if isinstance(size, int) and size == 0:
        return -1, -1, torch.arange(0)
    return _pyros_subsample(name, size, None, *rest)


def _unscaled_plate(self: Any, msg: dict[str, Any]) -> None:
    scale = msg["scale"]
    _pyros_plate(self, msg)
    msg["scale"] = scale


def _labelled_reparam(self: Any, msg: dict[str, Any]) -> None:
    with InferConfigMessenger(lambda _: {STANDS_FOR: msg["name"]}):
        _pyros_reparam(self, msg)


def _log_matmul_exp(x: Tensor, y: Tensor) -> Tensor:
    limits = torch.finfo(x.dtype)
    x_shift = x.detach().amax(-1, keepdim=True).clamp(min=limits.min)
    y_shift = y.detach().amax(-2, keepdim=True).clamp(min=limits.min)
    product = (x - x_shift).exp() @ (y - y_shift).exp()
    logs = torch.where(product == 0, -torch.inf, product.clamp(min=limits.tiny).log())
    return logs + x_shift + y_shift


def _broadcast_shapes(*shapes: Any) -> torch.Size:
    return torch.Size(np.broadcast_shapes(*shapes))


class OrderedLogistic(dist.OrderedLogistic):
    """Pyro's, except that every level's probability is worked out only if it is asked for."""

    def __init__(self, predictor: Tensor, cutpoints: Tensor, validate_args: Any = None) -> None:
        shape = _broadcast_shapes(predictor.shape, cutpoints.shape[:-1])
        self.predictor = predictor.expand(shape)
        self.cutpoints = cutpoints.expand(*shape, -1)
        self._num_events = cutpoints.shape[-1] + 1
        torch.distributions.Distribution.__init__(self, shape, validate_args=validate_args)

    @cached_property
    def probs(self) -> Tensor:
        up_to = (self.cutpoints - self.predictor[..., None]).sigmoid()
        return pad(up_to, (0, 1), value=1.0) - pad(up_to, (1, 0))

    @property
    def _param(self) -> Tensor:
        return self.probs

    def expand(self, batch_shape: Any, _instance: Any = None) -> OrderedLogistic:
        return OrderedLogistic(self.predictor.expand(batch_shape), self.cutpoints, False)


def _lazy_ordered_logistic(self: Any, *arguments: Any, **options: Any) -> None:
    if type(self) is dist.OrderedLogistic:  # a user's subclass stays as it is
        self.__class__ = OrderedLogistic
        OrderedLogistic.__init__(self, *arguments, **options)
    else:
        _pyros_ordered_logistic(self, *arguments, **options)


@dataclass(frozen=True)
class Patch:
    owner: Any
    name: str
    replacement: Any


PATCHES = (
    # Validation quotes data in its errors, and reads values, which `torch.vmap` forbids. The
    # set-up makes the same checks. Pyro's public switch would not restore torch's flag.
    Patch(pyro.distributions.util, "_VALIDATION_ENABLED", False),
    Patch(pyro.infer.util, "_VALIDATION_ENABLED", False),
    Patch(pyro.poutine.util, "_VALIDATION_ENABLED", False),
    Patch(torch.distributions.Distribution, "_validate_args", False),
    # Every row counts, so `subsample_size` is ignored. A handler cannot do that, because a plate
    # rejects indices of another length. Pyro also rejects an empty plate, but one client may well
    # have no censored rows, say.
    Patch(SubsampleMessenger, "_subsample", staticmethod(_whole_plate)),
    # Every row counts once, but Pyro would scale a `subsample` up to its plate's size.
    Patch(SubsampleMessenger, "_process_message", _unscaled_plate),
    # Names alone cannot tell "a_decentered", which Pyro made from "a", from a user's "a_scale".
    Patch(ReparamMessenger, "_pyro_sample", _labelled_reparam),
    # This step of `DiscreteHMM` uses an autograd function that `torch.vmap` rejects.
    Patch(hmm, "_logmatmulexp", _log_matmul_exp),
    # Only for speed. Distributions call it, and torch's version imports SymPy, which takes longer
    # than a small fit does.
    Patch(torch, "broadcast_shapes", _broadcast_shapes),
    # Only for speed. A row's density needs two of the levels, and Pyro works out all of them.
    Patch(dist.OrderedLogistic, "__init__", _lazy_ordered_logistic),
)


@contextmanager
def patched() -> Iterator[None]:
    """Apply `PATCHES`, and hide the caller's handlers and plates from the model."""
    no_plates = Patch(runtime._DIM_ALLOCATOR, "_stack", [])
    with ExitStack() as stack:
        for patch in (*PATCHES, no_plates):
            stack.callback(setattr, patch.owner, patch.name, vars(patch.owner)[patch.name])
            setattr(patch.owner, patch.name, patch.replacement)
        # Pyro's modules import this list by name, so it has to be changed in place.
        handlers = runtime._PYRO_STACK[:]
        runtime._PYRO_STACK.clear()
        try:
            yield
        finally:
            runtime._PYRO_STACK[:] = handlers


# What we read of Pyro


def is_deterministic(message: Message) -> bool:
    """Whether `pyro.deterministic` made this site."""
    return bool(message["infer"].get("_deterministic"))


def enumerated_variables(message: Message) -> dict[int, int]:
    """Axis → the number of the discrete variable whose values lie along it at this site."""
    return message["infer"].get("_dim_to_id", {})


def own_variable(message: Message) -> int | None:
    """The number of this site's own discrete variable, or None if it is not enumerated."""
    axis = message["infer"].get("_enumerate_dim")
    return None if axis is None else enumerated_variables(message)[axis]


def mask_of(masked_distribution: Any) -> Tensor | bool:
    return masked_distribution._mask


def stored_parameter(name: str) -> tuple[Tensor, Any]:
    """A parameter's value and support. The store's public lookup would track a gradient."""
    store = pyro.get_param_store()
    support = store._constraints[name]
    return transform_to(support)(store._params[name].detach()), support


def without_provenance(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_t", tensor)


def handled_model(model: Any) -> Any | None:
    """The model inside `poutine.trace(model)`, or None if this is no such wrapper."""
    return model.fn if isinstance(getattr(model, "msngr", None), Messenger) else None


# What we read of torch


def given_parameter(discrete: Any) -> Tensor:
    """``probs`` or ``logits``: the one that the distribution was built from."""
    return discrete._param


def write_count(tensor: Tensor) -> int:
    """A number that rises whenever the tensor is changed in place."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    """A number that a tensor shares with its views, even if it is empty."""
    return tensor.untyped_storage()._cdata


def without_function_modes() -> AbstractContextManager[Any]:
    """A context in which no `TorchFunctionMode` sees what is done."""
    return torch._C.DisableTorchFunction()


def leaves(tree: Any) -> list[Any]:
    """The items of nested tuples, lists and dicts."""
    return _pytree.tree_leaves(tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same tree with other items. It knows the outputs of Hugging Face's models too."""
    return _pytree.tree_map(function, tree)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Its ``__torch_dispatch__`` sees every tensor operation, those of a backward pass too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # To skip its compiler torch would import it, which takes longer than a small fit does.
        return False


class UncheckedLinearAlgebra(DispatchMode):
    """A factorisation that fails gives nonsense for its own matrix, and no error for the batch."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._linalg_check_errors.default:
            return None
        return func(*args, **(kwargs or {}))


#: The view that matrix products return their results through.
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def writes_to_argument(operation: Any) -> bool:
    return isinstance(operation, torch._ops.OpOverload) and operation._schema.is_mutable


def returns_view(operation: Any) -> bool | None:
    """None for anything but one of torch's operations."""
    return getattr(operation, "is_view", None)


def has_dtype_option(operation: Any) -> bool:
    if not isinstance(operation, torch._ops.OpOverload):
        return False
    return any(a.name == "dtype" and a.kwarg_only for a in operation._schema.arguments)


def operation_name(operation: Any) -> str | None:
    """Such as "add" for ``aten.add.Tensor``."""
    return getattr(operation, "_opname", None)


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias`` for float32 matrices on a CPU."""
    if not right.T.is_contiguous():  # with gaps in memory, it takes a thousand times as long
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")


def compiler_settings(most_kernels: int) -> AbstractContextManager[Any]:
    """Let `torch.compile` make a kernel for each value of a float, and up to this many in all."""
    return torch._dynamo.config.patch(recompile_limit=most_kernels, specialize_float=True)


def compiler_error() -> type[Exception]:
    """What a compiled function raises, before it does any work, if it cannot be compiled."""
    return torch._dynamo.exc.TorchDynamoException

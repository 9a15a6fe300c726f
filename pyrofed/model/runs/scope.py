"""The global state that models run under, set on entry and put back on exit."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions import hmm
from pyro.poutine import runtime
from pyro.poutine.infer_config_messenger import InferConfigMessenger
from pyro.poutine.reparam_messenger import ReparamMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor

from pyrofed.errors import SettingsError
from pyrofed.gaussians.global_seeds import seeded

#: The key in a site's ``infer`` that names the site which a reparametriser replaced with it.
STANDS_FOR = "_pyrofed_stands_for"

#: Torch's default type and random state, and Pyro's handlers, belong to the whole process. So
#: threads take turns: hold this to read or change any of them.
GLOBAL_STATE = threading.RLock()

_subsample = SubsampleMessenger._subsample
_apply_plate = SubsampleMessenger._process_message
_reparametrise = ReparamMessenger._pyro_sample


class _OpenScopes(threading.local):
    """This thread's scopes, outermost first: each one's exits, and how to enter it again."""

    def __init__(self) -> None:
        self.scopes: list[tuple[ExitStack, Callable[[], AbstractContextManager[None]]]] = []


_open = _OpenScopes()


@contextmanager
def isolated(seed: int = 0, device: torch.device | str | None = None) -> Iterator[None]:
    """Run in float64 with private random state, parameters and handlers, and no validation.

    Pyro's own validation quotes data in its errors, so `checks` does that job instead.
    """
    enter = partial(_own_state, seed, device)
    with ExitStack() as stack:
        stack.enter_context(enter())
        _open.scopes.append((stack, enter))
        try:
            yield
        finally:
            _open.scopes.pop()


@contextmanager
def released() -> Iterator[None]:
    """Leave this thread's scopes while it waits, so that other threads can work.

    They are then entered afresh, and their random state starts again from its seed.
    """
    scopes, _open.scopes = _open.scopes, []
    try:
        for stack, _ in reversed(scopes):
            stack.close()
        yield
    finally:
        _open.scopes = scopes
        for stack, enter in scopes:
            stack.enter_context(enter())


@contextmanager
def _own_state(seed: int, device: torch.device | str | None) -> Iterator[None]:
    _keep_freed_memory()
    with GLOBAL_STATE, ExitStack() as stack:
        stack.enter_context(seeded(seed, _usable(device)))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop")  # of our own use of vmap
        stack.enter_context(pyro.get_param_store().scope())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_without_handlers())
        for owner, name, value in _overrides():
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)
        if device is not None and torch.device(device) != torch.get_default_device():
            stack.enter_context(torch.device(device))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        yield


def _usable(device: torch.device | str | None) -> torch.device | str | None:
    if device is not None:
        try:
            torch.empty(0, dtype=torch.float64, device=device)
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            reason = str(error).partition("\n")[0]
            raise SettingsError(f"`device` {device!r} cannot be used here: {reason}") from None
    return device


@cache
def _keep_freed_memory() -> None:
    """glibc hands freed blocks back to the system, unless it has seen one this large come and go.

    Faulting their pages in again took a third of a large fit.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _overrides() -> list[tuple[Any, str, Any]]:
    validating = (pyro.distributions.util, pyro.infer.util, pyro.poutine.util)
    return [
        *((module, "_VALIDATION_ENABLED", False) for module in validating),
        (torch.distributions.Distribution, "_validate_args", False),
        # The caller's plates, as when `Predictive` calls a result's guide.
        (runtime._DIM_ALLOCATOR, "_stack", []),
        (SubsampleMessenger, "_subsample", staticmethod(_whole_plate)),
        (SubsampleMessenger, "_process_message", _apply_plate_unscaled),
        (ReparamMessenger, "_pyro_sample", _reparametrise_and_label),
        (hmm, "_logmatmulexp", _log_matmul_exp),
        (torch, "broadcast_shapes", _broadcast_shapes),
    ]


@contextmanager
def _without_handlers() -> Iterator[None]:
    handlers = runtime._PYRO_STACK[:]
    runtime._PYRO_STACK.clear()
    try:
        yield
    finally:
        runtime._PYRO_STACK[:] = handlers


def _whole_plate(name: str, size: Any = None, subsample_size: Any = None, *rest: Any) -> Any:
    """Ignore ``subsample_size``. No handler can: a plate rejects indices of another length."""
    if isinstance(size, int) and size == 0:
        # Pyro rejects an empty plate, but one client may well have, say, no censored rows.
        return -1, -1, torch.arange(0)
    return _subsample(name, size, None, *rest)


def _apply_plate_unscaled(self: Any, msg: dict[str, Any]) -> None:
    """Pyro scales a ``subsample`` up to its plate's size. Here each row counts once."""
    scale = msg["scale"]
    _apply_plate(self, msg)
    msg["scale"] = scale


def _reparametrise_and_label(self: Any, msg: dict[str, Any]) -> None:
    """Names cannot tell "a_decentered", which Pyro made, from a user's own "a_scale"."""
    with InferConfigMessenger(lambda _: {STANDS_FOR: msg["name"]}):
        _reparametrise(self, msg)


def _broadcast_shapes(*shapes: Any) -> torch.Size:
    """Many distributions call torch's, which takes longer to import SymPy than a fit takes."""
    return torch.Size(np.broadcast_shapes(*shapes))


def _log_matmul_exp(x: Tensor, y: Tensor) -> Tensor:
    """The step of `DiscreteHMM`, without the autograd function that `torch.vmap` rejects."""
    limits = torch.finfo(x.dtype)
    x_shift = x.detach().amax(-1, keepdim=True).clamp(min=limits.min)
    y_shift = y.detach().amax(-2, keepdim=True).clamp(min=limits.min)
    product = (x - x_shift).exp() @ (y - y_shift).exp()
    logs = torch.where(product == 0, -torch.inf, product.clamp(min=limits.tiny).log())
    return logs + x_shift + y_shift

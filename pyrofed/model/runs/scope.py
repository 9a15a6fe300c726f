"""The global state that models run under, set on entry and put back on exit."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial

import pyro
import torch

from pyrofed.errors import SettingsError
from pyrofed.gaussians.global_seeds import seeded
from pyrofed.support import internals
from pyrofed.support.dtypes import default_dtype

#: Torch's default type and random state, and Pyro's handlers, belong to the whole process. So
#: threads take turns: hold this to read or change any of them.
GLOBAL_STATE = threading.RLock()


class _OpenScopes(threading.local):
    """This thread's scopes, outermost first: each one's exits, and how to enter it again."""

    def __init__(self) -> None:
        self.scopes: list[tuple[ExitStack, Callable[[], AbstractContextManager[None]]]] = []


_open = _OpenScopes()


@contextmanager
def isolated(seed: int = 0, device: torch.device | str | None = None) -> Iterator[None]:
    """Run in float64 with private random state, parameters and handlers, and no validation.

    Pyro's own validation quotes data in its errors, so the set-up's checks do that job instead.
    """
    enter = partial(_own_state, seed, device)
    with ExitStack() as stack:
        stack.enter_context(enter())
        _open.scopes.append((stack, enter))
        try:
            yield
        finally:
            _open.scopes.pop()


def is_isolated() -> bool:
    """Whether this thread is inside `isolated`, and so pyrofed is what runs the model."""
    return bool(_open.scopes)


@contextmanager
def released() -> Iterator[None]:
    """Leave this thread's scopes while it waits, so that other threads can work.

    They are then entered afresh, and their random state starts again from its seed.
    """
    scopes = _open.scopes
    _open.scopes = []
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
        stack.enter_context(internals.patched())
        if device is not None and torch.device(device) != torch.get_default_device():
            stack.enter_context(torch.device(device))
        stack.enter_context(default_dtype(torch.float64))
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
    """Make glibc keep freed memory for reuse, which saves a third of a large fit's time.

    It returns large blocks to the system at once, but raises the size that counts as large, up to
    32 MiB, whenever such a block is freed. So we allocate and free one just below that.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")

"""Choosing the fastest way of computing something that gives plain Pyro's result."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pyrofed.io.records import T

#: A phrase in an error of `torch.vmap` → what the model did.
_VMAP_ERRORS = {
    ".item()": "the model reads a Python number from a tensor",
    "control flow": "the model branches on a tensor's value",
    "dynamic shape": "the model selects by a mask, or its shapes depend on values",
    "doesn't have storage": "the model turns a tensor into a list or a NumPy array",
    "index_put_": "the model assigns into a tensor by a mask or an index",
    "random operation": "the model draws an initial value on every run",
}


class Obstacle(RuntimeError):
    """Why a faster way cannot be used. The message is ours, and quotes no data."""


def fastest_agreeing(
    ways: Iterable[Callable[[], T | None]], agrees: Callable[[T], bool] = lambda _: True
) -> tuple[T | None, str]:
    """The first way that works and agrees with plain Pyro, and why the one before it did not.

    The way is None if all fail, and the reason is empty if none did. Show the reason to the user.

    Args:
        ways: Functions that each build one way, fastest first. One that would gain nothing
            returns None.
        agrees: The comparison with plain Pyro.
    """
    reason = ""
    for build in ways:
        try:
            way = build()
            if way is None:
                continue
            if agrees(way):
                return way, reason
            reason = "a faster way disagreed with plain Pyro"
        except Exception as error:  # a model's own code can raise anything
            reason = _in_our_words(error)
    return None, reason


def _in_our_words(error: Exception) -> str:
    """The error's own message may quote data."""
    if isinstance(error, Obstacle):
        return str(error)
    known = (reason for phrase, reason in _VMAP_ERRORS.items() if phrase in str(error))
    return next(known, f"a faster way raised {type(error).__name__}")


def equal_to_rounding(values: Tensor, reference: Tensor) -> bool:
    """Whether rows of float64 values differ by no more than another order of summation explains."""
    largest = reference.abs().amax(-1, keepdim=True)
    slack = 1e-9 * reference.abs() + 1e-11 * largest + 1e-11
    return bool(torch.all((values - reference).abs() <= slack))

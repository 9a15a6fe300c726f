"""Other packages: optional ones that are imported on use, and errors for a broken install."""

from __future__ import annotations

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyrofed.errors import PyrofedError


class InstallError(PyrofedError, ImportError):
    """A package that pyrofed needs is missing, or does not work."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InstallError(
            f'This needs {module}. In a clone of pyrofed, run: pip install ".[{extra}]"'
        ) from error


def check_install() -> None:
    """Raise if Pyro does not import, so that a user's own code is not blamed for that."""
    try:
        importlib.import_module("pyro")
    except Exception as error:
        raise InstallError(
            f"Pyro cannot be imported ({type(error).__name__}: {error}). Usually torch is newer "
            "than Pyro supports. To get releases that work together, run this in a clone of "
            "pyrofed: pip install ."
        ) from error


@contextmanager
def collector_paused() -> Iterator[None]:
    """For large imports. They leave little garbage, but set off many searches for it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

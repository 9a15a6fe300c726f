"""Optional dependencies, imported on use."""

from __future__ import annotations

import importlib
from typing import Any

from pyrofed.errors import PyrofedError


class MissingExtraError(PyrofedError, ImportError):
    """A feature needs a package that is not installed."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'This needs {module}. In a clone of pyrofed, run: pip install ".[{extra}]"'
        ) from error

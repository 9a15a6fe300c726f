"""Everything that pyrofed raises or warns with."""

from __future__ import annotations

from typing import Any


class PyrofedError(Exception):
    """The base of all of pyrofed's errors."""


class SettingsError(PyrofedError, ValueError):
    """An argument of pyrofed's own is invalid, or asks for more than a stated limit."""


class DataError(PyrofedError, ValueError):
    """A client's data does not fit the model. The message never quotes the data."""


class ModelError(PyrofedError, ValueError):
    """The model cannot be fitted across clients as it is written."""


class FileError(PyrofedError):
    """A saved result or checkpoint is damaged, or belongs to something else."""


class ConvergenceError(PyrofedError):
    """The fit could not converge. ``result`` holds its last iterate."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class PyrofedWarning(UserWarning):
    """The base of all of pyrofed's warnings."""


class ConvergenceWarning(PyrofedWarning):
    """The fit was interrupted, or broke down before its budget of rounds was spent."""


class ApproximationWarning(PyrofedWarning):
    """A result could not be verified, and may be far from the exact one."""


def require(holds: bool, message: str) -> None:
    """Raise a `SettingsError` unless a condition on an argument holds."""
    if not holds:
        raise SettingsError(message)

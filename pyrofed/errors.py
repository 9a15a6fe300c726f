"""The public errors and warnings, and the checks of arguments that raise them."""

from __future__ import annotations

import copyreg
import inspect
import math
import warnings
from numbers import Integral, Real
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


class RankError(PyrofedError):
    """Another process of a torch.distributed job failed, or was lost."""


class StudyError(PyrofedError):
    """A study across separate sites cannot go on for now. Nothing is lost."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A process pool pickles an error, and would call its class with the message alone.
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]


class MessageError(StudyError):
    """A message was refused, and changed nothing. ``reason`` is a word, such as "forged"."""

    def __init__(self, reason: str, detail: str, subject: str = "a message") -> None:
        super().__init__(f"Refused {subject} as {reason}: {detail}.")
        self.reason = reason
        self._detail = detail

    def about(self, subject: str) -> MessageError:
        return MessageError(self.reason, self._detail, subject)


class SiteError(StudyError):
    """A site declined a request or failed at it. ``code`` is all that the coordinator learns."""

    def __init__(self, message: str, code: str, site: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.site = site


class AwaitingSites(StudyError):
    """Some ``sites`` have not replied yet. The same call takes the study up again."""

    def __init__(self, message: str, sites: list[str]) -> None:
        super().__init__(message)
        self.sites = sites


class PyrofedWarning(UserWarning):
    """The base of all of pyrofed's warnings."""


class ConvergenceWarning(PyrofedWarning):
    """The fit was interrupted, or broke down before its budget of rounds was spent."""


class ApproximationWarning(PyrofedWarning):
    """A result could not be verified, and may be far from the exact one."""


def warn(message: str, category: type[PyrofedWarning]) -> None:
    """Warn at the line of the user's own code that led here."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("pyrofed."):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, level)


def require(holds: bool, message: str) -> None:
    """Raise a `SettingsError` unless a condition on an argument holds."""
    if not holds:
        raise SettingsError(message)


def require_positive(name: str, value: Any, most: float = math.inf) -> None:
    limit = "a positive number" if math.isinf(most) else f"a number in (0, {most:g}]"
    valid = isinstance(value, Real) and math.isfinite(value) and 0 < float(value) <= most
    require(valid, f"`{name}` must be {limit}, not {value!r}.")


def require_count(name: str, value: Any) -> None:
    valid = isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
    require(valid, f"`{name}` must be a positive integer, not {value!r}.")

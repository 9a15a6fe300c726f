"""Errors and notes about a table. They may quote a cell, so they never leave a site."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyrofed.errors import PyrofedError, PyrofedWarning, warn

#: The most names that a message lists, and the most characters that it quotes of one.
MOST_LISTED = 12
MOST_QUOTED = 40


class TableError(PyrofedError, ValueError):
    """A file cannot be read, can be read in two ways, or does not fit the model file."""


class TableWarning(PyrofedWarning):
    """Something in a file was left out or is missing."""


def note(message: str) -> None:
    warn(message, TableWarning)


def quote(cell: Any) -> str:
    text = str(cell)
    return repr(text if len(text) <= MOST_QUOTED else text[: MOST_QUOTED - 3] + "...")


def listed(names: Sequence[Any], most: int = MOST_LISTED) -> str:
    shown = ", ".join(map(quote, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def rows_named(rows: Sequence[int]) -> str:
    return f"row {rows[0]}" + (f" and {len(rows) - 1:,} more" if len(rows) > 1 else "")


def describe_failure(error: BaseException, path: Path) -> str:
    """An exception from the user's code, with the line of theirs that raised it."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    where = f"{path}, line {lines[-1]}" if lines else str(path)
    return f"{where}: {type(error).__name__}: {error}"

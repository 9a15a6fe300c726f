"""Tracing the calls by which `prepare` deals with missing values on purpose.

`x == "yes"` and `x.fillna("no") == "yes"` give the same result, so results alone cannot tell the
mistake from the choice. The calls that `prepare` makes can.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.tables.prepare.runner import Prepare

#: Functions of pandas and NumPy that exist to look for gaps.
_TESTS = frozenset({"isna", "isnull", "notna", "notnull", "isnan", "isfinite", "count"})
_SEEKERS = (
    _TESTS
    | {"masked_invalid", "ffill", "bfill", "interpolate"}
    | {"nansum", "nanmean", "nanmedian", "nanmin", "nanmax"}
)
#: Those that fill gaps or drop them, but perhaps only in other columns.
_FILLERS = frozenset({"fillna", "nan_to_num", "combine_first", "replace", "map", "dropna"})
#: Options that say what to do with a gap, as in `str.contains("a", na=False)`.
_OPTIONS = ("na", "na_value", "dummy_na", "fill_value")


class GapCalls:
    """Counts the gaps that the model file's own calls look for, fill or drop."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.gaps = 0
        #: Whether it looks for gaps in many columns at once, which may be only to count them.
        self.tests_table = False
        #: The gaps that `get_dummies` took for no level, or None if it was not called.
        self.dummies_of_gaps: int | None = None
        #: The model file's functions that have run.
        self.own_code: set[CodeType] = set()

    @classmethod
    def during(cls, prepare: Prepare, rows: pd.DataFrame) -> GapCalls:
        calls = cls(str(prepare.path))
        previous = sys.gettrace()
        sys.settrace(calls._on_call)
        try:
            prepare.attempt(rows)
        finally:
            sys.settrace(previous)
        return calls

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        """Python calls this as each function starts, and then whatever it returns."""
        code = frame.f_code
        if code.co_filename == self._path:
            self.own_code.add(code)
            return None
        caller = frame.f_back
        while caller is not None and caller.f_code.co_name == "wrapper":  # pandas' decorators
            caller = caller.f_back
        if caller is None or caller.f_code.co_filename != self._path or not code.co_argcount:
            return None
        return self._on_own_call(frame)

    def _on_own_call(self, frame: FrameType) -> Callable[..., Any] | None:
        code = frame.f_code
        given = frame.f_locals
        subject = given.get(code.co_varnames[0])
        name = given["ufunc"].__name__ if code.co_name == "__array_ufunc__" else code.co_name
        # `map` fills a gap on purpose only if its table of values lists one.
        if name == "map" and not any(map(_has_missing_key, given.values())):
            return None
        if name in _TESTS and isinstance(subject, pd.DataFrame) and subject.shape[1] > 1:
            self.tests_table = True
            return None
        if name == "get_dummies" and not given.get("dummy_na"):
            self.dummies_of_gaps = (self.dummies_of_gaps or 0) + _count_gaps(_levels(subject))
        if name in _SEEKERS or any(_is_set(option, given.get(option)) for option in _OPTIONS):
            self.gaps += _count_gaps(getattr(subject, "_orig", subject))  # `.str` keeps it there
            return None
        return self._count_on_return(subject) if name in _FILLERS else None

    def _count_on_return(self, subject: Any) -> Callable[..., Any]:
        """A tracer for one call, which counts the rows that it drops or the gaps that it fills."""
        length = _length(subject)
        gaps = _count_gaps(subject)

        def trace(frame: FrameType, event: str, result: Any) -> Callable[..., Any]:
            if event == "return":
                result = subject if result is None else result  # inplace=True
                self.gaps += length - _length(result) or max(gaps - _count_gaps(result), 0)
            return trace

        return trace


def _levels(values: Any) -> Any:
    """What `get_dummies` encodes. It passes a table's numbers on as they are."""
    return values.select_dtypes(exclude="number") if isinstance(values, pd.DataFrame) else values


def _is_set(option: str, value: Any) -> bool:
    if option == "dummy_na":
        return bool(value)
    return isinstance(value, str | int | float) and not pd.isna(value)


def _has_missing_key(value: Any) -> bool:
    return isinstance(value, Mapping) and any(pd.isna(key) is True for key in value)


def _length(values: Any) -> int:
    return len(values) if getattr(values, "ndim", 0) else 1


def _count_gaps(values: Any) -> int:
    return int(np.asarray(pd.isna(values)).sum())

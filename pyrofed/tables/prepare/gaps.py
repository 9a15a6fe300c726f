"""Whether `prepare` turns a missing value into an ordinary one without having been told to.

`x == "yes"` and `x.fillna("no") == "yes"` give the same result, so results alone cannot tell the
mistake from the choice. The calls that `prepare` makes can.
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FrameType
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.tables.messages import quote, rows_named
from pyrofed.tables.prepare.runner import Arrays, Prepare, same
from pyrofed.tables.prepare.sample_rows import MOST_CODES, hashable, sample_rows
from pyrofed.tables.reading import Table

#: Functions of pandas and NumPy that exist to look for gaps.
_SEEKERS = frozenset(
    {"isna", "isnull", "notna", "notnull", "isnan", "isfinite", "count", "masked_invalid"}
    | {"ffill", "bfill", "interpolate", "nansum", "nanmean", "nanmedian", "nanmin", "nanmax"}
)
#: Those that fill gaps or drop them, but perhaps only in other columns.
_FILLERS = frozenset({"fillna", "nan_to_num", "combine_first", "replace", "map", "dropna"})
#: Options that say what to do with a gap, as in `str.contains("a", na=False)`.
_OPTIONS = ("na", "na_value", "dummy_na", "fill_value")
#: Tests for a gap that are not written in Python, so that their arguments cannot be seen.
_COMPILED_TESTS = frozenset({"isnan", "isfinite", "nan_to_num", "isinstance"})
_FAR = 1e9
#: With a column's own values, these fall on both sides of what `prepare` may compare it with.
_NUMBERS = (_FAR, -_FAR, *range(11), *range(15, 101, 5))
_DATES = (pd.Timestamp("1900-01-01"), pd.Timestamp("2200-01-01"))


def refuse_recoded_gaps(prepare: Prepare, table: Table) -> None:
    frame = table.frame
    names = list(frame.columns[frame.isna().any()])
    if not names:
        return
    unnamed = [name for name in names if name not in prepare.file.words]
    if unnamed and same(prepare.attempt(frame), prepare.attempt(frame.drop(columns=unnamed))):
        names = [name for name in names if name not in unnamed]
    # Beside the gaps stand some other rows, in case `prepare` cannot run on gaps alone.
    others = frame.index.isin(sample_rows(frame, prepare.file.words).index)
    for name in names:
        gaps = _Gaps(prepare, frame[frame[name].isna() | others], name)
        if rows := gaps.recoded_rows(_stand_ins(frame[name], prepare.file.words)):
            raise table.error(
                name,
                f"has no value in {rows_named(rows)}, which `prepare` in {prepare.file.path} would "
                'turn into an ordinary one, as `== "yes"` turns it into "no". Fill it in, or say '
                f"there what a gap means: table.dropna(subset=[{quote(name)}]), fillna with a "
                "constant, or .where(...notna()) to keep it missing.",
            )


def _stand_ins(cells: pd.Series, words: tuple[str, ...]) -> Iterator[Any]:
    """Values that a gap could hide. An empty column does not show its type."""
    present = cells.dropna()
    yield from present[~hashable(present).duplicated()].head(MOST_CODES)
    if cells.dtype.kind in "fM" and len(present):
        yield from present.quantile(np.linspace(0, 1, MOST_CODES), interpolation="nearest")
    if cells.dtype.kind == "O" or present.empty:
        yield from (*words, "!")
    if cells.dtype.kind == "f" or present.empty:
        yield from _NUMBERS
    if cells.dtype.kind == "M" or present.empty:
        yield from _DATES


class _Gaps:
    """One column's gaps, and what `prepare` does when they are filled."""

    def __init__(self, prepare: Prepare, rows: pd.DataFrame, name: str) -> None:
        self.prepare, self.rows, self.name = prepare, rows, name
        self.positions = np.flatnonzero(rows[name].isna())
        self.usual = prepare.attempt(rows)

    def recoded_rows(self, stand_ins: Iterator[Any]) -> list[int]:
        """The rows with gaps, from the first that becomes an ordinary value."""
        if self.usual is None:
            return []
        for value in stand_ins:
            filled = self.prepare.attempt(self._filled(value))
            if filled is None or same(self.usual, filled):
                continue  # So far, the value does not matter in these rows.
            if self._stays_missing(filled) or self._is_handled(value):
                return []
            return list(self.rows.index[self.positions[self._first_to_matter(value) :]])
        return []

    def _filled(self, value: Any, count: int | None = None) -> pd.DataFrame:
        cells = self.rows[self.name].to_numpy(object, copy=True)
        for position in self.positions[:count]:
            cells[position] = value
        return self.rows.assign(**{self.name: pd.Series(cells, self.rows.index).infer_objects()})

    def _changes(self, frame: pd.DataFrame) -> bool:
        return not same(self.usual, self.prepare.attempt(frame))

    def _first_to_matter(self, value: Any) -> int:
        counts = range(1, len(self.positions))
        return bisect_left(counts, True, key=lambda n: self._changes(self._filled(value, n)))

    def _stays_missing(self, filled: Arrays) -> bool:
        """Whether the gaps cost rows, or reach the model as NaN."""
        assert self.usual is not None
        (size, gaps), (filled_size, filled_gaps) = map(_size_and_gaps, (self.usual, filled))
        return size < filled_size or gaps > filled_gaps

    def _is_handled(self, value: Any) -> bool:
        watch = _Watch.over(self.prepare, self.rows)
        if watch.handled != _Watch.over(self.prepare, self._filled(value)).handled:
            return True
        if not any(_COMPILED_TESTS & set(code.co_names) for code in watch.own_code):
            return False
        # A comparison takes a gap for some far value. A test for gaps tells it from all of them.
        far = {"O": ("!",), "M": _DATES}.get(
            self._filled(value)[self.name].dtype.kind, (_FAR, -_FAR)
        )
        results = [self.prepare.attempt(self._filled(other)) for other in far]
        return any(results) and not any(same(self.usual, result) for result in results)


def _size_and_gaps(arrays: Arrays) -> tuple[int, int]:
    numbers = [values for values in arrays.values() if values.dtype.kind == "f"]
    return sum(v.size for v in numbers), sum(int(np.isnan(v).sum()) for v in numbers)


class _Watch:
    """Counts the gaps that the model file's own calls look for, fill or drop."""

    def __init__(self, path: str) -> None:
        self.path, self.handled = path, 0
        self.own_code: set[CodeType] = set()
        #: Calls of `_FILLERS` that have not returned: the argument, its length and its gaps.
        self._open: dict[FrameType, tuple[Any, int, int]] = {}

    @classmethod
    def over(cls, prepare: Prepare, rows: pd.DataFrame) -> _Watch:
        watch = cls(str(prepare.file.path))
        # In a thread of its own, so that a profiler of the caller's stays in place.
        with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(watch,)) as thread:
            thread.submit(prepare.attempt, rows).result()
        return watch

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call" and frame.f_code.co_filename == self.path:
            self.own_code.add(frame.f_code)
        elif event == "call" and frame.f_code.co_argcount and self._is_own_call(frame):
            self._enter(frame)
        elif event == "return" and frame in self._open:
            subject, length, gaps = self._open.pop(frame)
            result = subject if result is None else result  # inplace=True
            dropped = length - _length(result)
            self.handled += dropped or max(gaps - _count_gaps(result), 0)

    def _is_own_call(self, frame: FrameType) -> bool:
        caller = frame.f_back
        while caller is not None and caller.f_code.co_name == "wrapper":  # pandas' decorators
            caller = caller.f_back
        return caller is not None and caller.f_code.co_filename == self.path

    def _enter(self, frame: FrameType) -> None:
        code, given = frame.f_code, frame.f_locals
        subject = given.get(code.co_varnames[0])
        name = given["ufunc"].__name__ if code.co_name == "__array_ufunc__" else code.co_name
        # `map` fills a gap on purpose only if its table of values lists one.
        if name == "map" and not any(map(_has_missing_key, given.values())):
            return
        if name in _SEEKERS or any(_is_set(option, given.get(option)) for option in _OPTIONS):
            self.handled += _count_gaps(getattr(subject, "_orig", subject))  # `.str` keeps it there
        elif name in _FILLERS:
            self._open[frame] = subject, _length(subject), _count_gaps(subject)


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

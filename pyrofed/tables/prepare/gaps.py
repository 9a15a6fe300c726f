"""Whether `prepare` turns a missing value into an ordinary one without having been told to.

A column's gaps are filled with stand-ins until the result changes. Then the gaps matter, and must
either have stayed missing or have been dealt with on purpose, which `gap_calls.py` tells.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.tables.messages import TableError, quote, rows_named
from pyrofed.tables.prepare.gap_calls import GapCalls
from pyrofed.tables.prepare.runner import Arrays, Prepare, same
from pyrofed.tables.prepare.sample_rows import MOST_CODES, UNKNOWN_LABEL, sample_rows
from pyrofed.tables.table import Table, hashable

#: Tests for a gap that are not written in Python, so that their arguments cannot be seen.
_COMPILED_TESTS = frozenset({"isnan", "isfinite", "nan_to_num", "isinstance"})
_FAR = 1e9
#: With a column's own values, these fall on both sides of what `prepare` may compare it with.
_NUMBERS = (_FAR, -_FAR, *range(11), *range(15, 101, 5))
_DATES = (pd.Timestamp("1900-01-01"), pd.Timestamp("2200-01-01"))
#: For text and dates, values that are unlike any in a real column.
_FAR_VALUES: dict[str, tuple[Any, ...]] = {"O": (UNKNOWN_LABEL,), "M": _DATES}


def refuse_recoded_gaps(prepare: Prepare, table: Table) -> None:
    frame = table.frame
    missing = frame.isna()
    names = list(frame.columns[missing.any()])
    if not names:
        return
    unnamed = [name for name in names if name not in prepare.words]
    if unnamed and prepare.treats_alike(frame, frame.drop(columns=unnamed)):
        names = [name for name in names if name not in unnamed]
    # Some other rows are kept too, in case `prepare` cannot run on gaps alone.
    others = frame.index.isin(sample_rows(frame, prepare.words).index)
    for name in names:
        gaps = _Gaps(prepare, frame.take(np.flatnonzero(missing[name].to_numpy() | others)), name)
        if rows := gaps.recoded_rows(_stand_ins(frame[name], prepare.words)):
            raise table.error(
                name,
                f"has no value in {rows_named(rows)}, which `prepare` in {prepare.path} would "
                'turn into an ordinary one, as `== "yes"` turns it into "no". Fill it in, or say '
                f"there what a gap means: table.dropna(subset=[{quote(name)}]), fillna with a "
                "constant, or .where(...notna()) to keep it missing.",
            )


def refuse_gaps_in_dummies(prepare: Prepare, table: Table) -> None:
    """Refuse dummies of gaps that `prepare` made itself, as `pd.cut` does beyond its bins."""
    frame = table.frame
    if GapCalls.during(prepare, sample_rows(frame, prepare.words)).dummies_of_gaps is None:
        return
    named = [name for name in frame if name in prepare.words] or list(frame)
    calls = GapCalls.during(prepare, frame.dropna(subset=named))
    if calls.dummies_of_gaps and not calls.gaps:
        raise TableError(
            f"{table.source}: `prepare` in {prepare.path} gives some values no level, as `pd.cut` "
            "does beyond its bins and `map` outside its list. `get_dummies` would count them as "
            "the reference level. Give every value a level, or drop those rows with `dropna`."
        )


def _stand_ins(cells: pd.Series, words: tuple[str, ...]) -> Iterator[Any]:
    """Values that a gap could hide. An empty column does not show its type."""
    present = cells.dropna()
    yield from present[~hashable(present).duplicated()].head(MOST_CODES)
    if cells.dtype.kind in "fM" and len(present):
        yield from present.quantile(np.linspace(0, 1, MOST_CODES), interpolation="nearest")
    if cells.dtype.kind == "O" or present.empty:
        yield from (*words, UNKNOWN_LABEL)
    if cells.dtype.kind == "f" or present.empty:
        yield from _NUMBERS
    if cells.dtype.kind == "M" or present.empty:
        yield from _DATES


class _Gaps:
    """One column's gaps, and what `prepare` does when they are filled."""

    def __init__(self, prepare: Prepare, rows: pd.DataFrame, name: str) -> None:
        self.prepare = prepare
        self.rows = rows
        self.name = name
        self.cells = rows[name].to_numpy(object)
        self.positions = np.flatnonzero(pd.isna(self.cells))
        self.usual = prepare.attempt(rows)

    def recoded_rows(self, stand_ins: Iterator[Any]) -> list[int]:
        """The rows with gaps, from the first that becomes an ordinary value."""
        if self.usual is None:
            return []
        for value in stand_ins:
            filled = self._filled(value)
            result = self.prepare.attempt(filled)
            if result is None or same(self.usual, result):
                continue  # So far, the value does not matter in these rows.
            if self._stays_missing(result) or self._is_handled(filled):
                return []
            return list(self.rows.index[self.positions[self._first_to_matter(value) :]])
        return []

    def _filled(self, value: Any, count: int | None = None) -> pd.DataFrame:
        """The rows with ``value`` in the first ``count`` gaps, or in all."""
        cells = self.cells.copy()
        for position in self.positions[:count]:
            cells[position] = value
        return self.rows.assign(**{self.name: pd.Series(cells, self.rows.index).infer_objects()})

    def _first_to_matter(self, value: Any) -> int:
        """The number of gaps that can be filled before the result changes."""

        def changes(count: int) -> bool:
            return not self.prepare.gives(self.usual, self._filled(value, count))

        return bisect_left(range(1, len(self.positions)), True, key=changes)

    def _stays_missing(self, filled: Arrays) -> bool:
        """Whether the gaps cost rows, or reach the model as NaN."""
        assert self.usual is not None
        (size, gaps), (filled_size, filled_gaps) = map(_size_and_gaps, (self.usual, filled))
        return size < filled_size or gaps > filled_gaps

    def _is_handled(self, filled: pd.DataFrame) -> bool:
        """Whether `prepare` looks for this column's gaps, fills them or drops them."""
        calls = GapCalls.during(self.prepare, self.rows)
        if calls.gaps != GapCalls.during(self.prepare, filled).gaps:
            return True
        has_compiled_test = any(_COMPILED_TESTS & set(code.co_names) for code in calls.own_code)
        if not has_compiled_test and not calls.tests_table:
            return False
        # A comparison takes a gap for some far value. A test for gaps tells it from all of them.
        far = _FAR_VALUES.get(filled[self.name].dtype.kind, (_FAR, -_FAR))
        results = [self.prepare.attempt(self._filled(other)) for other in far]
        return any(results) and not any(same(self.usual, result) for result in results)


def _size_and_gaps(arrays: Arrays) -> tuple[int, int]:
    numbers = [values for values in arrays.values() if values.dtype.kind == "f"]
    return sum(v.size for v in numbers), sum(int(np.isnan(v).sum()) for v in numbers)

"""Whether `prepare` misreads a column. Each check changes a column and compares the results."""

from __future__ import annotations

import numpy as np
import pandas as pd

from pyrofed.tables.messages import TableError, listed
from pyrofed.tables.prepare.gaps import refuse_gaps_in_dummies, refuse_recoded_gaps
from pyrofed.tables.prepare.runner import Arrays, Prepare, same
from pyrofed.tables.prepare.sample_rows import MOST_CODES, UNKNOWN_LABEL, sample_rows
from pyrofed.tables.table import Table, hashable

#: Numbers between these may be dates, as Excel's 45292 is, or 20240101, or Unix seconds.
LEAST_DATE_NUMBER, MOST_DATE_NUMBER = 10_000, 1e12
#: This many rows show at little cost that most columns of measurements are not categories.
FIRST_ROWS = 100


def check_columns(prepare: Prepare, table: Table) -> None:
    _refuse_doubts(prepare, table)
    _refuse_other_codes(prepare, table)
    refuse_recoded_gaps(prepare, table)
    refuse_gaps_in_dummies(prepare, table)
    kind = min(len(table.frame), 3), tuple(table.frame.dtypes.items())
    if kind not in prepare.passed:
        _refuse_numbers_as_dates(prepare, table)
        prepare.passed.add(kind)


def require_named_columns(prepare: Prepare, table: Table) -> None:
    """Refuse a `prepare` that picks columns by position, where other clients' may differ."""
    rows = sample_rows(table.frame, prepare.words)
    usual = prepare.attempt(rows)
    orders = rows.columns[::-1], np.roll(rows.columns, 1)
    if usual is not None and not all(prepare.gives(usual, rows[order]) for order in orders):
        raise TableError(
            f"{table.source}: the result of `prepare` in {prepare.path} depends on the order "
            "of the columns, which may differ between clients. Select the columns by name."
        )


def _refuse_doubts(prepare: Prepare, table: Table) -> None:
    """A doubt about a column matters only if its other reading, or none, changes the result."""
    doubtful = {name: column for name, column in table.columns.items() if column.doubt}
    if not doubtful:
        return
    usual = prepare.attempt(table.frame)
    for name, column in doubtful.items():
        if column.other is None:
            other = _result_without(prepare, table.frame, name)
        else:
            other = prepare.attempt(table.frame.assign(**{name: column.other}))
        # If it fails both ways, a column that it never names is an unlikely cause.
        is_unrelated = usual is None and other is None and name not in prepare.words
        if not same(usual, other) and not is_unrelated:
            table.refuse_doubts([name])


def _result_without(prepare: Prepare, frame: pd.DataFrame, name: str) -> Arrays | None:
    """None if `prepare` needs the column's values."""
    result = prepare.attempt(frame.drop(columns=name))
    if result is not None:
        return result
    # It may name the column only to drop it, and then any values give the same result.
    result = prepare.attempt(frame.assign(**{name: object()}))
    return result if prepare.gives(result, frame.assign(**{name: -1.5})) else None


def _refuse_other_codes(prepare: Prepare, table: Table) -> None:
    """Refuse a column of M and F, or of 1 and 2, which the model file compares with "male"."""
    for name, column in table.columns.items():
        if name not in prepare.words or column.as_spelled:
            continue
        expected = _expected_code(prepare, table.frame, name)
        if expected is not None:
            raise table.error(
                name,
                f"has {listed(column.values.dropna().unique(), 4)}, which `prepare` treats all "
                f"alike: it looks for {expected!r}. Use the codes of {prepare.path}, or "
                "--text if no row here should match.",
            )


def _expected_code(prepare: Prepare, frame: pd.DataFrame, name: str) -> str | int | None:
    """A value that `prepare` looks for in a column whose own values it all treats as unknown."""
    cells = frame[name]
    if len(set(map(str, cells.array[:FIRST_ROWS].tolist()))) > MOST_CODES:
        return None
    rows = frame[cells.notna() & ~hashable(cells).duplicated()]
    if not 2 <= len(rows) <= MOST_CODES or rows[name].isin(prepare.words).any():
        return None
    usual = prepare.attempt(rows)
    if not prepare.gives(usual, rows.assign(**{name: UNKNOWN_LABEL})):
        return None
    numbers = (0, 1) if cells.dtype.kind == "O" else ()
    candidates: list[str | int] = [*prepare.words, *numbers]
    for candidate in candidates:
        result = prepare.attempt(rows.assign(**{name: candidate}))
        if result is not None and not same(usual, result):
            return candidate
    return None


def _refuse_numbers_as_dates(prepare: Prepare, table: Table) -> None:
    """`pd.to_datetime` takes a number such as 45292 for so many nanoseconds after 1970."""
    rows = sample_rows(table.frame, prepare.words)
    numbers = rows.select_dtypes("number")
    could_be_dates = (numbers.min() >= LEAST_DATE_NUMBER) & (numbers.max() < MOST_DATE_NUMBER)
    for name in numbers.columns[could_be_dates]:
        usual = prepare.attempt(rows)
        on_date = prepare.attempt(rows.assign(**{name: "2024-06-15"}))
        if not on_date or same(usual, on_date):
            continue
        if prepare.gives(usual, rows.assign(**{name: pd.to_datetime(rows[name]).astype(str)})):
            raise table.error(
                name,
                "holds numbers, which `prepare` would read as moments of 1 January 1970. Save them "
                "as dates, such as 2024-01-31.",
            )

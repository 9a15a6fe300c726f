"""Mistakes in `prepare`, found by running it on a few rows."""

from __future__ import annotations

import numpy as np
import pandas as pd

from pyrofed.tables.prepare.runner import Prepare, same

#: The most rows that `prepare` is tried on one by one.
PROBE_ROWS = 32
#: A column with more distinct values than this is not taken for a coded category.
MOST_CODES = 12


def sample_rows(frame: pd.DataFrame, wanted: tuple[str, ...]) -> pd.DataFrame:
    """A few rows, with each column's gaps, extremes and a second value among them."""
    gaps, extremes = [], []
    for name in sorted(frame.columns, key=lambda name: name not in wanted):
        cells = frame[name]
        missing = cells.isna().to_numpy()
        gaps += [missing.argmax(), missing.argmin()]
        if missing.all():
            continue
        if cells.dtype.kind in "iufM":
            extremes += [cells.argmin(), cells.argmax()]
        else:
            extremes.append(pd.factorize(hashable(cells))[0].argmax())
    spread = np.linspace(0, len(frame) - 1, 8).astype(int)
    chosen = list(dict.fromkeys([*spread, *gaps, *extremes]))[:PROBE_ROWS]
    return frame.iloc[sorted(chosen)]


def depends_on_column_order(prepare: Prepare, rows: pd.DataFrame) -> bool:
    usual = prepare.attempt(rows)
    orders = rows.columns[::-1], np.roll(rows.columns, 1)
    return usual is not None and not all(same(usual, prepare.attempt(rows[o])) for o in orders)


def numbers_taken_for_dates(prepare: Prepare, rows: pd.DataFrame) -> str | None:
    """A column such as 45292 or 20240101, which `pd.to_datetime` puts in the year 1970."""
    for name, cells in rows.select_dtypes("number").items():
        if not 10_000 <= cells.min() <= cells.max() < 1e12:
            continue
        in_1970 = pd.to_datetime(cells).astype(str)
        later = prepare.attempt(rows.assign(**{name: "2024-06-15"}))
        usual = prepare.attempt(rows)
        if later and not same(usual, later):
            found = prepare.attempt(rows.assign(**{name: in_1970}))
            if same(usual, found):
                return name
    return None


def expected_instead(prepare: Prepare, frame: pd.DataFrame, name: str) -> str | int | None:
    """What `prepare` looks for in a column whose several values it all takes for "something else".

    So it is with M and F, or 1 and 2, where the model file compares with "male".
    """
    cells, words = frame[name], prepare.file.words
    if len(set(map(str, cells.array[:100]))) > MOST_CODES:
        return None
    rows = frame[cells.notna() & ~hashable(cells).duplicated()]
    if not 2 <= len(rows) <= MOST_CODES or rows[name].isin(words).any():
        return None
    usual = prepare.attempt(rows)
    if not same(usual, prepare.attempt(rows.assign(**{name: "!"}))):
        return None
    candidates: list[str | int] = [*words, 0, 1] if cells.dtype.kind == "O" else [*words]
    for candidate in candidates:
        found = prepare.attempt(rows.assign(**{name: candidate}))
        if found is not None and not same(usual, found):
            return candidate
    return None


def hashable(cells: pd.Series) -> pd.Series:
    return cells.astype(str) if cells.dtype == object else cells

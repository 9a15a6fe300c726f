"""The few rows, and the made-up values, on which the checks try `prepare`."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from pyrofed.tables.table import hashable

#: The most rows in a sample. Each may cost a run of `prepare`.
MOST_SAMPLE_ROWS = 32
#: This many of them are evenly spaced, since a file may be sorted.
SPACED_ROWS = 8
#: A column with more distinct values than this is not taken for a coded category.
MOST_CODES = 12
#: A label that no model file is expected to look for.
UNKNOWN_LABEL = "!"


def sample_rows(frame: pd.DataFrame, wanted: Collection[str]) -> pd.DataFrame:
    """A few rows that show each column's gaps and extremes, the ``wanted`` columns' first."""
    chosen: set[int] = set()
    for position in _candidates(frame, sorted(frame.columns, key=lambda n: n not in wanted)):
        chosen.add(position)
        if len(chosen) == MOST_SAMPLE_ROWS:
            break
    return frame.iloc[sorted(chosen)]


def _candidates(frame: pd.DataFrame, names: list[str]) -> Iterator[int]:
    yield from np.linspace(0, len(frame) - 1, SPACED_ROWS).astype(int)
    filled = []
    for name in names:
        cells = frame[name]
        missing = np.asarray(cells.array.isna())
        yield from (int(missing.argmax()), int(missing.argmin()))
        if not missing.all():
            filled.append(cells)
    for cells in filled:
        if cells.dtype.kind in "iufM":
            yield from (cells.argmin(), cells.argmax())
        else:
            yield pd.factorize(hashable(cells))[0].argmax()  # the label that appears last

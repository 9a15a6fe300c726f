"""Rows of totals, which would otherwise count as one more patient."""

from __future__ import annotations

import numpy as np
import pandas as pd

from pyrofed.tables.formats.cells import Cells
from pyrofed.tables.messages import TableError

_WORDS = (
    "(?:sub-? ?|grand )?total[set]?|sum|summe|gesamt[a-z]*|insgesamt|somme|summ?a|totaal|overall"
    "|mean|average|итого|всего|合計|合计"
)
_LABEL = f"(?i)(?:.* )?(?:{_WORDS})(?:[ :].*)?"
_BARE_LABEL = f"(?i) *(?:{_WORDS})[ :]*"
#: A total may differ by this share from the sum of values that were rounded afterwards.
ROUNDING = 1e-3
#: The most labelled rows that are tried as subtotals.
MOST_SUBTOTALS = 20


def find_totals(cells: Cells, numbers: pd.DataFrame) -> list[int]:
    """The first or last row, if its label and its sums agree. One sign alone is refused.

    ``numbers`` holds the columns that are numeric, or nearly so.
    """
    body = cells.body
    totals = []
    if len(body) < 3:
        return []
    values = numbers.to_numpy(float)
    texts = [column.astype(str) for _, column in body.items() if column.dtype.kind == "O"]
    for end, rest in ((-1, slice(-1)), (0, slice(1, None))):
        sums = _sums_up(values[end], values[rest])
        if sums and any(column.iloc[[end]].str.fullmatch(_LABEL).any() for column in texts):
            totals.append(body.index[end])
        elif sums or any(_labelled_alone(column, end) for column in texts):
            _refuse(cells, body.index[end])
    for column in [] if totals else texts:
        _refuse_subtotals(cells, column, values)
    return totals


def _sums_up(row: np.ndarray, others: np.ndarray) -> bool:
    """Whether at least half of a row's numbers are the sums of the others, and not by chance."""
    equal = np.isclose(row, np.nansum(others, axis=0), rtol=ROUNDING)
    if not equal.any() or 2 * equal.sum() < np.isfinite(row).sum():
        return False
    sizes = np.abs(np.nan_to_num(others[:, equal]))
    return bool(((np.abs(row[equal]) > sizes.max(0, initial=0)) & ((sizes > 0).sum(0) > 2)).any())


def _labelled_alone(column: pd.Series, position: int) -> bool:
    """A label that other rows share is a category, such as a total knee replacement."""
    cell = column.iloc[[position]]
    return cell.str.fullmatch(_BARE_LABEL).any() and (column == cell.iloc[0]).sum() == 1


def _refuse_subtotals(cells: Cells, column: pd.Series, values: np.ndarray) -> None:
    """Refuse a table in which over a third of the labelled rows sum up the rows above them."""
    labelled = np.flatnonzero(column.str.fullmatch(_LABEL).fillna(False))[:MOST_SUBTOTALS]
    starts = [0, *(labelled + 1)]
    sums = [
        k
        for start, k in zip(starts, labelled, strict=False)
        if _sums_up(values[k], values[start:k])
    ]
    if 3 * len(sums) > len(labelled):
        _refuse(cells, column.index[sums[0]])


def _refuse(cells: Cells, row: int) -> None:
    raise TableError(
        f"{cells.source} has what looks like a total of other rows in row {row}. Remove it or use "
        f"--skip-row {row}, or use --all-rows if it is data."
    )

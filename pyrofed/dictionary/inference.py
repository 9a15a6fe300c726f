"""Entries for the columns that a user has not declared, from tables that are all at hand."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Real

import numpy as np
import pandas as pd

from pyrofed.dictionary.entries import UNKNOWN, Binary, Columns, Entry, Levels, Number, spelling
from pyrofed.dictionary.spelling import label_key
from pyrofed.dictionary.units import check_units
from pyrofed.errors import DataError

#: Up to this many texts that begin with a number may be bands or doses, such as "18-30" or "5 mg".
MOST_BANDS = 20


def complete_columns(
    tables: Mapping[str, pd.DataFrame],
    names: Iterable[str],
    declared: Columns | None = None,
    factors: Collection[str] = (),
) -> dict[str, Entry]:
    """An entry for each of ``names``: the declared one, or else one that fits all clients' rows.

    Truth values and columns of 0 and 1 become `Binary`, and other numbers a `Number` with their
    range. Text, a `Categorical` and the numbers in ``factors`` become `Levels`: sorted, or in the
    `Categorical`'s order. Numbers are compared between the clients, to find another unit.
    """
    columns: dict[str, Entry] = {}
    for name in names:
        cells = {client: _cells(table, name, client) for client, table in tables.items()}
        cells = {client: column for client, column in cells.items() if len(column)}
        is_declared = declared is not None and name in declared
        entry = declared[name] if declared and is_declared else _entry(name, cells, name in factors)
        columns[name] = entry
        if not isinstance(entry, Number):
            continue
        values = {
            client: entry.codes(column) if is_declared else column.to_numpy(dtype=float)
            for client, column in cells.items()
        }
        if not any((codes == UNKNOWN).any() for codes in values.values()):  # for `code_columns`
            # A declared range that holds all the values says that they may be right.
            check_units(name, values, may_refuse=not is_declared)
    return columns


def _cells(table: pd.DataFrame, name: str, client: str) -> pd.Series:
    """Those that are not missing."""
    cells = table[name] if name in table.columns else pd.Series(dtype=float)
    if isinstance(cells, pd.DataFrame):
        raise DataError(f"Column {name!r} of client {client!r} appears twice.")
    is_gap = pd.isna(cells.array)
    return cells[~is_gap] if is_gap.any() else cells


def _entry(name: str, cells: Mapping[str, pd.Series], is_factor: bool) -> Entry:
    if not cells:
        raise DataError(f"No client has a value in a column {name!r}.")
    if any(isinstance(column.dtype, pd.CategoricalDtype) for column in cells.values()):
        return _levels(name, cells)
    cells = {k: own.infer_objects() if own.dtype == object else own for k, own in cells.items()}
    for client, column in cells.items():
        if column.dtype.kind in "mM":
            raise DataError(
                f"Column {name!r} of client {client!r} holds dates or times. Turn them into "
                "numbers, such as the days since a date that all clients agree on."
            )
    texts = [client for client, column in cells.items() if not _is_numeric(column)]
    if is_factor:
        return _levels(name, cells)
    if texts:
        _refuse_stray_text(name, cells, texts)
        levels = _levels(name, cells)
        _refuse_measurements(name, levels)
        return levels
    parts = [column.to_numpy(dtype=float) for column in cells.values()]
    if all(((values == 0) | (values == 1)).all() for values in parts):
        return Binary()
    values = np.concatenate(parts)
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    return Number(finite.min(), finite.max()) if len(finite) else Number()


def _is_numeric(cells: pd.Series) -> bool:
    if cells.dtype == object:
        return all(isinstance(cell, Real | np.bool_) for cell in cells)
    return cells.dtype.kind in "iufb"


def _refuse_stray_text(name: str, cells: Mapping[str, pd.Series], texts: list[str]) -> None:
    """One "<5" among measurements would make every measurement a level."""
    is_number = {c: pd.to_numeric(cells[c].astype(object), errors="coerce").notna() for c in texts}
    is_mixed = len(texts) < len(cells) or pd.concat(is_number.values()).mean() > 0.5
    is_all_digits = len(texts) == len(cells) and all(mask.all() for mask in is_number.values())
    if is_mixed and not is_all_digits:
        client = next((c for c in texts if not is_number[c].all()), texts[0])
        raise DataError(
            f"Column {name!r} of client {client!r} has text where other rows have numbers. "
            "Declare it in `columns`, as a `Number` or as `Levels`, to find the row."
        )


def _refuse_measurements(name: str, entry: Levels) -> None:
    """Cells such as "71.5 kg" or "71,5" would each become a level too."""
    numeric = [level for level in entry.levels if re.match(r"\W{0,2}[0-9]", str(level))]
    if len(numeric) > MOST_BANDS:
        raise DataError(
            f"Column {name!r} holds text that looks like measurements. Turn it into numbers, "
            "without units, or declare its `Levels` in `columns` if it is meant as text."
        )


def _levels(name: str, cells: Mapping[str, pd.Series]) -> Levels:
    """The levels that occur. The longest list of categories gives the order."""
    present = {spelling(v): v for column in cells.values() for v in column.unique()}
    present.pop("", None)
    lists = [c.cat.categories for c in cells.values() if isinstance(c.dtype, pd.CategoricalDtype)]
    order = [spelling(level) for levels in sorted(lists, key=len, reverse=True) for level in levels]
    are_numbers = all(isinstance(value, Real) for value in present.values())
    rest = sorted(present, key=present.__getitem__ if are_numbers else None)
    texts = [text for text in dict.fromkeys([*order, *rest]) if text in present]
    if not lists and len(set(map(label_key, texts))) < len(texts):
        raise DataError(
            f"Column {name!r} has levels that differ only in case or spacing. Declare its "
            "`Levels` in `columns`: with one spelling if they are one, or with both."
        )
    return Levels([_level(text, present[text]) for text in texts])


def _level(text: str, cell: object) -> str | int | float | bool:
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, Real):
        return int(text) if float(cell).is_integer() else float(text)
    return text

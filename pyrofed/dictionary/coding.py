"""Checking one client's table against a data dictionary, and turning it into numbers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.dictionary.entries import UNKNOWN, Columns, Entry, Labels, Levels, Number
from pyrofed.errors import DataError, PyrofedWarning, require, warn

#: What to do about missing values: stop, fit the complete cases, or pass the gaps to the model.
MISSING_CHOICES = ("refuse", "drop", "impute")


class MismatchError(DataError):
    """A column breaks the dictionary. A reader of files adds the cell itself to the message."""

    #: The column, the position of its first wrong row if there is one, and what is wrong.
    column: str
    position: int | None
    problem: str
    #: The choices for missing values under which it would pass.
    choices: Sequence[str]


class MissingValuesWarning(PyrofedWarning):
    """Rows were left out, or values are imputed, as the user chose."""


@dataclass(frozen=True)
class Coded:
    """One client's checked columns. It holds rows, so it stays with that client."""

    #: Column → float64, over the kept rows. Levels are indices, a yes is 1, and a gap is NaN.
    values: dict[str, np.ndarray]
    #: For each row of the table, whether it is kept.
    kept: np.ndarray
    #: Column → how many of the table's rows have no value in it, where any has none.
    gaps: dict[str, int]
    #: The columns that the table lacks altogether.
    absent: tuple[str, ...]
    #: Each `Labels` column → the names that its indices stand for.
    labels: dict[str, tuple[str, ...]]

    @property
    def dropped(self) -> int:
        return len(self.kept) - int(self.kept.sum())


def require_missing_choice(missing: Any) -> None:
    require(
        missing in MISSING_CHOICES,
        f'`missing` must be "refuse", "drop" or "impute", not {missing!r}.',
    )


def code_columns(
    table: pd.DataFrame,
    columns: Columns,
    missing: str = "refuse",
    owner: str = "the table",
    complete: Collection[str] = (),
) -> Coded:
    """Check every column of the dictionary in one client's table. Other columns are ignored.

    Args:
        table: The client's rows.
        columns: The entries of the columns that the model uses.
        missing: "refuse" stops at a gap, and "drop" keeps the complete rows. "impute" keeps gaps
            as NaN, and gives an absent column as all NaN.
        owner: How messages refer to the table, such as "client 'oslo'".
        complete: Columns that cannot be imputed. Under "impute" they must be there, and rows with
            a gap in one of them are left out and counted. `Labels` are always among them.

    Raises:
        DataError: It names the column and the row, and quotes no cell.
    """
    require_missing_choice(missing)
    groups = {name: entry for name, entry in columns.items() if isinstance(entry, Labels)}
    needed = [n for n in columns if missing != "impute" or n in complete or n in groups]
    absent = tuple(name for name in columns if name not in table.columns)
    for name in absent:
        if name in needed:
            choices = () if name in complete or name in groups else ("impute",)
            raise _mismatch(owner, name, "is not there.", choices=choices)
    values = {
        name: np.full(len(table), np.nan) if name in absent else _codes(table, name, entry, owner)
        for name, entry in columns.items()
    }
    is_gap = {name: np.isnan(codes) for name, codes in values.items()}
    gaps = {name: int(mask.sum()) for name, mask in is_gap.items() if mask.any()}
    if gaps and missing == "refuse":
        name = next(iter(gaps))
        problem = f"has no value in {_rows(table, is_gap[name])}."
        raise _mismatch(owner, name, problem, choices=("drop", "impute"))
    kept = np.ones(len(table), dtype=bool)
    for name in gaps.keys() & set(needed):
        kept &= ~is_gap[name]
    if len(table) and not kept.any():
        name = max((n for n in gaps if n in needed), key=gaps.__getitem__)
        problem = f"has no value in {_rows(table, is_gap[name])}, and no row is complete."
        raise _mismatch(owner, name, problem)
    if not kept.all():
        values = {name: codes[kept] for name, codes in values.items()}
    labels = {}
    for name, entry in groups.items():
        indices, names = pd.factorize(entry.names(table[name][kept]), sort=True)
        values[name] = indices.astype(float)
        labels[name] = tuple(names)
    return Coded(values, kept, gaps, absent, labels)


def advice(choices: Sequence[str], how: str = 'Choose missing="{}"') -> str:
    """What a user can do about gaps. ``how`` spells a choice as that user would write it."""
    purposes = {"drop": "to fit the complete rows", "impute": "to have the gaps modelled"}
    return "".join(f" {how.format(choice)} {purposes[choice]}." for choice in choices)


def as_arguments(coded: Coded, columns: Columns, missing: str) -> dict[str, np.ndarray]:
    """For a hand-written model. Levels are integers, unless they may have gaps."""
    indices = Labels if missing == "impute" else Levels | Labels
    return {
        name: values.astype(np.int64) if isinstance(columns[name], indices) else values
        for name, values in coded.values.items()
    }


def note_gaps(clients: Mapping[str, Coded]) -> None:
    """Count, in one warning, the rows that these clients left out and the gaps that they keep."""
    parts = []
    if dropped := {name: coded.dropped for name, coded in clients.items() if coded.dropped}:
        rows = sum(len(coded.kept) for coded in clients.values())
        where = f" ({_counts(dropped)})" if len(clients) > 1 else ""
        parts.append(f"Left out {sum(dropped.values()):,} of {rows:,} rows{where} as incomplete.")
    gaps: dict[str, int] = {}
    for coded in clients.values():
        for name, count in coded.gaps.items():
            gaps[name] = gaps.get(name, 0) + count
    if gaps:
        parts.append(f"Missing values by column: {_counts(gaps)}.")
    for client, coded in clients.items():
        parts += [f"{client} has no column {name!r}." for name in coded.absent]
    if parts:
        warn(" ".join(parts), MissingValuesWarning)


def _counts(counts: Mapping[str, int], most: int = 12) -> str:
    shown = ", ".join(f"{name} {count:,}" for name, count in list(counts.items())[:most])
    return shown if len(counts) <= most else f"{shown}, ..."


def _codes(table: pd.DataFrame, name: str, entry: Entry, owner: str) -> np.ndarray:
    cells = table[name]
    if isinstance(cells, pd.DataFrame):
        raise _mismatch(owner, name, "appears twice.")
    try:
        codes = entry.codes(cells)
    except TypeError:  # cells that hold lists
        codes = np.full(len(cells), UNKNOWN)
    is_wrong = codes == UNKNOWN
    if not is_wrong.any():
        return codes
    problem = f"must be {entry.allowed}, and is not in {_rows(table, is_wrong)}."
    is_measured = isinstance(entry, Number) and cells.dtype.kind in "iuf"
    if is_measured and is_wrong.sum() > max(1, (~np.isnan(codes)).sum() / 2):
        problem += " That is most of its rows: is it in another unit?"
    raise _mismatch(owner, name, problem, int(is_wrong.argmax()))


def _rows(table: pd.DataFrame, chosen: np.ndarray) -> str:
    """An index that is not of whole numbers may name patients, so its rows go by position."""
    first = int(chosen.argmax())
    row = f"row {table.index[first]}" if table.index.dtype.kind in "iu" else f"row {first} (from 0)"
    others = int(chosen.sum()) - 1
    return f"{row} and {others:,} more" if others else row


def _mismatch(
    owner: str, column: str, problem: str, position: int | None = None, choices: Sequence[str] = ()
) -> MismatchError:
    error = MismatchError(f"Column {column!r} of {owner} {problem}{advice(choices)}")
    vars(error).update(column=column, position=position, problem=problem, choices=choices)
    return error

"""What is refused or noted about `prepare` on a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.tables.messages import TableError, listed, note, quote, rows_named
from pyrofed.tables.model_file import describe_failure
from pyrofed.tables.prepare.gaps import refuse_recoded_gaps
from pyrofed.tables.prepare.runner import Prepare, leaves, quoted, same
from pyrofed.tables.prepare.sample_rows import (
    depends_on_column_order,
    expected_instead,
    numbers_taken_for_dates,
    sample_rows,
)
from pyrofed.tables.reading import Rows, Table


def check_prepare(prepare: Prepare, table: Table) -> None:
    frame = table.frame
    _refuse_doubts(prepare, table, frame)
    _refuse_other_codes(prepare, table, frame)
    refuse_recoded_gaps(prepare, table)
    kind = min(len(frame), 3), tuple(frame.dtypes.items())
    if kind in prepare.passed:
        return
    rows = sample_rows(frame, prepare.file.words)
    if name := numbers_taken_for_dates(prepare, rows):
        raise table.error(
            name,
            "holds numbers, which `prepare` would read as moments of 1 January 1970. Save them "
            "as dates, such as 2024-01-31.",
        )
    prepare.passed.add(kind)


def require_named_columns(prepare: Prepare, table: Table) -> None:
    """For a table whose columns may differ from other clients'."""
    if depends_on_column_order(prepare, sample_rows(table.frame, prepare.file.words)):
        raise TableError(
            f"{table.source}: the result of `prepare` in {prepare.file.path} depends on the order "
            "of the columns, which may differ between clients. Select the columns by name."
        )


def prepare_clients(prepare: Prepare, table: Table, rows: Rows) -> dict[str, Any]:
    """Each client's rows are prepared apart from the others', as they would be at its site."""
    frame, clients, kept = table.frame, {}, 0
    gaps: dict[str, int] = {}
    for client, positions in rows.items():
        own = frame.iloc[positions]
        clients[client] = prepare.without_own_names(_run(prepare, table, own))
        arrays = prepare.arrays(clients[client])
        lengths = [len(values) for values in arrays.values() if values.ndim]
        kept += len(own) if len(own) in lengths or not lengths else max(lengths)
        for name, values in arrays.items():
            if values.dtype.kind == "f":
                gaps[name] = gaps.get(name, 0) + int(np.isnan(values).sum())
            elif values.shape[:1] == (len(own),) and values.dtype.kind == "U":
                raise TableError(
                    f"{table.source}: `prepare` returns {quote(values.flat[0])} for {quote(name)}, "
                    "but the model takes numbers."
                )
    if kept != len(frame):
        note(f"{table.source}: `prepare` turned {len(frame):,} rows into {kept:,}.")
    for name, count in gaps.items():
        if count:
            note(f"{table.source}: `prepare` gives {quote(name)} missing values ({count:,}).")
    return clients


def _run(prepare: Prepare, table: Table, frame: pd.DataFrame) -> Any:
    try:
        prepared = prepare(frame)
    except Exception as error:
        failure = describe_failure(error, prepare.file.path)
        texts = [name for name in frame if frame[name].dtype.kind == "O"]
        asks = isinstance(error, (KeyError, AttributeError)) and quoted(error)
        hint = f"Its columns are {listed(table.header)}." if asks else ""
        if texts and not asks:
            hint = f"These columns hold text: {listed(texts)}."
        empty = [name for name in frame if name in prepare.file.words and frame[name].isna().all()]
        if empty:
            hint = f"Column {quote(empty[0])} has no value in {rows_named(frame.index)}. {hint}"
        if isinstance(error, Warning):
            hint = "A column has a label that is not among the categories that `prepare` lists."
        raise TableError(f"`prepare` failed on {table.source}. {hint}\n{failure}") from error
    if not isinstance(prepared, (Mapping, pd.DataFrame, tuple)):
        raise TableError(
            f"`prepare` in {prepare.file.path} must return the model's arguments as a dict or a "
            f"DataFrame, not a {type(prepared).__name__}."
        )
    for name, value in [] if isinstance(prepared, tuple) else leaves(prepared):
        # pandas keeps category codes in the smallest type, with -1 for none.
        if str(getattr(value, "dtype", "")) in ("int8", "int16") and (value == -1).any():
            raise TableError(
                f"{table.source}: `prepare` gives {quote(name)} the code -1 for a missing or "
                "unknown category, which would count as the last one. If -1 is meant, return "
                "it with .astype(int)."
            )
    return prepared


def _refuse_other_codes(prepare: Prepare, table: Table, frame: pd.DataFrame) -> None:
    for name, column in table.columns.items():
        if name not in prepare.file.words or column.as_spelled:
            continue
        if (expected := expected_instead(prepare, frame, name)) is not None:
            raise table.error(
                name,
                f"has {listed(column.values.dropna().unique(), 4)}, which `prepare` treats all "
                f"alike: it looks for {expected!r}. Use the codes of {prepare.file.path}, or "
                "--text if no row here should match.",
            )


def _refuse_doubts(prepare: Prepare, table: Table, frame: pd.DataFrame) -> None:
    """A doubt matters only if the other reading, or none, changes the result."""
    doubtful = {name: column for name, column in table.columns.items() if column.doubt}
    if not doubtful:
        return
    usual = prepare.attempt(frame)
    for name, column in doubtful.items():
        other = (
            frame.drop(columns=name)
            if column.other is None
            else frame.assign(**{name: column.other})
        )
        found = prepare.attempt(other)
        if column.other is None and found is None:
            # It may name the column only to drop it.
            found = prepare.attempt(frame.assign(**{name: object()}))
            found = found if same(found, prepare.attempt(frame.assign(**{name: -1.5}))) else None
        # If it fails both ways, a column that it never names is an unlikely cause.
        innocent = usual is None and found is None and name not in prepare.file.words
        if not same(usual, found) and not innocent:
            table.refuse_doubts([name])

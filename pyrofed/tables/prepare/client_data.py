"""The real run of `prepare` on each client's rows, and the checks of what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.tables.messages import TableError, describe_failure, listed, note, quote, rows_named
from pyrofed.tables.prepare.runner import Prepare, leaves, quoted
from pyrofed.tables.table import Rows, Table


def prepare_clients(prepare: Prepare, table: Table, rows: Rows) -> dict[str, Any]:
    """Each client's rows are prepared apart from the others', as they would be at its site."""
    frame = table.frame
    clients = {}
    kept = 0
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
        failure = describe_failure(error, prepare.path)
        hint = _likely_cause(prepare, table, frame, error)
        raise TableError(f"`prepare` failed on {table.source}. {hint}\n{failure}") from error
    if not isinstance(prepared, (Mapping, pd.DataFrame, tuple)):
        raise TableError(
            f"`prepare` in {prepare.path} must return the model's arguments as a dict or a "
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


def _likely_cause(prepare: Prepare, table: Table, frame: pd.DataFrame, error: Exception) -> str:
    if isinstance(error, Warning):
        return "A column has a label that is not among the categories that `prepare` lists."
    hint = ""
    if isinstance(error, (KeyError, AttributeError)) and quoted(error):
        hint = f"Its columns are {listed(table.header)}."
        if prepare.has_dictionary:
            hint = f"It gets only what `columns` declares: {listed(list(frame))}."
    elif texts := [name for name in frame if frame[name].dtype.kind == "O"]:
        hint = f"These columns hold text: {listed(texts)}."
    if empty := [name for name in frame if name in prepare.words and frame[name].isna().all()]:
        return f"Column {quote(empty[0])} has no value in {rows_named(frame.index)}. {hint}"
    return hint

"""Rows that are given twice: in two files, under two names, or in one client's table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrofed.tables.agreement import Agreement
from pyrofed.tables.messages import TableError, quote
from pyrofed.tables.preparing import Prepare, same
from pyrofed.tables.reading import Rows, Table
from pyrofed.tables.spelling import header_key
from pyrofed.tables.surprise import Coded


@dataclass(frozen=True)
class _Client:
    #: How messages refer to it.
    title: str
    table: Table
    positions: np.ndarray


def refuse_copies(
    shares: Sequence[tuple[Table, Rows]],
    wanted: Collection[str],
    by: str | None,
    prepare: Prepare | None,
) -> None:
    clients = [
        _Client(
            table.source if by is None else f"{quote(name)} in {table.source}",
            table,
            np.arange(len(table.frame))[own],
        )
        for table, rows in shares
        for name, own in rows.items()
    ]
    owners = np.repeat(np.arange(len(clients)), [len(client.positions) for client in clients])
    positions = np.concatenate([client.positions for client in clients])
    tables = [table for table, _ in shares]
    order = positions if by is not None else np.arange(len(owners))
    for columns, complete in _column_sets(tables, wanted, by, order, owners):
        for first, second in Agreement(columns, owners).copies(complete):
            one, other = clients[owners[first[0]]], clients[owners[second[0]]]
            if one is other and prepare and _drops(prepare, one, positions[second]):
                continue
            rows = [
                c.table.frame.index[positions[k[0]]] for c, k in ((one, first), (other, second))
            ]
            raise TableError(
                f"{len(second):,} rows would count twice: row {rows[0]} of {one.title} is also row "
                f"{rows[1]} of {other.title}, and too many others agree for that to be chance. "
                "Remove the copy, or use --repeated-rows if these rows are all meant."
            )


def _column_sets(
    tables: list[Table],
    wanted: Collection[str],
    by: str | None,
    order: np.ndarray,
    owners: np.ndarray,
) -> Iterator[tuple[list[Coded], bool]]:
    """All the columns that the tables share, and then the model's alone, and whether that is all.

    The first can tell patients apart where the model's are coarse. The second finds a copy that
    has new row numbers or pseudonyms.
    """
    keyed = [
        {header_key(name): cells for name, cells in (*table.unread.items(), *table.frame.items())}
        for table in tables
    ]
    used_keys = set(map(header_key, wanted))
    used, others = [], []
    for key in keyed[0]:
        if any(key not in own for own in keyed) or (by is not None and key == header_key(by)):
            continue
        parts = [own[key].astype(int) if own[key].dtype == bool else own[key] for own in keyed]
        column = Coded.of(pd.concat(parts)).take(order)
        varies = (np.diff(column.codes).astype(bool) & ~np.diff(owners).astype(bool)).any()
        if key in used_keys:
            used.append(column)
        elif varies:  # A copy may bear another site's name, or another date of export.
            others.append(column)
    if others:
        yield [*used, *others], True
    if used:
        yield used, not others


def _drops(prepare: Prepare, client: _Client, copy: np.ndarray) -> bool:
    """Whether `prepare` leaves the copy out itself."""
    frame, once = client.table.frame, np.setdiff1d(client.positions, copy)
    return same(prepare.attempt(frame.iloc[client.positions]), prepare.attempt(frame.iloc[once]))

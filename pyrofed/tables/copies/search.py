"""Rows that are given twice: in two files, under two names, or in one client's table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd

from pyrofed.dictionary.spelling import header_key
from pyrofed.tables.copies.agreement import Agreement
from pyrofed.tables.copies.surprise import Coded
from pyrofed.tables.messages import TableError, quote
from pyrofed.tables.prepare.runner import Prepare
from pyrofed.tables.table import Rows, Table

FIRST_COLUMNS = 3


@dataclass(frozen=True)
class _Client:
    #: How messages refer to it.
    title: str
    table: Table
    positions: np.ndarray


def refuse_copies(
    splits: Sequence[tuple[Table, Rows]],
    wanted: Collection[str],
    by: str | None,
    prepare: Prepare | None,
) -> None:
    """``splits`` pairs each table with its clients' rows. The model uses the ``wanted`` columns."""
    if any(table.frame.empty for table, _ in splits):
        return
    clients = [
        _Client(
            table.source if by is None else f"{quote(name)} in {table.source}",
            table,
            np.arange(len(table.frame))[own],
        )
        for table, rows in splits
        for name, own in rows.items()
    ]
    owners = np.repeat(np.arange(len(clients)), [len(client.positions) for client in clients])
    positions = np.concatenate([client.positions for client in clients])
    tables = [table for table, _ in splits]
    order = positions if by is not None else np.arange(len(owners))
    for agreement, complete in _agreements(tables, wanted, by, order, owners):
        for first, second in agreement.copies(complete):
            one = clients[owners[first[0]]]
            other = clients[owners[second[0]]]
            if one is other and prepare and _drops(prepare, one, positions[second]):
                continue
            row = one.table.frame.index[positions[first[0]]]
            again = other.table.frame.index[positions[second[0]]]
            raise TableError(
                f"{len(second):,} rows would count twice: row {row} of {one.title} is also row "
                f"{again} of {other.title}, and too many others agree for that to be chance. "
                "Remove the copy, or use --repeated-rows if these rows are all meant."
            )


def _agreements(
    tables: list[Table],
    wanted: Collection[str],
    by: str | None,
    order: np.ndarray,
    owners: np.ndarray,
) -> Iterator[tuple[Agreement, bool]]:
    """The rows compared in all shared columns, then in the model's, and whether that is all.

    The first can tell patients apart where the model's are coarse. The second finds a copy that
    has new row numbers or pseudonyms.
    """
    keyed = [
        {header_key(name): cells for name, cells in (*table.unread.items(), *table.frame.items())}
        for table in tables
    ]
    shared = [key for key in keyed[0] if all(key in own for own in keyed)]
    shared = [key for key in shared if by is None or key != header_key(by)]
    wanted_keys = set(map(header_key, wanted))

    def coded(key: str) -> Coded:
        parts = [own[key].astype(int) if own[key].dtype == bool else own[key] for own in keyed]
        return Coded.of(pd.concat(parts)).take(order)

    in_used = _compared([], (coded(key) for key in shared if key in wanted_keys), owners)
    if in_used and not in_used.has_repeats:
        return
    # A copy may bear another site's name, or another date of export, in all its rows.
    within = np.diff(owners) == 0
    others = (coded(key) for key in shared if key not in wanted_keys)
    others = (column for column in others if np.diff(column.codes)[within].any())
    in_all = _compared(in_used.columns if in_used else [], others, owners)
    if in_all:
        yield in_all, True
    if in_used:
        yield in_used, not in_all


def _compared(known: list[Coded], more: Iterator[Coded], owners: np.ndarray) -> Agreement | None:
    """In these columns and ``more``, or None if there are no more.

    A few measurements tell all the rows apart, and the other columns then need no codes.
    """
    agreement = None
    while added := list(islice(more, max(FIRST_COLUMNS, len(known)))):
        known = [*known, *added]
        agreement = Agreement(known, owners)
        if not agreement.has_repeats:
            break
    return agreement


def _drops(prepare: Prepare, client: _Client, copy: np.ndarray) -> bool:
    """Whether `prepare` leaves the copy out itself."""
    frame = client.table.frame
    once = np.setdiff1d(client.positions, copy)
    return prepare.treats_alike(frame.iloc[client.positions], frame.iloc[once])

"""Naming the clients, and splitting one table's rows among them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pyrofed.dictionary.spelling import label_key
from pyrofed.errors import require
from pyrofed.tables.formats.cells import MISSING
from pyrofed.tables.formats.contents import unpacked_name
from pyrofed.tables.messages import note, quote, rows_named
from pyrofed.tables.table import Table


def rows_by_client(table: Table, by: str, exact: bool) -> dict[str, np.ndarray]:
    """Client → the positions of its rows, in order of name, which no sorting of a file changes.

    Names are text: "NA" is a name, and "007" keeps its zeros. Unless ``exact``, two names that
    may be one are refused.
    """
    assert table.client_names is not None
    names = table.client_names.values
    if table.client_names.doubt:
        raise table.error(by, table.client_names.doubt)
    empty = names.index[names.isna()]
    if len(empty):
        raise table.error(
            by,
            f"names no client in {rows_named(empty)}. Fill it in, also in merged cells, or use "
            f"--skip-row {empty[0]} if the row is not data.",
        )
    groups = dict(sorted(names.groupby(names, sort=False).indices.items()))
    for name in sorted(MISSING & groups.keys()):
        note(f"{table.source}: {quote(name)} in column {quote(by)} is taken for a client's name.")
    seen: dict[str, str] = {}
    for name in [] if exact else groups:
        if re.fullmatch(r"(.* )?(sub-?)?total:?", label_key(name)):
            raise table.error(
                by,
                f"has {quote(name)} in {rows_named(names.index[groups[name]])}, which looks like "
                f"a total. Remove it, or use --text {quote(by)} if it is a client.",
            )
        other = seen.setdefault(_key(name), name)
        if other != name:
            cells = [f"{quote(n)} in row {names.index[groups[n][0]]}" for n in (other, name)]
            raise table.error(
                by,
                f"has {' and '.join(cells)}, which may be one client or two. Spell them alike, or "
                f"use --text {quote(by)} if they are two.",
            )
    return groups


def names_of_files(paths: Sequence[Path]) -> list[str]:
    """Each file's name without its suffixes, or the paths if those are not all different."""
    seen: dict[Path, Path] = {}
    for path in paths:
        require(
            path.resolve() not in seen, f"{path} is given twice, so its rows would count twice."
        )
        seen[path.resolve()] = path
    stems = [unpacked_name(path).stem for path in paths]
    return stems if len(set(stems)) == len(stems) else list(map(str, paths))


def _key(name: str) -> str:
    """Spreadsheets turn 007 into 7, and other programs 7 into 7.0."""
    key = label_key(name)
    number = re.fullmatch(r"0*([0-9]+)(?:\.0+)?", key)
    return number[1] if number else key

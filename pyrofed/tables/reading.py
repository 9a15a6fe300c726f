"""Reading a file into a table, or saying exactly why that cannot be done safely."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from pyrofed.dictionary.entries import Columns
from pyrofed.dictionary.spelling import header_key
from pyrofed.io.atomic import FilePath
from pyrofed.tables.formats import typed_files, workbooks
from pyrofed.tables.formats.cells import Cells
from pyrofed.tables.formats.contents import read_content, unpacked_name
from pyrofed.tables.formats.data_rows import data_rows, leave_out, refuse_ragged
from pyrofed.tables.formats.delimited import read_delimited
from pyrofed.tables.formats.total_rows import find_totals
from pyrofed.tables.messages import TableError, note, quote
from pyrofed.tables.options import TableOptions
from pyrofed.tables.table import Table
from pyrofed.tables.values.coded_columns import interpret_labelled
from pyrofed.tables.values.columns import Column, Conventions, interpret
from pyrofed.tables.values.declared_columns import holds_text, interpret_declared


def read_table(
    path: FilePath,
    options: TableOptions = TableOptions(),  # noqa: B008 (options are immutable)
    wanted: Sequence[str] = (),
) -> pd.DataFrame:
    """Read delimited text, a workbook, or a Parquet, SPSS, Stata or SAS file.

    Args:
        path: The file. Its suffix gives the format, and any unknown one means delimited text.
        options: What the file itself leaves open.
        wanted: The columns to return, under these spellings. By default, all.

    Raises:
        TableError: The file lacks a wanted column, or one can be read in two ways.
    """
    table = scan_table(path, options, wanted, only_wanted=bool(wanted))
    if absent := [name for name in wanted if name not in table.columns]:
        raise table.lacks(absent[0])
    table.refuse_doubts(table.columns)
    table.note_codes(table.columns)
    return table.frame[list(wanted or table.columns)].reset_index(drop=True)


def scan_table(
    path: FilePath,
    options: TableOptions,
    wanted: Sequence[str],
    *,
    only_wanted: bool = False,
    by: str | None = None,
    declared: Columns | None = None,
) -> Table:
    """Read a file, and keep each doubt about a column for whoever uses that column.

    ``wanted`` may hold any text that a model file spells out, be it a column's name or a label.
    The ``declared`` columns are read as their entries say.
    """
    path = Path(path).expanduser()
    extra = [] if by is None else [by]
    entries = declared or {}
    spelled = [name for name, entry in entries.items() if holds_text(entry)]
    cells = _cells(path, options, [*wanted, *extra], [*options.text, *extra, *spelled])
    names = _names(cells, [*wanted, *extra])
    texts = {header_key(name) for name in options.text}
    chosen = {k: name for k, name in names.items() if not only_wanted or name in wanted}

    def read(cells: Cells) -> dict[int, Column]:
        conventions = Conventions(cells, options, frozenset(wanted))
        return {
            k: interpret_declared(conventions, k, entries[name], header_key(name) in texts)
            if name in entries
            else _column(conventions, k, header_key(name) in texts)
            for k, name in chosen.items()
        }

    columns = read(cells)
    while not options.all_rows:
        totals = find_totals(cells, _numbers(cells, columns))
        if not totals:
            break
        cells = leave_out(cells, totals, "a total")
        columns = read(cells)
    unread = {name: cells.body[k] for k, name in names.items() if k not in chosen}
    table = Table(cells.source, _by_name(chosen, columns), list(names.values()), unread=unread)
    if unknown := [n for n in options.text if header_key(n) not in map(header_key, table.header)]:
        raise table.lacks(unknown[0])
    if by is None:
        return table
    positions = [k for k, name in names.items() if header_key(name) == header_key(by)]
    positions = [k for k in positions if names[k] == by] or positions
    if not positions:
        raise table.lacks(by)
    columns = {k: _column(Conventions(cells, options), k, as_text=True) for k in positions}
    return replace(table, client_names=_by_name(dict.fromkeys(positions, by), columns)[by])


def _cells(
    path: Path, options: TableOptions, wanted: Collection[str], as_text: Collection[str]
) -> Cells:
    source = str(path)
    suffix = unpacked_name(path).suffix.lower()
    try:
        content = read_content(path)
    except OSError as error:
        raise TableError(f"Cannot read {path}: {error.strerror or error}.") from None
    if suffix in typed_files.PARQUET:
        cells = typed_files.read_parquet(source, content)
    elif suffix in typed_files.PACKAGES:
        cells = typed_files.read_package_file(source, content, suffix, options.encoding)
    elif suffix in workbooks.SUFFIXES:
        cells = workbooks.read_workbook(path, content, options, wanted)
    else:
        cells = data_rows(read_delimited(source, content, options, wanted, as_text), options)
        refuse_ragged(cells)
        return cells
    return data_rows(cells, options)


def _column(conventions: Conventions, position: int, as_text: bool) -> Column:
    raw = conventions.cells.body[position]
    if labels := conventions.cells.value_labels.get(position):
        return interpret_labelled(raw, labels, conventions, as_text)
    return interpret(raw, conventions, as_text)


def _names(cells: Cells, wanted: Sequence[str]) -> dict[int, str]:
    """Position → name, in the wanted spelling. Columns without a name or a value are left out."""
    free = {header_key(name): name for name in reversed(wanted) if name not in cells.header}
    taken = {header_key(name): name for name in cells.header if name in wanted}
    names = {}
    for k, name in enumerate(cells.header):
        key = header_key(name)
        if not name:
            if cells.body[k].notna().any():
                names[k] = f"Unnamed: {k}"
        elif key in taken:
            names[k] = name
            if name not in wanted:
                note(f"{cells.source}: read column {quote(taken[key])}, and not {quote(name)}.")
        else:
            names[k] = free.get(key, name)
    return names


def _numbers(cells: Cells, by_position: dict[int, Column]) -> pd.DataFrame:
    columns = {
        k: by_position[k].values if k in by_position else raw for k, raw in cells.body.items()
    }
    numeric = {k: values for k, values in columns.items() if values.dtype.kind in "iuf"}
    return pd.DataFrame(numeric, index=cells.body.index, copy=False)


def _by_name(names: dict[int, str], by_position: dict[int, Column]) -> dict[str, Column]:
    """Two columns of one name count as one, which is in doubt if their values differ."""
    columns: dict[str, Column] = {}
    for k, name in names.items():
        first = columns.setdefault(name, by_position[k])
        if first is not by_position[k] and not first.values.equals(by_position[k].values):
            doubt = "appears twice, with different values. Rename or remove one."
            columns[name] = Column(first.values, doubt)
    return columns

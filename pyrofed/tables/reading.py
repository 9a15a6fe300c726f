"""A file as a DataFrame: the clean file's table, or a message that names the cause."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from pyrofed.io.atomic import FilePath
from pyrofed.tables.formats import typed_files, workbooks
from pyrofed.tables.formats.cells import Cells
from pyrofed.tables.formats.contents import read_content, unpacked_name
from pyrofed.tables.formats.data_rows import data_rows, leave_out, refuse_ragged
from pyrofed.tables.formats.delimited import read_delimited
from pyrofed.tables.formats.total_rows import find_totals
from pyrofed.tables.messages import TableError, listed, note, quote
from pyrofed.tables.options import TableOptions
from pyrofed.tables.spelling import header_key
from pyrofed.tables.values.coded_columns import interpret_labelled
from pyrofed.tables.values.columns import Column, Style, interpret

#: Client → the positions of its rows in a table.
Rows = Mapping[str, np.ndarray | slice]


@dataclass(frozen=True)
class Table:
    """Every column is indexed by the file's row numbers."""

    source: str
    columns: dict[str, Column]
    #: All the file's column names, of which ``columns`` may hold only the wanted ones.
    header: Sequence[str]
    #: The column that names each row's client, as text.
    owners: Column | None = None
    #: The cells of the columns that are not wanted, as they stand.
    unread: Mapping[str, pd.Series] = field(default_factory=dict)

    @classmethod
    def of(cls, frame: pd.DataFrame, source: str) -> Table:
        columns = {name: Column(typed_files.plain(cells)) for name, cells in frame.items()}
        return cls(source, columns, list(frame))

    @cached_property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: found.values for name, found in self.columns.items()})

    def error(self, name: str, problem: str) -> TableError:
        return TableError(f"{self.source}: column {quote(name)} {problem}")

    def lacks(self, name: str) -> TableError:
        return TableError(
            f"{self.source} has no column {quote(name)}. Its columns are {listed(self.header)}."
        )

    def note_codes(self, names: Collection[str]) -> None:
        for name, column in self.columns.items():
            if column.codes and name in names:
                key = [f"{code} for {quote(label)}" for label, code in column.codes.items()]
                shown = ", ".join(key[:12]) + (" and more" if key[12:] else "")
                note(f"{self.source}: column {quote(name)} is read as its codes: {shown}.")

    def refuse_doubts(self, names: Collection[str]) -> None:
        for name, column in self.columns.items():
            if name in names and column.doubt:
                raise self.error(name, column.doubt)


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
) -> Table:
    """Read a file, and keep each doubt about a column for whoever uses that column.

    ``wanted`` may hold any text that a model file spells out, be it a column's name or a label.
    """
    path, extra = Path(path).expanduser(), [] if by is None else [by]
    cells = _cells(path, options, [*wanted, *extra], [*options.text, *extra])
    names = _names(cells, [*wanted, *extra])
    texts = {header_key(name) for name in options.text}
    chosen = {k: name for k, name in names.items() if name in wanted or not only_wanted}

    def read(cells: Cells) -> dict[int, Column]:
        style = Style(cells, options, frozenset(wanted))
        return {k: _column(style, k, header_key(chosen[k]) in texts) for k in chosen}

    found = read(cells)
    while not options.all_rows and (totals := find_totals(cells, _numbers(cells, found))):
        cells = leave_out(cells, totals, "a total")
        found = read(cells)
    unread = {name: cells.body[k] for k, name in names.items() if k not in chosen}
    table = Table(cells.source, _by_name(chosen, found), list(names.values()), unread=unread)
    if unknown := [n for n in options.text if header_key(n) not in map(header_key, table.header)]:
        raise table.lacks(unknown[0])
    if by is None:
        return table
    owners = {k: by for k, name in names.items() if header_key(name) == header_key(by)}
    owners = {k: by for k in owners if names[k] == by} or owners
    if not owners:
        raise table.lacks(by)
    found = {k: _column(Style(cells, options), k, as_text=True) for k in owners}
    return replace(table, owners=_by_name(owners, found)[by])


def _cells(
    path: Path, options: TableOptions, wanted: Collection[str], as_text: Collection[str]
) -> Cells:
    source, suffix = str(path), unpacked_name(path).suffix.lower()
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


def _column(style: Style, position: int, as_text: bool) -> Column:
    raw = style.cells.body[position]
    if labels := style.cells.value_labels.get(position):
        return interpret_labelled(raw, labels, style, as_text)
    return interpret(raw, style, as_text)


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


def _numbers(cells: Cells, found: dict[int, Column]) -> pd.DataFrame:
    columns = {k: found[k].values if k in found else raw for k, raw in cells.body.items()}
    numeric = {k: values for k, values in columns.items() if values.dtype.kind in "iuf"}
    return pd.DataFrame(numeric, index=cells.body.index, copy=False)


def _by_name(names: dict[int, str], found: dict[int, Column]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for k, name in names.items():
        first = columns.setdefault(name, found[k])
        if first is not found[k] and not first.values.equals(found[k].values):
            doubt = "appears twice, with different values. Rename or remove one."
            columns[name] = Column(first.values, doubt)
    return columns

"""A file cut into a header and cells, before any cell has a meaning."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

import pandas as pd

from pyrofed.dictionary.spelling import header_key
from pyrofed.tables.messages import TableError, note, quote
from pyrofed.tables.values.numbers import is_number, marks_shown

#: The header, the separator and the decimal mark are sought in this many rows.
HEAD_ROWS = 100
#: This many columns are enough to tell a row of data from a header, and to see the decimal mark.
_HEAD_COLUMNS = 200
_MARKS = ("NA", "N/A", "n.a.", "NaN", "NULL", "#N/A", "<NA>", "\\N", ".", "?")
#: "None" and "-" are not here, since they often mean zero.
MISSING = frozenset(form for mark in _MARKS for form in (mark, mark.lower(), mark.upper()))

#: A file's first rows, as text.
Head = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Cells:
    #: How messages refer to the file.
    source: str
    header: list[str]
    #: Indexed by row number and by position in the header, without blank rows.
    body: pd.DataFrame
    #: The file's decimal mark, if it shows one.
    decimal: str | None = None
    #: Whether that mark is certain enough to take the other for a thousands separator.
    groups_thousands: bool = False
    #: For delimited text whose rows may differ in length, the number of fields in each.
    fields: pd.Series | None = None
    #: Whether letters beyond ASCII were read in a code page that the file does not declare.
    assumed_encoding: bool = False
    #: Position → code → label, as SPSS and Stata store them.
    value_labels: Mapping[int, Mapping[Any, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Header:
    #: Its position among the rows, from 0.
    position: int
    names: list[str]
    #: How many of the wanted names it has.
    matches: int


def find_header(head: Head, wanted: Collection[str], row: int | None) -> Header | None:
    """The row that names the most wanted columns and least resembles data, unless one is given."""
    keys = set(map(header_key, wanted))
    filled = {k: [cell for cell in cells if cell] for k, cells in enumerate(head) if any(cells)}
    matches = {
        k: len(keys & set(map(header_key, filter(_has_letter, cells))))
        for k, cells in filled.items()
    }
    if not filled or (row is not None and row - 1 not in filled):
        return None
    usual = median_low(map(len, filled.values()))

    def merit(k: int) -> tuple[bool, int, int]:
        cells = filled[k]
        return 2 * len(cells) >= usual, matches[k] - sum(_numeric(cells)), len(cells)

    position = max(filled, key=merit) if row is None else row - 1
    return Header(position, list(head[position]), matches[position])


def confirm_header(source: str, head: Head, header: Header | None, row: int | None) -> Header:
    """Refuse a header that may cost rows of data, and say what stands above it."""
    if header is None:
        raise TableError(f"{source} is empty." if row is None else f"{source} has no row {row}.")
    if row is not None:
        return header
    names = [name for name in header.names if name]
    fix = "Name its row with --header-row."
    if not header.matches and 2 * sum(_numeric(names)) >= len(_numeric(names)):
        raise TableError(f"{source} seems to have no header with the columns' names. {fix}")
    above = {k + 1: cells for k, cells in enumerate(head[: header.position]) if any(cells)}
    if not above:
        return header
    below = [_numeric(cells) for cells in head[header.position + 1 :] if any(cells)]
    for number, cells in above.items():
        if any(_numeric(cells)) and _numeric(cells) in below and len(names) > 2:
            raise TableError(
                f"{source} has what looks like data in row {number}, above what looks like the "
                f"header in row {header.position + 1}. {fix}"
            )
    title = next(cell for cell in next(iter(above.values())) if cell)
    note(f"{source}: the header is in row {header.position + 1}, below {quote(title)}.")
    return header


def decimal_mark(rows: Head, separator: str | None) -> tuple[str | None, bool]:
    """The decimal mark that these rows show, and whether the other mark groups thousands."""
    shown = marks_shown({cell for cells in rows for cell in cells[:_HEAD_COLUMNS]})
    if len(shown) == 1:
        (mark,) = shown
        return mark, (separator, mark) not in ((";", "."), (",", ","))
    return "." if separator == "," and not shown else None, False


def _has_letter(cell: str) -> bool:
    return bool(cell.strip("0123456789.,-"))


def _numeric(cells: Sequence[str]) -> list[bool]:
    return [is_number(cell) for cell in cells[:_HEAD_COLUMNS]]

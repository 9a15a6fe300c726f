"""Which rows below the header are data. Any other that is not blank is named to the user."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from pyrofed.dictionary.spelling import header_key, tidy
from pyrofed.tables.formats.cells import Cells
from pyrofed.tables.messages import TableError, note, quote, rows_named
from pyrofed.tables.options import TableOptions
from pyrofed.tables.values.numbers import is_number

#: More rows with a lone text than this are no footer.
LONGEST_FOOTER = 20


def data_rows(cells: Cells, options: TableOptions) -> Cells:
    cells = _without(cells, _skipped(cells, options.skip_rows))
    if not options.all_rows:
        cells = leave_out(cells, _repeated_headers(cells), "a repeat of the header")
        cells = leave_out(cells, _footer(cells), "a footer")
    if cells.body.empty:
        raise TableError(f"{cells.source} has a header, but no rows of data.")
    return cells


def leave_out(cells: Cells, rows: list[int], what: str) -> Cells:
    if rows:
        first = quote(cells.body.loc[rows[0]].dropna().iloc[0])
        note(f"{cells.source}: left out {rows_named(rows)} as {what} ({first}).")
    return _without(cells, rows)


def refuse_ragged(cells: Cells) -> None:
    """In delimited text, a row of another length has its values under the wrong names."""
    body = cells.body
    named = max(k for k, name in enumerate(cells.header) if name) + 1
    fields = pd.Series(body.shape[1], body.index) if cells.fields is None else cells.fields
    fields = fields[body.index]
    usual = max(named, fields.mode()[0])
    spills = body.iloc[:, named:].notna().any(axis=1)
    odd = body.index[(fields != usual) | spills]
    if len(odd):
        expected = named if fields[odd[0]] == usual else usual
        raise TableError(
            f"{cells.source} has {fields[odd[0]]} fields where {expected} are expected, in "
            f"{rows_named(odd)}. A value that holds the separator, such as a decimal comma, needs "
            f"quotes. If the row is not data, use --skip-row {odd[0]}."
        )


def _without(cells: Cells, rows: list[int]) -> Cells:
    return replace(cells, body=cells.body.drop(index=rows).infer_objects()) if rows else cells


def _skipped(cells: Cells, numbers: tuple[int, ...]) -> list[int]:
    index = cells.body.index
    rows = [index[n] if -len(index) <= n < 0 else n for n in numbers]
    if absent := [row for row in rows if row not in index]:
        raise TableError(f"{cells.source} has no row {absent[0]} below its header to skip.")
    return rows


def _repeated_headers(cells: Cells) -> list[int]:
    """Rows that repeat the header, as where exports were joined or cut into pages."""
    names = {k: header_key(name) for k, name in enumerate(cells.header) if name}
    rows = cells.body
    if any(rows[k].dtype.kind != "O" for k in names):
        return []
    for k, name in names.items():
        same = [cell for cell in rows[k].dropna().unique() if header_key(str(cell)) == name]
        rows = rows[rows[k].isin(same)]
    return list(rows.index)


def _footer(cells: Cells) -> list[int]:
    """The last rows, if each holds only a text that no other row has in that column."""
    body = cells.body
    rows: list[int] = []
    if sum(map(bool, cells.header)) < 2:
        return rows
    for row, values in body.tail(LONGEST_FOOTER)[::-1].iterrows():
        filled = values.dropna()
        if len(filled) != 1 or not isinstance(filled.iloc[0], str):
            break
        text = filled.iloc[0]
        if is_number(tidy(text)) or (body[filled.index[0]] == text).sum() > 1:
            break
        rows.insert(0, row)
    return rows

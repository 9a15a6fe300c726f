"""Excel and OpenDocument workbooks."""

from __future__ import annotations

import io
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import pandas as pd

from pyrofed.dictionary.spelling import label_key, tidy
from pyrofed.support.extras import import_extra
from pyrofed.tables.formats.cells import (
    HEAD_ROWS,
    Cells,
    Head,
    confirm_header,
    decimal_mark,
    find_header,
)
from pyrofed.tables.messages import TableError, listed, note, quote
from pyrofed.tables.options import TableOptions

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_workbook(
    path: Path, content: bytes, options: TableOptions, wanted: Collection[str]
) -> Cells:
    sheets = _sheets(path, content, options.sheet)
    count = HEAD_ROWS + (options.header_row or 0)
    heads = {
        name: [list(map(tidy, row)) for row in grid.head(count).to_numpy()]
        for name, grid in sheets.items()
    }
    name = _choose_sheet(path, heads, options, wanted)
    source = f"{path}, sheet {quote(name)}," if len(sheets) > 1 else str(path)
    header = find_header(heads[name], wanted, options.header_row)
    header = confirm_header(source, heads[name], header, options.header_row)
    body = sheets[name].iloc[header.position + 1 :]
    body = body.map(lambda cell: None if isinstance(cell, str) and not cell.strip() else cell)
    body = body.set_axis(body.index + 1).dropna(how="all").infer_objects()
    # Only text shows a decimal mark: a number's is a matter of display.
    texts = [[tidy(c) for c in row if isinstance(c, str)] for row in body.head(count).to_numpy()]
    return Cells(source, header.names, body, *decimal_mark(texts, None))


def _sheets(path: Path, content: bytes, wanted: str | None) -> dict[str, pd.DataFrame]:
    calamine = import_extra("python_calamine", "tables")
    try:
        # pandas calls calamine in a way that its newest release warns about.
        quiet = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
        with quiet, pd.ExcelFile(io.BytesIO(content), engine="calamine") as book:
            names = book.sheet_names
            chosen = [n for n in names if wanted is None or label_key(n) == label_key(wanted)]
            if not chosen:
                raise TableError(f"{path} has no sheet {quote(wanted)}, only {listed(names)}.")
            return pd.read_excel(book, chosen, header=None, dtype=object, na_filter=False)
    except calamine.CalamineError as error:
        raise TableError(
            f"{path} is not a workbook that can be read. It may be damaged, locked with a "
            f"password, or text under a workbook's name ({error})."
        ) from None


def _choose_sheet(
    path: Path, heads: Mapping[str, Head], options: TableOptions, wanted: Collection[str]
) -> str:
    """The one sheet that has the wanted columns."""
    headers = {name: find_header(head, wanted, options.header_row) for name, head in heads.items()}
    matches = {name: header.matches for name, header in headers.items() if header is not None}
    best = max(matches.values(), default=0)
    likely = [name for name, count in matches.items() if 2 * count > best or not best]
    if len(likely) > 1:
        raise TableError(
            f"{path} has several sheets that could hold the data: {listed(likely)}. Choose one "
            "with --sheet, or put all the rows on one."
        )
    if others := [name for name in matches if name not in likely]:
        note(f"{path}: read sheet {quote(likely[0])}, and not {listed(others)}.")
    return (likely or list(heads))[0]

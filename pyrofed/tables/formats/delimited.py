"""CSV and its relatives."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import pandas as pd

from pyrofed.dictionary.spelling import header_key, tidy
from pyrofed.tables.formats.cells import (
    HEAD_ROWS,
    MISSING,
    Cells,
    Head,
    confirm_header,
    decimal_mark,
    find_header,
)
from pyrofed.tables.formats.contents import decode
from pyrofed.tables.messages import TableError
from pyrofed.tables.options import TableOptions

SEPARATORS = (",", ";", "\t", "|")
#: A decimal mark that no number has, so that pandas converts only integers.
_NO_MARK = "\x01"
_ZERO_PADDED = re.compile("0[0-9]")


def read_delimited(
    source: str,
    content: bytes,
    options: TableOptions,
    wanted: Collection[str],
    as_text: Collection[str],
) -> Cells:
    """pandas converts the plain numbers. ``as_text`` names columns that it must leave alone."""
    content, assumed = _as_utf8(source, content, options.encoding)
    try:
        text, head = _choose_separator(content, options, wanted)
        header = find_header(head, wanted, options.header_row)
        header = confirm_header(source, head, header, options.header_row)
        rows = head[header.position + 1 :]
        mark, groups = decimal_mark(rows, text.separator)
        keys = set(map(header_key, as_text))
        kept = {k for k, name in enumerate(header.names) if header_key(name) in keys}
        kept |= {k for row in rows for k, cell in enumerate(row) if _ZERO_PADDED.match(cell)}
        decimal = options.decimal or mark
        parser = _Parser(
            text.after(header.position + 1),
            decimal if decimal and decimal != text.separator else _NO_MARK,
            kept,
            MISSING - set(wanted),
        )
        body, fields = parser.parse(max(map(len, [header.names, *rows[:1]])))
    except (csv.Error, pd.errors.ParserError) as error:
        raise TableError(
            f"{source} cannot be cut into cells, as happens when a quote is never closed: {error}"
        ) from None
    _refuse_swallowed_rows(source, body, parser.text, header.position + 2)
    body.index += header.position + 2
    if fields is not None:
        fields.index = body.index
        body = body[fields > 0]
    return Cells(source, header.names, body, mark, groups, fields, assumed)


def _as_utf8(source: str, content: bytes, encoding: str | None) -> tuple[bytes, bool]:
    """The text with Unix line ends and no padding, and whether its encoding was assumed."""
    text, assumed = decode(source, content, encoding)
    text = text.replace("\0", "")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff").rstrip("\n\x1a").encode(), assumed


@dataclass(frozen=True)
class _Text:
    content: bytes
    separator: str

    def records(self, stream: io.BytesIO | None = None) -> Iterator[list[str]]:
        lines = map(bytes.decode, stream or io.BytesIO(self.content))
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True)

    def after(self, rows: int) -> _Text:
        stream = io.BytesIO(self.content)
        list(islice(self.records(stream), rows))
        return _Text(stream.read(), self.separator)


def _choose_separator(
    content: bytes, options: TableOptions, wanted: Collection[str]
) -> tuple[_Text, Head]:
    """The separator that gives the most wanted column names, and then the most even rows."""
    count = HEAD_ROWS + (options.header_row or 0)
    # The semicolon is always tried, since it keeps a lone column's decimal commas whole.
    present = [mark for mark in SEPARATORS if mark == ";" or mark.encode() in content]
    texts = [_Text(content, mark) for mark in options.delimiter or present]
    heads = [[list(map(tidy, row)) for row in islice(text.records(), count)] for text in texts]

    def merit(choice: tuple[_Text, Head]) -> tuple[int, ...]:
        header = find_header(choice[1], wanted, options.header_row)
        if header is None:
            return ()
        width = len(header.names)
        rows = choice[1][header.position + 1 :]
        alike = sum(len(row) == width for row in rows)
        return header.matches, width > 1 and 2 * alike >= len(rows), alike, width

    return max(zip(texts, heads, strict=True), key=merit)


@dataclass(frozen=True)
class _Parser:
    text: _Text
    decimal: str
    #: The positions of the columns that stay text.
    kept: set[int]
    missing: frozenset[str]

    def parse(self, width: int) -> tuple[pd.DataFrame, pd.Series | None]:
        """The cells and, if rows may differ in length, their lengths, with 0 for a blank row."""
        body = None
        with suppress(pd.errors.ParserError):  # A later row is longer than the first.
            body = self._cells(width)
        # pandas pads a short row in silence, so it shows only as a gap in the last column.
        if body is not None and body[width - 1].notna().all():
            return body, None
        lengths = [len(row) * (1 if "".join(row).strip() else -1) for row in self.text.records()]
        fields = pd.Series(lengths, dtype=int)
        return self._cells(int(fields.abs().max())) if body is None else body, fields.clip(lower=0)

    def _cells(self, width: int) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(self.text.content),
            sep=self.text.separator,
            decimal=self.decimal,
            header=None,
            names=range(width),
            dtype={k: str for k in self.kept if k < width},
            na_values={k: [""] if k in self.kept else ["", *self.missing] for k in range(width)},
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )


def _refuse_swallowed_rows(source: str, body: pd.DataFrame, text: _Text, first: int) -> None:
    """Two stray quotes in one column turn all the rows between them into a single cell."""
    if text.content.count(b"\n") < len(body):
        return
    for _, cells in body.select_dtypes(exclude="number").items():
        texts = cells.dropna().astype(str)
        for row, cell in texts[texts.str.contains("\n")].items():
            if cell.count(text.separator) >= cell.count("\n") * (body.shape[1] - 1) > 1:
                raise TableError(
                    f"{source} has a quote in row {row + first} that closes only on a later line, "
                    "so the rows between would be lost. Remove it, or close it."
                )

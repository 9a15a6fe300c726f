"""What a user can say about a file, where the file itself leaves doubt."""

from __future__ import annotations

from dataclasses import dataclass

from pyrofed.errors import require, require_count


@dataclass(frozen=True)
class TableOptions:
    """Rows are numbered from 1, as a spreadsheet shows them."""

    #: The name of a workbook's sheet.
    sheet: str | None = None
    #: None is UTF-8, UTF-16 or Windows-1252 for text, and what any other file declares.
    encoding: str | None = None
    #: One character, or "tab".
    separator: str | None = None
    #: "." or ",".
    decimal: str | None = None
    #: "dmy" or "mdy".
    dates: str | None = None
    header_row: int | None = None
    #: Rows to leave out. -1 is the last that is not blank.
    skip_rows: tuple[int, ...] = ()
    #: Whether what looks like a footer or a total is data all the same.
    all_rows: bool = False
    #: Further marks of a missing value.
    missing: tuple[str, ...] = ()
    #: Columns to take as text, exactly as they are spelled.
    text: tuple[str, ...] = ()
    #: Whether rows that look like copies of others are data all the same.
    repeated_rows: bool = False

    def __post_init__(self) -> None:
        require(self.decimal in (None, ".", ","), "--decimal must be '.' or ','.")
        require(self.dates in (None, "dmy", "mdy"), "--dates must be dmy or mdy.")
        mark = self.delimiter
        require(
            mark is None or (len(mark) == 1 and mark.isascii() and mark not in '"\r\n'),
            "--separator must be one ASCII character, or the word tab.",
        )
        if self.header_row is not None:
            require_count("--header-row", self.header_row)

    @property
    def delimiter(self) -> str | None:
        return "\t" if self.separator in ("tab", "\\t") else self.separator

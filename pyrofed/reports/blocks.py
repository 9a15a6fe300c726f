"""What a page is made of. Every string here is plain text: only `page.html` writes markup."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar


class Code(str):
    """Text that is set as it was typed, such as a formula or a hash."""


@dataclass(frozen=True)
class Paragraph:
    kind: ClassVar[str] = "paragraph"
    text: str


@dataclass(frozen=True)
class Caution:
    """What a reader must not overlook."""

    kind: ClassVar[str] = "caution"
    text: str


@dataclass(frozen=True)
class Listing:
    kind: ClassVar[str] = "listing"
    title: str
    text: str


@dataclass(frozen=True)
class Facts:
    kind: ClassVar[str] = "facts"
    #: Name → its text. An empty one is left out.
    facts: Mapping[str, str]


@dataclass(frozen=True)
class Row:
    """One without cells is the heading of those that follow."""

    label: str
    cells: Sequence[str] = ()
    is_indented: bool = False


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"
    caption: str
    #: The first is that of the labels.
    headings: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    #: How many columns, after the labels, hold words. The rest hold numbers.
    worded: int = 0


@dataclass(frozen=True)
class Figure:
    kind: ClassVar[str] = "figure"
    caption: str
    svg: str


@dataclass(frozen=True)
class Branch:
    """How many rows there were, were left out, and were analysed, and by which fits."""

    given: str
    left_out: str
    analysed: str
    fits: Sequence[str]


@dataclass(frozen=True)
class Flow:
    kind: ClassVar[str] = "flow"
    caption: str
    sites: str
    branches: Sequence[Branch]


Block = Paragraph | Caution | Listing | Facts | Table | Figure | Flow


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]

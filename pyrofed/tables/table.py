"""A table that has been read, with any doubts about its columns."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from pyrofed.tables.formats.typed_files import plain
from pyrofed.tables.messages import MOST_LISTED, TableError, listed, note, quote
from pyrofed.tables.values.columns import Column

#: Client → the positions of its rows in a table.
Rows = Mapping[str, np.ndarray | slice]


@dataclass(frozen=True)
class Table:
    """Every column is indexed by the file's row numbers."""

    #: How messages refer to the file.
    source: str
    columns: dict[str, Column]
    #: All the file's column names, of which ``columns`` may hold only the wanted ones.
    header: Sequence[str]
    #: The column that names each row's client, as text.
    client_names: Column | None = None
    #: The cells of the columns that are not wanted, as they stand.
    unread: Mapping[str, pd.Series] = field(default_factory=dict)

    @classmethod
    def of(cls, frame: pd.DataFrame, source: str) -> Table:
        return cls(source, {name: Column(plain(c)) for name, c in frame.items()}, list(frame))

    @cached_property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame({name: column.values for name, column in self.columns.items()})

    def error(self, name: str, problem: str) -> TableError:
        return TableError(f"{self.source}: column {quote(name)} {problem}")

    def lacks(self, name: str) -> TableError:
        return TableError(
            f"{self.source} has no column {quote(name)}. Its columns are {listed(self.header)}."
        )

    def note_codes(self, names: Collection[str]) -> None:
        """Tell the user what the codes of these columns stand for, where the file says so."""
        for name, column in self.columns.items():
            if column.codes and name in names:
                key = [f"{code} for {quote(label)}" for label, code in column.codes.items()]
                shown = ", ".join(key[:MOST_LISTED]) + (" and more" if key[MOST_LISTED:] else "")
                note(f"{self.source}: column {quote(name)} is read as its codes: {shown}.")

    def refuse_doubts(self, names: Collection[str]) -> None:
        for name, column in self.columns.items():
            if column.doubt and name in names:
                raise self.error(name, column.doubt)


def hashable(cells: pd.Series) -> pd.Series:
    """Cells that pandas can compare and count, even where a Parquet file holds lists."""
    return cells.astype(str) if cells.dtype == object else cells

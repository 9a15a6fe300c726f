"""The rows that one of a plan's models takes from clients' DataFrames in this process."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from pyrofed.dictionary.coding import code_columns
from pyrofed.dictionary.entries import Columns, Number
from pyrofed.errors import DataError
from pyrofed.formulas.model import Formula
from pyrofed.model.inputs.clients import Client
from pyrofed.tables.model_file import ModelFile
from pyrofed.tables.options import TableOptions


@dataclass(frozen=True, eq=False)
class RowsAtHand:
    file: ModelFile
    given: dict[str, Client]

    @cached_property
    def _tables(self) -> dict[str, pd.DataFrame]:
        for name, client in self.given.items():
            if not isinstance(client.data, pd.DataFrame):
                raise DataError(f"A plan needs a DataFrame for each client, unlike {name!r}.")
        return {name: client.data for name, client in self.given.items()}

    @cached_property
    def _read(self) -> dict[str, tuple[Any, int]]:
        """Client → its data for the model, and the rows that it leaves out as incomplete."""
        if isinstance(model := self.file.model, Formula):
            return {
                n: (t, model.coded(t, f"client {n!r}").dropped) for n, t in self._tables.items()
            }
        options = TableOptions(repeated_rows=True)
        return {n: self.file.at_site(t, f"client {n!r}", options) for n, t in self._tables.items()}

    @property
    def clients(self) -> dict[str, Any]:
        return {name: data for name, (data, _) in self._read.items()}

    @property
    def left_out(self) -> int:
        return sum(count for _, count in self._read.values())

    @property
    def described(self) -> tuple[dict[str, Any], Columns | None]:
        """The fit's rows and their dictionary, as `table1` and `kaplan_meier` take them."""
        file = self.file
        if isinstance(model := file.model, Formula):
            kept = {n: table[model.coded(table, n).kept] for n, table in self._tables.items()}
            return kept, {**model.columns, **file.described}
        if file.dictionary is None or file.prepare is not None:
            return self.clients, None
        used = next(iter(self.clients.values()))
        columns = {name: entry for name, entry in file.dictionary.columns.items() if name in used}
        entries = dict.fromkeys(used, Number()) | columns
        missing = file.dictionary.missing
        kept = {n: t[code_columns(t, entries, missing).kept] for n, t in self._tables.items()}
        return kept, entries

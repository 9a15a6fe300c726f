"""The rows that one of a plan's models takes from clients' DataFrames or files, in this process."""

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
from pyrofed.tables.model_file import ClientFiles, ClientRows, ModelFile
from pyrofed.tables.options import TableOptions


@dataclass(frozen=True, eq=False)
class RowsAtHand:
    file: ModelFile
    given: dict[str, Client] | ClientFiles

    @cached_property
    def _read(self) -> ClientRows:
        if isinstance(self.given, ClientFiles):
            return self.file.read_files(self.given)
        for name, client in self.given.items():
            if not isinstance(client.data, pd.DataFrame):
                raise DataError(f"A plan needs a DataFrame for each client, unlike {name!r}.")
        tables = {name: client.data for name, client in self.given.items()}
        if isinstance(self.file.model, Formula):
            return ClientRows(tables, tables, 0)
        options = TableOptions(repeated_rows=True)
        read = {
            n: self.file.at_site(table, f"client {n!r}", options) for n, table in tables.items()
        }
        clients = {name: data for name, (data, _) in read.items()}
        return ClientRows(clients, tables, sum(count for _, count in read.values()))

    @property
    def clients(self) -> dict[str, Any]:
        return self._read.clients

    @cached_property
    def left_out(self) -> int:
        if isinstance(model := self.file.model, Formula):
            return sum(model.coded(t, f"client {n!r}").dropped for n, t in self.clients.items())
        return self._read.left_out

    @property
    def described(self) -> tuple[dict[str, Any], Columns | None]:
        """The fit's rows and their dictionary, as `table1` and `kaplan_meier` take them."""
        file = self.file
        if isinstance(model := file.model, Formula):
            kept = {n: table[model.coded(table, n).kept] for n, table in self.clients.items()}
            return kept, {**model.columns, **file.described}
        if file.dictionary is None or file.prepare is not None:
            return self.clients, None
        used = next(iter(self.clients.values()))
        columns = {name: entry for name, entry in file.dictionary.columns.items() if name in used}
        entries = dict.fromkeys(used, Number()) | columns
        missing = file.dictionary.missing
        kept = {n: t[code_columns(t, entries, missing).kept] for n, t in self._read.tables.items()}
        return kept, entries

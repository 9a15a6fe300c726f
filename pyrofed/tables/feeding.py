"""Turning tables into a model's arguments, with a note or an error for every change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.dictionary.spelling import header_key
from pyrofed.dictionary.units import check_units
from pyrofed.errors import require
from pyrofed.io.atomic import FilePath
from pyrofed.model.inputs.signature import Signature
from pyrofed.tables.copies.search import refuse_copies
from pyrofed.tables.messages import TableError, note, quote, rows_named
from pyrofed.tables.options import TableOptions
from pyrofed.tables.prepare.client_data import prepare_clients
from pyrofed.tables.prepare.column_checks import check_columns, require_named_columns
from pyrofed.tables.prepare.coupling import refuse_coupled_rows
from pyrofed.tables.prepare.runner import Prepare
from pyrofed.tables.prepare.value_labels import refuse_other_codings, with_expected_labels
from pyrofed.tables.reading import scan_table
from pyrofed.tables.splitting import names_of_files, rows_by_client
from pyrofed.tables.table import Rows, Table


class Feeder:
    """Fills the ``parameters`` of the model in the file at ``path``, for one call's tables."""

    def __init__(
        self, path: Path, signature: Signature, parameters: tuple[str, ...], prepare: Prepare | None
    ) -> None:
        self.path = path
        self.parameters = parameters
        self.prepare = prepare
        self.required = [name for name in signature.required if name in parameters]
        #: The texts that may name a column which the model uses.
        self.wanted = (*prepare.words, *parameters) if prepare else parameters
        #: A model that takes only ``**kwargs`` gets every column.
        self.takes_all = signature.takes_any and not self.parameters
        #: How many rows a dictionary has left out as incomplete.
        self.left_out = 0

    def read(self, path: FilePath, options: TableOptions) -> Any:
        return self._one_client(self._scan(path, options), options.repeated_rows)

    def client(self, frame: pd.DataFrame, source: str, repeated_rows: bool) -> Any:
        if frame.columns.has_duplicates:
            name = frame.columns[frame.columns.duplicated()][0]
            raise TableError(f"{source} has two columns named {quote(name)}.")
        return self._one_client(Table.of(frame.rename(columns=str), source), repeated_rows)

    def read_clients(
        self, paths: Sequence[Path], by: str | None, options: TableOptions
    ) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
        """Each client's data for the model, and its rows as they were read."""
        splits: list[tuple[Table, Rows]]
        if by is None:
            names = names_of_files(paths)
            tables = self._aligned([self._scan(path, options) for path in paths])
            splits = [(t, {name: slice(None)}) for name, t in zip(names, tables, strict=True)]
        else:
            require(len(paths) == 1, "--by splits one file. Without it, each file is a client.")
            table = self._scan(paths[0], options, by)
            exact = header_key(by) in map(header_key, options.text)
            splits = [(table, rows_by_client(table, by, exact))]
        clients = self._clients(splits, options.repeated_rows, by)
        return clients, {
            n: table.frame.iloc[own] for table, rows in splits for n, own in rows.items()
        }

    def _scan(self, path: FilePath, options: TableOptions, by: str | None = None) -> Table:
        only_wanted = self.prepare is None and not self.takes_all
        table = scan_table(path, options, self.wanted, only_wanted=only_wanted, by=by)
        return with_expected_labels(self.prepare, table) if self.prepare else table

    def _one_client(self, table: Table, repeated_rows: bool) -> Any:
        data = self._clients([(table, {"": slice(None)})], repeated_rows)[""]
        if self.prepare:
            require_named_columns(self.prepare, table)
        return data

    def _clients(
        self, splits: Sequence[tuple[Table, Rows]], repeated_rows: bool, by: str | None = None
    ) -> dict[str, Any]:
        refuse_other_codings([table for table, _ in splits], self.wanted)
        if self.prepare:
            for table, _ in splits:
                check_columns(self.prepare, table)
            refuse_coupled_rows(self.prepare, splits)
        clients = {n: data for split in splits for n, data in self._feed(*split, by).items()}
        if not repeated_rows:
            refuse_copies(splits, self.wanted, by, self.prepare)
        self._note_other_units(splits)
        return clients

    def _note_other_units(self, splits: Sequence[tuple[Table, Rows]]) -> None:
        for name in dict.fromkeys(self.wanted):
            values: dict[str, np.ndarray] = {}
            for table, rows in splits:
                if name in table.columns and table.columns[name].values.dtype.kind in "iuf":
                    cells = table.columns[name].values.to_numpy(float)
                    values |= {client: cells[own] for client, own in rows.items()}
            check_units(name, values, may_refuse=False)

    def _aligned(self, tables: list[Table]) -> list[Table]:
        """With their columns in one order, in case `prepare` takes them by position."""
        if self.prepare is None:
            return tables
        order = {header_key(name): k for k, name in enumerate(tables[0].columns)}
        aligned = []
        for table in tables:
            if sorted(map(header_key, table.columns)) != sorted(map(header_key, tables[0].columns)):
                require_named_columns(self.prepare, table)
            names = sorted(table.columns, key=lambda name: order.get(header_key(name), len(order)))
            aligned.append(replace(table, columns={name: table.columns[name] for name in names}))
        return aligned

    def _feed(self, table: Table, rows: Rows, by: str | None) -> dict[str, Any]:
        if self.prepare:
            self._note_gaps(table)
            clients = prepare_clients(self.prepare, table, rows)
        else:
            columns = self._columns(table, by)
            self._note_gaps(table)
            clients = {n: {k: cells[r] for k, cells in columns.items()} for n, r in rows.items()}
        self._require_arguments(table, next(iter(clients.values())))
        table.note_codes(table.columns if self.takes_all else self.wanted)
        return clients

    def _columns(self, table: Table, by: str | None) -> dict[str, np.ndarray]:
        """Without `prepare`, columns fill the arguments of the same name."""
        others = [n for n in table.columns if by is None or header_key(n) != header_key(by)]
        names = [n for n in (others if self.takes_all else self.parameters) if n in table.columns]
        table.refuse_doubts(names)
        for name in names:
            cells = table.columns[name].values
            if not pd.api.types.is_numeric_dtype(cells.infer_objects()):
                row = cells.first_valid_index()
                raise table.error(
                    name,
                    f"has {quote(cells[row])} in row {row}, but the model takes numbers. To turn "
                    f"text or dates into numbers, define `prepare(table)` in {self.path}.",
                )
        return {name: table.columns[name].values.to_numpy() for name in names}

    def _note_gaps(self, table: Table) -> None:
        for name, column in table.columns.items():
            is_unreadable = column.doubt and column.other is None
            if name in self.wanted and not is_unreadable and column.values.hasnans:
                gaps = column.values.index[column.values.isna()]
                note(f"{table.source}: column {quote(name)} has no value in {rows_named(gaps)}.")

    def _require_arguments(self, table: Table, data: Any) -> None:
        absent = [] if isinstance(data, tuple) else [n for n in self.parameters if n not in data]
        for name in absent:
            if name in self.required and not self.prepare:
                raise table.lacks(name)
            if name in self.required:
                raise TableError(f"`prepare` in {self.path} returns no {quote(name)}.")
        for name in absent:
            note(
                f"{table.source}: nothing fills the argument {quote(name)}, so it has its default."
            )

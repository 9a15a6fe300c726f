"""Feeding a model from tables that a data dictionary describes.

The dictionary says what each column holds, so `prepare` need not be tried to find that out.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.dictionary.coding import (
    Coded,
    MismatchError,
    advice,
    as_arguments,
    code_columns,
    note_gaps,
    require_missing_choice,
)
from pyrofed.dictionary.entries import Columns, Entry, Labels, Levels, Number
from pyrofed.dictionary.units import check_scales
from pyrofed.io.atomic import FilePath
from pyrofed.model.inputs.signature import Signature
from pyrofed.tables.copies.search import refuse_copies
from pyrofed.tables.feeding import Feeder
from pyrofed.tables.messages import TableError, quote
from pyrofed.tables.options import TableOptions
from pyrofed.tables.prepare.client_data import prepare_clients
from pyrofed.tables.prepare.coupling import refuse_coupled_rows
from pyrofed.tables.prepare.gaps import refuse_gaps_in_dummies, refuse_recoded_gaps
from pyrofed.tables.prepare.runner import Prepare
from pyrofed.tables.prepare.value_labels import refuse_other_codings
from pyrofed.tables.reading import scan_table
from pyrofed.tables.table import Rows, Table
from pyrofed.tables.values.columns import Column

Splits = Sequence[tuple[Table, Rows]]


@dataclass(frozen=True)
class Dictionary:
    columns: Columns
    missing: str
    #: How this user would make another choice for missing values, with {} for the choice.
    how: str
    #: The columns that cannot be imputed.
    complete: Collection[str] = ()

    def __post_init__(self) -> None:
        require_missing_choice(self.missing)

    def code(self, splits: Splits) -> dict[str, Coded]:
        """Each client's checked columns. An error quotes the cell, so it stays at the site."""
        refuse_other_codings([table for table, _ in splits], self.columns)
        for table, _ in splits:
            table.refuse_doubts(self.columns)
        return {
            client: self._code(table, table.frame.iloc[own], client if len(rows) > 1 else None)
            for table, rows in splits
            for client, own in rows.items()
        }

    def _code(self, table: Table, frame: pd.DataFrame, client: str | None) -> Coded:
        try:
            return code_columns(frame, self.columns, self.missing, complete=self.complete)
        except MismatchError as error:
            name = error.column
            remedy = advice(error.choices, self.how)
            if name not in frame:
                raise TableError(f"{table.lacks(name)}{remedy}") from None
            problem = error.problem if client is None else f"of {quote(client)} {error.problem}"
            if error.position is not None:
                cell = frame[name].iloc[error.position]
                remedy = f" Row {frame.index[error.position]} has {quote(cell)}."
            raise table.error(name, problem + remedy) from None


class DeclaredFeeder(Feeder):
    """Without `prepare`, only the model's arguments are read. With it, all declared columns are."""

    def __init__(
        self,
        path: Path,
        signature: Signature,
        parameters: tuple[str, ...],
        prepare: Prepare | None,
        dictionary: Dictionary,
    ) -> None:
        super().__init__(path, signature, parameters, prepare and _labelled(prepare, dictionary))
        if not (prepare or self.takes_all):
            used = {name: entry for name, entry in dictionary.columns.items() if name in parameters}
            dictionary = replace(dictionary, columns=used)
        self.dictionary = dictionary
        #: The arguments that have no entry. Columns of any numbers fill them.
        self.others = (
            {} if prepare else {n: Number() for n in parameters if n not in dictionary.columns}
        )
        self.wanted = (*dictionary.columns, *self.others)

    def _scan(self, path: FilePath, options: TableOptions, by: str | None = None) -> Table:
        declared = {**self.dictionary.columns, **self.others}
        return scan_table(path, options, self.wanted, only_wanted=True, by=by, declared=declared)

    def _one_client(self, table: Table, repeated_rows: bool) -> Any:
        return self._clients([(table, {table.source: slice(None)})], repeated_rows)[table.source]

    def _aligned(self, tables: list[Table]) -> list[Table]:
        return tables

    def _clients(
        self, splits: Splits, repeated_rows: bool, by: str | None = None
    ) -> dict[str, Any]:
        present = {n: e for n, e in self.others.items() if any(n in t.columns for t, _ in splits)}
        dictionary = replace(self.dictionary, columns={**self.dictionary.columns, **present})
        coded = dictionary.code(splits)
        check_scales(self.dictionary.columns, coded)
        note_gaps(coded)
        self.left_out = sum(own.dropped for own in coded.values())
        if self.prepare:
            clients = self._prepared(self.prepare, splits, coded)
        else:
            columns, missing = dictionary.columns, dictionary.missing
            clients = {name: as_arguments(own, columns, missing) for name, own in coded.items()}
        self._require_arguments(splits[0][0], next(iter(clients.values())))
        if not repeated_rows:
            refuse_copies(splits, self.wanted, by, None)
        return clients

    def _prepared(
        self, prepare: Prepare, splits: Splits, coded: Mapping[str, Coded]
    ) -> dict[str, Any]:
        splits = [_checked(table, rows, self.dictionary.columns, coded) for table, rows in splits]
        for table, _ in splits:
            refuse_recoded_gaps(prepare, table)
            refuse_gaps_in_dummies(prepare, table)
        refuse_coupled_rows(prepare, splits)
        return {n: data for split in splits for n, data in prepare_clients(prepare, *split).items()}


def _checked(
    table: Table, rows: Rows, columns: Columns, coded: Mapping[str, Coded]
) -> tuple[Table, Rows]:
    """The kept rows, client after client, in the dictionary's order and spelling."""
    numbers = [table.frame.index[own][coded[client].kept] for client, own in rows.items()]
    index = pd.Index(np.concatenate(numbers))
    spelled = {
        name: np.concatenate([_spelled(coded[client], name, entry) for client in rows])
        for name, entry in columns.items()
    }
    cells = {name: Column(pd.Series(own, index).infer_objects()) for name, own in spelled.items()}
    positions = np.split(np.arange(len(index)), np.cumsum([len(own) for own in numbers])[:-1])
    return replace(table, columns=cells), dict(zip(rows, positions, strict=True))


def _spelled(coded: Coded, name: str, entry: Entry) -> np.ndarray:
    levels = coded.labels[name] if isinstance(entry, Labels) else _categories(entry)
    if not levels:
        return coded.values[name]
    codes = np.nan_to_num(coded.values[name], nan=-1).astype(int)
    return np.array([*levels, np.nan], dtype=object)[codes]


def _categories(entry: Entry) -> tuple:
    """Empty for a column that `prepare` gets as numbers or as text."""
    if isinstance(entry, Number | Labels):
        return ()
    return entry.levels if isinstance(entry, Levels) or entry.levels != (0, 1) else ()


def _labelled(prepare: Prepare, dictionary: Dictionary) -> Prepare:
    """It gets levels as a `Categorical`, and those that it passes on reach the model as codes."""
    columns = dictionary.columns
    types = {n: pd.CategoricalDtype(_categories(e)) for n, e in columns.items() if _categories(e)}
    groups = [name for name, entry in columns.items() if isinstance(entry, Labels)]

    def coded(cells: pd.Series) -> pd.Series:
        name = str(cells.name)
        is_passed_on = name in types and types[name] == cells.dtype and cells.dtype == "category"
        if not (is_passed_on or (name in groups and cells.dtype.kind == "O")):
            return cells
        own = {name: columns[name]}
        values = code_columns(cells.to_frame(), own, "impute")
        return pd.Series(as_arguments(values, own, dictionary.missing)[name], cells.index)

    def function(table: pd.DataFrame) -> Any:
        return _map_columns(coded, prepare.function(table.astype(types)))

    per_client = (*prepare.per_client, *groups)
    return replace(prepare, function=function, per_client=per_client, has_dictionary=True)


def _map_columns(function: Callable[[pd.Series], pd.Series], prepared: Any) -> Any:
    if isinstance(prepared, pd.Series):
        return function(prepared)
    if isinstance(prepared, pd.DataFrame):
        prepared = prepared.copy()
        for place, (_, cells) in enumerate(list(prepared.items())):
            if cells.dtype.kind == "O":
                prepared.isetitem(place, function(cells).array)
    elif isinstance(prepared, Mapping):
        return {key: _map_columns(function, value) for key, value in prepared.items()}
    elif isinstance(prepared, tuple):
        return tuple(_map_columns(function, value) for value in prepared)
    return prepared

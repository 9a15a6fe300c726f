"""Tables for a formula, which codes their columns itself."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pyrofed.dictionary.coding import note_gaps
from pyrofed.dictionary.entries import Columns, spelling
from pyrofed.dictionary.units import check_scales
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.model.inputs.signature import Signature
from pyrofed.tables.copies.search import refuse_copies
from pyrofed.tables.declared import Dictionary, Splits
from pyrofed.tables.feeding import Feeder
from pyrofed.tables.options import TableOptions
from pyrofed.tables.prepare.value_labels import refuse_other_codings
from pyrofed.tables.reading import scan_table
from pyrofed.tables.table import Table
from pyrofed.tables.values.columns import Column


class FormulaFeeder(Feeder):
    """It gives DataFrames whose index is the file's row numbers, so that errors can name those."""

    def __init__(self, path: Path, model: Formula, how: str, described: Columns) -> None:
        super().__init__(path, Signature.of(model), (), None)
        specification = model._specification
        self.wanted = (*specification.terms.columns, *described)
        imputed = specification.imputable if specification.impute is None else specification.impute
        complete = [name for name in specification.terms.columns if name not in imputed]
        self.described = Dictionary(described, "impute", how)
        self.dictionary = Dictionary(model.columns, model.missing, how, complete)

    def _scan(self, path: FilePath, options: TableOptions, by: str | None = None) -> Table:
        declared = {**self.dictionary.columns, **self.described.columns}
        return scan_table(path, options, self.wanted, only_wanted=True, by=by, declared=declared)

    def _one_client(self, table: Table, repeated_rows: bool) -> Any:
        """A study's site has no `fit` to count its gaps and to look at its scales."""
        splits = [(table, {table.source: slice(None)})]
        coded = self.dictionary.code(splits)
        check_scales(self.dictionary.columns, coded)
        note_gaps(coded)
        self.left_out = coded[table.source].dropped
        return self._frames(splits, repeated_rows, None)[table.source]

    def _clients(
        self, splits: Splits, repeated_rows: bool, by: str | None = None
    ) -> dict[str, Any]:
        self.dictionary.code(splits)
        return self._frames(splits, repeated_rows, by)

    def _frames(self, splits: Splits, repeated_rows: bool, by: str | None) -> dict[str, Any]:
        tables = [table for table, _ in splits]
        declared = {*self.dictionary.columns, *self.described.columns}
        others = [name for name in self.wanted if name not in declared]
        self.described.code(splits)
        self._check_undeclared(tables, others)
        clients: dict[str, Any] = {}
        for table, rows in splits:
            present = {n: table.columns[n] for n in self.wanted if n in table.columns}
            frame = pd.DataFrame(
                {n: _undeclared(c) if n in others else c.values for n, c in present.items()}
            )
            clients |= {client: frame.iloc[own] for client, own in rows.items()}
        if not repeated_rows:
            refuse_copies(splits, self.wanted, by, None)
        return clients

    def _check_undeclared(self, tables: Sequence[Table], names: list[str]) -> None:
        for name in names:
            lacking = [table for table in tables if name not in table.columns]
            if lacking and (len(lacking) == len(tables) or name in self.dictionary.complete):
                raise lacking[0].lacks(name)
        for table in tables:
            table.refuse_doubts(names)
        as_codes = {
            n for t in tables for n in names if n in t.columns and not _is_named(t.columns[n])
        }
        refuse_other_codings(tables, as_codes)
        for table in tables:
            table.note_codes(as_codes)


def _is_named(column: Column) -> bool:
    """Whether a file from SPSS or Stata has a label for every one of the column's codes."""
    codes = set(column.codes.values())
    return (
        column.labelled is not None and set(map(spelling, column.values.dropna().unique())) <= codes
    )


def _undeclared(column: Column) -> pd.Series:
    """Labelled codes are levels, in the order of the codes."""
    if column.labelled is None or not _is_named(column):
        return column.values
    labels = column.labelled.values
    order = labels[column.values.dropna().sort_values().index].dropna().unique()
    return labels.astype(pd.CategoricalDtype(order))

"""A Table 1's variables: any column of tables at hand, or those that a study's model takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrofed.dictionary.coding import code_columns
from pyrofed.dictionary.entries import Binary, Columns, Entry, Labels, Levels, Number
from pyrofed.dictionary.inference import complete_columns
from pyrofed.errors import DataError, require
from pyrofed.formulas.model import Formula
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior
from pyrofed.results.averages.settings import (
    Place,
    column_places,
    column_values,
    declared_columns,
    formula_of,
)
from pyrofed.results.columns import split_columns
from pyrofed.results.table1.sums import TableRows, TableShape

#: As ``by``, it makes the clients the groups.
CLIENT = "client"
#: An undeclared column with more levels is taken for names or free text, unless it is asked for.
MOST_LEVELS = 20


def shape_of(
    names: Sequence[str], by: str | None, columns: Columns, clients: Sequence[str]
) -> TableShape:
    """A column without an entry is a number, but as ``by`` it holds zeros and ones."""
    variables = {
        name: len(getattr(columns.get(name), "levels", ())) for name in names if name != by
    }
    require(bool(variables), "There is no column to describe.")
    if by == CLIENT:
        return TableShape(variables, clients=tuple(clients))
    if by is None:
        return TableShape(variables)
    entry = columns.get(by, Binary())
    require(
        isinstance(entry, Binary | Levels),
        f"`by` needs a column of categories. Declare {by!r} as `Levels`, if it is one.",
    )
    return TableShape(variables, by, len(getattr(entry, "levels", ())))


@dataclass(frozen=True, eq=False)
class Tables:
    """Clients whose rows are at hand."""

    frames: dict[str, pd.DataFrame]

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Tables:
        return cls({name: _frame(name, own) for name, own in data.items()})

    def usual_names(self, declared: Columns) -> tuple[list[str], list[str]]:
        """The columns to describe unless others are named, and those that are passed over."""
        if declared:
            return [name for name, entry in declared.items() if not isinstance(entry, Labels)], []
        names = dict.fromkeys(name for frame in self.frames.values() for name in frame)
        kept = [name for name in names if self._is_described(self._cells(name))]
        return kept, [name for name in names if name not in kept]

    @staticmethod
    def _is_described(cells: pd.Series) -> bool:
        kind = cells.dtype.kind
        return (
            not cells.empty
            and kind not in "mM"
            and (kind in "iufb" or cells.nunique() <= MOST_LEVELS)
        )

    def entries(self, names: Sequence[str], by: str | None, declared: Columns) -> dict[str, Entry]:
        columns: dict[str, Entry] = {}
        for name in names:
            require(
                any(name in frame for frame in self.frames.values()),
                f"No client has a column {name!r}.",
            )
            cells = self._cells(name)
            has_categories = any(
                isinstance(frame[name].dtype, pd.CategoricalDtype)
                for frame in self.frames.values()
                if name in frame
            )
            if name in declared:
                columns[name] = declared[name]
            elif cells.dtype.kind in "iuf" and not has_categories and name != by:
                # Clients' scales are not compared, since a table is where a difference should show.
                columns[name] = Binary() if cells.isin([0, 1]).all() else Number()
            else:
                columns |= complete_columns(self.frames, [name], factors=[by] if by else [])
                many = len(getattr(columns[name], "levels", ())) > MOST_LEVELS
                require(
                    name != by or not many,
                    f"`by` needs a column of categories, and {by!r} has over {MOST_LEVELS} values. "
                    "Declare it as `Levels`, if it is one.",
                )
            require(
                not isinstance(columns[name], Labels),
                f"The names in column {name!r} stay with their clients, so it cannot be described.",
            )
        return columns

    def rows(self, shape: TableShape, columns: Columns) -> dict[str, TableRows]:
        rows = {}
        for client, frame in self.frames.items():
            coded = code_columns(frame, columns, "impute", f"client {client!r}")
            values = {name: torch.tensor(codes) for name, codes in coded.values.items()}
            rows[client] = TableRows(client, shape, len(frame), values)
        return rows

    def _cells(self, name: str) -> pd.Series:
        own = [frame[name] for frame in self.frames.values() if name in frame]
        if any(isinstance(cells, pd.DataFrame) for cells in own):
            raise DataError(f"A client has two columns named {name!r}.")
        present = [cells.dropna() for cells in own if cells.notna().any()]
        return pd.concat(present).infer_objects() if present else pd.Series(dtype=float)


def _frame(client: str, data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data.rename(columns=str)
    columns = split_columns(client, data)
    rows = max(map(len, columns.values()), default=0)
    return pd.DataFrame(
        {name: own.reset_index(drop=True) for name, own in columns.items() if len(own) == rows}
    )


@dataclass(frozen=True, eq=False)
class ModelColumns:
    """The columns that a model takes, with the entries to which a study's sites consented."""

    forms: Mapping[str, Any]
    declared: Columns
    formula: Formula | None
    #: Those among ``declared`` that a plan describes, though the formula does not use them.
    described: Columns

    @classmethod
    def of(cls, prior: Prior, described: Columns) -> ModelColumns:
        declared = {**declared_columns(prior.model), **described}
        return cls(prior.specification.forms, declared, formula_of(prior.model), described)

    def values(self, bound: Bound, table: Any) -> dict[str, Tensor]:
        """A client's columns in the rows of the fit. ``table`` is its data as it came."""
        values = column_values(bound, table, self.forms)
        if self.formula is None or not self.described:
            return values
        kept = self.formula.coded(table, bound.owner).kept
        further = code_columns(table, self.described, "impute", bound.owner).values
        return values | {name: torch.tensor(codes[kept]) for name, codes in further.items()}

    @property
    def names(self) -> list[str]:
        names = self.declared if self.formula else self._places
        return [name for name in names if not isinstance(self.declared.get(name), Labels)]

    @property
    def _places(self) -> dict[str, Place]:
        places = column_places(self.forms)
        return {name: place for name, place in places.items() if self.forms[place[0]].shape}

    def shape(self, names: Sequence[str], by: str | None, clients: Sequence[str]) -> TableShape:
        offered = self.names
        for name in [*names, *([] if by in (None, CLIENT) else [by])]:
            require(
                name in offered,
                f"A study describes only the columns of its model, which are {offered[:30]} "
                f"and not {name!r}.",
            )
        return shape_of(names, by, self.declared, clients)

    def rows(self, client: str, bound: Bound, table: Any, shape: TableShape) -> TableRows:
        """Only the rows of the fit, or the table and the fit would differ by those left out."""
        values = self.values(bound, table)
        if shape.by is not None:
            groups = values[shape.by].nan_to_num(0.0)
            if not torch.isin(groups, torch.arange(shape.levels)).all():
                raise DataError(
                    f"To group by {shape.by!r}, it must hold zeros and ones, or be declared as "
                    "`Levels` in the model file's `columns`."
                )
        return TableRows(client, shape, len(values[next(iter(shape.variables))]), values)

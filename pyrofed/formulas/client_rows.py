"""A client's rows as a formula reads them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrofed.dictionary.coding import Coded, code_columns
from pyrofed.errors import DataError
from pyrofed.formulas.design import ONES
from pyrofed.formulas.specification import Specification


def as_table(data: Any, owner: str) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if not isinstance(data, Mapping):
        raise DataError(
            f"The data of {owner} is a {type(data).__name__}. A formula needs a DataFrame, or a "
            "mapping from a column's name to its values."
        )
    columns = {k: v.detach().cpu().numpy() if torch.is_tensor(v) else v for k, v in data.items()}
    try:
        is_one_row = all(np.ndim(value) == 0 for value in columns.values())
        return pd.DataFrame([columns] if is_one_row else columns)
    except ValueError:
        raise DataError(f"The columns of {owner} must be vectors of the same length.") from None


def row_name(table: pd.DataFrame, place: int) -> str:
    """An index that is not of whole numbers may name patients."""
    is_numbered = table.index.dtype.kind in "iu"
    return f"row {table.index[place]}" if is_numbered else f"row {place} (from 0)"


def predictors_of(specification: Specification) -> list[str]:
    terms = specification.terms
    trials = {name: node for name, node in terms.additions.items() if name != "weights"}
    return replace(terms, outcome=ONES, additions=trials).columns + specification.kind.needed(terms)


def coded_anew(specification: Specification, table: pd.DataFrame, owner: str) -> Coded:
    """Rows to predict. None is left out, and the outcome is kept only if they all have it."""
    needed = predictors_of(specification)
    imputed = specification.impute or ()
    for name in needed:
        if name not in imputed and (name not in table or table[name].isna().to_numpy().any()):
            lack = "has gaps" if name in table else "is not there"
            raise DataError(f"Column {name!r} of {owner} {lack}, and the formula needs it.")
    entries = {
        name: entry
        for name, entry in specification.entries.items()
        if name in needed or (name in table and table[name].notna().to_numpy().all())
    }
    coded = code_columns(table, entries, "impute" if imputed else "refuse", owner)
    if odd := [name for name in coded.gaps if name not in imputed]:
        raise DataError(f"Column {odd[0]!r} of {owner} has gaps, and the formula needs it.")
    return coded

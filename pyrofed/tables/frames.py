"""`apply_dictionary`: DataFrames as a hand-written model's arguments, without a model file."""

from __future__ import annotations

from typing import Any

import pandas as pd

from pyrofed.dictionary.coding import Coded, as_arguments, code_columns, note_gaps
from pyrofed.dictionary.entries import Columns, checked_columns
from pyrofed.dictionary.units import check_scales
from pyrofed.errors import require
from pyrofed.model.inputs.clients import named_clients


def apply_dictionary(tables: Any, columns: Columns, missing: str = "refuse") -> Any:
    """Check tables against a data dictionary, and code them for a hand-written model.

    A formula does this itself, and so does a model file that has `columns`.

    Args:
        tables: One DataFrame, or the clients' DataFrames in any form that `fit` takes.
        columns: Column → its `Binary`, `Levels`, `Number` or `Labels`.
        missing: "refuse" stops at a missing value. "drop" keeps the complete rows, and counts the
            others in a warning. "impute" passes gaps on as NaN, for a model that handles them.

    Returns:
        A DataFrame of the declared columns as numbers, or a dict with one for each client.

    Raises:
        DataError: A cell breaks the dictionary. The message names its column and its row.
    """
    columns = checked_columns(columns)
    is_one = isinstance(tables, pd.DataFrame)
    frames = {"": tables} if is_one else {n: c.data for n, c in named_clients(tables).items()}
    coded: dict[str, Coded] = {}
    for name, frame in frames.items():
        require(isinstance(frame, pd.DataFrame), f"The data of client {name!r} is no DataFrame.")
        owner = "the table" if is_one else f"client {name!r}"
        coded[name or owner] = code_columns(frame, columns, missing, owner)
    check_scales(columns, coded)
    note_gaps(coded)
    results = {
        name: pd.DataFrame(as_arguments(own, columns, missing), frame.index[own.kept])
        for (name, frame), own in zip(frames.items(), coded.values(), strict=True)
    }
    return results[""] if is_one else results

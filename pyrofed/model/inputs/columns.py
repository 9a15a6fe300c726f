"""pandas' labels: the names by which columns are lined up, and the order of the rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from pyrofed.errors import DataError
from pyrofed.model.inputs.signature import NESTED

#: An argument that came as a DataFrame → its columns. One in a list is named like "xs/0".
ColumnNames = dict[str, tuple[str, ...]]
#: A message lists at most this many names.
SHOWN_NAMES = 8


def column_names(key: str, value: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The columns of each DataFrame in an argument, unless they are pandas' default numbers."""
    if isinstance(value, pd.DataFrame) and not _is_numbered(value.columns):
        yield key, tuple(map(str, value.columns))
    if not _is_numbers(value):
        for place, item in parts_of(key, value):
            yield from column_names(place, item)


def parts_of(key: str, value: Any) -> list[tuple[str, Any]]:
    """The items of a container that may hold arrays, each under its own key."""
    if type(value) is dict:
        return [(f"{key}{NESTED}{name}", item) for name, item in value.items()]
    if type(value) in (list, tuple):
        return [(f"{key}{NESTED}{place}", item) for place, item in enumerate(value)]
    return []


def _is_numbers(value: Any) -> bool:
    """A list of a million numbers, or of as many lists of them, need not be searched."""
    while type(value) is list and value:
        value = value[0]
    return isinstance(value, int | float)


def _is_numbered(labels: pd.Index) -> bool:
    return isinstance(labels, pd.RangeIndex) and labels.equals(pd.RangeIndex(len(labels)))


def in_order(key: str, value: Any, expected: ColumnNames) -> Any:
    """The argument, with each DataFrame that has the expected columns put in their order."""
    if isinstance(value, pd.DataFrame) and key in expected:
        places = {str(name): place for place, name in enumerate(value.columns)}
        is_reordered = tuple(places) != expected[key] and places.keys() == set(expected[key])
        if is_reordered and len(places) == value.shape[1]:
            return value.iloc[:, [places[name] for name in expected[key]]]
    if not any(place.startswith(key + NESTED) for place in expected):
        return value
    items = [in_order(place, item, expected) for place, item in parts_of(key, value)]
    if not items:
        return value
    return dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)


def require_same_row_order(arguments: Mapping[str, Any], owner: str) -> None:
    """Rows are paired by position, so pandas' labels must not say that they are shuffled."""
    # Default numbers come of `reset_index` or of an array, and say nothing about the order.
    labelled = {
        key: value.index
        for key, value in arguments.items()
        if isinstance(value, pd.Series | pd.DataFrame) and not _is_numbered(value.index)
    }
    for (key, index), (other_key, other) in pairwise(labelled.items()):
        is_comparable = len(index) == len(other) and not index.equals(other) and index.is_unique
        if is_comparable and index.isin(other).all():
            raise DataError(
                f"{key!r} and {other_key!r} of {owner} have the same row labels in different "
                "orders, and rows are paired by position. Line them up with `.loc[index]`, or "
                "pass `.to_numpy()` if the order is meant."
            )


def require_same_columns(own: ColumnNames, owner: str, expected: ColumnNames, other: str) -> None:
    """A matrix without names cannot be compared, and is taken by position."""
    for key, names in own.items():
        if key not in expected or names == expected[key]:
            continue
        extra = [name for name in names if name not in expected[key]]
        absent = [name for name in expected[key] if name not in names]
        differences = [
            f"{verb} {_listed(odd)}" for verb, odd in (("has", extra), ("lacks", absent)) if odd
        ]
        difference = " and ".join(differences) or (
            f"has them in the order {_listed(names)}, and not {_listed(expected[key])}"
        )
        raise DataError(
            f"The columns of {key!r} differ between {owner} and {other}: {owner} {difference}. "
            "Select the same columns by name everywhere, and list the categories of dummies. If "
            "they are meant to differ, as for local effects, pass the matrix with `.to_numpy()`."
        )


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:SHOWN_NAMES]))
    return shown if len(names) <= SHOWN_NAMES else f"{shown}, ..."

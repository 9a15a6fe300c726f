"""Running a model file's `prepare`, and comparing what it returns."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyrofed.dictionary.spelling import header_key

#: Argument name → its values, as floats where they are numbers.
Arrays = dict[str, np.ndarray]
# pandas only warns of this, and gives such a label the code -1: the last category's.
_UNKNOWN_CATEGORY = "Constructing a Categorical with a dtype and values containing non-null"
_PLAIN_NUMBERS = frozenset(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))
#: Vectorised float32 functions can round one value differently in arrays of two lengths. These
#: allow for that, relative to the value itself and to the array's largest.
ROUNDING, ROUNDING_OF_LARGEST = 1e-5, 1e-6


@dataclass
class Prepare:
    """The user's function, with what the checks need to know about its file."""

    function: Callable[[pd.DataFrame], Any]
    #: These three are the `ModelFile`'s.
    path: Path
    words: tuple[str, ...]
    per_client: tuple[str, ...]
    #: The model's parameters, which pick the columns of a DataFrame that `prepare` returns.
    parameters: tuple[str, ...]
    #: Whether its table holds only the columns of the file's data dictionary.
    has_dictionary: bool = False
    #: `header_key` → the spelling that `prepare` turned out to ask for.
    spellings: dict[str, str] = field(default_factory=dict)
    #: The kinds of table on which it has passed its checks, so that many files cost no more.
    passed: set[Any] = field(default_factory=set)

    def __call__(self, frame: pd.DataFrame) -> Any:
        """If it asks for a column in another letter case, it is run again with that spelling."""
        while True:
            table = frame.copy()
            table.index = pd.RangeIndex(len(table))
            if self.spellings:
                table.columns = [self.spellings.get(header_key(name), name) for name in table]
            names = table.columns
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", _UNKNOWN_CATEGORY)
                    return self.function(table)
            except (KeyError, AttributeError) as error:
                keys = set(map(header_key, names)) - set(self.spellings)
                asked = {header_key(name): name for name in quoted(error) if name not in names}
                if not keys & set(asked):
                    raise
                self.spellings |= {key: name for key, name in asked.items() if key in keys}

    def arrays(self, prepared: Any) -> Arrays:
        """A result of any form as plain arrays, which can be compared."""
        if isinstance(prepared, pd.DataFrame):
            used = [name for name in prepared.columns if name in self.parameters]
            prepared = {name: prepared[name] for name in used or prepared.columns}
        if isinstance(prepared, tuple):
            prepared = dict(zip(self._names(len(prepared)), prepared, strict=False))
        return {name: _array(value) for name, value in leaves(prepared)}

    def is_per_client(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.per_client)

    def without_own_names(self, prepared: Any, name: str = "") -> Any:
        """Drop the column names of `per_client` results, which may be patients' identifiers."""
        if isinstance(prepared, pd.DataFrame) and name and self.is_per_client(name):
            return prepared.set_axis(pd.RangeIndex(prepared.shape[1]), axis=1)
        if isinstance(prepared, Mapping):
            prefix = f"{name}/" if name else ""
            return {k: self.without_own_names(v, f"{prefix}{k}") for k, v in prepared.items()}
        if isinstance(prepared, tuple) and not name:
            return tuple(map(self.without_own_names, prepared, self._names(len(prepared))))
        return prepared

    def _names(self, count: int) -> list[str]:
        """The names of a tuple's items: the model's parameters, in order."""
        return [*self.parameters, *map(str, range(len(self.parameters), count))]

    def attempt(self, frame: pd.DataFrame) -> Arrays | None:
        """A run for one of the checks. It gives no warnings, and None if `prepare` fails."""
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                return self.arrays(self(frame))
        except Exception:
            return None

    def gives(self, expected: Arrays | None, frame: pd.DataFrame) -> bool:
        """Whether `prepare` runs on the table, with exactly this result."""
        return expected is not None and same(expected, self.attempt(frame))

    def treats_alike(self, one: pd.DataFrame, other: pd.DataFrame) -> bool:
        return self.gives(self.attempt(one), other)


def quoted(error: Exception) -> list[str]:
    """The names that a KeyError or an AttributeError may be about."""
    return re.findall(r"'([^']*)'", str(error))


def leaves(prepared: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested dicts, under names such as "data/y"."""
    for name, value in prepared.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def close(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or one.dtype.kind != other.dtype.kind:
        return False
    if one.dtype.kind != "f":
        return bool((one == other).all())
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return bool(np.allclose(one, other, ROUNDING, ROUNDING_OF_LARGEST * largest, equal_nan=True))


def same(one: Arrays | None, other: Arrays | None) -> bool:
    """Whether two runs both succeeded, with exactly the same result."""
    if one is None or other is None or one.keys() != other.keys():
        return False
    return all(
        np.array_equal(one[k], other[k], equal_nan=one[k].dtype == other[k].dtype == float)
        for k in one
    )


def _array(value: Any) -> np.ndarray:
    try:
        if isinstance(value, pd.Series) and value.dtype in _PLAIN_NUMBERS:
            value = value.values  # The usual case, for which this is much the quickest.
        elif isinstance(value, (pd.Series, pd.DataFrame)):
            return value.astype(float).to_numpy()
        elif isinstance(value, Tensor):
            value = value.detach().cpu().numpy()
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        return np.asarray(value, dtype=object).astype(str)

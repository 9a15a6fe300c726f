"""Running a model file's `prepare`, and comparing what it returns."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.tables.model_file import ModelFile
from pyrofed.tables.spelling import header_key

#: Argument name → its values, as floats where they are numbers.
Arrays = dict[str, np.ndarray]
# pandas only warns of this, and gives such a label the code -1: the last category's.
_UNKNOWN_CATEGORY = "Constructing a Categorical with a dtype and values containing non-null"


@dataclass
class Prepare:
    file: ModelFile
    #: The model's parameters, which pick the columns of a DataFrame that `prepare` returns.
    parameters: tuple[str, ...]
    #: `header_key` → the spelling that `prepare` turned out to ask for.
    spellings: dict[str, str] = field(default_factory=dict)
    #: The kinds of table on which it has passed its checks, so that many files cost no more.
    passed: set[Any] = field(default_factory=set)

    def __call__(self, frame: pd.DataFrame) -> Any:
        """If it asks for a column in another letter case, it is run again with that spelling."""
        assert self.file.prepare is not None
        while True:
            table = frame.reset_index(drop=True).copy()
            if self.spellings:
                table.columns = [self.spellings.get(header_key(name), name) for name in table]
            names = list(table.columns)
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", _UNKNOWN_CATEGORY)
                    return self.file.prepare(table)
            except (KeyError, AttributeError) as error:
                keys = set(map(header_key, names)) - set(self.spellings)
                asked = {header_key(name): name for name in quoted(error) if name not in names}
                if not keys & set(asked):
                    raise
                self.spellings |= {key: name for key, name in asked.items() if key in keys}

    def arrays(self, prepared: Any) -> Arrays:
        if isinstance(prepared, pd.DataFrame):
            used = [name for name in prepared.columns if name in self.parameters]
            prepared = {name: prepared[name] for name in used or prepared.columns}
        if isinstance(prepared, tuple):
            prepared = dict(zip(self._names(len(prepared)), prepared, strict=False))
        return {name: _array(value) for name, value in leaves(prepared)}

    def is_per_client(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.file.per_client)

    def without_own_names(self, prepared: Any, name: str = "") -> Any:
        """A client's own dummies may be named after its patients, and such names must not leave."""
        if isinstance(prepared, pd.DataFrame) and name and self.is_per_client(name):
            return prepared.set_axis(pd.RangeIndex(prepared.shape[1]), axis=1)
        if isinstance(prepared, Mapping):
            prefix = f"{name}/" if name else ""
            return {k: self.without_own_names(v, f"{prefix}{k}") for k, v in prepared.items()}
        if isinstance(prepared, tuple) and not name:
            return tuple(map(self.without_own_names, prepared, self._names(len(prepared))))
        return prepared

    def _names(self, count: int) -> list[str]:
        """Of the items of a tuple."""
        return [*self.parameters, *map(str, range(len(self.parameters), count))]

    def attempt(self, frame: pd.DataFrame) -> Arrays | None:
        """For a table that was made up to test `prepare`. None if it fails."""
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                return self.arrays(self(frame))
        except Exception:
            return None


def quoted(error: Exception) -> list[str]:
    """The names that a KeyError or an AttributeError may be about."""
    return re.findall(r"'([^']*)'", str(error))


def leaves(prepared: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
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
    # Vectorised float32 functions can round one value differently in arrays of two lengths.
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=1e-5, atol=1e-6 * scale, equal_nan=True))


def same(one: Arrays | None, other: Arrays | None) -> bool:
    if one is None or other is None or one.keys() != other.keys():
        return False
    return all(
        np.array_equal(one[k], other[k], equal_nan=one[k].dtype == other[k].dtype == float)
        for k in one
    )


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    try:
        if isinstance(value, (pd.Series, pd.DataFrame)):
            return value.astype(float).to_numpy()
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        return np.asarray(value, dtype=object).astype(str)

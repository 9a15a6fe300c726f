"""The kinds of column that a data dictionary declares."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.dictionary.spelling import label_key, tidy
from pyrofed.errors import SettingsError, require
from pyrofed.io.records import encodable

Label = str | int | float | bool
#: A message lists at most this many levels.
MOST_LISTED = 12
#: The code of a cell that its entry does not allow.
UNKNOWN = -math.inf
_LARGEST = sys.float_info.max


def spelling(cell: Any) -> str:
    """The same for 1, 1.0 and "1.0", since files and pandas turn one into another."""
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    return re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", tidy(cell))


def _labels(what: str, values: Any) -> tuple[Label, ...]:
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    labels = [
        v.item() if isinstance(v, np.generic) else v for v in (values if is_many else [values])
    ]
    for label in labels:
        valid = isinstance(label, Label) and spelling(label) != ""
        require(valid, f"{what} must be texts or numbers, and {label!r} is not one.")
    return tuple(labels)


def _require_distinct(labels: Iterable[Label]) -> None:
    seen = set()
    for label in labels:
        require(spelling(label) not in seen, f"A column's entry lists {label!r} twice.")
        seen.add(spelling(label))


def _look_up(cells: pd.Series, codes: Iterable[tuple[Label, float]]) -> np.ndarray:
    """Each cell's code. Upper and lower case count as one, unless they tell two labels apart."""
    exact = {"": math.nan} | {spelling(label): code for label, code in codes}
    loose: dict[str, float] = {}
    for text, code in exact.items():
        loose[label_key(text)] = UNKNOWN if label_key(text) in loose else code
    places, distinct = pd.factorize(cells)
    known = [exact.get(t, loose.get(label_key(t), UNKNOWN)) for t in map(spelling, distinct)]
    return np.array([*known, math.nan], dtype=float)[places]


def _call(name: str, *arguments: Any, **options: Any) -> str:
    given = [f"{key}={value!r}" for key, value in options.items() if value]
    return f"{name}({', '.join([*map(repr, arguments), *given])})"


@encodable("dictionary.Binary")
@dataclass(frozen=True, repr=False)
class Binary:
    """A column of yes and no, which a model gets as 1.0 and 0.0.

    Args:
        yes: How the column spells a yes. With 1 and 0, truth values are taken too.
        no: How it spells a no.
        missing: Cells that stand for a missing value, such as "unknown".
    """

    yes: Label = 1
    no: Label = 0
    missing: tuple[Label, ...] = ()

    def __post_init__(self) -> None:
        yes, no = _labels("`yes` and `no`", [self.yes, self.no])
        vars(self).update(yes=yes, no=no, missing=_labels("`missing`", self.missing))
        _require_distinct([yes, no, *self.missing])

    def __repr__(self) -> str:
        if self.levels == (0, 1):
            return _call("Binary", missing=self.missing)
        marks = f", missing={self.missing!r}" if self.missing else ""
        return f"Binary(yes={self.yes!r}, no={self.no!r}{marks})"

    @property
    def levels(self) -> tuple[Label, ...]:
        return (self.no, self.yes)

    @property
    def allowed(self) -> str:
        return f"{self.yes!r} or {self.no!r}"

    def codes(self, cells: pd.Series) -> np.ndarray:
        pairs: list[tuple[Label, float]] = [(self.no, 0), (self.yes, 1)]
        if self.levels == (0, 1):
            pairs = [(0, 0), (1, 1), (False, 0), (True, 1)]
        return _look_up(cells, [*pairs, *((mark, math.nan) for mark in self.missing)])


@encodable("dictionary.Levels")
class Levels:
    """A column of categories, which a hand-written model gets as the indices 0, 1, 2 and so on.

    Args:
        levels: All the categories, whether or not a client has them. The first is the reference.
        missing: Cells that stand for a missing value, such as "unknown".
    """

    def __init__(self, *labels: Any, missing: Any = (), levels: Any = ()) -> None:
        is_one_list = len(labels) == 1 and not isinstance(labels[0], Label)
        self.levels = _labels("Levels", labels[0] if is_one_list else labels or levels)
        self.missing = _labels("`missing`", missing)
        require(len(self.levels) > 0, "`Levels` needs the column's categories.")
        _require_distinct([*self.levels, *self.missing])

    def __repr__(self) -> str:
        return _call("Levels", *self.levels, missing=self.missing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Levels) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.levels, self.missing))

    @property
    def allowed(self) -> str:
        more = len(self.levels) - MOST_LISTED
        shown = ", ".join(map(repr, self.levels[:MOST_LISTED]))
        return f"one of {shown}" + (f" and {more:,} more" if more > 0 else "")

    def codes(self, cells: pd.Series) -> np.ndarray:
        pairs = [(level, float(code)) for code, level in enumerate(self.levels)]
        return _look_up(cells, [*pairs, *((mark, math.nan) for mark in self.missing)])


@encodable("dictionary.Number")
@dataclass(frozen=True, repr=False)
class Number:
    """A column of measurements or counts, which a model gets as they are.

    Args:
        low: The least plausible value. A narrow range is what finds a column in another unit.
        high: The greatest.
        unit: Such as "years". Messages show it.
        whole: Whether only whole numbers are allowed, as for counts.
        missing: Cells that stand for a missing value, such as 999.
    """

    low: float = -math.inf
    high: float = math.inf
    unit: str | None = None
    whole: bool = False
    missing: tuple[Label, ...] = ()

    def __post_init__(self) -> None:
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        valid = isinstance(low, Real) and isinstance(high, Real) and float(low) <= float(high)
        require(valid, f"A `Number` needs a range from low to high, not {low!r} to {high!r}.")
        require(isinstance(self.unit, str | None), f"`unit` must be text, not {self.unit!r}.")
        require(isinstance(self.whole, bool), f"`whole` must be a truth value, not {self.whole!r}.")
        marks = _labels("`missing`", self.missing)
        vars(self).update(low=float(low), high=float(high), missing=marks)

    def __repr__(self) -> str:
        ends = [int(end) if end.is_integer() else end for end in (self.low, self.high)]
        while ends and ends[-1] == (-math.inf, math.inf)[len(ends) - 1]:
            ends.pop()
        return _call("Number", *ends, unit=self.unit, whole=self.whole, missing=self.missing)

    @property
    def allowed(self) -> str:
        low, high = (f"{end:.12g}" if math.isfinite(end) else "" for end in (self.low, self.high))
        if low and high:
            span = f" from {low} to {high}"
        else:
            span = f" of at least {low}" if low else f" of at most {high}" if high else ""
        unit = f" {'' if span else 'of '}{self.unit}" if self.unit else ""
        return f"a {'whole ' if self.whole else ''}number{span}{unit}"

    def codes(self, cells: pd.Series) -> np.ndarray:
        if cells.dtype.kind in "iufb":
            # Unless it is given NumPy's own NaN, pandas searches a column of floats for gaps.
            codes = np.array(cells.to_numpy(dtype=float, na_value=np.nan))
        else:
            codes = pd.to_numeric(cells.astype(object), errors="coerce").to_numpy(float, copy=True)
            codes[np.isnan(codes)] = UNKNOWN
            codes[np.isnan(_look_up(cells, [(mark, math.nan) for mark in self.missing]))] = math.nan
        if self.missing:
            marks = pd.to_numeric(pd.Series(self.missing, dtype=object), errors="coerce")
            codes[np.isin(codes, marks.to_numpy(dtype=float))] = math.nan
        low, high = self.low, self.high
        if cells.dtype in ("float32", "Float32"):  # its 0.3 is a little above 0.3
            low, high = float(np.float32(low)), float(np.float32(high))
        # A gap fails each of these comparisons, and so stays one.
        is_wrong = (codes < max(low, -_LARGEST)) | (codes > min(high, _LARGEST))
        if self.whole:
            is_wrong |= np.floor(codes) < codes
        codes[is_wrong] = UNKNOWN
        return codes


@encodable("dictionary.Labels")
@dataclass(frozen=True, repr=False)
class Labels:
    """A column of groups inside a client, such as wards or patients, whose names stay there.

    A hand-written model gets the indices 0, 1, 2 and so on, which mean nothing to other clients.

    Args:
        missing: Cells that stand for a missing value, such as "unknown".
    """

    missing: tuple[Label, ...] = ()

    def __post_init__(self) -> None:
        vars(self).update(missing=_labels("`missing`", self.missing))

    def __repr__(self) -> str:
        return _call("Labels", missing=self.missing)

    @property
    def allowed(self) -> str:
        return "a label"

    def names(self, cells: pd.Series) -> pd.Series:
        """The cells as text, with NaN for the gaps."""
        places, distinct = pd.factorize(cells)
        marks = {"", *map(spelling, self.missing)}
        texts = [None if text in marks else text for text in map(spelling, distinct)]
        return pd.Series(np.array([*texts, None], dtype=object)[places], index=cells.index)

    def codes(self, cells: pd.Series) -> np.ndarray:
        places, _ = pd.factorize(self.names(cells), sort=True)
        return np.where(places < 0, math.nan, places)


Entry = Binary | Levels | Number | Labels
#: A data dictionary: column → its entry.
Columns = Mapping[str, Entry]


def checked_columns(columns: Any, where: str = "`columns`") -> dict[str, Entry]:
    """A user's dictionary as a plain dict."""
    require(
        isinstance(columns, Mapping), f"{where} must be a dict from a column's name to its entry."
    )
    for name, entry in columns.items():
        if not (isinstance(name, str) and isinstance(entry, Entry)):
            raise SettingsError(
                f"{where} has {entry!r} for {name!r}. Each column's name needs one of "
                "`pyrofed.Binary(...)`, `Levels(...)`, `Number(...)` and `Labels()`."
            )
    return dict(columns)

"""A Table 1's totals as numbers, and as the text that goes into a paper."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.dictionary.entries import Binary, Columns, Levels, Number
from pyrofed.results.summaries import noted
from pyrofed.results.table1.sums import TableShape, TableSums

MISSING = "(missing)"
WITHHELD = "*"
WITHHELD_NOTE = f"{WITHHELD} Withheld: it rests on few rows, or would give away a figure that does."
SHARES_NOTE = "Shares are of the rows with a value."
ALL_ROWS_NOTE = "Where the missing values are withheld, shares are of all rows."


@dataclass(frozen=True, eq=False)
class Variable(ABC):
    """Each array has an entry for each column of the table."""

    name: str
    rows: np.ndarray
    missing: np.ndarray

    @abstractmethod
    def numbers(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def text(self, digits: int) -> dict[tuple[str, str], list[str]]: ...

    @abstractmethod
    def difference(self) -> float:
        """The standardised mean difference between the first two groups."""


@dataclass(frozen=True, eq=False)
class Measurement(Variable):
    unit: str | None
    mean: np.ndarray
    sd: np.ndarray

    def numbers(self) -> dict[str, np.ndarray]:
        return {"mean": self.mean, "sd": self.sd}

    def text(self, digits: int) -> dict[tuple[str, str], list[str]]:
        # A small scale gets the decimals that show two digits of its sd.
        needed = 1 - math.floor(math.log10(self.sd[0])) if self.sd[0] > 0 else 0
        decimals = max(digits, min(needed, 10))
        cells = []
        for mean, sd, present in zip(self.mean, self.sd, self.rows - self.missing, strict=True):
            spread = f" ({sd:,.{decimals}f})" if math.isfinite(sd) else ""
            absent = "" if present == 0 else WITHHELD
            cells.append(absent if math.isnan(mean) else f"{mean:z,.{decimals}f}{spread}")
        unit = f" ({self.unit})" if self.unit else ""
        return {(f"{self.name}{unit}, mean (SD)", ""): cells}

    def difference(self) -> float:
        return abs(self.mean[1] - self.mean[2]) / np.sqrt(np.mean(self.sd[1:3] ** 2))


@dataclass(frozen=True, eq=False)
class Category(Variable):
    levels: Sequence[Any]
    #: (levels, columns)
    counts: np.ndarray
    #: If so, only the second level is shown.
    is_binary: bool

    @property
    def shares(self) -> np.ndarray:
        return self.counts / (self.rows - np.nan_to_num(self.missing))

    def numbers(self) -> dict[str, np.ndarray]:
        return dict(zip(map(str, self.levels), self.counts, strict=True))

    def text(self, digits: int) -> dict[tuple[str, str], list[str]]:
        lines = {}
        for level, counts, shares in zip(self.levels, self.counts, self.shares, strict=True):
            label = "" if self.is_binary and level == 1 else str(level)
            lines[f"{self.name}, n (%)", label] = [
                _count(count) + (f" ({100 * share:.{digits}f})" if math.isfinite(share) else "")
                for count, share in zip(counts, shares, strict=True)
            ]
        return dict(list(lines.items())[self.is_binary :])

    def difference(self) -> float:
        """The Mahalanobis distance between the two groups' shares."""
        shares = self.shares[1:, 1:3].T
        if not np.isfinite(shares).all():
            return math.nan
        covariance = np.mean([np.diag(own) - np.outer(own, own) for own in shares], 0)
        gap = shares[0] - shares[1]
        solved = np.linalg.pinv(covariance, 1e-12, hermitian=True) @ gap
        is_separated = not np.allclose(covariance @ solved, gap)
        return math.inf if is_separated else math.sqrt(gap @ solved)


def _count(count: float) -> str:
    return WITHHELD if math.isnan(count) else f"{count:,.0f}"


def _variable(name: str, entry: Any, rows: np.ndarray, figures: np.ndarray) -> Variable:
    if isinstance(entry, Binary | Levels):
        is_binary = isinstance(entry, Binary)
        return Category(name, rows, figures[-1], entry.levels, figures[:-1], is_binary)
    count, weight, total, squares = figures
    mean = total / weight
    # Only zeros and ones equal their own squares.
    if entry is None and np.isclose(total[0], squares[0], 1e-13, 0) and 0 < mean[0] <= 1:
        ones = np.where(count == 0, 0, (mean * count).round())
        return Category(name, rows, rows - count, (0, 1), np.stack([count - ones, ones]), True)
    size: Any = np.where(np.isnan(count), weight, count)
    sd = np.sqrt((squares / weight - mean**2).clip(min=0) * size / (size - 1))
    unit = entry.unit if isinstance(entry, Number) else None
    return Measurement(name, rows, rows - count, unit, mean, np.where(size > 1, sd, np.nan))


@dataclass(frozen=True)
class Layout:
    shape: TableShape
    #: The entries of the variables that have one.
    columns: Columns
    total: TableSums

    def numbers(self) -> pd.DataFrame:
        lines = {("N", ""): self._rows}
        for variable in self._variables():
            figures = variable.numbers() | {MISSING: variable.missing}
            lines |= {(variable.name, label): values for label, values in figures.items()}
        return self._table(lines)

    @np.errstate(all="ignore")
    def text(self, digits: int, smd: bool) -> pd.DataFrame:
        lines = {("N", ""): list(map(_count, self._rows))}
        differences = {}
        notes = []
        for variable in self._variables():
            own = variable.text(digits)
            title = next(iter(own))
            if variable.missing[0] != 0:
                own[title[0], MISSING] = list(map(_count, variable.missing))
            if isinstance(variable, Category):
                notes += [SHARES_NOTE] * bool(variable.missing[0] > 0)
                notes += [ALL_ROWS_NOTE] * bool(np.isnan(variable.missing).any())
            if smd:
                size = variable.difference()
                differences[title] = "" if math.isnan(size) else f"{size:.2f}"
            lines |= own
        table = self._table(lines)
        notes += [WITHHELD_NOTE] * bool((table == WITHHELD).any(axis=None))
        if smd:
            table["SMD"] = [differences.get(line, "") for line in lines]
        return noted(table, list(dict.fromkeys(notes)))

    @property
    def _rows(self) -> np.ndarray:
        return self.total.rows.cpu().numpy()

    def _variables(self) -> Iterator[Variable]:
        for name in self.shape.variables:
            figures = self.total.figures[name].cpu().numpy()
            with np.errstate(all="ignore"):
                variable = _variable(name, self.columns.get(name), self._rows, figures)
            yield variable

    def _table(self, lines: dict[tuple[str, str], Any]) -> pd.DataFrame:
        shape = self.shape
        entry: Any = self.columns.get(shape.by or "", Binary())
        groups = shape.clients or (entry.levels if shape.by else ())
        table = pd.DataFrame(
            list(lines.values()),
            pd.MultiIndex.from_tuples(lines),
            pd.Index(["Overall", *map(str, groups), MISSING], name=shape.by),
        )
        has_ungrouped = shape.by is not None and self._rows[-1] != 0
        return table if has_ungrouped else table.iloc[:, :-1].copy()

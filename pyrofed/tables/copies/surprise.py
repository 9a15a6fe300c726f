"""The surprise of some rows: −log₂ of the chance that other patients would give just these.

The estimate is meant to be too low. Whatever a study's design could explain counts for nothing: a
constant, a sorted or cycling column, consecutive numbers, or a schedule that all patients follow.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd

from pyrofed.tables.table import hashable

#: This many rows and columns are enough to show that an agreement is no accident.
MOST_ROWS = 400
MOST_COLUMNS = 64
#: The most bits for one number. One with many digits may be the ratio of two small counts.
MOST_BITS = 13.0
#: The relative rounding error of a number, and of a step between two, that was held in 32 bits.
VALUE_ROUNDING = 1e-7
STEP_ROUNDING = 1e-3
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Coded:
    """A column, with an integer from 0 for each distinct value."""

    codes: np.ndarray
    #: The value that each code stands for.
    values: pd.Index

    @classmethod
    def of(cls, cells: pd.Series) -> Coded:
        if cells.dtype.kind == "f":
            # Formats differ in a fraction's last digits.
            exact = cells.to_numpy(float)
            mantissa, exponent = np.frexp(exact)
            rounded = np.ldexp(mantissa.astype(np.float32).astype(float), exponent)
            cells = pd.Series(np.where(exact == exact.round(), exact, rounded))
        codes, distinct = pd.factorize(hashable(cells), use_na_sentinel=False)
        if distinct.dtype.kind == "M":
            distinct = (distinct - distinct.min()) / pd.Timedelta(days=1)
        return cls(codes, distinct)

    @cached_property
    def numbers(self) -> np.ndarray | None:
        return self.values.to_numpy(float) if self.values.dtype.kind in "iuf" else None

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes)

    def take(self, rows: np.ndarray) -> Coded:
        return Coded(self.codes[rows], self.values)

    def as_numbers(self, rows: np.ndarray) -> Coded:
        """These rows alone, with any text as its rank in the alphabet."""
        codes, present = pd.factorize(self.codes[rows])
        values = self.values[present]
        is_text = self.numbers is None
        return Coded(codes, pd.Index(values.astype(str).argsort().argsort()) if is_text else values)

    def precision(self, rows: np.ndarray) -> float:
        """The bits in the usual step from one of these rows' numbers to the next."""
        if self.numbers is None:
            return 0.0
        values = self.numbers[self.codes[rows]]
        values = values[np.isfinite(values)]
        steps = np.abs(np.diff(values))
        if not steps.any():
            return 0.0
        units = 10.0 ** np.arange(9, -13, -1)
        multiples = values / units[:, None]
        whole = (np.abs(multiples - multiples.round()) <= VALUE_ROUNDING * np.abs(multiples)).all(
            axis=1
        )
        unit = units[whole.argmax() if whole.any() else -1]
        return float(np.clip(np.log2(np.median(steps[steps > 0]) / unit), 0, MOST_BITS))


def row_hashes(columns: list[Coded]) -> np.ndarray:
    hashes = np.zeros(len(columns[0].codes), np.uint64)
    for column in columns:
        hashes = mix(hashes + column.codes.astype(np.uint64))
    return hashes


def mix(hashes: np.ndarray) -> np.ndarray:
    """Scramble 64-bit integers, so that sums of them rarely collide."""
    hashes = (hashes ^ (hashes >> np.uint64(31))) * _ODD + _ODD
    return (hashes ^ (hashes >> np.uint64(29))) * _ODD


def surprise(columns: list[Coded], rows: np.ndarray, copies: int = 1) -> float:
    """The bits in these rows, in this order. The columns hold them ``copies`` times."""
    rows = rows[:MOST_ROWS]
    bits = {}
    for column in _varied(columns, rows):
        # A column that is only another's recoding adds nothing to it.
        codes = column.codes[rows]
        pattern = pd.factorize(codes)[0]
        if column.numbers is not None and pattern[-1] == len(rows) - 1:
            pattern = column.numbers[codes].argsort()
        bits[pattern.tobytes()] = _column_surprise(column, rows, copies)
    return sum(bits.values())


def sorted_surprise(columns: list[Coded], rows: np.ndarray) -> float:
    """The bits that are left in these rows once their order is forgotten."""
    own = [column.as_numbers(rows) for column in _varied(columns, rows)]
    if not own:
        return 0.0
    order = _lexical_order(sorted(own, key=lambda column: -len(column.values))[::-1])
    return surprise([column.take(order) for column in own], np.arange(len(rows)))


def _lexical_order(columns: list[Coded]) -> np.ndarray:
    """By the first column, and then the next. A few of them usually leave no ties."""
    ranks = np.zeros(len(columns[0].codes), np.int64)
    for column in columns:
        own = column.values.to_numpy().argsort().argsort()[column.codes]
        distinct, ranks = np.unique(ranks * len(column.values) + own, return_inverse=True)
        if len(distinct) == len(ranks):
            break
    return ranks.argsort(kind="stable")


def least_surprise(columns: list[Coded], rows: np.ndarray) -> float:
    """For rows that the columns hold twice: the lesser figure, with their order or without."""
    return min(surprise(columns, rows, 2), sorted_surprise(columns, rows))


def _varied(columns: list[Coded], rows: np.ndarray) -> Iterator[Coded]:
    return islice((c for c in columns if (c.codes[rows] != c.codes[rows[0]]).any()), MOST_COLUMNS)


def _column_surprise(column: Coded, rows: np.ndarray, copies: int) -> float:
    """The bits in one column, less what its best-fitting cycle of values or steps explains."""
    codes = column.codes[rows]
    # After a value that other rows have too, the table shows what usually follows.
    together = _times_in_turn(column, codes)
    before = column.counts[codes[:-1]]
    usual = np.log2(before / np.maximum(together, copies).clip(max=before))
    bits = np.append(0.0, np.where(before > copies, usual, column.precision(rows)))
    # (periods, rows): the row that comes one period earlier. A negative one does not exist.
    earlier = np.arange(len(rows)) - np.arange(1, max(len(rows) // 3, 1) + 1)[:, None]
    plans = [codes == codes[earlier]]
    if column.numbers is not None:
        values = column.numbers[codes]
        steps = np.diff(values, prepend=values[0])
        plans.append(np.isclose(steps, steps[earlier], rtol=STEP_ROUNDING, atol=0))
    return float(min(np.where(plan | (earlier < 0), 0.0, bits).sum(1).min() for plan in plans))


def _times_in_turn(column: Coded, codes: np.ndarray) -> np.ndarray:
    """For each of these codes but the last, how often the column has it just before the next."""
    places, distinct = pd.factorize(codes)
    size = len(distinct) + 1
    numbering = np.full(len(column.counts), size - 1, np.int32)
    numbering[distinct] = np.arange(len(distinct))
    whole = numbering[column.codes]
    pairs = np.bincount(whole[:-1] * size + whole[1:], minlength=size**2)
    return pairs[places[:-1] * size + places[1:]]

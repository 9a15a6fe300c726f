"""Sets of rows that agree too well for chance.

Three patterns are sought: rows that two clients share, runs of rows that come again, and a client
that has each row twice. `surprise.py` weighs each candidate.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd
import scipy  # its parts load on first use

from pyrofed.tables.copies.surprise import (
    MOST_COLUMNS,
    Coded,
    least_surprise,
    mix,
    row_hashes,
    surprise,
)

#: An agreement is a copy if chance gives one like it in fewer than one set of tables in 2³⁰.
BITS = 30
#: The lengths of the runs that are sought: short for precise rows, and long for coarse ones.
WINDOWS = (4, 16, 64)
#: The most agreements of one kind that are weighed, the longest or least likely first.
MOST_WEIGHED = 20
#: A row that more clients have than this says nothing about any two of them.
MOST_HOLDERS = 300
#: This many rows on each side of a run show whether a column goes on agreeing.
NEIGHBOURS = 16
#: Columns can pair rows off only if, on average, at most this many rows share their values.
MOST_ALIKE = 4
#: Rows follow one design if those that differ in one column are this share of what chance gives.
NEAR_MISS_SHARE = 0.1

#: The positions of some rows, and those of the rows that equal them.
Copy = tuple[np.ndarray, np.ndarray]


class Agreement:
    """All clients' rows, compared in some columns.

    ``owners`` gives each row's client, from 0 and in ascending order.
    """

    def __init__(self, columns: list[Coded], owners: np.ndarray) -> None:
        self.columns = columns
        self.owners = owners
        #: Equal rows have the same number.
        self.rows = pd.factorize(row_hashes(columns))[0]
        self.counts = np.bincount(self.rows)
        self.bounds = np.searchsorted(owners, np.arange(owners[-1] + 2))

    @property
    def has_repeats(self) -> bool:
        """Whether more than two rows repeat others. Fewer could never show a copy."""
        return len(self.rows) - len(self.counts) > 2

    def copies(self, complete: bool) -> Iterator[Copy]:
        """``complete`` says that no further column could tell two equal rows apart."""
        if not self.has_repeats:
            return
        # How often each client has each distinct row.
        counts = scipy.sparse.csr_array((np.ones(len(self.rows), int), (self.owners, self.rows)))
        yield from self._shared_rows(counts)
        yield from self._repeated_runs()
        if complete:
            yield from self._doubled_clients(counts)

    def _own(self, client: int) -> np.ndarray:
        return np.arange(self.bounds[client], self.bounds[client + 1])

    def _repeated_runs(self) -> Iterator[Copy]:
        """Consecutive rows that come again, in the same order."""
        # A copy could start at any row, and be of any other.
        needed = BITS + np.log2(len(self.rows))
        positions = np.flatnonzero(self.counts[self.rows] > 1)
        hashes = mix(self.rows[positions].astype(np.uint64))
        width = 1
        while width < WINDOWS[-1] and len(positions) > width:
            # Only a window whose halves both come again can come again itself.
            whole = positions[width:] - positions[:-width] == width
            hashes = mix(mix(hashes[:-width]) + hashes[width:])[whole]
            positions = positions[:-width][whole]
            width *= 2
            windows = pd.factorize(hashes)[0]
            firsts = positions[_first_positions(windows)][windows]
            if width in WINDOWS:
                for first, second in _longest_runs(firsts, positions, width):
                    if self._run_surprise(first, second) > needed:
                        yield first, second

    def _run_surprise(self, first: np.ndarray, second: np.ndarray) -> float:
        """Columns that go on agreeing beyond the run are a design that both sets of rows share."""
        around = np.r_[-NEIGHBOURS:0, len(first) : len(first) + NEIGHBOURS]
        for run in (first, second):
            start = self.bounds[self.owners[run[0]]]
            end = self.bounds[self.owners[run[-1]] + 1]
            around = around[(start <= run[0] + around) & (run[0] + around < end)]
        ours = first[0] + around
        theirs = second[0] + around
        design: list[Coded] = []
        others = self.columns
        if (self.rows[ours] != self.rows[theirs]).any():
            design = [c for c in self.columns if (c.codes[ours] == c.codes[theirs]).all()]
            others = [c for c in self.columns if (c.codes[ours] != c.codes[theirs]).any()]
        copies = int(self.counts[self.rows[first]].min())
        # Outcomes follow a detailed design, and so may agree in many rows.
        return 0.0 if surprise(design, first, copies) > BITS else surprise(others, first, copies)

    def _shared_rows(self, counts: scipy.sparse.csr_array) -> Iterator[Copy]:
        """Rows that two clients have in common, in any order."""
        clients = counts.shape[0]
        held = (counts > 0).astype(int)
        rare = held[:, np.flatnonzero(held.sum(axis=0) <= MOST_HOLDERS)]
        pairs = scipy.sparse.triu(rare @ rare.T, k=1, format="coo")
        sizes = np.diff(self.bounds)
        distinct = held.sum(axis=1)
        swap = distinct[pairs.row] > distinct[pairs.col]
        small = np.where(swap, pairs.col, pairs.row)
        large = np.where(swap, pairs.row, pairs.col)
        # The chance that a new row equals one of a table's, by the Good–Turing estimate: about the
        # share of the table's own rows that have a twin.
        chance = 1 - (counts == 1).sum(axis=1) / (sizes + 2)
        for client in np.unique(large[(distinct == sizes)[large] & (pairs.data > 2)]):
            chance[client] = min(chance[client], self._chance_from_digits(client))
        # Where a design has replicates, a row has up to twice the partners at another site.
        rates = np.where(pairs.data < distinct[small], 1 - (1 - chance[large]) ** 2, chance[large])
        # However common a row is, two tables have it equally often about half the time or less.
        totals = np.add.reduceat(mix(self.rows.astype(np.uint64)), self.bounds[:-1])
        rates = np.where(totals[small] == totals[large], np.minimum(rates, 0.5), rates)
        tails = scipy.special.bdtrc(pairs.data - 1, distinct[small], rates)
        needed = BITS + 2 * np.log2(clients)
        for k in tails.argsort()[:MOST_WEIGHED]:
            if tails[k] < 2**-needed:
                one = self._own(small[k])
                other = self._own(large[k])
                first, second = _matches(self.rows, one, other)
                if self._is_unplanned(first, one, other, needed):
                    yield first, second

    def _chance_from_digits(self, client: int) -> float:
        """That chance for a small table, bounded by the number of digits in its values."""
        own = self._own(client)
        if len(own) > MOST_COLUMNS:
            return 1.0
        return len(own) * 2 ** -max(c.precision(own) for c in self.columns[:MOST_COLUMNS])

    def _is_unplanned(
        self, shared: np.ndarray, one: np.ndarray, other: np.ndarray, needed: float
    ) -> bool:
        """Whether no common design, such as numbered patients on set doses, explains the rows."""
        is_partial = len(shared) < len(np.unique(self.rows[one]))
        if is_partial and len(self.columns) > 1 and self._outcomes_differ(shared, one, other):
            return False
        rows = one[np.isin(self.rows[one], self.rows[shared])]
        return least_surprise(self.columns, rows) > needed

    def _outcomes_differ(self, shared: np.ndarray, one: np.ndarray, other: np.ndarray) -> bool:
        """Whether other rows agree in all but one column, about as often as by chance."""
        both = np.concatenate([one, other])
        columns = [column.take(both) for column in self.columns]
        hashes = [mix(mix(c.codes.astype(np.uint64)) + np.uint64(k)) for k, c in enumerate(columns)]
        total = np.sum(hashes, axis=0)
        unmatched = ~np.isin(self.rows[one], self.rows[other])
        for column, own in zip(columns, hashes, strict=True):
            rest = total - own
            ours = rest[: len(one)]
            theirs = rest[len(one) :]
            # Among coarse columns, rows that differ in only one are common in any two tables.
            if MOST_ALIKE * len(np.unique(ours[shared - one[0]])) < len(shared):
                continue
            misses = (np.isin(ours, theirs) & unmatched).sum()
            differing = 1 - ((column.counts / len(both)) ** 2).sum()
            if misses > NEAR_MISS_SHARE * differing * len(shared):
                return True
        return False

    def _doubled_clients(self, counts: scipy.sparse.csr_array) -> Iterator[Copy]:
        """A client that has each of its rows twice, as after pasting a table and sorting it."""
        doubled = (counts == 2).sum(axis=1) * 2 == np.diff(self.bounds)
        for client in np.flatnonzero(doubled)[:MOST_WEIGHED]:
            own = self._own(client)
            first, second = own[self.rows[own].argsort(kind="stable")].reshape(-1, 2).T
            # Each row could have had no twin, or several: about one bit for each.
            if min(len(first), least_surprise(self.columns, np.sort(first))) > BITS:
                yield first, second


def _first_positions(numbers: np.ndarray) -> np.ndarray:
    """Where each number first appears, if they first appear in the order 0, 1, 2 and so on."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


def _longest_runs(firsts: np.ndarray, positions: np.ndarray, width: int) -> Iterator[Copy]:
    """Join the windows at ``positions`` that repeat those at ``firsts`` into runs."""
    again = positions - firsts >= width
    shifts = (positions - firsts)[again]
    positions = positions[again]
    breaks = (np.diff(positions, prepend=-2) != 1) | (np.diff(shifts, prepend=0) != 0)
    starts = np.flatnonzero(breaks)
    lengths = np.minimum(np.diff(starts, append=len(positions)) + width - 1, shifts[starts])
    for k in islice((-lengths).argsort(kind="stable"), MOST_WEIGHED):
        second = positions[starts[k]] + np.arange(lengths[k])
        yield second - shifts[starts[k]], second


def _matches(rows: np.ndarray, one: np.ndarray, other: np.ndarray) -> Copy:
    _, ours, theirs = np.intersect1d(rows[one], rows[other], return_indices=True)
    order = ours.argsort()
    return one[ours[order]], other[theirs[order]]

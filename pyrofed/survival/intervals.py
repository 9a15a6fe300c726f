"""Grids of round times, and the intervals of one on which a study's sites give a curve.

The coordinator chooses no time. Intervals are joined in three passes, each of which keeps some of
the ends before it: by the times alone, then by the events, and then by the groups. So the
difference between two curves on one column of times is never about a thinner interval.
"""

from __future__ import annotations

import numpy as np

#: The steps that a grid can have: 1, 2 and 5 times a power of ten.
STEPS = np.array([float(f"{digit}e{power}") for power in range(-7, 11) for digit in (1, 2, 5)])
#: The intervals of a study's grid before any are joined, and the most groups in a curve.
CELLS, GROUPS = 50, 20


def grid(step: float, cells: int) -> np.ndarray:
    """The ends of so many intervals from zero, each equal to the number that a file would hold."""
    return (step * np.arange(1, cells + 1)).round(8)


def reaches(times: np.ndarray, cells: int) -> np.ndarray:
    """For each of `STEPS`: the times that a grid of so many such steps is the first to cover."""
    first = np.searchsorted(STEPS * cells, times).clip(max=len(STEPS) - 1)
    return np.bincount(first, minlength=len(STEPS))


def step_for(reached: np.ndarray, least: int) -> float:
    """The least step whose grid leaves fewer than ``least`` rows beyond it."""
    beyond = reached.sum() - reached.cumsum()
    return float(STEPS[np.argmax(beyond < max(least, 1))])


def kept_ends(tally: np.ndarray, least: int) -> list[int]:
    """The cells whose ends remain. ``tally`` is (groups, 2, cells): the exits and the events."""
    exits, events = tally.sum(0)
    ends = [cell for cell in range(len(exits) - 1) if exits[cell]]
    ends = _joined(ends, exits[None], exits[None], least)
    ends = _joined(ends, events[None], events[None], least)
    return _joined(ends, tally[:, 1], tally.reshape(-1, len(exits)), least)


def has_few(tally: np.ndarray, ends: list[int], least: int) -> bool:
    """Whether some group has too few events in an interval, or too few rows at its start."""
    counts = np.add.reduceat(tally, [0, *(end + 1 for end in ends)], axis=-1)
    remaining = counts[:, 0, ::-1].cumsum(-1)
    return bool(_is_few(counts[:, 1], least).any() or _is_few(remaining, least).any())


def _joined(ends: list[int], within: np.ndarray, after: np.ndarray, least: int) -> list[int]:
    """Keep an end if no count ``within`` the interval that it closes is few, nor any ``after`` it.

    No interval can mend a count that is few in all. Each site judges that by its own rule.
    """
    within, after = (counts[~_is_few(counts.sum(1), least)] for counts in (within, after))
    kept = []
    start = 0
    for end in ends:
        counts = np.r_[within[:, start : end + 1].sum(1), after[:, end + 1 :].sum(1)]
        if not _is_few(counts, least).any():
            kept.append(end)
            start = end + 1
    return kept


def _is_few(counts: np.ndarray, least: int) -> np.ndarray:
    return (counts > 0) & (counts < least)

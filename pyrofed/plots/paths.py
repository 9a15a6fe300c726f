"""Estimates and held-out losses along a path of penalties."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrofed.results.drawing import (
    axes_for,
    known,
    plain,
    with_legend,
)
from pyrofed.results.penalty_path import PenaltyPath
from pyrofed.results.summaries import scalars

if TYPE_CHECKING:
    from matplotlib.axes import Axes


#: The most coefficients in a legend.
MAX_NAMED = 8


def cross_validation(path: PenaltyPath, ax: Axes | None = None) -> Axes:
    """The held-out loss of a `penalty_path` with its standard error, and the two choices."""
    ax = axes_for(ax)
    table = path.table
    ax.errorbar(table.index, table["loss"], table["se"], fmt="o", markersize=3, linewidth=1)
    ax.set_ylabel("held-out loss per row")
    return _along_path(path, ax)


def coefficient_paths(
    path: PenaltyPath, sites: Sequence[str] | str | None = None, ax: Axes | None = None
) -> Axes:
    """The estimates along a `penalty_path`. The largest at the best strength are named.

    Args:
        path: The path.
        sites: The sites to draw. None draws those that are penalised.
        ax: The axes to draw on.
    """
    ax = axes_for(ax)
    values = path.values
    chosen = {site: values[site] for site in known(sites or path.penalised, values)}
    names, columns = scalars(chosen, path.estimate._labels)
    at_best = columns[path.table.index.get_loc(path.best)]
    named = [j for j in np.argsort(-abs(at_best), kind="stable")[:MAX_NAMED] if at_best[j]]
    others = np.delete(columns, named, 1)
    if (moving := others.any(0)).any():
        ax.plot(path.table.index, others[:, moving], color="0.75", linewidth=0.7)
    for j in named:
        ax.plot(path.table.index, columns[:, j], label=" " * (names[j][0] == "_") + plain(names[j]))
    ax.set_ylabel("estimate")
    return _along_path(path, ax, loc="upper left", bbox_to_anchor=(1, 1))


def _along_path(path: PenaltyPath, ax: Axes, **legend: Any) -> Axes:
    """A logarithmic axis of strengths, with the counts of nonzero entries above it."""
    ax.set(xscale="log", xlabel="strength of the penalty")
    ax.axvline(path.best, color="0.3", linewidth=0.8, linestyle="--", label="best")
    ax.axvline(path.one_se, color="0.3", linewidth=0.8, linestyle=":", label="one standard error")
    counts = path.table["nonzero"].iloc[:: 1 + len(path.table) // 10]
    top = ax.secondary_xaxis("top", xlabel="nonzero entries")
    top.set_xticks(counts.index, map(str, counts))
    top.set_xticks([], minor=True)
    return with_legend(ax, **legend)

"""How a fit went, round by round."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pyrofed.errors import require
from pyrofed.results.drawing import (
    axes_for,
    named_things,
    plain,
    with_legend,
)
from pyrofed.results.result import Result
from pyrofed.support.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes


#: What `progress` can draw against, and the label of that axis.
AGAINST = {"round": "round", "bytes": "sent both ways", "bytes_up": "sent by the clients"}
#: Fits of more rounds are drawn without markers.
MAX_MARKERS = 30


def progress(
    results: Result | Mapping[str, Result],
    column: str,
    against: Literal["round", "bytes", "bytes_up"] = "round",
    ax: Axes | None = None,
) -> Axes:
    """A column of `history`, such as one that a callback returned, for one result or several.

    Args:
        results: A result, or a mapping from label to result.
        column: The column.
        against: The round, the bytes sent so far both ways, or those sent by the clients.
        ax: The axes to draw on.
    """
    require(against in AGAINST, f"`against` must be one of {list(AGAINST)}, not {against!r}.")
    ax = axes_for(ax)
    named = named_things(results)
    marker = "o" if all(result.rounds <= MAX_MARKERS for result in named.values()) else None
    for label, result in named.items():
        history = result.history
        require(column in history, f"The history has no column {column!r}, only {list(history)}.")
        is_round = history["stage"] == "round"
        both_ways = history["bytes_up"] + history["bytes_down"]
        x = history.assign(round=is_round, bytes=both_ways)[against].cumsum()
        shown = is_round & history[column].notna()
        ax.plot(x[shown], history[column][shown], marker=marker, markersize=4, label=label)
    if against == "round":
        ax.locator_params("x", integer=True)
    else:
        ax.xaxis.set_major_formatter(import_extra("matplotlib.ticker", "plot").EngFormatter("B"))
    ax.set(xlabel=AGAINST[against], ylabel=plain(column))
    return with_legend(ax)


def convergence(results: Result | Mapping[str, Result], ax: Axes | None = None) -> Axes:
    """The length of the step that remained after each round, for one result or several."""
    ax = progress(results, "remaining", ax=ax)
    ax.set(yscale="log", ylabel="step that remains")
    return ax


def traffic(result: Result, ax: Axes | None = None) -> Axes:
    """The kilobytes of each exchange, over all clients."""
    ax = axes_for(ax)
    history = result.history
    for shift, column, label in (
        (-0.2, "bytes_down", "to clients"),
        (0.2, "bytes_up", "from clients"),
    ):
        ax.bar(history.index + shift, history[column] / 1000, 0.4, label=label, log=True)
    rounds = "round " + (history["stage"] == "round").cumsum().astype(str)
    names = rounds.where(history["stage"] == "round", history["stage"])[:: 1 + len(history) // 16]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(names.index, names, **(slant if len(names) > 6 else {}))
    ax.yaxis.set_major_formatter("{x:,.10g}")
    ax.set(
        ylabel="kB, over all clients",
        ylim=(history[["bytes_down", "bytes_up"]].min(axis=None) / 3000, None),
    )
    return with_legend(ax)

"""The parts that the plots share: axes, names as text, rows of intervals, and bands."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrofed.errors import require
from pyrofed.support.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_INTERVALS = 300
#: Row's name → its quantiles at the five `quantile_levels`.
Intervals = Mapping[str, np.ndarray]


def axes_for(ax: Axes | None, height: float = 3.6, width: float = 6) -> Axes:
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: str) -> str:
    """Users' names are text, not mathematics."""
    return re.sub(r"(?<!\\)\$", r"\\$", text)


def named_things(things: Any) -> dict[str, Any]:
    named = things if isinstance(things, Mapping) else {"": things}
    # A legend would drop a label that starts with an underscore.
    return {
        " " * str(name).startswith("_") + plain(str(name)): thing for name, thing in named.items()
    }


def with_legend(ax: Axes, **place: Any) -> Axes:
    if ax.get_legend_handles_labels()[1]:
        ax.legend(frameon=False, **place)
    return ax


def widths(levels: Sequence[float]) -> tuple[str, str]:
    """Of the inner and the outer interval, such as "50%" and "95%"."""
    inner, outer = (f"{100 * (1 - 2 * level):.4g}%" for level in (levels[1], levels[0]))
    return inner, outer


def legend_of_intervals(levels: Sequence[float]) -> str:
    return "median, with {} and {} intervals".format(*widths(levels))


def draw_intervals(series: Mapping[str, Intervals], ax: Axes | None) -> Axes:
    """A row for each name. A lone series has its figures written beside it."""
    names = list(dict.fromkeys(name for rows in series.values() for name in rows))
    require(
        len(names) <= MAX_INTERVALS,
        f"{len(names)} intervals are too many to draw; the limit is {MAX_INTERVALS}.",
    )
    is_lone = len(series) == 1
    height = (1 if is_lone else 1.3) + len(names) * (0.15 + 0.1 * len(series))
    ax = axes_for(ax, height, 7 if is_lone else 6)
    for number, (label, rows) in enumerate(series.items()):
        y = np.array([names.index(name) for name in rows]) + 0.7 * (
            (number + 0.5) / len(series) - 0.5
        )
        levels = np.array(list(rows.values())).T
        (dots,) = ax.plot(levels[2], y, "o", markersize=5, markerfacecolor="white", label=label)
        ax.hlines(y, levels[0], levels[4], dots.get_color(), linewidth=1, zorder=1)
        ax.hlines(y, levels[1], levels[3], dots.get_color(), linewidth=3, zorder=1)
    ax.set_yticks(range(len(names)), map(plain, names))
    ax.set_ylim(len(names) - 0.5, -0.5)
    if is_lone:
        figures = ax.secondary_yaxis("right")
        figures.set_yticks(range(len(names)), map(_in_words, rows.values()))
        figures.tick_params(length=0, pad=10)
        figures.spines["right"].set_visible(False)
    ax.grid(axis="x", color="0.92")
    ax.set_axisbelow(True)
    # Inside the axes, a legend would cover some interval.
    return with_legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0)


def _in_words(quantiles: np.ndarray) -> str:
    """With the decimals that show two digits of the interval's width."""
    low, _, median, _, high = quantiles
    width = high - low
    if not 1e-5 < width < 1e6:
        return f"{median:.3g} ({low:.3g} to {high:.3g})"
    digits = 1 - math.floor(math.log10(min(width, abs(median)) if low > 0 else width))
    decimals = max(digits, 2 if width < 10 else 0)
    text = "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(median, low, high, d=decimals)
    return text.replace("-", "\N{MINUS SIGN}")


def as_ratios(ax: Axes) -> None:
    """A logarithmic axis with plain numbers, and a line at no effect."""
    ticker = import_extra("matplotlib.ticker", "plot")
    ax.set_xscale("log")
    ax.axvline(1, color="0.5", linewidth=0.8, zorder=0.9)
    ax.autoscale(axis="x")
    low, high = ax.get_xlim()
    if high < 4 * low:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif high < 1000 * low:
        steps = (1, 1.5, 2, 3, 5, 7) if high < 15 * low else (1, 2, 5)
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=steps))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def draw_bands(
    ax: Axes, x: np.ndarray, bands: np.ndarray, color: Any, labels: Sequence[str] = ("", "")
) -> None:
    """``bands`` has the five quantiles at each ``x``."""
    for low, high, alpha, label in zip((1, 0), (3, 4), (0.35, 0.15), labels, strict=True):
        ax.fill_between(x, *bands[[low, high]], color=color, alpha=alpha, linewidth=0, label=label)


def known(sites: Sequence[str] | str | None, draws: Mapping[str, Any]) -> list[str]:
    names = list(draws) if sites is None else [sites] if isinstance(sites, str) else list(sites)
    for name in names:
        require(name in draws, f"There is no site {name!r} here, only {list(draws)}.")
    return names

"""Plots as SVG, whatever matplotlib's settings are in this process."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrofed.reports.blocks import Figure
from pyrofed.results.drawing import Intervals, as_ratios, draw_intervals, plain
from pyrofed.support.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: In inches.
WIDTH = 7.0
#: More rows would not fit on a printed page, and longer labels would leave no room for the plot.
MOST_ROWS, LONGEST_LABEL = 35, 42
STYLE = {
    # The browser sets the text, so it has the letters of every script.
    "svg.fonttype": "none",
    "svg.hashsalt": "pyrofed",
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def drawn(caption: str, draw: Callable[[Axes], object], height: float = 3.8) -> Figure:
    style = import_extra("matplotlib.style", "plot")
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = import_extra("matplotlib.figure", "plot").Figure(
            (WIDTH, height), layout="constrained"
        )
        draw(figure.subplots())
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Type"]))
    return Figure(caption, svg.getvalue())


def forest(caption: str, rows: Intervals, label: str, is_ratio: bool) -> list[Figure]:
    """None if there is no row, and several if there are many."""

    def part(names: Sequence[str], caption: str) -> Figure:
        def draw(ax: Axes) -> None:
            draw_intervals({"": {name: rows[name] for name in names}}, ax)
            _label_rows(ax, names, label)
            if is_ratio:
                as_ratios(ax)
            elif ax.get_xlim()[0] < 0 < ax.get_xlim()[1]:
                ax.axvline(0, color="0.5", linewidth=0.8, zorder=0.9)

        return drawn(caption, draw, _height(names))

    names = list(rows)
    return [
        part(names[start : start + MOST_ROWS], "Continued." if start else caption)
        for start in range(0, len(names), MOST_ROWS)
    ]


def bars(caption: str, names: Sequence[str], centres: Any, ends: Any, label: str) -> list[Figure]:
    """A point for each name, on a line between two ``ends``. None if they are too many."""

    def draw(ax: Axes) -> None:
        places = np.arange(len(names))
        (dots,) = ax.plot(centres, places, "o", markersize=5, markerfacecolor="white")
        ax.hlines(places, ends[0], ends[1], dots.get_color(), linewidth=1.2, zorder=1)
        ax.set_ylim(len(names) - 0.5, -0.5)
        ax.grid(axis="x", color="0.92")
        ax.set_axisbelow(True)
        _label_rows(ax, names, label)

    return [drawn(caption, draw, _height(names))] if 1 < len(names) <= MOST_ROWS else []


def _label_rows(ax: Axes, names: Sequence[str], label: str) -> None:
    ax.set_yticks(range(len(names)), [plain(_short(name, LONGEST_LABEL)) for name in names])
    ax.set_xlabel(plain(_short(label, LONGEST_LABEL)))


def _short(text: str, most: int) -> str:
    """The middle goes, since names often differ only at their ends."""
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most // 2]}…{line[1 - most // 2 :]}"


def _height(names: Sequence[str]) -> float:
    return 0.75 + 0.24 * len(names)

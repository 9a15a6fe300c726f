"""Survival curves with bands, as a table and as a figure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyrofed.errors import require
from pyrofed.support.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BAND = ["survival", "lower", "upper"]


@dataclass(frozen=True, eq=False, repr=False)
class Curves:
    """The chance of being free of the event, for each of some groups."""

    #: A row for each group and time, with `survival` and its band from `lower` to `upper`.
    table: pd.DataFrame
    #: The chance that the band covers, at each time alone.
    prob: float

    def at(self, times: float | Sequence[float]) -> pd.DataFrame:
        """Each curve and its band at these times. It is NaN after a curve has ended."""
        asked = pd.Index(np.atleast_1d(times), name=self.table.index.names[1])
        require(bool((asked >= 0).all()), "`times` must not be negative.")
        rows = {}
        for group, curve in self._from_zero().items():
            rows[group] = self._read(curve, asked.to_numpy(float)).set_axis(asked)
            rows[group][asked > curve.index[-1]] = np.nan
        return pd.concat(rows, names=self.table.index.names[:1])

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the curves and their bands on these matplotlib axes, or on new ones."""
        if ax is None:
            _, ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")
        by, time = self.table.index.names
        step: Any = "post" if self._is_stepped else None
        for group, curve in self._from_zero().items():
            style = "steps-post" if step else "default"
            (line,) = ax.plot(curve["survival"], drawstyle=style, label=plain(group))
            band = curve["lower"], curve["upper"]
            ax.fill_between(curve.index, *band, step=step, color=line.get_color(), alpha=0.15, lw=0)
        ax.set(xlabel=plain(time), ylabel=f"free of the event, with {100 * self.prob:g}% bands")
        ax.set_xlim(left=0)
        if len(self.table.index.unique(0)) > 1:
            ax.legend(title=plain(by), frameon=False, loc="lower left")
        return ax

    def __repr__(self) -> str:
        return repr(self.table)

    @property
    def _is_stepped(self) -> bool:
        return False

    def _from_zero(self) -> dict[object, pd.DataFrame]:
        curves = {}
        for group, rows in self.table[BAND].groupby(level=0, sort=False):
            curve = rows.droplevel(0)
            start = pd.DataFrame(1.0, [0.0], BAND)
            curves[group] = curve if curve.index[0] == 0 else pd.concat([start, curve])
        return curves

    def _read(self, curve: pd.DataFrame, times: np.ndarray) -> pd.DataFrame:
        if self._is_stepped:
            return curve.iloc[curve.index.searchsorted(times, "right") - 1].copy()
        return pd.DataFrame({name: np.interp(times, curve.index, curve[name]) for name in BAND})


def plain(name: object) -> str:
    """Users' names are text, not mathematics."""
    return str(name).replace("$", r"\$")

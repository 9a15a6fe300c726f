"""The product-limit estimate and the log-rank test, from pooled counts in intervals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from pyrofed.survival.curves import Curves, plain
from pyrofed.survival.follow_up import CurveColumns

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LogRank(NamedTuple):
    """The test that all groups have the same hazard."""

    chi_squared: float
    degrees_of_freedom: int
    p: float


@dataclass(frozen=True, eq=False, repr=False)
class KaplanMeier(Curves):
    """What `kaplan_meier` gives. Its `table` also has each interval's `at_risk` and `events`."""

    #: None if there is one group.
    log_rank: LogRank | None
    #: For each group: its `events`, those `expected` under one hazard, and its `median` time.
    groups: pd.DataFrame
    #: Whether the grid is so fine that the curve is drawn in steps. Otherwise it is interpolated.
    is_fine: bool

    @classmethod
    def of(
        cls,
        names: CurveColumns,
        ends: np.ndarray,
        counts: dict[Any, np.ndarray],
        prob: float,
        is_fine: bool,
    ) -> KaplanMeier:
        """``counts`` has each group's pooled `FollowedRows.life_table`."""
        events, at_risk, exposed = np.stack(list(counts.values()), 1)
        exposed = np.maximum(exposed, events)
        curves = {
            group: _curve(ends, events[k], at_risk[k], exposed[k], prob, is_fine)
            for k, group in enumerate(counts)
        }
        by = names.by or "group"
        expected, covariance = _under_one_hazard(events, exposed)
        summary = {
            "events": events.sum(1).astype(int),
            "expected": expected,
            "median": [_median(curve["survival"], is_fine) for curve in curves.values()],
        }
        return cls(
            pd.concat(curves, names=[by, names.time]),
            prob,
            _log_rank(events.sum(1) - expected, covariance) if len(counts) > 1 else None,
            pd.DataFrame(summary, pd.Index(list(counts), name=by)),
            is_fine,
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the curves, the numbers at risk and the test, on these axes or on new ones."""
        ax = super().plot(ax)
        numbers = ax.secondary_xaxis(-0.2)
        numbers.xaxis.set_major_formatter(lambda time, _: self._at_risk(time))
        numbers.tick_params(length=0)
        numbers.spines["bottom"].set_visible(False)
        groups = f": {', '.join(map(plain, self.groups.index))}" * (len(self.groups) > 1)
        numbers.set_xlabel(f"at risk{groups}")
        if self.log_rank is not None:
            ax.set_title(f"log-rank p = {self.log_rank.p:.2g}", loc="right", fontsize="medium")
        return ax

    def _at_risk(self, time: float) -> str:
        """A line for each group. Within a wide interval the number is not known."""
        lines = []
        for group in self.groups.index:
            counts = self.table.loc[group, "at_risk"]
            starts = np.r_[0, counts.index[:-1]]
            known = counts[counts.index >= time if self.is_fine else np.isclose(starts, time)]
            lines.append(str(known.iloc[0]) if len(known) and time >= 0 else "")
        return "\n".join(lines)

    def __repr__(self) -> str:
        lines = [self.groups.round(2).to_string(na_rep="not reached")]
        if self.log_rank is not None:
            lines.append("Log-rank test: χ² = {:.2f} on {} df, p = {:.2g}".format(*self.log_rank))
        return "\n".join(lines)

    @property
    def _is_stepped(self) -> bool:
        return self.is_fine


def _curve(
    ends: np.ndarray,
    events: np.ndarray,
    at_risk: np.ndarray,
    exposed: np.ndarray,
    prob: float,
    is_fine: bool,
) -> pd.DataFrame:
    """The band is Greenwood's, on the scale of log(−log S), which keeps it between 0 and 1."""
    is_changed = (events[:-1] > 0) | (np.diff(at_risk) != 0)
    is_followed = exposed[::-1].cumsum()[::-1][:-1] > 0
    shown = is_followed & (is_changed | (not is_fine))
    shown[max(is_followed.sum() - 1, 0)] = True
    events, at_risk, exposed = events[:-1], at_risk[:-1], exposed[:-1]
    with np.errstate(divide="ignore", invalid="ignore"):
        survival = np.cumprod(1 - np.where(events > 0, events / exposed, 0))
        variance = np.cumsum(np.where(events > 0, events / (exposed * (exposed - events)), 0))
        width = -special.ndtri((1 - prob) / 2) * np.sqrt(variance) / -np.log(survival)
    width = np.nan_to_num(width)
    columns = {
        "at_risk": at_risk.astype(int),
        "events": events.astype(int),
        "survival": survival,
        "lower": survival ** np.exp(width),
        "upper": survival ** np.exp(-width),
    }
    return pd.DataFrame(columns, ends)[shown]


def _median(survival: pd.Series, is_fine: bool) -> float:
    times, values = np.r_[0, survival.index], np.r_[1, survival]
    # A product that is one half may be off in its last digits.
    first = int(np.argmax(values <= 0.5 + 1e-12))
    if not first:
        return np.nan
    pair = [first, first - 1]
    return float(times[first] if is_fine else np.interp(0.5, values[pair], times[pair]))


def _under_one_hazard(events: np.ndarray, exposed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of the groups' events, which are hypergeometric by interval."""
    has_events = events.sum(0) > 0
    count, rows = events.sum(0)[has_events], exposed.sum(0)[has_events]
    shares = exposed[:, has_events] / rows
    weighted = shares * count * (rows - count) / np.maximum(rows - 1, 1)
    return shares @ count, np.diag(weighted.sum(1)) - weighted @ shares.T


def _log_rank(excess: np.ndarray, covariance: np.ndarray) -> LogRank:
    sizes, directions = np.linalg.eigh(covariance)
    # The excesses add up to zero, and a group that was never at risk has none.
    is_free = sizes > 1e-10 * sizes.max()
    statistic = float(((excess @ directions[:, is_free]) ** 2 / sizes[is_free]).sum())
    degrees = int(is_free.sum())
    return LogRank(statistic, degrees, float(special.chdtrc(degrees, statistic)))

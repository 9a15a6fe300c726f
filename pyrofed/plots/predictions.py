"""Curves with their bands, and how well predictions are calibrated."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyrofed.errors import require
from pyrofed.results.checks.scoring import Score
from pyrofed.results.drawing import (
    axes_for,
    draw_bands,
    known,
    legend_of_intervals,
    named_things,
    plain,
    widths,
    with_legend,
)
from pyrofed.results.result import Result
from pyrofed.results.summaries import quantile_levels

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def curve(x: Any, draws: Any, ax: Axes | None = None, *, prob: float = 0.9) -> Axes:
    """The median and bands of a curve, such as one from `Posterior.average`.

    Args:
        x: The values at which the curve was taken.
        draws: (draws, values), or a mapping from label to several such.
        ax: The axes to draw on.
        prob: That of the light band. The dark one is the middle half, or half of this.
    """
    levels = quantile_levels(prob)
    ax = axes_for(ax)
    position = np.asarray(x)
    for label, own in named_things(draws).items():
        values = torch.as_tensor(own).detach().double().cpu().numpy()
        require(
            position.ndim == 1 and values.shape[1:] == position.shape,
            f"`x` has the shape {position.shape}, so `draws` needs (draws, {position.size}), and "
            f"not {values.shape}.",
        )
        order = position.argsort()
        bands = np.quantile(values[:, order], levels, axis=0)
        (line,) = ax.plot(position[order], bands[2], label=label)
        draw_bands(ax, position[order], bands, line.get_color())
    ax.set_title(legend_of_intervals(levels), fontsize="medium", loc="left")
    return with_legend(ax)


def predictive_band(
    result: Result,
    data: Any,
    x: Any,
    site: str | None = None,
    given: Any = None,
    ax: Axes | None = None,
    *,
    prob: float = 0.9,
) -> Axes:
    """The predictive mean of an outcome or a deterministic site, with bands of 50% and ``prob``.

    ``x`` names a column of ``data``, or is the position of each row on the horizontal axis.
    """
    levels = quantile_levels(prob)
    ax = axes_for(ax)
    predictions = result.predict(data, given=given)
    outcomes = [] if site else list(result.ensemble(data, 1, given))
    site = known(site or outcomes or None, predictions)[-1]
    require(not isinstance(x, str) or x in data, f"The data has no column {x!r}.")
    position = np.asarray(data[x] if isinstance(x, str) else x)
    values = predictions[site].double().cpu().numpy()
    require(
        position.ndim == 1 and values.shape[1:] == position.shape,
        f"`x` has the shape {position.shape} and site {site!r} {values.shape[1:]}. "
        "Both need one number a row.",
    )
    order = position.argsort()
    bands = np.quantile(values[:, order], levels, axis=0)
    (line,) = ax.plot(position[order], values.mean(0)[order], label="mean")
    draw_bands(ax, position[order], bands, line.get_color(), widths(levels))
    ax.set(xlabel=plain(x) if isinstance(x, str) else "", ylabel=plain(site))
    return with_legend(ax)


def calibration(scores: Score | Mapping[str, Score], ax: Axes | None = None) -> Axes:
    """Observed against predicted frequencies, with two standard errors, from `score`.

    A bin with under 1% of the observations is left out, since it would be nearly all error bar.
    """
    ax = axes_for(ax)
    ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
    for label, score in named_things(scores).items():
        bins = score.calibration
        predicted, observed, count = bins[bins["count"] >= bins["count"].sum() / 100].to_numpy().T
        error = 2 * np.sqrt(predicted * (1 - predicted) / count)
        ax.errorbar(predicted, observed, error, fmt="o-", markersize=4, linewidth=1, label=label)
    ax.set(
        xlabel="predicted frequency", ylabel="observed frequency", xlim=(0, 1), ylim=(-0.02, 1.02)
    )
    return with_legend(ax)

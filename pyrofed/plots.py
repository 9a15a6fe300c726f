"""Plots of results. Each draws on the matplotlib axes given, or on new ones, and returns them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from pyrofed.errors import require
from pyrofed.results.averages.site_effects import is_coefficient
from pyrofed.results.checks.scoring import Score
from pyrofed.results.drawing import (
    Intervals,
    as_ratios,
    axes_for,
    draw_bands,
    draw_intervals,
    legend_of_intervals,
    named_things,
    plain,
    widths,
    with_legend,
)
from pyrofed.results.estimate import Estimate
from pyrofed.results.labels import Labels
from pyrofed.results.penalty_path import PenaltyPath
from pyrofed.results.posterior import Posterior
from pyrofed.results.ratios import log_ratio_sites
from pyrofed.results.result import Result
from pyrofed.results.summaries import quantile_levels, scalars
from pyrofed.results.summary_draws import summary_draws
from pyrofed.support.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "calibration",
    "coefficient_paths",
    "convergence",
    "cross_validation",
    "curve",
    "forest",
    "predictive_band",
    "progress",
    "site_effects",
    "traffic",
]

#: What `progress` can draw against, and the label of that axis.
AGAINST = {"round": "round", "bytes": "sent both ways", "bytes_up": "sent by the clients"}
#: Fits of more rounds are drawn without markers.
MAX_MARKERS = 30
#: The most coefficients in a legend.
MAX_NAMED = 8
OVERALL = "mean over clients"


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
    chosen = {site: values[site] for site in _known(sites or path.penalised, values)}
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


def forest(
    posteriors: Posterior | Mapping[str, Any],
    sites: Sequence[str] | str | None = None,
    ax: Axes | None = None,
    *,
    prob: float = 0.9,
    exp: bool = False,
) -> Axes:
    """Medians and intervals of shared sites.

    Args:
        posteriors: A posterior, or a mapping from label to several. Each of several may instead
            be draws, as site → (n, *shape), such as those of Pyro's `MCMC.get_samples()`.
        sites: The sites to draw, or single rows of `summary` such as ``"beta[age]"``. None draws
            all but a posterior's deterministic sites.
        ax: The axes to draw on.
        prob: That of the thin interval. The thick one is the middle half, or half of this.
        exp: Whether to draw ratios, on a logarithmic axis. Unless ``sites`` says otherwise, only
            the coefficients are then drawn.
    """
    levels = quantile_levels(prob)
    sources = named_things(posteriors)
    first = next((source for source in sources.values() if isinstance(source, Posterior)), None)
    series = {}
    for label, source in sources.items():
        require(not isinstance(source, Estimate), "An `Estimate` has no intervals to draw.")
        require(
            isinstance(source, Posterior | Mapping),
            "`posteriors` must be a posterior, or a mapping from label to posterior or draws.",
        )
        is_posterior = isinstance(source, Posterior)
        draws = _draws(source) if is_posterior else source
        # Draws from elsewhere take the first posterior's names of columns, and so share its rows.
        like = source if is_posterior else first
        chosen = sites or None
        if chosen is None and like is not None and (is_posterior or exp):
            chosen = [site for site in _usual_sites(like, exp) if site in draws]
        rows = _quantiles(draws, chosen, {} if like is None else like._labels, levels)
        series[label] = {name: np.exp(q) if exp else q for name, q in rows.items()}
    names = {name for rows in series.values() for name in rows}
    require(bool(names), "There is no coefficient to draw. Name some as `sites`.")
    title = "ratio: " * exp
    if len(names) == 1 < len(series):
        # One scalar needs no legend: each posterior gets a row.
        (name,) = names
        series = {"": {label: rows[name] for label, rows in series.items()}}
        title = f"{name}, as a ratio: " if exp else f"{name}: "
    ax = draw_intervals(series, ax)
    ax.set_xlabel(plain(title + legend_of_intervals(levels)))
    if exp:
        as_ratios(ax)
    return ax


def site_effects(
    posterior: Posterior,
    clients: Any,
    site: str,
    index: int | None = None,
    ax: Axes | None = None,
    *,
    prob: float = 0.9,
    exp: bool = False,
) -> Axes:
    """Each client's value of a local site, in order. See `Posterior.site_effects`.

    For a coefficient of a formula, a last row and a dashed line show the mean over clients.
    """
    levels = quantile_levels(prob)
    quantiles = posterior.site_effects(clients, site, index, prob, exp).iloc[:, 2:]
    in_order = quantiles.sort_values("50%")
    rows = dict(zip(in_order.index, in_order.to_numpy(), strict=True))
    overall = None
    if is_coefficient(site, posterior._prior):
        overall = _quantiles(_draws(posterior), site, {}, levels)[site]
        overall = rows[OVERALL] = np.exp(overall) if exp else overall
    ax = draw_intervals({"": rows}, ax)
    if overall is not None:
        ax.axvline(overall[2], color="0.5", linewidth=0.8, linestyle="--", zorder=0.9)
        ax.get_yticklabels()[-1].set_fontweight("bold")
    element = site if index is None else f"{site}[{index}]"
    ax.set_xlabel(plain(f"{element}{', as a ratio' * exp}: {legend_of_intervals(levels)}"))
    if exp:
        as_ratios(ax)
    return ax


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
    site = _known(site or outcomes or None, predictions)[-1]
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


def _known(sites: Sequence[str] | str | None, draws: Mapping[str, Any]) -> list[str]:
    names = list(draws) if sites is None else [sites] if isinstance(sites, str) else list(sites)
    for name in names:
        require(name in draws, f"There is no site {name!r} here, only {list(draws)}.")
    return names


def _draws(posterior: Posterior) -> dict[str, torch.Tensor]:
    with posterior._scope():
        parts, _ = summary_draws(posterior._prior, posterior._record)
    return {name: values for part in parts for name, values in part.items()}


def _usual_sites(posterior: Posterior, exp: bool) -> list[str]:
    """Baseline odds are no ratio, and would stretch the axis."""
    prior = posterior._prior
    with posterior._scope():
        if exp:
            return [name for name in log_ratio_sites(prior) if not name.endswith("Intercept")]
        return list(prior.constrain(prior.centre[None]))


def _quantiles(
    draws: Mapping[str, Any],
    chosen: Sequence[str] | str | None,
    labels: Labels,
    levels: Sequence[float],
) -> Intervals:
    """Of the chosen sites, or single rows of them."""
    rows: dict[str, np.ndarray] = {}
    for name in list(draws) if chosen is None else [chosen] if isinstance(chosen, str) else chosen:
        holders = (site for site in draws if name.startswith(f"{site}["))
        (site,) = _known(name if name in draws else next(holders, name), draws)
        names, values = scalars({site: torch.as_tensor(draws[site]).detach()}, labels)
        own = dict(zip(names, np.quantile(values, levels, axis=0).T, strict=True))
        rows |= own if name == site else {row: own[row] for row in _known(name, own)}
    return rows

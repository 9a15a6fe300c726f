"""Plots of results. Each draws on the matplotlib axes given, or on new ones, and returns them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from pyrofed.errors import require
from pyrofed.model.inputs.data import named_clients
from pyrofed.results.checks.scoring import Score
from pyrofed.results.estimate import Estimate
from pyrofed.results.labels import Labels
from pyrofed.results.posterior import Posterior
from pyrofed.results.result import Result
from pyrofed.results.summaries import scalars
from pyrofed.support.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "calibration",
    "convergence",
    "forest",
    "predictive_band",
    "progress",
    "site_effects",
    "traffic",
]

#: The levels of a 90% interval, a 50% interval and the median.
LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
INTERVALS = "median, with 50% and 90% intervals"
#: What `progress` can draw against, and the label of that axis.
AGAINST = {"round": "round", "bytes": "sent both ways", "bytes_up": "sent by the clients"}
MAX_INTERVALS = 300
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
    ax = _axes(ax)
    named = _named(results)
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
    ax.set(xlabel=AGAINST[against], ylabel=_plain(column))
    return _with_legend(ax)


def convergence(results: Result | Mapping[str, Result], ax: Axes | None = None) -> Axes:
    """The length of the step that remained after each round, for one result or several."""
    ax = progress(results, "remaining", ax=ax)
    ax.set(yscale="log", ylabel="step that remains")
    return ax


def traffic(result: Result, ax: Axes | None = None) -> Axes:
    """The kilobytes of each exchange, over all clients."""
    ax = _axes(ax)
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
    return _with_legend(ax)


def forest(
    posteriors: Posterior | Mapping[str, Any],
    sites: Sequence[str] | str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Medians with 50% and 90% intervals of shared sites.

    Args:
        posteriors: A posterior, or a mapping from label to several. Each of several may instead
            be draws, as site → (n, *shape), such as those of Pyro's `MCMC.get_samples()`.
        sites: The sites to draw. None draws all but a posterior's deterministic sites.
        ax: The axes to draw on.
    """
    series = {}
    # Draws from elsewhere take the first posterior's names of columns, and so share its rows.
    fitted = (source for source in _named(posteriors).values() if isinstance(source, Posterior))
    usual = next((posterior._labels for posterior in fitted), {})
    for label, source in _named(posteriors).items():
        require(not isinstance(source, Estimate), "An `Estimate` has no intervals to draw.")
        require(
            isinstance(source, Posterior | Mapping),
            "`posteriors` must be a posterior, or a mapping from label to posterior or draws.",
        )
        draws = source.sample(4000) if isinstance(source, Posterior) else source
        chosen = source._prior.reported if isinstance(source, Posterior) and not sites else sites
        labels = source._labels if isinstance(source, Posterior) else usual
        series[label] = _quantiles({site: draws[site] for site in _known(chosen, draws)}, labels)
    names = {name for rows in series.values() for name in rows}
    if len(names) == 1 < len(series):
        # One scalar needs no legend: each posterior gets a row.
        (name,) = names
        ax = _intervals({"": {label: rows[name] for label, rows in series.items()}}, ax)
        ax.set_xlabel(f"{_plain(name)}: {INTERVALS}")
    else:
        ax = _intervals(series, ax)
        ax.set_xlabel(INTERVALS)
    return ax


def site_effects(
    posterior: Posterior, clients: Any, site: str, index: int | None = None, ax: Axes | None = None
) -> Axes:
    """Each client's value of a local site, in order. ``index`` picks an element of a vector."""
    by_client: dict[str, np.ndarray] = {}
    for name, client in named_clients(clients).items():
        draws = posterior.sample(1000, given=client)
        values = draws[_known(site, draws)[0]]
        by_client |= _quantiles({name: values if index is None else values[:, index]}, {})
    ax = _intervals({"": dict(sorted(by_client.items(), key=lambda item: item[1][2]))}, ax)
    element = site if index is None else f"{site}[{index}]"
    ax.set_xlabel(_plain(f"{element}: {INTERVALS}"))
    return ax


def predictive_band(
    result: Result,
    data: Any,
    x: Any,
    site: str | None = None,
    given: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The predictive mean, with 50% and 90% bands, of an outcome or a deterministic site.

    ``x`` names a column of ``data``, or is the position of each row on the horizontal axis.
    """
    ax = _axes(ax)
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
    bands = np.quantile(values[:, order], LEVELS, axis=0)
    (line,) = ax.plot(position[order], values.mean(0)[order], label="mean")
    for low, high, alpha, label in ((1, 3, 0.35, "50%"), (0, 4, 0.15, "90%")):
        ax.fill_between(
            position[order],
            bands[low],
            bands[high],
            color=line.get_color(),
            alpha=alpha,
            linewidth=0,
            label=label,
        )
    ax.set(xlabel=_plain(x) if isinstance(x, str) else "", ylabel=_plain(site))
    return _with_legend(ax)


def calibration(scores: Score | Mapping[str, Score], ax: Axes | None = None) -> Axes:
    """Observed against predicted frequencies, with two standard errors, from `score`.

    A bin with under 1% of the observations is left out, since it would be nearly all error bar.
    """
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
    for label, score in _named(scores).items():
        bins = score.calibration
        predicted, observed, count = bins[bins["count"] >= bins["count"].sum() / 100].to_numpy().T
        error = 2 * np.sqrt(predicted * (1 - predicted) / count)
        ax.errorbar(predicted, observed, error, fmt="o-", markersize=4, linewidth=1, label=label)
    ax.set(
        xlabel="predicted frequency", ylabel="observed frequency", xlim=(0, 1), ylim=(-0.02, 1.02)
    )
    return _with_legend(ax)


def _axes(ax: Axes | None, height: float = 3.6) -> Axes:
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(figsize=(6, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def _plain(text: str) -> str:
    """Users' names are text, not mathematics."""
    return re.sub(r"(?<!\\)\$", r"\\$", text)


def _named(things: Any) -> dict[str, Any]:
    named = things if isinstance(things, Mapping) else {"": things}
    # A legend would drop a label that starts with an underscore.
    return {
        " " * str(name).startswith("_") + _plain(str(name)): thing for name, thing in named.items()
    }


def _with_legend(ax: Axes) -> Axes:
    if ax.get_legend_handles_labels()[1]:
        ax.legend(frameon=False)
    return ax


def _known(sites: Sequence[str] | str | None, draws: Mapping[str, Any]) -> list[str]:
    names = list(draws) if sites is None else [sites] if isinstance(sites, str) else list(sites)
    for name in names:
        require(name in draws, f"There is no site {name!r} here, only {list(draws)}.")
    return names


def _quantiles(draws: Mapping[str, Any], labels: Labels) -> dict[str, np.ndarray]:
    tensors = {site: torch.as_tensor(values).detach() for site, values in draws.items()}
    names, values = scalars(tensors, labels)
    return dict(zip(names, np.quantile(values, LEVELS, axis=0).T, strict=True))


def _intervals(series: Mapping[str, Mapping[str, np.ndarray]], ax: Axes | None) -> Axes:
    names = list(dict.fromkeys(name for rows in series.values() for name in rows))
    require(
        len(names) <= MAX_INTERVALS,
        f"{len(names)} intervals are too many to draw; the limit is {MAX_INTERVALS}.",
    )
    ax = _axes(ax, 1 + len(names) * (0.1 + 0.1 * len(series)))
    for number, (label, rows) in enumerate(series.items()):
        y = np.array([names.index(name) for name in rows]) + 0.7 * (
            (number + 0.5) / len(series) - 0.5
        )
        levels = np.array(list(rows.values())).T
        (dots,) = ax.plot(levels[2], y, "o", markersize=5, markerfacecolor="white", label=label)
        ax.hlines(y, levels[0], levels[4], dots.get_color(), linewidth=1, zorder=1)
        ax.hlines(y, levels[1], levels[3], dots.get_color(), linewidth=3, zorder=1)
    ax.set_yticks(range(len(names)), map(_plain, names))
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.grid(axis="x", color="0.92")
    ax.set_axisbelow(True)
    return _with_legend(ax)

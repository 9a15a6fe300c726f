"""Medians and intervals of single values, one to a row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyrofed.errors import require
from pyrofed.results.averages.site_effects import is_coefficient
from pyrofed.results.drawing import (
    Intervals,
    as_ratios,
    draw_intervals,
    known,
    legend_of_intervals,
    named_things,
    plain,
)
from pyrofed.results.estimate import Estimate
from pyrofed.results.labels import Labels
from pyrofed.results.posterior import Posterior
from pyrofed.results.ratios import log_ratio_sites
from pyrofed.results.summaries import quantile_levels, scalars
from pyrofed.results.summary_draws import summary_draws

if TYPE_CHECKING:
    from matplotlib.axes import Axes


OVERALL = "mean over clients"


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
        (site,) = known(name if name in draws else next(holders, name), draws)
        names, values = scalars({site: torch.as_tensor(draws[site]).detach()}, labels)
        own = dict(zip(names, np.quantile(values, levels, axis=0).T, strict=True))
        rows |= own if name == site else {row: own[row] for row in known(name, own)}
    return rows

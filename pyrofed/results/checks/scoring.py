"""Held-out log density, accuracy and calibration. Only totals leave a client."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import DataError, ModelError
from pyrofed.io.records import record
from pyrofed.model.forward.effects import Effects
from pyrofed.model.forward.observations import counted, is_factor, seen
from pyrofed.model.forward.row_densities import row_densities
from pyrofed.model.forward.simulation import Simulation
from pyrofed.model.forward.weights import as_count, element_weights, is_weighted
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.checks import check_sites
from pyrofed.results.context import Context
from pyrofed.results.predictions.prediction import Ensemble, as_written, outcomes

BINS = 10


@dataclass(frozen=True, eq=False)
class Score:
    """How well a result predicts some data."""

    #: The mean log predictive density of an observation, and its standard error.
    log_density: float
    se: float
    #: A row counts as often as its weight.
    observations: float
    #: Of the most probable class. None unless the outcome is binary or categorical.
    accuracy: float | None
    #: For classes, the expected calibration error over ten bins. Otherwise the mean gap between
    #: the levels of predictive quantiles and the shares of outcomes below them. NaN if the
    #: outcome is not one site, or is one that `check` refuses, such as a censored one.
    calibration_error: float
    #: ``predicted`` and ``observed`` frequencies, and the ``count`` behind each.
    calibration: pd.DataFrame = field(repr=False)


@record("ScoreTotals")
class ScoreTotals:
    #: The number of observations, and the sums of their log densities and of those squared.
    moments: Tensor
    #: (bins, 3): the count, the sum of predicted probabilities and the sum of outcomes.
    bins: Tensor
    #: The number of right classes. NaN if the outcome is no class, and infinite if it is withheld.
    right: Tensor

    def score(self, ends: Tensor | None = None) -> Score:
        """If bins have been joined, ``ends`` marks the last of each run, which has its totals."""
        count, first, second = self.moments.tolist()
        if not count:
            raise DataError("There is nothing to score: masks hide every row.")
        counts, predicted, observed = self.bins.unbind(1)
        share = (self.right / counts.sum()).nan_to_num(math.nan, math.nan)
        accuracy = None if self.right.isnan() else float(share)
        if accuracy is None:
            below = (counts.cumsum(0) / counts.sum())[:-1]
            table = torch.stack(
                [torch.arange(1, BINS) / BINS, below, counts.sum().expand(BINS - 1)], 1
            )
            table = table if ends is None else table[ends[:-1]]
        else:
            table = torch.stack([predicted / counts, observed / counts, counts], 1)[counts > 0]
        error = float((table[:, 0] - table[:, 1]).abs() @ table[:, 2] / table[:, 2].sum())
        frame = pd.DataFrame(table.tolist(), columns=["predicted", "observed", "count"])
        se = math.sqrt(max(0.0, second - first**2 / count)) / count
        return Score(first / count, se, as_count(count), accuracy, error, frame)


@dataclass(frozen=True, eq=False)
class Forecast:
    """What was predicted of each element of one outcome."""

    #: For a class, its probabilities. Otherwise the predictive CDF at the real outcome (PIT).
    values: Tensor
    weights: Tensor
    #: The real classes, if the outcome is a class.
    classes: Tensor | None = None
    #: For weighted rows: their copies' levels lie evenly over this width, from ``values`` up.
    widths: Tensor | None = None

    @classmethod
    def mixed(cls, parts: Sequence[Forecast], shares: Tensor) -> Forecast | None:
        if len({(part.classes is None, part.widths is None) for part in parts}) > 1:
            return None
        widths = [part.widths for part in parts if part.widths is not None]
        return replace(
            parts[0],
            values=torch.stack([part.values for part in parts], -1) @ shares,
            widths=torch.stack(widths, -1) @ shares if widths else None,
        )

    def totals(self) -> tuple[Tensor, Tensor]:
        """The ``bins`` and ``right`` of `ScoreTotals`."""
        values = self.values
        weights = self.weights
        unknown = torch.tensor(math.nan)
        if self.widths is not None:
            below = (torch.arange(BINS + 1)[:, None] / BINS - values) / self.widths
            counts = (below.clamp(0, 1) @ weights).diff()
            return torch.nn.functional.pad(counts[:, None], (0, 2)), unknown
        if self.classes is None:
            return _bin(values, torch.zeros_like(values), weights), unknown
        if values.dim() == 1:
            right = ((values > 0.5) == self.classes).double()
            return _bin(values, self.classes, weights), right @ weights
        confidence, guess = values.max(1)
        right = (guess == self.classes).double()
        return _bin(confidence, right, weights), right @ weights


@dataclass(frozen=True, eq=False)
class RowScores:
    """One client's predictions of its own rows. They stay with it; `totals` may leave."""

    log_density: Tensor
    weights: Tensor
    forecast: Forecast | None = None

    @classmethod
    def mixed(cls, parts: Sequence[RowScores], weights: Sequence[float]) -> RowScores:
        """The scores of a weighted mixture of models."""
        if not all(part.weights.equal(parts[0].weights) for part in parts):
            raise DataError("The models have different observations, so they cannot be mixed.")
        shares = torch.tensor(weights, dtype=torch.float64)
        density = (torch.stack([p.log_density for p in parts], 1) + shares.log()).logsumexp(1)
        forecasts = [part.forecast for part in parts if part.forecast is not None]
        forecast = Forecast.mixed(forecasts, shares) if len(forecasts) == len(parts) else None
        return cls(density, parts[0].weights, forecast)

    def totals(self) -> ScoreTotals:
        density = self.log_density
        unknown = torch.tensor(math.nan)
        moments = torch.stack([torch.ones_like(density), density, density**2]) @ self.weights
        if self.forecast is None:
            return ScoreTotals(moments, unknown.expand(BINS, 3), unknown)
        return ScoreTotals(moments, *self.forecast.totals())


def _stand_in(name: str, sites: Sites) -> str | None:
    """A term that takes the outcome's place where it is hidden."""
    hidden = ~counted(sites[name])
    for other in sites.values() if hidden.any() else ():
        theirs = counted(other)
        if theirs.shape == hidden.shape:
            # A factor that acts on the other rows too is the likelihood of other data.
            active = other.log_density() != 0 if is_factor(other) else torch.zeros_like(hidden)
            if theirs.equal(hidden) or (active.any() and not (active & ~hidden).any()):
                return other.name
    return None


def require_comparable(
    context: Context, simulation: Simulation, name: str, effects: Effects | None = None
) -> None:
    """Refuse an outcome whose values in the data are not what its site draws."""
    effects = effects or context.effects(simulation)
    effects.require_unchanged([name])
    site = simulation.sites[name]
    where = f"Site {name!r} on {simulation.bound.owner}"
    observed = with_role(simulation.sites, Role.OBSERVED)
    terms = {n: term for n, term in observed.items() if n not in context.factors}
    if stand_in := next(iter(effects.censored.get(name, ())), None) or _stand_in(name, terms):
        raise ModelError(
            f"{where} is censored by {stand_in!r}, and replicates are not, so the two cannot be "
            "compared. Use `loo` or `score`, which count censored rows."
        )
    if name in simulation.moving:
        raise ModelError(
            f"{where} observes a value that depends on a latent site, so there is no one data set "
            "to compare replicates with. Observe the outcome itself: `Normal(mean, sd), obs=y`."
        )
    hides_rows = not seen(site).all() or site.value.numel() < simulation.rows
    if hides_rows and context.experiment(simulation.bound, simulation.sites).selects(name):
        raise ModelError(
            f"{where} leaves out rows by the value of their outcome, and replicates do not, so "
            "the two cannot be compared. Observe every row, under a distribution that gives all "
            "their values, such as `ZeroInflatedPoisson`."
        )


def observed_sites(simulation: Simulation, factors: tuple[str, ...]) -> Sites:
    """The checked terms of a conditioned simulation."""
    sites = {
        n: s for n, s in with_role(simulation.sites, Role.OBSERVED).items() if n not in factors
    }
    if absent := [name for name, site in sites.items() if not site.message["is_observed"]]:
        raise DataError(
            f"The data of {simulation.bound.owner} lacks the outcome of site {absent[0]!r}."
        )
    check_sites(sites, simulation.bound)
    return sites


def score_rows(context: Context, simulation: Simulation, site: str | None, seed: int) -> RowScores:
    """``simulation`` is conditioned. The forecast is of ``site``, given the other outcomes."""
    sites = observed_sites(simulation, context.factors)
    effects = context.effects(simulation)
    scores = RowScores(*row_densities(simulation, list(sites), effects.owners(sites)))
    if site is None and len(outcomes(simulation, context.factors)) != 1:
        return scores
    site = choose_outcome(simulation, context.factors, site)
    try:
        require_comparable(context, simulation, site, effects)
    except ModelError:
        return scores
    return replace(scores, forecast=_forecast(simulation, sites, site, seed))


def _forecast(simulation: Simulation, sites: Sites, name: str, seed: int) -> Forecast:
    forward = replace(simulation, kept=frozenset(sites) - {name})
    kept = seen(sites[name])
    value = sites[name].value.double().expand(kept.shape)
    weights = element_weights(sites[name]).expand(kept.shape)[kept]
    ensemble = Ensemble(forward, name, torch.float64, seed)
    if ensemble.is_class:
        return Forecast(ensemble.probs[kept], weights, value[kept])
    below = torch.zeros_like(value)
    ties = torch.ones_like(value)
    for part in forward.map(lambda run: {name: run[name].value}):
        below = below + (part[name] < value).sum(0)
        ties = ties + (part[name] == value).sum(0)
    # The level is the share of simulated outcomes below the real one, with ties broken at random.
    ranks = simulation.draws + 1
    if is_weighted(sites[name]):
        return Forecast(below[kept] / ranks, weights, widths=ties[kept] / ranks)
    return Forecast(((below + ties * torch.rand_like(value)) / ranks)[kept], weights)


def _bin(predicted: Tensor, outcome: Tensor, weights: Tensor) -> Tensor:
    index = (predicted * BINS).long().clamp(0, BINS - 1)
    rows = torch.stack([weights, weights * predicted, weights * outcome], 1)
    return torch.zeros(BINS, 3).index_add_(0, index, rows)


def choose_outcome(simulation: Simulation, factors: tuple[str, ...], site: str | None) -> str:
    by_name = {as_written(simulation, name): name for name in outcomes(simulation, factors)}
    names = list(by_name)
    if site in names or (site is None and len(names) == 1):
        return by_name[site or names[0]]
    raise DataError(
        f"The outcomes that can be simulated on {simulation.bound.owner} are {names[:20]}. "
        "Name one as `site`."
    )

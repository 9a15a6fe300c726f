"""Held-out log density, accuracy and calibration. Only totals leave a client."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor

from pyrofed.density.checks import check_sites
from pyrofed.density.pointwise import observation_numbers
from pyrofed.density.program import Sites, with_role
from pyrofed.density.simulation import Simulation, Values, is_factor
from pyrofed.density.sites import Role, Site
from pyrofed.errors import DataError
from pyrofed.records import record
from pyrofed.results.prediction import Ensemble, outcomes

BINS = 10


@dataclass(frozen=True, eq=False)
class Score:
    """How well a result predicts some data."""

    #: The mean log predictive density of an observation, and its standard error.
    log_density: float
    se: float
    observations: int
    #: Of the most probable class. None unless the outcome is binary or categorical.
    accuracy: float | None
    #: For classes, the expected calibration error over ten bins. Otherwise the mean gap between
    #: the levels of predictive quantiles and the shares of outcomes below them. NaN if the
    #: outcome is censored.
    calibration_error: float
    #: ``predicted`` and ``observed`` frequencies, and the ``count`` behind each.
    calibration: pd.DataFrame = field(repr=False)


@record
class ScoreTotals:
    #: The number of observations, and the sums of their log densities and of those squared.
    moments: Tensor
    #: (bins, 3): the count, the sum of predicted probabilities and the sum of outcomes.
    bins: Tensor
    #: The number of right classes. NaN if the outcome is no class.
    right: Tensor

    def score(self) -> Score:
        count, first, second = self.moments.tolist()
        counts, predicted, observed = self.bins.unbind(1)
        accuracy = None if self.right.isnan() else float(self.right / counts.sum())
        if accuracy is None:
            levels = torch.arange(1, BINS) / BINS
            columns = levels, (counts.cumsum(0) / counts.sum())[:-1], counts.sum().expand(BINS - 1)
        else:
            columns = tuple(c[counts > 0] for c in (predicted / counts, observed / counts, counts))  # type: ignore[assignment]
        error = float((columns[0] - columns[1]).abs() @ columns[2] / columns[2].sum())
        table = pd.DataFrame(
            torch.stack(columns, 1).tolist(), columns=["predicted", "observed", "count"]
        )
        se = math.sqrt(max(0.0, second - first**2 / count)) / count
        return Score(first / count, se, int(count), accuracy, error, table)


def seen(site: Site) -> Tensor:
    """Which of an outcome's elements the data has and no mask hides."""
    fn, _, mask = site.unwrapped()
    mask = torch.as_tensor(mask)[(..., *[None] * len(fn.event_shape))]
    return mask.expand(site.message["fn"].shape())


def is_censored(name: str, sites: Sites) -> bool:
    """Whether a factor scores rows that the outcome hides. The rest are then no fair sample."""
    return not seen(sites[name]).all() and any(map(is_factor, sites.values()))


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


def score_client(
    simulation: Simulation, factors: tuple[str, ...], site: str, seed: int
) -> ScoreTotals:
    """``simulation`` is conditioned. Accuracy and calibration concern ``site``."""
    sites = observed_sites(simulation, factors)
    density = _log_densities(simulation, sites)
    moments = torch.stack([torch.ones_like(density), density, density**2]).sum(1)
    if is_censored(site, sites):
        return ScoreTotals(moments, torch.full((BINS, 3), math.nan), torch.tensor(math.nan))
    forward = replace(simulation, conditioned=False)
    value, kept = sites[site].value.double().expand(seen(sites[site]).shape), seen(sites[site])
    ensemble = Ensemble(forward, site, torch.float64, seed)
    if not ensemble.is_class:
        level = _predictive_level(forward, site, value)[kept]
        return ScoreTotals(moments, _bin(level, torch.zeros_like(level)), torch.tensor(math.nan))
    probs, value = ensemble.probs[kept], value[kept]
    if probs.dim() == 1:
        return ScoreTotals(moments, _bin(probs, value), ((probs > 0.5) == value).sum().double())
    confidence, guess = probs.max(1)
    return ScoreTotals(
        moments, _bin(confidence, (guess == value).double()), (guess == value).sum().double()
    )


def _log_densities(simulation: Simulation, sites: Sites) -> Tensor:
    """Of each observation that no mask hides, with all of a row's terms taken together."""
    shapes = {name: site.log_prob().shape for name, site in sites.items()}
    lengths = {len(tensor) for tensor in simulation.bound.tensors.values() if tensor.dim()}
    rows = max(lengths & {size for shape in shapes.values() for size in shape}, default=0)
    numbers = torch.cat([n.flatten() for n in observation_numbers(shapes, rows, {}).values()])

    def read(run: Sites) -> Values:
        return {"terms": torch.cat([run[name].log_prob().flatten() for name in sites])}

    found = torch.full((int(numbers.max()) + 1,), -math.inf)
    counted = torch.zeros(len(found), dtype=torch.bool)
    for part in simulation.map(read):
        values = torch.zeros(len(part["terms"]), len(found)).index_add_(1, numbers, part["terms"])
        found, counted = torch.logaddexp(found, values.logsumexp(0)), counted | (values != 0).any(0)
    return found[counted] - math.log(simulation.draws)


def _predictive_level(simulation: Simulation, site: str, value: Tensor) -> Tensor:
    """The share of simulated outcomes below each real one, with ties broken at random."""
    below, ties = torch.zeros_like(value), torch.ones_like(value)
    for part in simulation.map(lambda sites: {site: sites[site].value}):
        below, ties = below + (part[site] < value).sum(0), ties + (part[site] == value).sum(0)
    return (below + ties * torch.rand_like(value)) / (simulation.draws + 1)


def _bin(predicted: Tensor, outcome: Tensor) -> Tensor:
    index = (predicted * BINS).long().clamp(0, BINS - 1)
    rows = torch.stack([torch.ones_like(predicted), predicted, outcome], 1)
    return torch.zeros(BINS, 3).index_add_(0, index, rows)


def choose_outcome(simulation: Simulation, factors: tuple[str, ...], site: str | None) -> str:
    names = outcomes(simulation, factors)
    if site in names or (site is None and len(names) == 1):
        return site or names[0]
    raise DataError(
        f"The outcomes on {simulation.bound.owner} are {names[:20]}. Name one as `site`."
    )

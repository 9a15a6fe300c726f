"""One client's sums of each outcome's expectation over its rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import ModelError, SettingsError
from pyrofed.model.forward.observations import counted, is_factor
from pyrofed.model.forward.simulation import Simulation, Values
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing
from pyrofed.results.checks.scoring import observed_sites
from pyrofed.results.context import Context
from pyrofed.results.predictions.prediction import as_written, outcomes


@dataclass(frozen=True, eq=False)
class Outcome:
    """Where an outcome has its rows, and what each of them weighs."""

    site: str
    #: The axis of the distribution's batch that runs over rows. None if it has no batch.
    axis: int | None
    #: (rows, *other axes of the batch). Zero for a row that the fit does not use.
    weights: Tensor

    def expectation(self, sites: Sites) -> Tensor:
        """(rows, *other axes), and zero in the rows that do not count."""
        mean = mean_of(sites[self.site])
        mean = mean[None] if self.axis is None else mean.movedim(self.axis, 0)
        counts = self.weights_like(mean) > 0
        return mean if counts.all() else torch.where(counts, mean, 0.0)

    def weighted_sum(self, values: Tensor) -> Tensor:
        """(draws, *other axes), over the rows of (draws, rows, *other axes)."""
        return over_rows(values, self.weights_like(values[0]))

    def weights_like(self, values: Tensor) -> Tensor:
        return with_trailing(self.weights, values.dim() - self.weights.dim())


@dataclass(frozen=True, eq=False)
class Expectations:
    """A client's outcomes, with its local sites drawn once, given its real rows."""

    context: Context
    bound: Bound
    local: Values

    @cached_property
    def real(self) -> Simulation:
        return self.context.with_own_latents(self.bound, self.local)

    @cached_property
    def outcomes(self) -> dict[str, Outcome]:
        """Under the names that the model gives them."""
        simulation = self.real
        terms = observed_sites(simulation, self.context.factors)
        names = outcomes(simulation, self.context.factors)
        if not names:
            raise ModelError("The model has no outcome to average: a `pyro.factor` has no mean.")
        self.context.effects(simulation).require_unchanged(names)
        used = _rows_in_fit(terms, simulation.rows)
        for name in names:
            _require_mean(terms[name])
        return {as_written(simulation, name): _outcome(terms[name], used) for name in names}

    def simulation(self, changed: Bound) -> Simulation:
        """Of the client with some columns set."""
        simulation = self.context.with_own_latents(changed, self.local)
        before, after = (_shapes(own.sites) for own in (self.real, simulation))
        if before != after:
            site = next(name for name in before | after if before.get(name) != after.get(name))
            raise SettingsError(
                f"`at` changes the size of site {site!r} on {changed.owner}, so it sets a column "
                "by which the model picks rows or counts groups. Leave that column out."
            )
        return simulation

    def by_row(self, simulation: Simulation) -> Iterator[Values]:
        """Outcome → (draws, rows, ...), for one chunk of the draws after another."""
        known = self.outcomes
        return simulation.map(lambda run: {n: own.expectation(run) for n, own in known.items()})

    def sums(self, rows: Values) -> Values:
        """Outcome → (draws, ...), from `by_row`."""
        return {name: self.outcomes[name].weighted_sum(values) for name, values in rows.items()}

    def exact_sums(self, simulation: Simulation) -> Values:
        return joined([self.sums(rows) for rows in self.by_row(simulation)])


def over_rows(values: Tensor, weights: Tensor) -> Tensor:
    """(draws, ...): the sums of (draws, rows, ...) under weights (rows, ...)."""
    return torch.einsum("dr...,r...->d...", values, weights.to(values.dtype))


def joined(chunks: list[Values]) -> Values:
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _shapes(sites: Sites) -> dict[str, torch.Size]:
    kept = with_role(sites, Role.OBSERVED, Role.LOCAL)
    return {name: site.unwrapped()[0].batch_shape for name, site in kept.items()}


def mean_of(site: ModelSite) -> Tensor:
    """For classes, the probability of each."""
    fn: Any = site.unwrapped()[0]
    if isinstance(fn, torch.distributions.Categorical):
        return fn.probs.expand(*fn.batch_shape, -1)
    return fn.mean.expand(fn.batch_shape + fn.event_shape)


def _require_mean(site: ModelSite) -> None:
    try:
        mean_of(site)
    except NotImplementedError:
        raise ModelError(
            f"The distribution of site {site.name!r}, a {type(site.unwrapped()[0]).__name__}, has "
            "no `mean` to average. Use a family that has one, or give your own class that property."
        ) from None


def _row_axis(site: ModelSite, rows: int) -> int | None:
    """A plate's axis is preferred. A model that picks its rows by indexing has them first."""
    fn, freed, _ = site.unwrapped()
    shape = fn.batch_shape
    in_plates = [len(shape) + dim - freed for dim in site.plates.values()]
    fitting = [axis for axis in (*in_plates, *range(len(shape))) if shape[axis] == rows]
    return next(iter(fitting), 0 if shape else None)


def _rows_in_fit(terms: Sites, rows: int) -> Tensor:
    """A censored row is hidden from its outcome's site, and still takes part through a factor."""
    used = torch.zeros(rows, dtype=torch.bool)
    for site in terms.values():
        counts = counted(site) & (site.log_prob() != 0) if is_factor(site) else counted(site)
        axis = _row_axis(site, rows)
        if axis is not None and counts.shape[axis] == rows:
            used |= counts.movedim(axis, 0).reshape(rows, -1).any(1)
    return used


def _outcome(site: ModelSite, used: Tensor) -> Outcome:
    axis = _row_axis(site, len(used))

    def rows_first(values: Tensor) -> Tensor:
        values = values.expand(site.unwrapped()[0].batch_shape)
        return values[None] if axis is None else values.movedim(axis, 0)

    scale = rows_first(torch.as_tensor(site.scale(), dtype=torch.float64))
    counts = rows_first(counted(site))
    if axis is not None and len(scale) == len(used):
        counts = with_trailing(used, scale.dim() - 1)
    return Outcome(site.name, axis, torch.where(counts, scale, 0.0))

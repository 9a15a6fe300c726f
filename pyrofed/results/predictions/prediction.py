"""Simulated outcomes, and the predictive distribution as a mixture over posterior draws."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyrofed.errors import DataError, ModelError, SettingsError, require
from pyrofed.io.records import sum_trees
from pyrofed.model.forward.multinomials import require_totals
from pyrofed.model.forward.observations import is_factor
from pyrofed.model.forward.row_densities import integrated, log_mean, needs_integral
from pyrofed.model.forward.simulation import Simulation, Values
from pyrofed.model.priors.deterministic import is_deterministic
from pyrofed.model.runs import kernels
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.scope import GLOBAL_STATE, isolated
from pyrofed.model.runs.sites import ModelSite, Role, with_trailing
from pyrofed.results.context import Context
from pyrofed.results.predictions.quantiles import quantile


@dataclass(frozen=True, eq=False)
class NewRows:
    """Data to predict."""

    context: Context
    simulation: Simulation

    def predict(self, dtype: torch.dtype) -> Values:
        return self._simulate(predicted_sites(self.context, self.simulation), dtype)

    def ensembles(self, dtype: torch.dtype, seed: int) -> dict[str, Ensemble]:
        predicted_sites(self.context, self.simulation)  # it refuses what cannot be drawn
        return {
            as_written(self.simulation, name): self._ensemble(name, dtype, seed)
            for name in outcomes(self.simulation, self.context.factors)
        }

    def _simulate(self, names: Sequence[str], dtype: torch.dtype) -> Values:
        return simulate(self.simulation, names, dtype)

    def _ensemble(self, name: str, dtype: torch.dtype, seed: int) -> Ensemble:
        return Ensemble(self.simulation, name, dtype, seed)


def outcomes(simulation: Simulation, factors: Sequence[str] = ()) -> list[str]:
    """The observed sites that can be simulated. ``factors`` are those that are really priors."""
    observed = with_role(simulation.sites, Role.OBSERVED)
    return [name for name, site in observed.items() if not is_factor(site) and name not in factors]


def as_written(simulation: Simulation, outcome: str) -> str:
    """An outcome's name in the model. Under `obs_mask`, Pyro calls it `y_observed`."""
    name = outcome.removesuffix("_observed")
    return name if f"{name}_unobserved" in simulation.sites else outcome


def predicted_sites(context: Context, simulation: Simulation) -> list[str]:
    """The outcomes and deterministic sites, if drawing them gives what the model says of them."""
    drawn = dict.fromkeys(outcomes(simulation, context.factors))
    names = [n for n, site in simulation.sites.items() if is_deterministic(site) or n in drawn]
    if not names:
        raise ModelError("The model has nothing to predict: a `pyro.factor` cannot be drawn.")
    context.effects(simulation).require_unchanged(drawn)
    return names


def simulate(simulation: Simulation, names: Sequence[str], dtype: torch.dtype) -> Values:
    """Site → (draws, *shape)."""
    for name in names:
        require_totals(simulation.sites[name])
    return simulation.values(names, dtype)


def by_row(site: ModelSite) -> Any:
    """The site's distribution with rows as its batch, even if `to_event` made them one event."""
    fn = site.message["fn"]
    while isinstance(fn, dist.MaskedDistribution):
        fn = fn.base_dist
    if isinstance(fn, torch.distributions.Independent) and not fn.batch_shape:
        return dist.Independent(fn.base_dist, fn.reinterpreted_batch_ndims - 1)
    return fn


def _base(fn: Any) -> Any:
    return fn.base_dist if isinstance(fn, torch.distributions.Independent) else fn


class Ensemble(Distribution):
    """An outcome's predictive distribution: its likelihood, averaged over posterior draws.

    Nothing of the size draws × rows is stored. Each figure runs the model again, in chunks.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, simulation: Simulation, name: str, dtype: torch.dtype, seed: int) -> None:
        self._simulation = simulation
        self._name = name
        self._dtype = dtype
        self._seed = seed
        self._example = by_row(simulation.sites[name])
        self._device = torch.get_default_device()
        batch, event = map(torch.Size, (self._example.batch_shape, self._example.event_shape))
        super().__init__(batch, event, validate_args=False)

    def __repr__(self) -> str:
        kind = type(_base(self._example)).__name__
        shape = tuple(self.batch_shape)
        return f"Ensemble({self._simulation.draws} draws of {kind}, batch_shape={shape})"

    @constraints.dependent_property
    def support(self) -> Any:
        return self._example.support

    @cached_property
    def _parts(self) -> list[Ensemble]:
        """The ensembles of chunks of rows, so that very many rows fit in the cache.

        There are none unless the model runs on the chunks and gives the same densities.
        """
        site = self._simulation.sites[self._name]
        simulation = self._simulation
        if self.batch_shape != (simulation.rows,):
            return []
        with isolated(self._seed, self._device), suppress(RuntimeError, ValueError):
            parts = [Ensemble(s, self._name, self._dtype, self._seed) for s in simulation.divided()]
            values = site.value.split([part._simulation.rows for part in parts])
            by_part = torch.cat(
                [p._example.log_prob(v) for p, v in zip(parts, values, strict=True)]
            )
            if torch.allclose(by_part, self._example.log_prob(site.value), 1e-9, 1e-12):
                return parts
        return []

    def _chunks(self, figure: Callable[[Any], Tensor], size: int = 1) -> Iterator[Tensor]:
        def read(sites: Sites) -> Values:
            return {"figure": figure(by_row(sites[self._name]))}

        return (part["figure"] for part in self._simulation.map(read, self._name, size))

    def _average(self, figure: Callable[[Any], Tensor], size: int = 1) -> Tensor:
        """The seed is the same each time, so new clients' effects are too."""
        require_totals(self._simulation.sites[self._name])
        with isolated(self._seed, self._device):
            figure(self._example)  # a figure that the family lacks fails as it does in torch
            sums = (part.sum(0) for part in self._chunks(figure, size))
            return sum_trees(sums) / self._simulation.draws

    def _value(self, value: Any) -> tuple[Tensor, int]:
        """An outcome as the likelihood takes it, and the number of elements that it gives."""
        if not isinstance(value, Tensor):
            value = torch.tensor(getattr(value, "values", value), dtype=torch.float64)
        shape = tuple(value.shape)
        own = (*self.batch_shape, *self.event_shape)
        if any(1 != a != b != 1 for a, b in zip(shape[::-1], own[::-1], strict=False)):
            raise DataError(f"Site {self._name!r} has the shape {own}, but the value has {shape}.")
        if shape == (*own, 1) and math.prod(own) > 1:
            raise DataError(f"The value of site {self._name!r} is a column. Use `.squeeze(-1)`.")
        size = math.prod(shape[: max(0, len(shape) - len(own))]) * math.prod(own)
        return value.to(self._device, torch.float64), size

    def log_prob(self, value: Tensor) -> Tensor:
        """The log predictive density of each row. It is −inf outside the support."""
        value, size = self._value(value)
        if value.shape == self.batch_shape + self.event_shape and self._parts:
            values = value.split([part.batch_shape[0] for part in self._parts])
            return torch.cat(list(map(Ensemble.log_prob, self._parts, values)))

        def figure(fn: Any) -> Tensor:
            if isinstance(fn, dist.Categorical):
                return fn.log_prob(value.nan_to_num().clamp(0, fn.param_shape[-1] - 1))
            return kernels.log_prob(fn, value)

        simulation = self._simulation
        with isolated(self._seed, self._device):
            if self.batch_shape in ((), (simulation.rows,)) and needs_integral(
                simulation, simulation.rows, self._name
            ):
                log_density = self._integrated(value)
            elif not constraints.is_dependent(type(self._example).support):  # a fixed support
                log_density = log_mean(self._chunks(figure, size), simulation.draws)
                log_density = _inside(self._example, value, log_density)
            else:
                parts = self._chunks(lambda fn: _inside(fn, value, figure(fn)), size)
                log_density = log_mean(parts, simulation.draws)
        missing = (
            value.isnan().flatten(value.dim() - len(self.event_shape)).any(-1)
            if self.event_shape
            else value.isnan()
        )
        return log_density.masked_fill(missing, math.nan).to(self._dtype)

    def _integrated(self, value: Tensor) -> Tensor:
        """The log density with each row's own latents integrated out, for each value in turn."""
        simulation = self._simulation
        fn = self._example
        own = (*self.batch_shape, *self.event_shape)
        value = value.expand(torch.broadcast_shapes(value.shape, own))
        by_value = []
        for one in value.reshape(-1, *own):
            inside = fn.support.check(one)
            valid = torch.where(
                with_trailing(inside, len(self.event_shape)),
                one,
                simulation.sites[self._name].value,
            )
            parts = integrated(simulation, [self._name], simulation.rows, {self._name: valid})
            by_value.append(
                log_mean(parts, simulation.draws).view(inside.shape).masked_fill(~inside, -math.inf)
            )
        return torch.stack(by_value).view(value.shape[: value.dim() - len(self.event_shape)])

    def cdf(self, value: Tensor) -> Tensor:
        """The predictive probability of an outcome at or below ``value``, for each row."""
        value, size = self._value(value)
        return self._average(lambda fn: _base(fn).cdf(value), size).to(self._dtype)

    def icdf(self, value: Tensor | float) -> Tensor:
        """The predictive quantile of each row at the level ``value``, by bisection on `cdf`."""
        return quantile(self, value)

    @cached_property
    def _mean(self) -> Tensor:
        if self._parts:
            return torch.cat([part._mean for part in self._parts])
        return self._average(lambda fn: _moments(fn)[0])

    @property
    def mean(self) -> Tensor:
        """The predictive mean. For a categorical outcome it is that of the codes; see `probs`."""
        return self._mean.to(self._dtype)

    @property
    def variance(self) -> Tensor:
        """The likelihood's own variance plus that of its mean over the draws."""
        if self._parts:
            return torch.cat([part.variance for part in self._parts])
        mean = self._mean

        def about_mean(fn: Any) -> Tensor:
            own_mean, variance = _moments(fn)
            return variance + (own_mean - mean).square()

        return self._average(about_mean).to(self._dtype)

    @property
    def probs(self) -> Tensor:
        """The predictive probabilities of a binary or categorical outcome."""
        if not self.is_class:
            raise SettingsError(f"Site {self._name!r} is neither binary nor categorical.")
        if self._parts:
            return torch.cat([part.probs for part in self._parts])
        return self._average(lambda fn: _base(fn).probs).to(self._dtype)

    @property
    def is_class(self) -> bool:
        """Whether the outcome is binary or categorical."""
        return isinstance(_base(self._example), dist.Bernoulli | dist.Categorical)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Each sample takes one posterior draw for all its rows. It follows torch's global seed."""
        count = math.prod(sample_shape)
        require(count > 0, "`sample_shape` must not hold a zero.")
        with GLOBAL_STATE:
            picks = torch.randint(self._simulation.draws, (count,)).to(self._device)
            seed = int(torch.randint(2**62, ()))
        return self._drawn(picks, seed).reshape(self._extended_shape(sample_shape))

    def _drawn(self, picks: Tensor, seed: int) -> Tensor:
        """An outcome under each of these posterior draws."""
        known = self._simulation.known
        simulation = replace(self._simulation, draws=len(picks), known=lambda d: known(picks[d]))
        with isolated(seed, self._device):
            return simulate(simulation, [self._name], self._dtype)[self._name]


def _inside(fn: Any, value: Tensor, log_prob: Tensor) -> Tensor:
    """Unvalidated, many families give a finite density outside their support."""
    if fn.support is constraints.real:
        return log_prob
    return torch.where(fn.support.check(value), log_prob, -math.inf)


def _moments(fn: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(_base(fn), dist.Categorical):
        return fn.mean, fn.variance
    probs = _base(fn).probs
    codes = torch.arange(probs.shape[-1], dtype=probs.dtype)
    return probs @ codes, probs @ codes**2 - (probs @ codes) ** 2

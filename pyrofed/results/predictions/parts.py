"""Predictions for a dataset that is too large to load at once, a part of its rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed
from pyrofed.model.forward.simulation import Simulation, Values
from pyrofed.model.inputs.sources import LEAST_PART, RowSource
from pyrofed.model.priors.deterministic import is_deterministic
from pyrofed.model.runs.fastest import Obstacle
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.made_up import rows_of
from pyrofed.results.context import Context
from pyrofed.results.predictions.new_data import bind_prediction
from pyrofed.results.predictions.prediction import Ensemble, NewRows, simulate

#: Relative to a site's largest value. A large network's passes are in float32.
SLACK = 1e-4


@dataclass(frozen=True, eq=False)
class Parts(NewRows):
    """``simulation`` is of the first. An `Obstacle` says that the rows cannot be taken apart."""

    source: RowSource

    @classmethod
    def of(cls, context: Context, source: RowSource) -> Parts:
        return cls(context, _load(context, source, source.parts[0]), source)

    def __iter__(self) -> Iterator[Simulation]:
        yield self.simulation
        yield from (_load(self.context, self.source, rows) for rows in self.source.parts[1:])

    @cached_property
    def sizes(self) -> list[int]:
        return [len(rows) for rows in self.source.parts]

    @cached_property
    def few(self) -> Simulation:
        """Cut from the first part, since loading them again would pad or transform them anew."""
        bound = self.simulation.bound
        rows = rows_of(bound, self.context.prior.specification.forms)
        return self.context.simulation(rows.take(bound, slice(0, LEAST_PART - 1)), {})

    def _simulate(self, names: Sequence[str], dtype: torch.dtype) -> Values:
        axes = {name: self._row_axis(name) for name in names}
        drawn = [simulate(part, names, dtype) for part in self]
        return {name: _joined([d.pop(name) for d in drawn], axis) for name, axis in axes.items()}

    def _ensemble(self, name: str, dtype: torch.dtype, seed: int) -> Ensemble:
        return EnsembleInParts(self, name, dtype, seed)

    def _row_axis(self, name: str) -> int | None:
        """Counted from the end. None if the site has no rows."""
        site, few = self.simulation.sites[name], self.few.sites[name].value
        counts = self.sizes[0], self.few.rows
        lengths = enumerate(zip(site.value.shape[::-1], few.shape[::-1], strict=False), 1)
        axis = next((-place for place, pair in lengths if pair == counts), None)
        own = site.value if axis is None else site.value.narrow(axis, 0, self.few.rows)
        # The fit has checked that rows are independent, but only in the likelihood.
        if own.shape != few.shape or (is_deterministic(site) and not _are_close(own, few)):
            raise Obstacle(f"site {name!r} depends on all of them")
        return axis


def _load(context: Context, source: RowSource, rows: np.ndarray) -> Simulation:
    return context.simulation(bind_prediction(context.prior, source.take(rows)), {})


def _are_close(one: Tensor, other: Tensor) -> bool:
    one, other = one.double(), other.double()
    largest = float(one.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, 0, SLACK * largest, equal_nan=True)


def _joined(parts: Sequence[Tensor], axis: int | None) -> Tensor:
    if axis is None:
        if not all(part.equal(parts[0]) for part in parts):
            raise Obstacle("a site without rows depends on them")
        return parts[0]
    if len({part.select(axis, 0).shape for part in parts}) > 1:
        raise Obstacle("a site's shape depends on their padding")
    return torch.cat(list(parts), axis)


class EnsembleInParts(Ensemble):
    """Each figure loads the parts again, and joins those of their own ensembles."""

    def __init__(self, parts: Parts, name: str, dtype: torch.dtype, seed: int) -> None:
        super().__init__(parts.simulation, name, dtype, seed)
        self._dataset = parts
        few = parts.few.sites[name]
        # Further axes may be padded differently in each part, and bounds may be a row's own.
        inside = self.support.check(few.value[:1])
        if self.batch_shape != (parts.sizes[0],) or self.event_shape or inside.shape != (1,):
            raise Obstacle(f"site {name!r} is not one value of the same kind for each row")
        self._batch_shape = torch.Size([sum(parts.sizes)])

    def _ensembles(self) -> Iterator[Ensemble]:
        simulations = iter(self._dataset)
        for _ in self._dataset.sizes:
            with isolated(self._seed, self._device):
                part = Ensemble(next(simulations), self._name, self._dtype, self._seed)
            yield part

    def _of_rows(self, figure: str) -> Tensor:
        return torch.cat(list(map(attrgetter(figure), self._ensembles())))

    def _at(self, figure: Callable[[Ensemble, Tensor], Tensor], value: Any) -> Tensor:
        value = self._value(value)[0]
        value = value.expand(torch.broadcast_shapes(value.shape, self.batch_shape))
        values = value.split(self._dataset.sizes, -1)
        return torch.cat(list(map(figure, self._ensembles(), values)), -1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._at(Ensemble.log_prob, value)

    def cdf(self, value: Tensor) -> Tensor:
        return self._at(Ensemble.cdf, value)

    def icdf(self, value: Tensor | float) -> Tensor:
        return self._at(Ensemble.icdf, value)

    @property
    def mean(self) -> Tensor:
        return self._of_rows("mean")

    @property
    def variance(self) -> Tensor:
        return self._of_rows("variance")

    @property
    def probs(self) -> Tensor:
        return self._of_rows("probs")

    def _drawn(self, picks: Tensor, seed: int) -> Tensor:
        parts = enumerate(self._ensembles())
        return torch.cat([part._drawn(picks, derive_seed(seed, place)) for place, part in parts], 1)

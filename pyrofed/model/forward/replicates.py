"""Sums over replicated outcomes, in which a row of weight w is drawn w times.

Light rows are drawn again and again. For heavy ones the outcome's range is cut into bins, and one
multinomial draw says how many copies fall in each, at a cost that does not grow with the weight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.forward.multinomials import split_counts
from pyrofed.model.forward.simulation import Simulation, Values
from pyrofed.model.forward.weights import is_weighted
from pyrofed.model.runs import kernels
from pyrofed.model.runs.program import Sites
from pyrofed.model.runs.sites import with_trailing
from pyrofed.model.runs.supports import base_support, bijection, declared_support

#: Outcomes → (*their shape, figures).
Figures = Callable[[Tensor], Tensor]

BINS = 256
#: A statistic may jump inside a bin, so it is averaged over this many points of each.
POINTS = 128
#: The bins of a continuous outcome reach sinh(REACH) interquartile ranges from its median.
REACH = 8.0
PILOT_DRAWS = 256
#: Bins that miss more than this share of the probability are not used.
LOST_MASS = 1e-3
#: The most outcomes that are drawn one by one for a single replicate.
MOST_COPIES = 10**6


def copies_of(simulation: Simulation, copies: int) -> Simulation:
    """Each draw, repeated in a row. The copies share the local sites that have no weight."""
    names = [n for n in simulation.fresh if not is_weighted(simulation.sites[n])]
    held = simulation.values(sorted(names)) if names and copies > 1 else {}

    def known(draws: Tensor) -> Values:
        original = draws // copies
        return simulation.known(original) | {n: values[original] for n, values in held.items()}

    return replace(simulation, draws=simulation.draws * copies, known=known)


def weighted_sums(simulation: Simulation, name: str, weights: Tensor, figures: Figures) -> Tensor:
    """(draws, figures). A fractional weight is shared among the next whole number of copies."""
    copies = int(weights.max().ceil())
    fn = simulation.sites[name].unwrapped()[0]
    if copies > (_classes(fn) or BINS):
        bins = _Bins.of(simulation, name, weights > 0)
        sums = None if bins is None else bins.sums(simulation, name, weights, figures)
        if sums is not None:
            return sums
        if copies > BINS and copies * weights.numel() > MOST_COPIES:
            raise ModelError(
                f"The weights of site {name!r} on {simulation.bound.owner} are too large to draw "
                "each copy of a row. They can be drawn all at once only for a scalar outcome "
                "that depends on no other weighted site. Use `loo` or `score`."
            )
    return _one_by_one(simulation, name, weights, figures)


def _one_by_one(simulation: Simulation, name: str, weights: Tensor, figures: Figures) -> Tensor:
    kept = weights > 0
    own = weights[kept].ceil()
    copies = int(weights.max().ceil())
    sums = []
    first = 0
    for part in copies_of(simulation, copies).map(lambda sites: {name: sites[name].value}):
        values = part[name].double()[:, kept]
        numbers = first + torch.arange(len(values))
        first = first + len(values)
        shares = (numbers[:, None] % copies < own) * (weights[kept] / own)
        draws = numbers // copies
        by_copy = torch.einsum("dr,drf->df", shares, figures(values))
        sums.append((draws.unique(), _add_runs(draws - draws[0], by_copy)))
    return _add_runs(*map(torch.cat, zip(*sums, strict=True)))


def _add_runs(index: Tensor, rows: Tensor) -> Tensor:
    return torch.zeros(int(index[-1]) + 1, rows.shape[1]).index_add_(0, index, rows)


def _classes(fn: Any) -> int | None:
    if isinstance(fn, dist.Categorical):
        return fn.param_shape[-1]
    return 2 if isinstance(fn, dist.Bernoulli) else None


@dataclass(frozen=True, eq=False)
class _Bins:
    """Each row's range of outcomes, in bins that run along the first axis."""

    #: A share of the way through each bin → the outcome there.
    at: Callable[[float], Tensor]
    centres: Tensor
    log_widths: Tensor

    @classmethod
    def of(cls, simulation: Simulation, name: str, kept: Tensor) -> _Bins | None:
        fn = simulation.sites[name].unwrapped()[0]
        support = declared_support(fn)
        if fn.event_shape or support is None or _varies_by_copy(simulation, name, kept):
            return None
        if classes := _classes(fn):
            return cls._whole(with_trailing(torch.arange(classes + 1.0), kept.dim()) + 0 * kept)
        pilot = replace(
            simulation, draws=PILOT_DRAWS, known=lambda d: simulation.known(d % simulation.draws)
        )
        drawn = pilot.values([name])[name].double()
        return (cls._of_counts if support.is_discrete else cls._of_reals)(drawn, support)

    @classmethod
    def _whole(cls, edges: Tensor) -> _Bins:
        first = edges[:-1]
        widths = edges.diff(dim=0)
        return cls(lambda t: first + (t * widths).floor(), first + (widths - 1) / 2, widths.log())

    @classmethod
    def _of_counts(cls, drawn: Tensor, support: Any) -> _Bins:
        least, most = drawn.aminmax(dim=0)
        floor = getattr(base_support(support), "lower_bound", -torch.inf)
        low = (2 * least - most - 16).clamp(min=floor)
        high = most + 8 * (most - least) + 16
        steps = with_trailing(torch.arange(BINS + 1.0), low.dim())
        # One value a bin while that reaches far enough, and ever wider bins after.
        widening = (high - low - BINS).clamp(min=0) * (steps / BINS) ** 4
        return cls._whole(low + steps + widening.floor())

    @classmethod
    def _of_reals(cls, drawn: Tensor, support: Any) -> _Bins:
        transform = bijection(support)
        low, median, high = transform.inv(drawn).quantile(torch.tensor([0.25, 0.5, 0.75]), 0)
        step = 2 * REACH / BINS
        spread = high - low
        starts = with_trailing(step * torch.arange(BINS) - REACH, median.dim())

        def free(share: float) -> Tensor:
            return median + spread * (starts + share * step).sinh()

        centres = transform(free(0.5))
        log_widths = (spread * step * (starts + step / 2).cosh()).log()
        log_widths = log_widths + transform.log_abs_det_jacobian(free(0.5), centres)
        return cls(lambda share: transform(free(share)), centres, log_widths)

    def sums(
        self, simulation: Simulation, name: str, weights: Tensor, figures: Figures
    ) -> Tensor | None:
        """None if the bins turn out not to hold the outcome's distribution."""
        kept = weights > 0
        sums = []
        table = self._table(figures, kept)
        copies = weights[kept].ceil()
        for masses in self._masses(simulation, name, kept):
            if not ((masses.sum(-1) - 1).abs() < LOST_MASS).all():
                return None
            counts = split_counts(copies, masses) * (weights[kept] / copies)[:, None]
            sums.append(torch.einsum("drc,crf->df", counts, table))
        return torch.cat(sums)

    def _table(self, figures: Figures, kept: Tensor) -> Tensor:
        """(bins, rows, figures). A bin's centre gives a smooth figure's mean more exactly."""
        centres = figures(self.centres[:, kept])
        if not self.log_widths.any():
            return centres
        mean = torch.zeros_like(centres)
        jumps = torch.zeros_like(centres)
        previous = figures(self.at(0.0)[:, kept])
        for point in range(POINTS):
            values = figures(self.at((point + 0.5) / POINTS)[:, kept])
            mean = mean + values / POINTS
            jumps = jumps + (values != previous)
            previous = values
        return torch.where(jumps > POINTS / 2, centres, mean).nan_to_num(0.0, 0.0, 0.0)

    def _masses(self, simulation: Simulation, name: str, kept: Tensor) -> Iterator[Tensor]:
        """Chunks of (draws, rows, bins)."""

        def read(sites: Sites) -> Values:
            fn = sites[name].unwrapped()[0]
            support = declared_support(fn)
            log_masses = kernels.log_prob(fn, self.centres) + self.log_widths
            inside = support.check(self.centres.floor() if support.is_discrete else self.centres)
            return {name: torch.where(inside, log_masses.exp(), 0.0)}

        for part in simulation.map(read, name, self.centres.numel()):
            yield part[name][:, :, kept].mT.nan_to_num(0.0, 0.0, 0.0)


def _varies_by_copy(simulation: Simulation, name: str, kept: Tensor) -> bool:
    """Whether the outcome's distribution depends on a site that each copy draws for itself."""
    value = simulation.sites[name].value.double()

    def read(sites: Sites) -> Values:
        return {name: kernels.log_prob(sites[name].unwrapped()[0], value)}

    repeats = copies_of(replace(simulation, draws=1), PILOT_DRAWS)
    densities = torch.cat([part[name][:, kept] for part in repeats.map(read, name)])
    return not torch.allclose(densities, densities[0], equal_nan=True)

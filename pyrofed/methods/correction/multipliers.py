"""Positive values that multiply something, such as an item's discrimination in ``a * (x - b)``.

As such a value nears zero the loss levels off, which no quadratic in its log can follow, and what
it multiplies stops mattering. The loss is far nearer to a quadratic in ``a`` and ``a * b``.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.correction.model_graph import ROUNDING, ModelGraph, trial_step

#: Logs of values that are as good as zero, but above those at which torch clamps a probability.
VANISHING = (-22.0, -30.0)
#: A multiplier's ceiling lies this far above its median, in logs.
HEADROOM = 0.5
#: A multiplier's tails begin this many sds out, and are drawn up to e to this power too often.
TAIL_START = 2.0
TAIL_FAVOUR = 3.0


def find_multipliers(
    graph: ModelGraph, logs: Mapping[str, float], reals: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """Each multiplier → those of the ``reals`` that it multiplies.

    ``logs`` has the sites that may be one, each with what a unit of it adds to the log.
    """
    point = graph.point

    def change(at: Mapping[str, Tensor], name: str) -> Tensor:
        moved = {**at, name: at[name] + trial_step(at, name)}
        return (graph.likelihood_at(moved) - graph.likelihood_at(at)).abs()

    multipliers = {}
    for name, gain in logs.items():
        near, nearer = ({**point, name: torch.full_like(point[name], v / gain)} for v in VANISHING)
        left = (graph.likelihood_at(near) - graph.likelihood_at(nearer)).abs()
        if left < ROUNDING * change(point, name):
            others = (other for other in reals if other != name)
            multipliers[name] = tuple(
                other for other in others if change(near, other) < ROUNDING * change(point, other)
            )
    return multipliers


def bounded(logs: Tensor, ceiling: Tensor) -> Tensor:
    """Proportional to a multiplier while that is small, and level once its log passes the ceiling.

    So a surrogate's tails are heavy at both ends, where the loss may level off too.
    """
    return (logs - ceiling).sigmoid()


@record("Warp")
class Warp:
    """From a chart's coordinates y to those in which multipliers, and their products, are plain."""

    #: Whether each coordinate is the log of a multiplier.
    is_log: Tensor
    is_multiplied: Tensor
    #: The position of each coordinate's multiplier, or else its own, and the ceiling of that.
    multiplier: Tensor
    ceiling: Tensor
    #: What is taken from a coordinate before it is multiplied.
    pivot: Tensor

    @classmethod
    def over(cls, y: Tensor, is_log: Tensor, multiplier: Tensor) -> Warp:
        """With pivots that leave each product uncorrelated with its multiplier at these points."""
        is_multiplied = multiplier != torch.arange(len(multiplier))
        ceiling = y.median(0).values[multiplier] + HEADROOM
        factors = bounded(y[:, multiplier], ceiling)
        centred = factors - factors.mean(0)
        pivot = (centred * factors * y).sum(0) / centred.square().sum(0)
        return cls(is_log, is_multiplied, multiplier, ceiling, pivot.where(is_multiplied, 0.0))

    def __call__(self, y: Tensor) -> Tensor:
        return (y - self.pivot).where(~self.is_log, 1.0) * self._factors(y)

    def to_warped(self, y: Tensor, gradients: Tensor) -> Tensor:
        """Gradients by y, as gradients by the warped coordinates."""
        factors = self._factors(y)
        own = gradients / (1 - factors).where(self.is_log, 1.0)
        return (own - self._through_products(y, gradients)) / factors

    def from_warped(self, y: Tensor, gradients: Tensor) -> Tensor:
        factors = self._factors(y)
        own = gradients * factors
        return (own + self._through_products(y, own)) * (1 - factors).where(self.is_log, 1.0)

    def _factors(self, y: Tensor) -> Tensor:
        factors = bounded(y[:, self.multiplier], self.ceiling)
        return factors.where(self.is_log | self.is_multiplied, 1.0)

    def _through_products(self, y: Tensor, gradients: Tensor) -> Tensor:
        shares = gradients * (y - self.pivot) * self.is_multiplied
        return torch.zeros_like(y).index_add(1, self.multiplier, shares)


@record("Tails")
class Tails:
    """A favour to the far tails of multipliers of shared values, which the weights take back.

    Only the prior ends those tails, so an sd can rest on one draw in a thousand. Many draws there,
    each of little weight, make it far less noisy.
    """

    mean: Tensor
    #: One over each such multiplier's sd, and zero for the other coordinates.
    unit: Tensor

    @classmethod
    def over(cls, y: Tensor, warp: Warp | None) -> Tails | None:
        if warp is None or not warp.is_multiplied.any():
            return None
        multiplies = torch.isin(torch.arange(y.shape[1]), warp.multiplier[warp.is_multiplied])
        return cls(y.mean(0), multiplies / y.std(0).clamp(min=1e-150))

    def favour(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """In nats, and its gradient. It is bounded, so that a heavy tail stays proper."""
        z = (y - self.mean) * self.unit
        beyond = z - z.clamp(-TAIL_START, TAIL_START)
        rest = TAIL_FAVOUR / (TAIL_FAVOUR + beyond.square().sum(-1))
        return TAIL_FAVOUR * (1 - rest), 2 * rest.square()[:, None] * beyond * self.unit

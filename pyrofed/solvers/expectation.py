"""Expectations of a loss, its gradient and its curvature under a Gaussian."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.gaussians.noise import Noise
from pyrofed.io.records import map_tensors, record

#: For a point estimate, curvature is a central difference over this share of the Gaussian's width.
POINT_RADIUS = 1e-4
#: The most numbers in the gradients that are taken in one call.
CALL_NUMBERS = 2**22
#: The same without a matrix, where these are the largest thing that a fit holds.
DIAGONAL_CALL_NUMBERS = 2**20


class Loss(Protocol):
    def gradients(self, theta: Tensor, active: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Values (problems, draws) and gradients, at (problems or 1, draws, dim).

        The problems that are not ``active`` may be skipped.
        """


@record("Expectation")
class Expectation:
    """E[ℓ], E[∇ℓ] and E[∇²ℓ], the last in the form of the family's precision."""

    value: Tensor
    gradient: Tensor
    curvature: Tensor

    def __add__(self, other: Expectation) -> Expectation:
        return map_tensors(torch.add, self, other)

    def __mul__(self, factor: float) -> Expectation:
        return self if factor == 1 else map_tensors(lambda tensor: tensor * factor, self)

    @property
    def finite(self) -> Tensor:
        rest = self.gradient.sum(-1) + self.curvature.flatten(self.value.dim()).sum(-1)
        return (self.value + rest).isfinite()

    def natural(self, q: Gaussian) -> Natural:
        """The natural gradient: minus the quadratic with these expectations under ``q``."""
        return q.tangent(self.gradient, self.curvature)


def from_draws(q: Gaussian, noise: Tensor, values: Tensor, gradients: Tensor) -> Expectation:
    return Expectation(values.mean(-1), gradients.mean(-2), q.curvature(gradients, noise))


def expect(loss: Loss, q: Gaussian, noise: Noise, active: Tensor | None = None) -> Expectation:
    return _in_pairs(lambda theta: loss.gradients(theta, active), len(q.loc), q, noise)[0]


def expect_each(loss: Loss, problems: int, q: Gaussian, noise: Noise) -> tuple[Expectation, Tensor]:
    """`expect` for problems that have one Gaussian in common, and each one's loss at each draw."""
    return _in_pairs(loss.gradients, problems, q, noise)


def expect_sum(loss: Loss, problems: int, q: Gaussian, noise: Noise) -> tuple[Expectation, Tensor]:
    """`expect` for the sum of the problems' losses, and each one's loss at each draw.

    It makes no matrix for each problem, so its memory does not grow with their number.
    """

    def summed(theta: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = loss.gradients(theta)
        return values, gradients.sum(0, keepdim=True)

    expectation, values = _in_pairs(summed, problems, q, noise)
    return replace(expectation, value=expectation.value.sum(0, keepdim=True)), values


def _in_pairs(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    problems: int,
    q: Gaussian,
    noise: Noise,
    radius: float = 1.0,
) -> tuple[Expectation, Tensor]:
    """A few antithetic pairs at a time. The curvature needs only each pair's difference."""
    pairs = len(noise) // 2
    loc = q.loc[..., None, :]
    gradient = torch.zeros(())
    products = None
    numbers = CALL_NUMBERS if isinstance(q, FullGaussian) else DIAGONAL_CALL_NUMBERS
    at_once = max(1, numbers // (2 * problems * q.dim))
    for first in range(0, pairs, at_once):
        taken = slice(first, min(first + at_once, pairs))
        some = noise[taken]
        offsets = q.offsets(some).mul_(radius)
        at_draws, gradients = evaluate(torch.cat([loc + offsets, loc - offsets], -2))
        ahead, behind = gradients.chunk(2, -2)
        if not first:  # a small result from each call would split the heap's free blocks
            values = at_draws.new_empty(*at_draws.shape[:-1], 2, pairs)
        values[..., taken] = at_draws.unflatten(-1, (2, -1))
        gradient = gradient + gradients.sum(-2)
        products = q.products(ahead - behind, some, products)
    assert products is not None
    curvature = q.curvature_from(products.div_(len(noise) * radius))
    at_draws = values.flatten(-2)
    return Expectation(at_draws.mean(-1), gradient / len(noise), curvature), at_draws


def at_mean(loss: Loss, q: Gaussian, noise: Noise, active: Tensor | None = None) -> Expectation:
    """The loss and its derivatives at the mean. ``q`` only sets the scale of the differences."""
    centre: list[Tensor] = []

    def around_mean(theta: Tensor) -> tuple[Tensor, Tensor]:
        if centre:
            return loss.gradients(theta, active)
        # The mean goes with the first draws, since a call costs a small model more than a draw.
        values, gradients = loss.gradients(torch.cat([q.loc[..., None, :], theta], -2), active)
        centre.extend([values[..., 0], gradients[..., 0, :].clone()])
        return values[..., 1:], gradients[..., 1:, :]

    nearby = _in_pairs(around_mean, len(q.loc), q, noise, POINT_RADIUS)[0]
    return Expectation(centre[0], centre[1], nearby.curvature)


def of_quadratic(natural: Natural, q: Gaussian, point: bool = False) -> Expectation:
    """The expectations of minus a quadratic, or with ``point`` its derivatives at the mean."""
    pull = q.times(natural.precision, q.loc)
    value = ((pull / 2 - natural.shift) * q.loc).sum(-1) if point else -q.expect(natural)
    return Expectation(value, pull - natural.shift, natural.precision)


def carried(known: Expectation, under: Gaussian, q: Gaussian) -> Expectation:
    """The expectations under ``q`` of the quadratic that has the ``known`` ones."""
    move = q.loc - under.loc
    pull = q.times(known.curvature, move)
    spread = q.trace(q.whiten(known.curvature)) - under.trace(under.whiten(known.curvature))
    value = known.value + ((known.gradient + pull / 2) * move).sum(-1) + spread / 2
    return Expectation(value, known.gradient + pull, known.curvature)

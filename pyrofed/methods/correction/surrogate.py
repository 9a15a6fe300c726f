"""A stand-in for the pooled loss, which the server can evaluate without the clients.

It is a quadratic in a `Chart`'s coordinates, whose curvature along each one may change at a few
*knots*. Knots matter where each coordinate rests on few events, as that of a small region does.
Where the model has a `NoiseScale`, that multiplies all of it, so that a linear model's is exact.
Each client fits it to its own gradients by least squares. That is linear, so the fits add up.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.correction.multipliers import Tails, Warp

#: The quantiles of the points at which the curvature may change: two below the middle, two above.
KNOTS = (0.07, 0.3, 0.7, 0.93)
#: Keeps the fit determined where few points lie beyond a knot.
RIDGE = 0.5
#: Nothing is known beyond the points. This many sds past the last, a wall has risen by one nat.
WALL = 3.0


@record("LossShape")
class Shape:
    """The coefficients, for coordinates x that have mean zero and standard deviation one."""

    slope: Tensor
    curvature: Tensor
    #: (knots, coordinates): the curvature that is added beyond each knot.
    bends: Tensor
    #: The terms of the noise scale alone: a constant that it multiplies, and its own slope.
    noise: Tensor

    @classmethod
    def zero(cls, size: int) -> Shape:
        bends = torch.zeros(len(KNOTS), size)
        return cls(torch.zeros(size), torch.zeros(size, size), bends, torch.zeros(2))

    def unscaled(self, x: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
        """The value and gradient before the noise scale multiplies them."""
        gradient = self.slope + x @ self.curvature
        twice = (self.slope + gradient) * x
        for distance, bend in zip(_beyond(knots, x), self.bends, strict=True):
            push = distance * bend
            gradient = gradient + push
            twice = torch.addcmul(twice, push, distance)
        return twice.sum(-1) / 2, gradient


def _beyond(knots: Tensor, x: Tensor) -> list[Tensor]:
    """For each knot, the signed distance past it, away from the middle."""
    lower, upper = knots.chunk(2)
    return [(x - knot).clamp(max=0) for knot in lower] + [(x - knot).relu() for knot in upper]


def _regress(x: Tensor, gradients: Tensor, knots: Tensor) -> Shape:
    """Each gradient is linear in all of x, and bends with its own coordinate.

    Errors are weighed by the points' covariance, so that they count by what they do to the loss.
    """
    design = torch.nn.functional.pad(x, (1, 0), value=1.0)
    solve = torch.linalg.pinv(design, rtol=1e-10)
    covariance = x.T @ x / len(x)
    bent = torch.stack(_beyond(knots, x), 1)
    # Regressing on what the linear terms leave over gives the joint least-squares coefficients.
    left_over = bent.flatten(1) - design @ (solve @ bent.flatten(1))
    gram = (left_over.T @ left_over) * covariance.repeat(len(knots), len(knots))
    products = (left_over.view_as(bent) * (gradients @ covariance)[:, None]).sum(0).flatten()
    bends = torch.linalg.solve(gram + RIDGE * torch.eye(len(gram)), products).view_as(knots)
    linear = solve @ (gradients - (bent * bends).sum(1))
    return Shape(linear[0], (linear[1:] + linear[1:].T) / 2, bends, torch.zeros(2))


@record("Basis")
class Basis:
    """From a chart's coordinates y to x, which is standardised over the points of a fit."""

    warp: Warp | None
    mean: Tensor
    sd: Tensor
    #: (knots, coordinates).
    knots: Tensor
    #: The loss is multiplied by exp(x @ rates). They are zero, except at a noise scale.
    rates: Tensor

    @classmethod
    def over(cls, y: Tensor, warp: Warp | None, rates: Tensor) -> Basis:
        warped = warp(y) if warp else y
        mean = warped.mean(0)
        sd = warped.std(0).clamp(min=1e-150)
        knots = ((warped - mean) / sd).sort(0).values[[int(level * len(y)) for level in KNOTS]]
        return cls(warp, mean, sd, knots, rates * sd)

    def __call__(self, y: Tensor) -> Tensor:
        return ((self.warp(y) if self.warp else y) - self.mean) / self.sd

    def by_y(self, y: Tensor, gradients: Tensor) -> Tensor:
        """From gradients by x."""
        return self.warp.from_warped(y, gradients / self.sd) if self.warp else gradients / self.sd

    def fit(self, y: Tensor, gradients: Tensor) -> Shape:
        """From a loss's gradients by y."""
        x = self(y)
        gradients = (self.warp.to_warped(y, gradients) if self.warp else gradients) * self.sd
        is_other = self.rates == 0
        factor = (x @ self.rates).exp()[:, None]
        shape = _regress(x * is_other, gradients * is_other / factor, self.knots)
        if is_other.all():
            return shape
        # The gradient by t = x @ rates is exp(t) (value + constant) + slope.
        by_noise = gradients @ self.rates / self.rates.square().sum()
        rest = by_noise - factor[:, 0] * shape.unscaled(x, self.knots)[0]
        design = torch.nn.functional.pad(factor, (0, 1), value=1.0)
        return replace(shape, noise=torch.linalg.pinv(design) @ rest)


@record("Surrogate", added=["tails"])
class Surrogate:
    #: Of the chart.
    reference: Tensor
    basis: Basis
    #: The least and the greatest x among the points that it is fitted to.
    lowest: Tensor
    highest: Tensor
    #: None until the clients have replied.
    shape: Shape | None = None
    wall: float = WALL
    tails: Tails | None = None

    @property
    def bare(self) -> Surrogate:
        """The best guess at the loss, without what only steers the draws."""
        return replace(self, wall=math.inf, tails=None)

    @property
    def warp(self) -> Warp | None:
        return self.basis.warp

    def with_shape(self, shape: Shape) -> Surrogate:
        """Negative curvature is dropped, since a prior with heavy tails could not resist it."""
        values, vectors = torch.linalg.eigh(shape.curvature.nan_to_num(0.0, 0.0, 0.0))
        convex = vectors * values.clamp(min=0) @ vectors.T
        return replace(self, shape=replace(shape, curvature=convex))

    def loss(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Its value up to a constant, and its gradient, at (draws, coordinates)."""
        assert self.shape is not None
        x = self.basis(y)
        value, gradient = self.shape.unscaled(x, self.basis.knots)
        constant, slope = self.shape.noise
        t = x @ self.basis.rates
        factor = t.exp()
        value = factor * (value + constant)
        gradient = torch.addr(factor[:, None] * gradient, value + slope, self.basis.rates)
        outside, push = self._beyond_points(x)
        value, gradient = value + slope * t + outside, self.basis.by_y(y, gradient + push)
        if self.tails is None:
            return value, gradient
        favour, rise = self.tails.favour(y)
        return value - favour, gradient - rise

    def is_outside(self, y: Tensor) -> Tensor:
        """Whether each coordinate lies so far past the points that the wall begins to tell."""
        x = self.basis(y)
        return (x - x.clamp(self.lowest, self.highest)).abs() > self._wall_distance / 3

    @property
    def _wall_distance(self) -> Tensor:
        """Its unit is the points' sd, or the loss's own where the prior held them closer."""
        assert self.shape is not None
        return self.wall * self.shape.curvature.diagonal().clamp(1e-4, 1).rsqrt()

    def _beyond_points(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What keeps draws near the points: no downward bend goes on, and a wall slowly rises."""
        assert self.shape is not None
        own = self.shape.curvature.diagonal()
        below, above = ((-own - side.sum(0)).clamp(min=0) for side in self.shape.bends.chunk(2))
        distance = x - x.clamp(self.lowest, self.highest)
        straight = torch.where(distance > 0, above, below) * distance
        wall = distance**3 * self._wall_distance**-4
        return ((straight / 2 + wall) * distance).sum(-1), straight.add(wall, alpha=4)

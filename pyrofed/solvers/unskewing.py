"""A change of variables that gives each skewed coordinate about a normal distribution.

The log of a scale that may be near zero has an exponential tail, which chains are slow to enter and
to leave. Such a tail is a normal one squared, so the map is a line that turns into a parabola.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.solvers.hmc import Chains, Density

#: In standard errors of independent draws. Fitting a map to noise would skew a normal coordinate.
CLEAR_SKEW = 4.0
#: The line's least slope, in standard deviations, so that the short tail stays within reach.
LEAST_SLOPE = 0.25
NEWTON_STEPS = 10


@dataclass(frozen=True)
class Unskewing:
    """In these ``columns``, x = shift + line z + bend ramp(z)². The others stay as they are."""

    columns: Tensor
    shift: Tensor
    line: Tensor
    bend: Tensor

    @classmethod
    def of(cls, draws: Tensor) -> Unskewing:
        """By regressing each column's sorted draws on a normal's, towards its long tail."""
        count = len(draws)
        sd = draws.std(0)
        skew = ((draws - draws.mean(0)) / sd).pow(3).mean(0)
        columns = (skew.abs() > CLEAR_SKEW * math.sqrt(6 / count)).nonzero()[:, 0]
        side = skew[columns].sign()
        turned = (side * draws[:, columns]).sort(0).values
        z = torch.special.ndtri((torch.arange(count) + 0.5) / count)
        squares = _ramp(z)[0].square()
        design = torch.stack([torch.ones(count), z, squares], 1)
        _, line, bend = torch.linalg.pinv(design) @ turned
        line, bend = line.maximum(LEAST_SLOPE * sd[columns]), bend.clamp(min=0)
        shift = turned.mean(0) - bend * squares.mean()
        return cls(columns, side * shift, side * line, side * bend)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """x, and the log determinant of its derivative."""
        x, slope, _ = self._curve(z[:, self.columns])
        return z.index_copy(1, self.columns, x), slope.abs().log().sum(-1)

    def inverse(self, x: Tensor) -> Tensor:
        """The curve bends one way only, so Newton's steps cannot go astray."""
        wanted = x[:, self.columns]
        z = torch.zeros_like(wanted)
        for _ in range(NEWTON_STEPS):
            reached, slope, _ = self._curve(z)
            z = z - (reached - wanted) / slope
        return x.index_copy(1, self.columns, z)

    def pulled_back(self, density: Density, z: Tensor) -> Chains:
        """The chains at z, given the density of x."""
        x, slope, curvature = self._curve(z[:, self.columns])
        _, values, gradients, draws = density(z.index_copy(1, self.columns, x))
        own = gradients[:, self.columns] * slope + curvature / slope
        values = values + slope.abs().log().sum(-1)
        return Chains(z, values, gradients.index_copy(1, self.columns, own), draws)

    def _curve(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x and its first two derivatives."""
        ramp, root = _ramp(z)
        bent = self.bend * ramp.square()
        rise = 2 * bent / root
        return self.shift + self.line * z + bent, self.line + rise, rise * (2 - z / root) / root


def _ramp(z: Tensor) -> tuple[Tensor, Tensor]:
    """A smooth max(z, 0), and its ratio to its own slope."""
    root = (1 + z.square()).sqrt()
    return (z + root) / 2, root

"""Bases for curves: splines and polynomials on a public range.

A basis is a polynomial between each pair of knots, and a straight line beyond the outer ones. It is
evaluated in torch, so that an imputed value has a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # its `interpolate` is slow to import, and loads on first use
import torch
from torch import Tensor

CUBIC = 3
#: Means and variances over a range are taken at this many points.
GRID = 512


def grid(low: float, high: float) -> Tensor:
    """The middles of equal cells. The ends are left out, where a logarithm may be infinite."""
    cells = torch.arange(GRID, dtype=torch.float64, device="cpu")
    return low + (high - low) * (cells + 0.5) / GRID


@dataclass(frozen=True, eq=False)
class Basis:
    #: Where each piece but the first begins.
    breaks: Tensor
    #: (powers, pieces, columns), highest first, of the distance from a piece's origin.
    coefficients: Tensor

    @classmethod
    def of(cls, spline: scipy.interpolate.BSpline, breaks: Sequence[float]) -> Basis:
        origins = np.array([breaks[0], *breaks])
        powers = [spline(origins, nu) / math.factorial(nu) for nu in range(spline.k + 1)]
        for curved in powers[2:]:
            curved[[0, -1]] = 0
        return cls(torch.from_numpy(origins[1:]), torch.from_numpy(np.stack(powers[::-1])))

    @property
    def width(self) -> int:
        return self.coefficients.shape[-1]

    def __call__(self, x: Tensor) -> Tensor:
        breaks = self.breaks.to(x.device)
        piece = (x.unsqueeze(-1) >= breaks).sum(-1)
        distance = (x - breaks[(piece - 1).clamp(min=0)]).unsqueeze(-1)
        highest, *lower = self.coefficients.to(x.device)
        values = highest[piece]
        for power in lower:
            values = values * distance + power[piece]
        return values


def _clamped(breaks: Sequence[float]) -> scipy.interpolate.BSpline:
    knots = np.array([*[breaks[0]] * CUBIC, *breaks, *[breaks[-1]] * CUBIC], float)
    return scipy.interpolate.BSpline(knots, np.eye(len(knots) - CUBIC - 1), CUBIC)


def b_spline(breaks: Sequence[float]) -> Basis:
    """Cubic B-splines without the first, which the intercept replaces."""
    spline = _clamped(breaks)
    return Basis.of(scipy.interpolate.BSpline(spline.t, spline.c[:, 1:], CUBIC), breaks)


def natural_spline(breaks: Sequence[float]) -> Basis:
    """Column j is 1 at knot j and 0 at the others. So its coefficient is the rise from knot 0."""
    spline = _clamped(breaks)
    conditions = np.vstack([spline(breaks), spline([breaks[0], breaks[-1]], 2)])
    weights = np.linalg.inv(conditions)[:, 1 : len(breaks)]
    return Basis.of(scipy.interpolate.BSpline(spline.t, weights, CUBIC), breaks)


def penalised_spline(low: float, high: float, size: int) -> Basis:
    """The part of a P-spline that is not a line, such that its penalty is a standard normal prior.

    Its weights are the second differences of ``size`` B-splines' own. On average over the range,
    the curve then has unit variance.
    """
    step = (high - low) / (size - CUBIC)
    knots = low + step * np.arange(-CUBIC, size + 1)
    splines = scipy.interpolate.BSpline(knots, np.eye(size), CUBIC)(grid(low, high).numpy())
    weights = np.linalg.pinv(np.diff(np.eye(size), 2, axis=0))
    line = np.vander(np.arange(size), 2)
    weights -= line @ np.linalg.lstsq(splines @ line, splines @ weights, rcond=None)[0]
    weights /= np.sqrt(np.square(splines @ weights).sum(1).mean())
    return Basis.of(scipy.interpolate.BSpline(knots, weights, CUBIC), knots[CUBIC:-CUBIC].tolist())


def legendre(x: Tensor, low: float, high: float, degree: int) -> Tensor:
    """Polynomials of degrees 1 to ``degree``, which are orthogonal over the range."""
    t = (2 * x - low - high) / (high - low)
    values = [torch.ones_like(t), t]
    for n in range(1, degree):
        values.append(((2 * n + 1) * t * values[n] - n * values[n - 1]) / (n + 1))
    return torch.stack(values[1:], -1)

"""The Gaussian that a site's values roughly have, given the other sites. See `transport`.

All tensors may have a leading axis of draws.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from pyrofed.gaussians.families import FullGaussian

#: The most values of one site that are standardised jointly, which costs their cube at each step.
MAX_JOINT = 64
_times = FullGaussian.times


class Pull(NamedTuple):
    """How the data pull on what they see of a site, as a quadratic log likelihood."""

    shift: Tensor
    precision: Tensor
    #: If they pull along these columns, and not on each value by itself.
    axes: Tensor = torch.zeros(0)


@dataclass(frozen=True)
class Frame(ABC):
    """A site is ``loc + scale e``, and the data see ``offset + gain e``."""

    loc: Tensor
    scale: Tensor
    offset: Tensor
    gain: Tensor

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.loc, self.scale, self.offset, self.gain

    @abstractmethod
    def forward(self, u: Tensor, pull: Pull) -> tuple[Tensor, Tensor]:
        """The site's values, and the log determinant of their derivative by u."""

    @abstractmethod
    def inverse(self, theta: Tensor, pull: Pull) -> Tensor:
        """u."""

    @abstractmethod
    def pull_from(self, theta: Tensor, gradients: Tensor) -> Pull:
        """By regressing the log posterior's gradient, less the prior's, on what the data see.

        Other sites vary along with this one over the draws, so they count as integrated out.
        """


class Apart(Frame):
    """Each value by itself, as suits a scale for each."""

    def _mean_and_sd(self, pull: Pull) -> tuple[Tensor, Tensor]:
        sd = (1 + self.gain.square() * pull.precision).rsqrt()
        return self.gain * (pull.shift - pull.precision * self.offset) * sd.square(), sd

    def forward(self, u: Tensor, pull: Pull) -> tuple[Tensor, Tensor]:
        mean, sd = self._mean_and_sd(pull)
        return self.loc + self.scale * (mean + sd * u), (self.scale * sd).log().sum(-1)

    def inverse(self, theta: Tensor, pull: Pull) -> Tensor:
        mean, sd = self._mean_and_sd(pull)
        return ((theta - self.loc) / self.scale - mean) / sd

    def pull_from(self, theta: Tensor, gradients: Tensor) -> Pull:
        seen, slopes, weights = self._observations(theta, gradients)
        mean = (weights * seen).sum(0)
        spread = (weights * (seen - mean).square()).sum(0)
        precision = (-(weights * (seen - mean) * slopes).sum(0) / spread).clamp(min=0)
        shift = (weights * slopes).sum(0) + precision * mean
        # Without curvature, a slope would push a value ever further as its gain grows.
        return Pull((shift * (precision > 0)).nan_to_num(0, 0, 0), precision.nan_to_num(0, 0, 0))

    def _observations(self, theta: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the data see, their slopes by that, and how much each draw counts."""
        e = (theta - self.loc) / self.scale
        slopes = ((gradients * self.scale + e) / self.gain).nan_to_num(0, 0, 0)
        # Where the gain is small, the data's share of the gradient is lost in the prior's.
        weights = self.gain.square() / (self.gain.square() + self.gain.square().median(0).values)
        return self.offset + self.gain * e, slopes, weights / weights.sum(0)


class Rotated(Apart):
    """Under one gain for all values, any axes suit the prior. Those of the data then suit both."""

    def forward(self, u: Tensor, pull: Pull) -> tuple[Tensor, Tensor]:
        mean, sd = replace(self, offset=self.offset @ pull.axes)._mean_and_sd(pull)
        e = (mean + sd * u) @ pull.axes.T
        return self.loc + self.scale * e, (self.scale * sd).log().sum(-1)

    def inverse(self, theta: Tensor, pull: Pull) -> Tensor:
        mean, sd = replace(self, offset=self.offset @ pull.axes)._mean_and_sd(pull)
        return (((theta - self.loc) / self.scale) @ pull.axes - mean) / sd

    def pull_from(self, theta: Tensor, gradients: Tensor) -> Pull:
        seen, slopes, weights = self._observations(theta, gradients)
        pull = _regressed(seen, slopes, weights[:, 0])
        values, axes = torch.linalg.eigh(pull.precision)
        is_curved = values > 1e-12 * values[-1]
        return Pull(pull.shift @ axes * is_curved, values * is_curved, axes)


class Joint(Frame):
    """``scale`` is a lower triangular matrix, and ``gain`` any matrix."""

    def _factor_and_centre(self, pull: Pull) -> tuple[Tensor, Tensor]:
        precision = torch.eye(self.loc.shape[-1]) + self.gain.mT @ pull.precision @ self.gain
        factor = torch.linalg.cholesky_ex(precision).L
        shift = _times(self.gain.mT, pull.shift - _times(pull.precision, self.offset))
        return factor, _solve(factor, shift, upper=False)

    def forward(self, u: Tensor, pull: Pull) -> tuple[Tensor, Tensor]:
        factor, centre = self._factor_and_centre(pull)
        e = _solve(factor.mT, centre + u, upper=True)
        ratios = self.scale.diagonal(0, -2, -1) / factor.diagonal(0, -2, -1)
        return self.loc + _times(self.scale, e), ratios.log().sum(-1)

    def inverse(self, theta: Tensor, pull: Pull) -> Tensor:
        factor, centre = self._factor_and_centre(pull)
        return _times(factor.mT, _solve(self.scale, theta - self.loc, upper=False)) - centre

    def pull_from(self, theta: Tensor, gradients: Tensor) -> Pull:
        e = _solve(self.scale, theta - self.loc, upper=False)
        seen = self.offset + _times(self.gain, e)
        by_e = _times(self.scale.mT, gradients) + e
        slopes = _times(torch.linalg.pinv(self.gain.mT, rtol=1e-12), by_e)
        return _regressed(seen, slopes)


def _regressed(seen: Tensor, slopes: Tensor, weights: Tensor | None = None) -> Pull:
    """The concave quadratic whose gradients fit the slopes best."""
    weights = torch.ones(len(seen)) if weights is None else weights
    weights = weights / weights.sum()
    mean = weights @ seen
    roots = weights.sqrt()[:, None]
    # In the draws' own principal axes, since a smooth curve's spread varies by many powers.
    left, spreads, right = torch.linalg.svd(roots * (seen - mean), full_matrices=False)
    inverse = right / spreads[:, None] * (spreads > 1e-12 * spreads[0])[:, None]
    whitened = -left.T @ (roots * slopes) @ right.T * spreads
    values, vectors = torch.linalg.eigh((whitened + whitened.T) / 2)
    root = inverse.T @ vectors * values.clamp(min=0).sqrt()
    precision = root @ root.T
    return Pull(weights @ slopes + precision @ mean, precision)


def _solve(triangle: Tensor, vector: Tensor, upper: bool) -> Tensor:
    return solve_triangular(triangle, vector[..., None], upper=upper)[..., 0]

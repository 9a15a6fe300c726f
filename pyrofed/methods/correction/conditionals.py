"""The Gaussian that a site's values roughly have, given the other sites. See `transport`.

All tensors may have a leading axis of draws.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from pyrofed.gaussians.families import FullGaussian, Natural

#: The most values of one site that are standardised jointly, which costs their cube at each step.
MAX_JOINT = 64
#: How the data pull on what they see of a site, as a quadratic log likelihood.
Pull = Natural
_times = FullGaussian.times


@dataclass(frozen=True)
class Frame(ABC):
    """A site is ``loc + scale e``, and the data see ``offset + gain e``."""

    loc: Tensor
    scale: Tensor
    offset: Tensor
    gain: Tensor

    @staticmethod
    def of(loc: Tensor, scale: Tensor, offset: Tensor, gain: Tensor) -> Frame:
        return (_Apart if scale.dim() == loc.dim() else _Joint)(loc, scale, offset, gain)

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


class _Apart(Frame):
    """Each value by itself."""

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
        e = (theta - self.loc) / self.scale
        seen = self.offset + self.gain * e
        slopes = ((gradients * self.scale + e) / self.gain).nan_to_num(0, 0, 0)
        # Where the gain is small, the data's share of the gradient is lost in the prior's.
        weights = self.gain.square() / (self.gain.square() + self.gain.square().median(0).values)
        weights = weights / weights.sum(0)
        mean = (weights * seen).sum(0)
        spread = (weights * (seen - mean).square()).sum(0)
        precision = (-(weights * (seen - mean) * slopes).sum(0) / spread).clamp(min=0)
        shift = (weights * slopes).sum(0) + precision * mean
        # Without curvature, a slope would push a value ever further as its gain grows.
        return Pull((shift * (precision > 0)).nan_to_num(0, 0, 0), precision.nan_to_num(0, 0, 0))


class _Joint(Frame):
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
        mean = seen.mean(0)
        left, spreads, right = torch.linalg.svd(seen - mean, full_matrices=False)
        # In the draws' own principal axes, since a smooth curve's spread varies by many powers.
        inverse = right / spreads[:, None] * (spreads > 1e-12 * spreads[0])[:, None]
        whitened = -left.T @ slopes @ right.T * spreads
        values, vectors = torch.linalg.eigh((whitened + whitened.T) / 2)
        root = inverse.T @ vectors * values.clamp(min=0).sqrt()
        precision = root @ root.T
        return Pull(slopes.mean(0) + precision @ mean, precision)


def _solve(triangle: Tensor, vector: Tensor, upper: bool) -> Tensor:
    return solve_triangular(triangle, vector[..., None], upper=upper)[..., 0]

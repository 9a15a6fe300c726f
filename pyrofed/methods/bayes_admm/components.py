"""Recognising a mixture from what the server knows, and tying its components together.

*Twins* are coordinates that the likelihood treats alike, such as the means of two components.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import MixtureSameFamily

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.io.records import record
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.layout import Layout
from pyrofed.solvers.expectation import Expectation

#: Tied coordinates differ by this share of their prior's standard deviation.
TIGHTNESS = 1e-3
#: Far from the data, the likelihood pushes components apart harder than any prior resists. So the
#: tie is also this many times as stiff as the loss.
STIFFER_THAN_LOSS = 100
#: Twins' slopes agree up to rounding. Curvatures come from differences, and are less accurate.
SLOPE_ERROR = 1e-7
CURVATURE_ERROR = 1e-4
#: An eigenvalue below minus this share of the largest is negative beyond rounding.
NOT_CONVEX = 1e-6


def declares_mixture(prior: Prior) -> bool:
    """Whether the model sums out a discrete site, or observes a mixture distribution."""
    likelihoods = (site.unwrapped()[0] for site in prior.sites.values())
    summed = prior.specification.program.nesting is not None
    return summed or any(isinstance(fn, MixtureSameFamily) for fn in likelihoods)


def find_twins(layout: Layout, at_centre: Expectation) -> Tensor:
    """(dim, dim): which coordinates the likelihood treats alike at the prior's centre.

    This finds interchangeable components however the model writes them. It asks that every
    coordinate of a site has a twin, and that the loss is not convex, since a regression on
    balanced data can have equal slopes by chance.
    """
    slopes = at_centre.gradient[0]
    curvature = at_centre.curvature[0]
    own = curvature.diagonal()
    site = torch.arange(len(layout.sizes)).repeat_interleave(torch.tensor(layout.sizes))
    same_site = site[:, None] == site
    twins = same_site & torch.isclose(slopes[:, None], slopes, rtol=SLOPE_ERROR, atol=SLOPE_ERROR)
    twins &= torch.isclose(own[:, None], own, rtol=CURVATURE_ERROR, atol=0)
    twins &= (own.abs() > CURVATURE_ERROR) & (curvature.abs() > CURVATURE_ERROR * own.abs())
    twins &= ~(same_site & (twins.sum(-1) < 2)).any(-1, keepdim=True)
    itself = torch.eye(layout.dim, dtype=torch.bool)
    if not twins.any() or not at_centre.finite:
        return itself
    eigenvalues = torch.linalg.eigvalsh(curvature)
    return twins | itself if eigenvalues[0] < -NOT_CONVEX * eigenvalues[-1] else itself


@record("Tie")
class Tie:
    """A stiff quadratic penalty on the differences between twins."""

    #: (dim, dim): replaces each coordinate by the mean of its twins.
    average: Tensor
    #: (dim, dim): the penalty is half the squared length of θ times this.
    root: Tensor

    @classmethod
    def of(cls, twins: Tensor, prior: Gaussian, at_centre: Expectation) -> Tie:
        average = twins / twins.sum(-1)
        of_loss = STIFFER_THAN_LOSS * at_centre.curvature[0].diagonal().abs()
        stiffness = prior.precision[0].diagonal() / TIGHTNESS**2 + of_loss
        stiffness = stiffness.nan_to_num(0.0, 0.0) @ average
        differences = torch.eye(len(twins)) - average
        return cls(average, differences * stiffness.sqrt())

    @property
    def is_void(self) -> bool:
        """Whether there are no twins."""
        return bool((self.average.diagonal() == 1).all())

    def impose(self, q: Gaussian) -> Gaussian:
        return FullGaussian(q.loc @ self.average, q.precision + self.root @ self.root.mT)


@dataclass(frozen=True)
class TiedPrior:
    """All that a round asks of a `Prior`, with a tie added."""

    prior: Prior
    tie: Tie

    @property
    def shared(self) -> Layout:
        return self.prior.shared

    def gradients(self, theta: Tensor, active: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values, slopes = self.prior.gradients(theta)
        apart = theta @ self.tie.root
        return values + apart.square().sum(-1) / 2, slopes + apart @ self.tie.root.mT

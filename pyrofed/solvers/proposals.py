"""Mixtures of multivariate Student-t distributions, as importance proposals."""

from __future__ import annotations

import math

import torch
from scipy.special import gammaincinv
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import derive_seed, sobol, uniforms
from pyrofed.records import map_tensors, record
from pyrofed.solvers.pareto import effective_size

MAX_COMPONENTS = 6


@record
class Mixture:
    #: (components,): each one's number of draws.
    counts: Tensor
    #: The components' locations and scale matrices.
    shapes: FullGaussian
    #: (components,): degrees of freedom.
    df: Tensor

    @classmethod
    def around(cls, q: FullGaussian, count: int, df: float) -> Mixture:
        shapes = map_tensors(lambda tensor: tensor[None], q)
        return cls(torch.tensor([count]), shapes, torch.tensor([float(df)]))

    def __add__(self, other: Mixture) -> Mixture:
        return map_tensors(lambda a, b: torch.cat([a, b]), self, other)

    def draws(self, seed: int) -> Tensor:
        """Antithetic quasi-random draws, component by component."""
        parts = []
        for i, (count, df) in enumerate(zip(self.counts.tolist(), self.df.tolist(), strict=True)):
            points = sobol(count // 2, 1 + self.shapes.dim, derive_seed(seed, i))
            gamma = torch.as_tensor(gammaincinv(df / 2, points[:, :1].cpu().numpy()))
            noise = torch.special.ndtri(points[:, 1:]) * (df / 2 / gamma).sqrt()
            paired = torch.stack([noise, -noise], 1).flatten(0, 1)
            parts.append(self.shapes.loc[i] + paired @ self.shapes.root[i].mT)
        return torch.cat(parts)

    def distances(self, theta: Tensor) -> Tensor:
        """(components, draws): squared Mahalanobis distances."""
        pairs = zip(self.shapes.loc, self.shapes.cholesky, strict=True)
        return torch.stack([((theta - loc) @ factor).square().sum(-1) for loc, factor in pairs])

    def log_joint(self, distances: Tensor) -> Tensor:
        dim, df = self.shapes.dim, self.df
        constant = ((df + dim) / 2).lgamma() - (df / 2).lgamma() - dim / 2 * (df * math.pi).log()
        constant = constant + self.shapes.half_log_det + (self.counts / self.counts.sum()).log()
        return constant[:, None] - (df + dim)[:, None] / 2 * (distances / df[:, None]).log1p()

    def log_prob(self, theta: Tensor) -> Tensor:
        return self.log_joint(self.distances(theta)).logsumexp(0)


def adapt(
    guide: FullGaussian, theta: Tensor, log_weights: Tensor, count: int, df: float, seed: int
) -> Mixture:
    """A mixture fitted to weighted draws by EM, with as many components as they can support."""
    dim = guide.dim
    # Weights on too few draws are flattened, so that the proposal moves there in several steps.
    while effective_size(log_weights) < min(50 + 4 * dim, int(log_weights.isfinite().sum()) / 4):
        log_weights = 0.85 * log_weights
    weights, size = log_weights.softmax(0), float(effective_size(log_weights))
    white = (theta - guide.loc) @ guide.cholesky
    components = max(1, min(MAX_COMPONENTS, int(size / (10 * dim + dim**2 / 2))))
    picks = (uniforms((components,), seed)[:1] + torch.arange(components)) / components
    starts = white[torch.searchsorted(weights.cumsum(0), picks).clamp(max=len(white) - 1)]
    identity = torch.eye(dim)
    mixture = Mixture(
        torch.ones(components),
        FullGaussian(starts, identity.repeat(components, 1, 1)),
        torch.full((components,), float(df)),
    )
    pooled = _covariance(white, weights[None], size, identity)[0]
    for _ in range(1 if components == 1 else 15):
        shares = weights * mixture.log_joint(mixture.distances(white)).softmax(0) + 1e-300
        mass = shares.sum(1)
        shares = shares / mass[:, None]
        spread = (
            pooled[None]
            if components == 1
            else _covariance(white, shares, size * mass[:, None, None], pooled / 2)
        )
        mixture = Mixture(mass, FullGaussian(shares @ white, torch.linalg.inv(spread)), mixture.df)
    counts = 2 * (mixture.counts * count / 2).ceil().long()
    shapes = FullGaussian(
        guide.loc + mixture.shapes.loc @ guide.root.mT, guide.unwhiten(mixture.shapes.precision)
    )
    return Mixture(counts, shapes, mixture.df)


def _covariance(points: Tensor, weights: Tensor, size: Tensor | float, fallback: Tensor) -> Tensor:
    """One for each row of weights, shrunk as far as ``size`` effective draws call for."""
    centred = points - (weights @ points)[:, None]
    trust = size / (size + points.shape[1] ** 2 / 2 + 2)
    return trust * (centred.mT * weights[:, None]) @ centred + (1 - trust) * fallback

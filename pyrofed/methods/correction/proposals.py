"""Mixtures of multivariate Student-t distributions, as importance proposals."""

from __future__ import annotations

import math
from operator import itemgetter

import torch
from scipy.special import gammaincinv
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import derive_seed, sobol, uniforms
from pyrofed.io.records import map_tensors, record
from pyrofed.solvers.psis import effective_size

MAX_COMPONENTS = 6
EM_STEPS = 6


@record("Mixture")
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
            parts.append(map_tensors(itemgetter(i), self.shapes).draws(paired))
        return torch.cat(parts)

    def distances(self, theta: Tensor) -> Tensor:
        """(components, draws): squared Mahalanobis distances."""
        pairs = zip(self.shapes.loc, self.shapes.cholesky, strict=True)
        return torch.stack([((theta - loc) @ factor).square().sum(-1) for loc, factor in pairs])

    def log_joint(self, distances: Tensor) -> Tensor:
        """(components, draws): each component's log density, plus the log of its share."""
        dim = self.shapes.dim
        df = self.df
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
    weights = log_weights.softmax(0)
    size = float(effective_size(log_weights))
    whitened = (theta - guide.loc) @ guide.cholesky
    components = max(1, min(MAX_COMPONENTS, int(size / (10 + 3 * dim))))
    memberships = _first_memberships(whitened, weights, components, seed)
    for _ in range(1 if components == 1 else EM_STEPS):
        mixture = _maximise(whitened, weights * memberships + 1e-300, size, df)
        memberships = mixture.log_joint(mixture.distances(whitened)).softmax(0)
    # Small components lie in the tails, where draws are needed most.
    counts = 2 * ((mixture.counts + 1 / components) * count / 4).ceil().long()
    loc = guide.loc + guide.offsets(mixture.shapes.loc)
    return Mixture(counts, FullGaussian(loc, guide.unwhiten(mixture.shapes.precision)), mixture.df)


def _first_memberships(whitened: Tensor, weights: Tensor, components: int, seed: int) -> Tensor:
    """Cluster along the two directions in which the draws spread most beyond the guide."""
    spread, directions = torch.linalg.eigh((whitened.mT * weights) @ whitened)
    excess = (spread[-2:] - 1).clamp(min=0.01)
    flat = whitened @ directions[:, -2:] * excess / spread[-2:].sqrt()
    order = flat[:, -1].argsort()
    quantiles = (uniforms((1,), seed) + torch.arange(components)) / components
    picks = order[
        torch.searchsorted(weights[order].cumsum(0), quantiles).clamp(max=len(whitened) - 1)
    ]
    return (-2 * torch.cdist(flat[picks], flat).square() / excess[-1] ** 2).softmax(0)


def _maximise(whitened: Tensor, shares: Tensor, size: float, df: float) -> Mixture:
    """The M step. With few draws, covariances shrink to their average, and that to the guide's."""
    mass = shares.sum(1)
    dim = whitened.shape[1]
    loc = shares @ whitened / mass[:, None]
    own = torch.stack(
        [((whitened - m).mT * s) @ (whitened - m) for m, s in zip(loc, shares, strict=True)]
    )

    def shrunk(estimate: Tensor, draws: Tensor | float, fallback: Tensor) -> Tensor:
        trust = draws / (draws + dim**2 / 2 + 2)
        return trust * estimate + (1 - trust) * fallback

    spread = shrunk(own.sum(0), size, torch.eye(dim))[None]
    if len(mass) > 1:
        spread = shrunk(own / mass[:, None, None], size * mass[:, None, None] / 2, spread)
    return Mixture(mass, FullGaussian(loc, torch.linalg.inv(spread)), torch.full_like(mass, df))

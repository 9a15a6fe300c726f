"""The pooled posterior of a problem, found without pyrofed.

An optimiser runs on all the rows from the true values and from many draws of the prior. Importance
sampling around the modes that it reaches then gives each one its weight, and Metropolis steps carry
those draws into the long tails that Gaussians miss.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, biject_to

from inference.modes.problems import Problem, Values

STARTS = 150
STEPS = 150
#: Modes whose Laplace evidence is further below the best are left out, in nats.
NEGLIGIBLE = 9.0
DRAWS = 10_000
CHAINS = 400
#: The chains take this many steps, and every so many of the later half are kept.
MOVES = 480
THINNING = 24
#: In turn, the share of the gap between two chains by which a third is to move.
STRIDES = (0.1, 0.3, 0.6, 1.0)
#: The rows whose log densities are compared. They do not depend on labels.
PROBES = 8
#: The quantiles that are compared. Between two modes a quantile jumps, so its level may be off by
#: this many binomial standard deviations of one draw: from 0.05 by 0.03, and from 0.5 by 0.075.
LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
LEVEL_SLACK = 0.15


class Pooled:
    """A problem's density over one vector of unconstrained values."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.priors = problem.design.priors
        self.maps = {name: biject_to(prior.support) for name, prior in self.priors.items()}
        self.shapes = {n: self.maps[n].inverse_shape(p.shape()) for n, p in self.priors.items()}

    def pack(self, values: Values) -> Tensor:
        """Values with a leading axis → vectors."""
        free = (self.maps[name].inv(values[name]) for name in self.priors)
        return torch.cat([part.reshape(len(part), -1) for part in free], 1)

    def unpack(self, theta: Tensor) -> tuple[Values, Tensor]:
        """One vector → the sites' values, and its log prior."""
        parts = theta.split([int(np.prod(shape)) for shape in self.shapes.values()])
        values, log_prior = {}, torch.zeros(())
        for (name, prior), part in zip(self.priors.items(), parts, strict=True):
            free = part.reshape(self.shapes[name])
            values[name] = value = self.maps[name](free)
            change = self.maps[name].log_abs_det_jacobian(free, value)
            log_prior = log_prior + prior.log_prob(value).sum() + change.sum()
        return values, log_prior

    def rows(self, values: Values) -> Tensor:
        return self.problem.design.outcome(values, self.problem.x).log_prob(self.problem.y)

    def loss(self, theta: Tensor) -> Tensor:
        values, log_prior = self.unpack(theta)
        return -log_prior - self.rows(values).sum()

    def statistics(self, theta: Tensor) -> Tensor:
        """For each vector: the log likelihood, that of a few rows, and the identified values."""

        def of_one(theta: Tensor) -> Tensor:
            values, _ = self.unpack(theta)
            rows = self.rows(values)
            named = [values[name].flatten() for name in self.problem.design.identified]
            return torch.cat([rows.sum()[None], rows[:: len(rows) // PROBES], *named])

        return torch.vmap(of_one)(theta)


def descend(loss: Callable[[Tensor], Tensor], theta: Tensor) -> tuple[Tensor, Tensor]:
    """BFGS with backtracking from each row of ``theta``: where it ends, and the losses there."""

    def with_slopes(points: Tensor) -> tuple[Tensor, Tensor]:
        values = torch.vmap(loss)(points.requires_grad_())
        (slopes,) = torch.autograd.grad(values.sum(), points)
        return values.detach().nan_to_num(torch.inf), slopes.nan_to_num(0.0, 0.0, 0.0)

    identity = torch.eye(theta.shape[1])
    inverse = identity.repeat(len(theta), 1, 1) / 10
    values, slopes = with_slopes(theta.clone())
    reach = torch.ones(len(theta))
    for _ in range(STEPS):
        step = -(inverse @ slopes[..., None])[..., 0]
        step = step * (reach / step.norm(dim=1).clamp(min=1))[:, None]
        new_values, new_slopes = with_slopes(theta + step)
        is_better = new_values < values
        change = new_slopes - slopes
        bend = (step * change).sum(1)[:, None, None]
        turn = identity - step[:, :, None] * change[:, None] / bend
        updated = turn @ inverse @ turn.mT + step[:, :, None] * step[:, None] / bend
        inverse = torch.where(is_better[:, None, None] & (bend > 1e-12), updated, inverse)
        theta = torch.where(is_better[:, None], theta + step, theta)
        slopes = torch.where(is_better[:, None], new_slopes, slopes)
        values = torch.minimum(values, new_values)
        reach = torch.where(is_better, (3 * reach).clamp(max=1), reach / 4)
    return theta, values


def modes(pooled: Pooled) -> list[tuple[float, Tensor, Tensor]]:
    """The Laplace evidence, place and covariance of each mode that matters, without its copies."""
    starts = pooled.pack({name: prior.sample((STARTS,)) for name, prior in pooled.priors.items()})
    if truth := pooled.problem.design.truth:
        true = pooled.pack({name: torch.tensor(np.asarray(truth[name]))[None] for name in truth})
        # From the truth itself, and from ever further around it.
        near = STARTS // 3
        starts[:near] = true + torch.linspace(0, 1, near)[:, None] ** 2 * torch.randn_like(
            starts[:near]
        )
    theta, values = descend(pooled.loss, starts)
    order = values.argsort()
    theta, values = theta[order], values[order]
    # Copies under switched labels have equal losses, since those priors treat the labels alike.
    is_new = values.diff(prepend=torch.tensor([-torch.inf])) > 1e-3
    places = is_new & (values < values[0] + 2 * NEGLIGIBLE)
    reached = []
    for place, value in zip(theta[places], values[places], strict=True):
        curvature = torch.func.jacrev(torch.func.grad(pooled.loss))(place)
        root, failed = torch.linalg.cholesky_ex(curvature)
        if failed:
            continue
        covariance, slope = torch.cholesky_inverse(root), torch.func.grad(pooled.loss)(place)
        if slope @ covariance @ slope < 1e-3:
            reached.append((float(-value - root.diagonal().log().sum()), place, covariance))
    reached.sort(key=lambda mode: -mode[0])
    return [mode for mode in reached if mode[0] > reached[0][0] - NEGLIGIBLE]


def weighted_draws(pooled: Pooled, places: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
    """Importance sampling from a narrow and a wide Gaussian at each place."""
    parts = MultivariateNormal(places.repeat(2, 1), torch.cat([1.2 * covariances, 3 * covariances]))
    theta = parts.sample((DRAWS // len(parts.loc),)).flatten(0, 1)
    ratios = -torch.vmap(pooled.loss)(theta) - parts.log_prob(theta[:, None]).logsumexp(1)
    weights = ratios.nan_to_num(-torch.inf).softmax(0)
    return theta[weights > 0], weights[weights > 0]


def moved(pooled: Pooled, theta: Tensor) -> Tensor:
    """Draws of chains that start at ``theta``, by differential evolution in two halves."""
    loss = torch.vmap(pooled.loss)
    halves = [(half, loss(half)) for half in theta.chunk(2)]
    kept = []
    for move in range(MOVES):
        for own in (0, 1):
            (points, losses), others = halves[own], halves[1 - own][0]
            first, second = others[torch.randint(len(others), (2, len(points)))]
            proposed = points + STRIDES[move % len(STRIDES)] * (first - second)
            theirs = loss(proposed)
            takes = torch.rand(len(points)).log() < losses - theirs
            halves[own] = proposed.where(takes[:, None], points), theirs.where(takes, losses)
        if move >= MOVES / 2 and move % THINNING == 0:
            kept += [points for points, _ in halves]
    return torch.cat(kept)


@dataclass(frozen=True)
class Answer:
    """Statistics at draws of the pooled posterior."""

    statistics: Tensor

    def quantiles(self, levels: Tensor) -> Tensor:
        return self.statistics.quantile(levels, dim=0)

    def error_of(self, statistics: Tensor) -> float:
        """How far the worst quantile of other draws is from any pooled one of nearly its level.

        The unit is a standard deviation, of the middle 68% so that a remote mode cannot inflate it.
        """
        levels = torch.tensor(LEVELS)
        theirs = statistics.quantile(levels, dim=0)
        slack = LEVEL_SLACK * (levels * (1 - levels)).sqrt()
        lowest, highest = self.quantiles(levels - slack), self.quantiles(levels + slack)
        spread = self.quantiles(torch.tensor([0.16, 0.84])).diff(dim=0) / 2
        return float((torch.maximum(lowest - theirs, theirs - highest) / spread).clamp(min=0).max())


def answer(pooled: Pooled) -> Answer:
    _, places, covariances = zip(*modes(pooled), strict=True)
    theta, weights = weighted_draws(pooled, torch.stack(places), torch.stack(covariances))
    # Evenly spaced marks give each mode its share of the chains, without further noise.
    marks = (torch.randperm(CHAINS) + 0.5) / CHAINS
    starts = theta[torch.searchsorted(weights.cumsum(0), marks)]
    return Answer(pooled.statistics(moved(pooled, starts)))

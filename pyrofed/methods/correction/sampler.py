"""Draws from the exact prior times the surrogate likelihood, made by the server alone."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed
from pyrofed.methods.correction.chart import Chart
from pyrofed.methods.correction.conditionals import Pull
from pyrofed.methods.correction.recorded import RecordedDensity
from pyrofed.methods.correction.surrogate import Surrogate
from pyrofed.methods.correction.transport import Transport
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.batch import gradient
from pyrofed.solvers import bridge, hmc
from pyrofed.solvers.monte_carlo import least_effective_size

CHAINS = 128
#: The warm-up is made of windows of at least this many transitions, each tuned to the last one.
WINDOW = 4
WINDOWS = (2, 12)
#: The chains have settled once no coordinate's mean moves by more sds than this in a window.
SETTLED = 0.4
#: Draws are thinned until this share or this number is effective, or the gradients are spent.
MIXED = 0.25
ENOUGH_DRAWS = 3500
MAX_GRADIENTS = 4000


def population(dim: int) -> int:
    """The draws of one window, which are enough to tune the chains to."""
    return CHAINS * max(WINDOW, math.ceil(3 * dim / CHAINS))


class StuckError(Exception):
    """The density cannot be computed where the chains are."""


class Sampler:
    """Chains whose positions are the transport's u. All that goes in and out is θ."""

    def __init__(self, prior: Prior, surrogate: Surrogate, seed: int) -> None:
        self.prior = prior
        self.surrogate = surrogate
        self.chart = Chart(prior, surrogate.reference)
        self.transport = Transport(prior, self.chart, surrogate.warp)
        self._seed = seed
        self._step = 0.5
        self._recorded: RecordedDensity | None = None
        self._gradients = 0

    def warm_up(self, theta: Tensor) -> Tensor:
        """Tune the chains, starting from these draws, and give those of the last window."""
        for window in range(WINDOWS[1]):
            self._adapt(theta)
            earlier = self._chains.position
            u = self._run(population(theta.shape[1]) // CHAINS, tune=True).flatten(0, 1)
            theta = self._theta(u)
            moved = (self._chains.position.mean(0) - earlier.mean(0)) / u.std(0)
            if window + 1 >= WINDOWS[0] and moved.abs().max() < SETTLED:
                break
        return theta

    def sample(self, theta: Tensor, count: int) -> tuple[Tensor, tuple[float, float]]:
        """After the warm-up: draws, chain by chain in turn, and the log of their normaliser."""
        self._adapt(theta)
        assert self._recorded is not None
        self._recorded.narrow([self._chains.position, *self._flat_pulls()], self._metric.root)
        self._run(WINDOW // 2, tune=True)
        length = -(-count // CHAINS)
        chain = torch.arange(length * CHAINS) % CHAINS
        weights = torch.full(chain.shape, 1 / len(chain))
        before = self._gradients
        u = self._run(length)
        thinning = 1
        while True:
            theta = self._theta(u.flatten(0, 1))
            size = least_effective_size(theta, weights, chain)
            if (
                size >= min(MIXED * len(theta), ENOUGH_DRAWS)
                or 2 * (self._gradients - before) > MAX_GRADIENTS
            ):
                break
            u = torch.cat([u, self._run(length, thinning)])[1::2]
            thinning *= 2
        seed = derive_seed(self._seed, "bridge")
        return theta, bridge.log_normaliser(self._values, u.flatten(0, 1), seed)

    def _adapt(self, theta: Tensor) -> None:
        """Fit the transport and the metric to these draws, and put the chains on the last ones."""
        try:
            self._pulls, u = self.transport.refit(*_sound(theta, self._slopes_by_theta(theta)))
            u, slopes = _sound(u, self._of_u(u, *self._flat_pulls())[1])
            self._metric = hmc.Metric.of(u, slopes)
        except torch.linalg.LinAlgError as error:
            raise StuckError from error
        self._chains = hmc.Chains.at(self._density, u[torch.arange(-CHAINS, 0) % len(u)])

    def _run(self, length: int, thinning: int = 1, tune: bool = False) -> Tensor:
        """(length, chains, dim), as u."""
        positions = []
        for _ in range(length):
            for _ in range(thinning):
                seed = derive_seed(self._seed, self._gradients)
                self._chains, acceptance = hmc.transition(
                    self._density, self._force, self._chains, self._metric, self._step, seed
                )
                self._step = hmc.tuned(self._step, acceptance) if tune else self._step
            positions.append(self._chains.position)
        return torch.stack(positions)

    @torch.no_grad()
    def _theta(self, u: Tensor) -> Tensor:
        return torch.cat([self.transport.forward(p, self._pulls)[0] for p in u.split(8 * CHAINS)])

    @torch.no_grad()
    def _values(self, u: Tensor) -> Tensor:
        parts = (self.transport.forward(part, self._pulls) for part in u.split(8 * CHAINS))
        return torch.cat([log_prior - self._loss(theta) for theta, log_prior in parts])

    def _loss(self, theta: Tensor) -> Tensor:
        return self.surrogate.loss(self.chart.of_draws(theta))[0]

    def _with_likelihood(
        self, theta: Tensor, log_prior: Tensor, by: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log density and its gradient. The surrogate's own is far cheaper than autograd's."""
        coordinates = self.chart.of_draws(theta)
        loss, slopes = self.surrogate.loss(coordinates.detach())
        linear = log_prior - (slopes * coordinates).sum(-1)
        return log_prior.detach() - loss, gradient(linear, by)

    def _slopes_by_theta(self, theta: Tensor) -> Tensor:
        _, of_prior = self.prior.gradients(theta[None])
        theta = theta.detach().requires_grad_()
        return self._with_likelihood(theta, torch.zeros(()), theta)[1] - of_prior[0]

    def _flat_pulls(self) -> list[Tensor]:
        return [tensor for pull in self._pulls.values() for tensor in pull]

    def _of_u(self, u: Tensor, *flat: Tensor) -> tuple[Tensor, Tensor]:
        pulls = dict(zip(self._pulls, map(Pull, flat[::3], flat[1::3], flat[2::3]), strict=True))
        u = u.detach().requires_grad_()
        return self._with_likelihood(*self.transport.forward(u, pulls), u)

    def _density(self, u: Tensor) -> tuple[Tensor, Tensor]:
        self._gradients += 1
        inputs = [u, *self._flat_pulls()]
        self._recorded = self._recorded or RecordedDensity(self._of_u, inputs)
        return self._recorded.exact(*inputs)

    def _force(self, u: Tensor) -> Tensor:
        assert self._recorded is not None
        self._gradients += 1
        return self._recorded.gradient(u, *self._flat_pulls())


def _sound(points: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The points at which nothing has overflowed, and their gradients."""
    is_sound = (points.square() + gradients.square()).sum(-1).isfinite()
    if is_sound.sum() < CHAINS / 2:
        raise StuckError
    return points[is_sound], gradients[is_sound]

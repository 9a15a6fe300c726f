"""Draws from the exact prior times the surrogate likelihood, made by the server alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed
from pyrofed.methods.correction.chart import Chart
from pyrofed.methods.correction.conditionals import Pull
from pyrofed.methods.correction.recorded import Graph, recorded
from pyrofed.methods.correction.surrogate import Surrogate
from pyrofed.methods.correction.transport import Transport
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.batch import gradient
from pyrofed.solvers import bridge, hmc
from pyrofed.solvers.monte_carlo import least_effective_size
from pyrofed.solvers.unskewing import Unskewing

CHAINS = 128
#: The warm-up is made of windows of at least this many transitions, each tuned to the last one.
WINDOW = 4
WINDOWS = (2, 12)
#: Long tails show only in this many transitions, to which the chains are tuned once more.
LAST_WINDOW = 24
#: The chains have settled once no coordinate's mean moves by more sds than this in a window.
SETTLED = 0.4
#: Draws are thinned until this share or this number is effective, or the gradients are spent.
MIXED = 0.25
ENOUGH_DRAWS = 3500
MAX_GRADIENTS = 4000
#: Each time, the chains grow by this factor.
GROWTH = 1.5


def population(dim: int) -> int:
    """The draws of one window, which are enough to tune the chains to."""
    return CHAINS * max(WINDOW, math.ceil(3 * dim / CHAINS))


class StuckError(Exception):
    """The density cannot be computed where the chains are."""


class Sampler:
    """Chains whose positions z are the transport's u, unskewed. All that goes in and out is θ."""

    def __init__(self, prior: Prior, surrogate: Surrogate, seed: int) -> None:
        self.prior = prior
        self.surrogate = surrogate
        self.chart = Chart(prior, surrogate.reference)
        self.transport = Transport(prior, self.chart, surrogate.warp)
        self._seed = seed
        self._step = 0.5
        self._recorded: Graph | None = None
        self._gradients = 0

    def warm_up(self, theta: Tensor) -> Tensor:
        """Tune the chains, starting from these draws, and give a `population` of their own."""
        size = population(theta.shape[1])
        self._adapt(theta)
        for window in range(WINDOWS[1]):
            earlier = self._chains.position
            run = _pooled(self._run(size // CHAINS, tune=True))
            moved = (self._chains.position.mean(0) - earlier.mean(0)) / run.position.std(0)
            self._adapt(run.draw)
            if window + 1 >= WINDOWS[0] and moved.abs().max() < SETTLED:
                break
        states = self._run(max(LAST_WINDOW, size // CHAINS), tune=True)
        self._tune(self._unskewing.forward(_pooled(states).position)[0])
        spaced = states[:: -(len(states) * CHAINS // size)]
        return _pooled(spaced).draw[:size]

    def sample(self, count: int) -> tuple[Tensor, tuple[float, float]]:
        """After the warm-up: draws, chain by chain in turn, and the log of their normaliser."""
        self._run(WINDOW, tune=True)
        length = -(-count // CHAINS)
        chain = torch.arange(length * CHAINS) % CHAINS
        weights = torch.full(chain.shape, 1 / len(chain))
        before = self._gradients
        states = self._run(length)
        spacing = 1.0
        while True:
            run = _pooled(states)
            size = least_effective_size(run.draw, weights, chain)
            if (
                size >= min(MIXED * len(chain), ENOUGH_DRAWS)
                or GROWTH * (self._gradients - before) > MAX_GRADIENTS
            ):
                break
            thinning = round(spacing)
            states += self._run(math.ceil((GROWTH - 1) * length * spacing / thinning), thinning)
            states = [states[place * len(states) // length] for place in range(length)]
            spacing *= GROWTH
        seed = derive_seed(self._seed, "bridge")
        return run.draw, bridge.log_normaliser(self._values, run.position, run.log_density, seed)

    def _adapt(self, theta: Tensor) -> None:
        """Fit the transport to these draws, and `_tune` the chains to them."""
        with _stuck_if_singular():
            slopes = self._slopes_by_theta(theta)
            is_sound = _is_sound(theta, slopes)
            self._pulls, u = self.transport.refit(theta[is_sound], slopes[is_sound])
        self._tune(u[_is_sound(u)])

    def _tune(self, u: Tensor) -> None:
        """Fit the unskewing and the metric to these draws, and put the chains on the last ones."""
        self._unskewing = Unskewing.of(u)
        z = self._unskewing.inverse(u[torch.arange(-population(u.shape[1]), 0) % len(u)])
        with _stuck_if_singular():
            points = _pooled([self._density(part) for part in z.split(CHAINS)])
            sound = _is_sound(points.position, points.gradient).nonzero()[:, 0]
            self._metric = hmc.Metric.of(points.position[sound], points.gradient[sound])
        last = sound[torch.arange(-CHAINS, 0) % len(sound)]
        self._chains = hmc.Chains(*(part[last] for part in points))

    def _run(self, length: int, thinning: int = 1, tune: bool = False) -> list[hmc.Chains]:
        states = []
        for _ in range(length):
            for _ in range(thinning):
                seed = derive_seed(self._seed, self._gradients)
                self._chains, acceptance = hmc.transition(
                    self._density, self._chains, self._metric, self._step, seed
                )
                self._step = hmc.tuned(self._step, acceptance) if tune else self._step
            states.append(self._chains)
        return states

    @torch.no_grad()
    def _values(self, z: Tensor) -> Tensor:
        u, log_det = self._unskewing.forward(z)
        parts = (self.transport.forward(part, self._pulls) for part in u.split(8 * CHAINS))
        return log_det + torch.cat([log_prior - self._loss(theta) for theta, log_prior in parts])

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

    def _of_u(self, u: Tensor, *flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pulls = dict(zip(self._pulls, map(Pull, flat[::3], flat[1::3], flat[2::3]), strict=True))
        u = u.detach().requires_grad_()
        theta, log_prior = self.transport.forward(u, pulls)
        return *self._with_likelihood(theta, log_prior, u), theta.detach()

    def _replayed(self, u: Tensor) -> hmc.Chains:
        inputs = [u, *(tensor for pull in self._pulls.values() for tensor in pull)]
        self._recorded = self._recorded or recorded(self._of_u, inputs)
        return hmc.Chains(u, *self._recorded(*inputs))

    def _density(self, z: Tensor) -> hmc.Chains:
        self._gradients += 1
        return self._unskewing.pulled_back(self._replayed, z)


def _pooled(states: list[hmc.Chains]) -> hmc.Chains:
    return hmc.Chains(*map(torch.cat, zip(*states, strict=True)))


def _is_sound(*tensors: Tensor) -> Tensor:
    """For each row, whether nothing has overflowed. It must hold for enough rows to go on from."""
    is_sound = torch.cat(tensors, -1).square().sum(-1).isfinite()
    if is_sound.sum() < CHAINS / 2:
        raise StuckError
    return is_sound


@contextmanager
def _stuck_if_singular() -> Iterator[None]:
    try:
        yield
    except torch.linalg.LinAlgError as error:
        raise StuckError from error

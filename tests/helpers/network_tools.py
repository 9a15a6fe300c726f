"""Small problems for the minibatch methods, and their answers by linear algebra."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyrofed
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.runs.program import Program
from pyrofed.training.minibatch.minibatches import Batching, Minibatches

NOISE, PRIOR_SCALE = 0.5, 2.0


def fit(model, clients, method, rounds, **options):
    return pyrofed.fit(model, clients, method=method, rounds=rounds, progress=False, **options)


def randn(*shape, seed, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def linear(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, PRIOR_SCALE).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


@dataclass
class Regression:
    """Clients whose inputs and intercepts differ, with correlated inputs on unequal scales."""

    sizes: tuple[int, ...] = (120, 50, 20)

    def __post_init__(self):
        self.clients = []
        for k, size in enumerate(self.sizes):
            x = randn(size, 3, seed=k) * torch.tensor([1.0, 3.0, 0.5]) + 0.3 * k
            x[:, 2] += 0.5 * x[:, 0]
            noise = NOISE * randn(size, seed=100 + k) + 0.2 * k
            self.clients.append((x, x @ x.new_tensor([1.0, -2.0, 0.5]) + noise))
        x, y = map(torch.cat, zip(*self.clients, strict=True))
        self.precision = x.T @ x / NOISE**2 + torch.eye(3) / PRIOR_SCALE**2
        self.mean = torch.linalg.solve(self.precision, x.T @ y / NOISE**2)

    def error(self, loc):
        """The largest, in the mean-field posterior's standard deviations."""
        return float(((loc - self.mean) * self.precision.diag().sqrt()).abs().max())

    def gradient(self, client, w):
        """Of one client's mean loss."""
        x, y = self.clients[client]
        return x.T @ (x @ w - y) / (NOISE**2 * len(y))


def small_network(hidden=8, outputs=3):
    return seeded(
        lambda: nn.Sequential(nn.Linear(2, hidden), nn.Tanh(), nn.Linear(hidden, outputs))
    )


def classifier(network):
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=network(x)), obs=y)

    return model


def blobs(sizes=(90, 60, 40), seed=0):
    """Three classes, four standard deviations apart. Each client holds only one."""
    centres = torch.tensor([[0.0, 2.3], [2.0, -1.15], [-2.0, -1.15]])
    return [
        (centres[k % 3] + randn(n, 2, seed=seed + k, dtype=torch.float32), torch.full((n,), k % 3))
        for k, n in enumerate(sizes)
    ]


def minibatches(model, clients, size, local=(), with_prior=False):
    """Call it, and use what it returns, under `isolated`."""
    bound = bind_clients(model, clients, {})
    return Minibatches(bound, Program(tuple(local)), Batching(size, with_prior))

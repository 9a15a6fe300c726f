"""Small problems whose answers are known without pyrofed."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch

import pyrofed

F64 = torch.float64


def fit(model, clients, **options):
    return pyrofed.fit(model, clients, progress=False, **options)


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)


def rand(*shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)


def split(data, sizes):
    parts = {key: value.split(list(sizes)) for key, value in data.items()}
    return {f"c{k}": {key: parts[key][k] for key in data} for k in range(len(sizes))}


def design(rows, dim, seed, correlation=0.0):
    common = randn(rows, 1, seed=seed + 100)
    return correlation**0.5 * common + (1 - correlation) ** 0.5 * randn(rows, dim, seed=seed)


def linear(x, y=None, scale=2.0):
    beta = pyro.sample("beta", dist.Normal(x.new_zeros(x.shape[1]), scale).to_event(1))
    with pyro.plate("rows", len(x)):
        mean = pyro.deterministic("mean", x @ beta, event_dim=0)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def logistic(x, y=None, scale=2.0):
    beta = pyro.sample("beta", dist.Normal(x.new_zeros(x.shape[1]), scale).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def logistic_data(rows=200, dim=3, seed=0, correlation=0.0):
    x = design(rows, dim, seed, correlation)
    chance = (x @ torch.linspace(-1, 1, dim, dtype=F64)).sigmoid()
    return {"x": x, "y": (rand(rows, seed=seed + 1) < chance).double()}


@dataclass
class Conjugate:
    """y ~ N(design θ, 1) with independent normal priors, solved by linear algebra."""

    design: torch.Tensor
    y: torch.Tensor
    prior_scale: torch.Tensor | float = 2.0

    @property
    def prior_variance(self):
        return torch.ones(self.design.shape[1], dtype=F64) * self.prior_scale**2

    @property
    def precision(self):
        return self.design.T @ self.design + torch.diag(1 / self.prior_variance)

    @property
    def covariance(self):
        return torch.linalg.inv(self.precision)

    @property
    def mean(self):
        return self.covariance @ self.design.T @ self.y

    @property
    def sd(self):
        return self.covariance.diagonal().sqrt()

    @property
    def marginal_covariance(self):
        return (self.design * self.prior_variance) @ self.design.T + torch.eye(len(self.y))

    @property
    def log_evidence(self):
        marginal = dist.MultivariateNormal(torch.zeros_like(self.y), self.marginal_covariance)
        return float(marginal.log_prob(self.y))

    @property
    def elpd_loo(self):
        """Exactly, from the inverse of y's covariance (Rasmussen and Williams, eq. 5.12)."""
        inverse = torch.linalg.inv(self.marginal_covariance)
        error, variance = inverse @ self.y / inverse.diagonal(), 1 / inverse.diagonal()
        return float(dist.Normal(0.0, variance.sqrt()).log_prob(error).sum())


def regression(rows=60, dim=3, seed=0, correlation=0.0):
    x = design(rows, dim, seed, correlation)
    y = x @ torch.linspace(-1, 2, dim, dtype=F64) + randn(rows, seed=seed + 1)
    return {"x": x, "y": y}, Conjugate(x, y)


def nested(patient, y=None):
    """A hospital effect, patient effects and an effect for each row, all of known spread."""
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    hospital = pyro.sample("hospital", dist.Normal(0.0, 1.0))
    with pyro.plate("patients", int(patient.max()) + 1):
        effect = pyro.sample("effect", dist.Normal(0.0, 0.8))
    with pyro.plate("rows", len(patient)):
        visit = pyro.sample("visit", dist.Normal(0.0, 0.5))
        pyro.sample("y", dist.Normal(mu + hospital + effect[patient] + visit, 1.0), obs=y)


NESTED_LOCAL = ["hospital", "effect", "visit"]


def nested_problem(patients=(4, 2, 3), visits=3):
    """The clients, and the joint answer over (mu, hospitals, patients, visits)."""
    own = [torch.arange(count).repeat_interleave(visits) for count in patients]
    sizes = torch.tensor([len(index) for index in own])
    hospital, patient = (
        torch.repeat_interleave(sizes),
        torch.arange(sum(patients)).repeat_interleave(visits),
    )
    one_hot = torch.nn.functional.one_hot
    blocks = [
        torch.ones(len(patient), 1),
        one_hot(hospital),
        one_hot(patient),
        torch.eye(len(patient)),
    ]
    scale = torch.cat(
        [
            torch.full((b.shape[1],), s, dtype=F64)
            for b, s in zip(blocks, (2, 1, 0.8, 0.5), strict=True)
        ]
    )
    matrix = torch.cat([block.double() for block in blocks], 1)
    y = matrix @ (scale * randn(len(scale), seed=3)) + randn(len(patient), seed=4)
    return split({"patient": torch.cat(own), "y": y}, sizes.tolist()), Conjugate(matrix, y, scale)


def grid_moments(grid, log_density):
    """The mean, the sd and the log integral of an unnormalised density on an even grid."""
    weights = log_density.softmax(0)
    mean = weights @ grid
    log_integral = log_density.logsumexp(0) + (grid[1] - grid[0]).log()
    return float(mean), float((weights @ (grid - mean) ** 2).sqrt()), float(log_integral)

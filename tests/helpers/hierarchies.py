"""Hierarchies whose posteriors are far from Gaussian, and are known by quadrature."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from problems import F64, randn, split

GROUPS = 24


def normals(name, loc, scale, *shape):
    return pyro.sample(name, dist.Normal(loc, scale).expand(shape).to_event(len(shape)))


def tau():
    return pyro.sample("tau", dist.HalfNormal(1.0))


def observe(fn, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", fn, obs=y)


def centred(group, y):
    observe(dist.Normal(normals("effect", 0.0, tau(), GROUPS)[group], 1.0), y)


def non_centred(group, y):
    effect = pyro.deterministic("effect", tau() * normals("raw", 0.0, 1.0, GROUPS))
    observe(dist.Normal(effect[group], 1.0), y)


def scaled_after_indexing(group, y):
    scale, raw = tau(), normals("raw", 0.0, 1.0, GROUPS)
    pyro.deterministic("effect", scale * raw)
    observe(dist.Normal(scale * raw[group], 1.0), y)


def walk_by_steps(group, y):
    effect = pyro.deterministic("effect", (tau() * normals("raw", 0.0, 1.0, GROUPS)).cumsum(0))
    observe(dist.Normal(effect[group], 1.0), y)


def walk_by_factor(group, y):
    flat = dist.ImproperUniform(dist.constraints.real_vector, (), (GROUPS,))
    effect = pyro.sample("effect", flat)
    steps = torch.nn.functional.pad(effect, (1, 0)).diff()
    pyro.factor("steps", dist.Normal(0.0, tau()).log_prob(steps).sum())
    observe(dist.Normal(effect[group], 1.0), y)


def walk_by_covariance(group, y):
    root = tau() * torch.ones(GROUPS, GROUPS).tril()
    effect = pyro.sample("effect", dist.MultivariateNormal(torch.zeros(GROUPS), scale_tril=root))
    observe(dist.Normal(effect[group], 1.0), y)


INDEPENDENT = torch.eye(GROUPS, dtype=F64)
WALK = torch.ones(GROUPS, GROUPS, dtype=F64).tril()


def weak_groups(rows_each=5):
    """Effects so small that tau may well be zero, which makes a funnel."""
    group = torch.arange(rows_each * GROUPS) % GROUPS
    y = 0.25 * randn(GROUPS, seed=2)[group] + randn(len(group), seed=3)
    return {"group": group, "y": y}


def clients_of(data):
    return split(data, (len(data["y"]) - 70, 30, 40))


@dataclass
class Exact:
    """For effects tau · root · N(0, I) and unit noise: Gaussian given tau, which is on a grid."""

    tau: tuple
    effect: tuple
    log_evidence: float

    @classmethod
    def of(cls, data, root):
        design = INDEPENDENT[data["group"]] @ root
        grid = (torch.arange(2000, dtype=F64) + 0.5) / 1000
        precision = design.T @ design + INDEPENDENT / grid[:, None, None] ** 2
        covariance = torch.linalg.inv(precision)
        shift = design.T @ data["y"]
        mean = covariance @ shift
        log_joint = (mean @ shift - precision.logdet()) / 2 - GROUPS * grid.log()
        log_joint += (
            dist.HalfNormal(1.0).log_prob(grid) + dist.Normal(0, 1).log_prob(data["y"]).sum()
        )
        weights = log_joint.softmax(0)
        variance = (root @ covariance @ root.T).diagonal(dim1=1, dim2=2)
        evidence = float(log_joint.logsumexp(0) + (grid[1] - grid[0]).log())
        return cls(moments(weights, grid), moments(weights, mean @ root.T, variance), evidence)


def moments(weights, means, variances=0.0):
    """The mean and sd of a mixture."""
    mean = weights @ means
    return mean, (weights @ (means.square() + variances) - mean.square()).sqrt()


def assert_matches(draws, mean, sd):
    """The limits that define a right fit. They are five Monte Carlo errors at 2,500 draws."""
    assert ((draws.mean(0) - mean) / sd).abs().max() < 0.1
    assert (draws.std(0) / sd).log().abs().max() < 0.1

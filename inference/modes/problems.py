"""Random problems whose posteriors have several modes. Each is a function of its seed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import log, pi

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from numpy.random import Generator
from torch import Tensor

from pyrofed.gaussians.global_seeds import seeded

Values = dict[str, Tensor]


@dataclass(frozen=True)
class Design:
    priors: dict[str, dist.Distribution]
    #: The sites' values and a covariate → the distribution of the outcomes.
    outcome: Callable[[Values, Tensor], dist.Distribution]
    truth: Mapping[str, object]
    x: np.ndarray
    #: Sites whose values keep their meaning when labels switch.
    identified: tuple[str, ...] = ()


@dataclass(frozen=True)
class Problem:
    family: str
    design: Design
    x: Tensor
    y: Tensor
    #: The rows of each client.
    parts: list[Tensor]
    #: Whether each client sees only a part of the range.
    is_sorted: bool

    def model(self, x: Tensor, y: Tensor) -> None:
        values = {name: pyro.sample(name, prior) for name, prior in self.design.priors.items()}
        with pyro.plate("rows", len(y)):
            pyro.sample("y", self.design.outcome(values, x), obs=y)

    @property
    def clients(self) -> list[Values]:
        return [{"x": self.x[rows], "y": self.y[rows]} for rows in self.parts]


def several(prior: dist.Distribution, count: int) -> dist.Distribution:
    return prior.expand([count]).to_event(1)


def mix(shares: Tensor, parts: dist.Distribution) -> dist.Distribution:
    return dist.MixtureSameFamily(dist.Categorical(shares.expand(parts.batch_shape)), parts)


def clusters(rng: Generator) -> tuple[int, dict[str, object], np.ndarray]:
    count = int(rng.integers(2, 6))
    means = rng.uniform(3, 9, count).cumsum()
    truth = {
        "shares": rng.dirichlet(np.full(count, 5.0)),
        "means": means - means.mean() + rng.normal(0, 4),
        "scales": rng.uniform(0.6, 1.3, count),
    }
    return count, truth, np.zeros(rng.integers(150, 350))


def mixture(rng: Generator) -> Design:
    count, truth, x = clusters(rng)
    priors = {
        "shares": dist.Dirichlet(torch.full((count,), float(rng.choice([1, 2])))),
        "means": several(dist.Normal(0.0, float(rng.choice([10, 30, 100]))), count),
        "scales": several(dist.LogNormal(0.0, 1.0), count),
    }
    return Design(
        priors, lambda v, x: mix(v["shares"], dist.Normal(v["means"], v["scales"])), truth, x
    )


def ordered_mixture(rng: Generator) -> Design:
    count, truth, x = clusters(rng)
    means = np.asarray(truth.pop("means"))
    priors = {
        "shares": dist.Dirichlet(torch.ones(count)),
        "first": dist.Normal(0.0, 10.0),
        "gaps": several(dist.HalfNormal(10.0), count - 1),
        "scales": several(dist.LogNormal(0.0, 1.0), count),
    }

    def outcome(v: Values, x: Tensor) -> dist.Distribution:
        means = torch.cat([v["first"][None], v["gaps"]]).cumsum(0)
        return mix(v["shares"], dist.Normal(means, v["scales"]))

    truth |= {"first": means[0], "gaps": np.diff(means)}
    return Design(priors, outcome, truth, x, ("first", "gaps"))


def regressions(rng: Generator) -> Design:
    count = int(rng.integers(2, 4))
    priors = {
        "shares": dist.Dirichlet(torch.full((count,), 2.0)),
        "intercepts": several(dist.Normal(0.0, 10.0), count),
        "slopes": several(dist.Normal(0.0, 5.0), count),
        "noise": dist.HalfNormal(2.0),
    }
    truth = {
        "shares": rng.dirichlet(np.full(count, 8.0)),
        "intercepts": rng.normal(0, 3, count),
        "slopes": rng.uniform(1, 2.5, count).cumsum() - 3,
        "noise": rng.uniform(0.3, 0.9),
    }

    def outcome(v: Values, x: Tensor) -> dist.Distribution:
        return mix(v["shares"], dist.Normal(v["intercepts"] + v["slopes"] * x[:, None], v["noise"]))

    return Design(priors, outcome, truth, rng.uniform(-3, 3, rng.integers(100, 250)), ("noise",))


def cycle(rng: Generator) -> Design:
    priors = {
        "beta": several(dist.Normal(0.0, 10.0), 3),
        "period": dist.LogNormal(log(8), 0.5),
        "noise": dist.HalfNormal(2.0),
    }
    phase = rng.uniform(0, 2 * pi)
    truth = {
        "beta": [rng.normal(0, 4), np.sin(phase), np.cos(phase)],
        "period": 8 * np.exp(rng.uniform(-0.9, 0.9)),
        "noise": rng.uniform(0.4, 1.1),
    }

    def outcome(v: Values, x: Tensor) -> dist.Distribution:
        angle, beta = 2 * pi * x / v["period"], v["beta"]
        return dist.Normal(beta[0] + beta[1] * angle.sin() + beta[2] * angle.cos(), v["noise"])

    x = rng.uniform(0, rng.uniform(40, 250), rng.integers(80, 160))
    return Design(priors, outcome, truth, x, ("period",))


def dose_response(rng: Generator) -> Design:
    priors = {
        "base": dist.Normal(0.0, 10.0),
        "effect": dist.Normal(0.0, 20.0),
        "half": dist.LogNormal(1.0, 2.0),
        "hill": dist.LogNormal(0.0, 0.7),
        "noise": dist.HalfNormal(3.0),
    }
    truth = {
        "base": rng.normal(0, 5),
        "effect": rng.choice([-1, 1]) * rng.uniform(6, 20),
        "half": np.exp(rng.uniform(-1, 3)),
        "hill": rng.uniform(1, 3),
        "noise": rng.uniform(0.5, 2),
    }

    def outcome(v: Values, x: Tensor) -> dist.Distribution:
        share = (v["hill"] * (x / v["half"]).log()).sigmoid()
        return dist.Normal(v["base"] + v["effect"] * share, v["noise"])

    return Design(priors, outcome, truth, np.exp(rng.uniform(-3, 5, 80)), tuple(priors))


def oral_dose(rng: Generator) -> Design:
    """Swapping the rates and rescaling the volume gives the same curve."""
    priors = {
        "uptake": dist.LogNormal(0.0, 1.0),
        "decay": dist.LogNormal(-1.0, 1.0),
        "volume": dist.LogNormal(2.3, float(rng.choice([0.3, 1.0, 2.0]))),
        "noise": dist.HalfNormal(0.5),
    }
    truth = {
        "uptake": rng.uniform(0.7, 2),
        "decay": rng.uniform(0.08, 0.25),
        "volume": rng.uniform(6, 14),
        "noise": rng.uniform(0.08, 0.2),
    }

    def outcome(v: Values, x: Tensor) -> dist.Distribution:
        curve = ((-v["decay"] * x).exp() - (-v["uptake"] * x).exp()) / (v["uptake"] - v["decay"])
        return dist.LogNormal((100 * v["uptake"] / v["volume"] * curve).log(), v["noise"])

    return Design(priors, outcome, truth, np.tile([0.5, 1, 2, 4, 8, 12, 24], 8), tuple(priors))


def two_exponentials(rng: Generator) -> Design:
    priors = {
        "sizes": several(dist.LogNormal(1.0, 2.0), 2),
        "rates": several(dist.LogNormal(-1.0, 2.0), 2),
        "noise": dist.HalfNormal(0.5),
    }
    truth = {
        "sizes": [rng.uniform(10, 40), rng.uniform(2, 8)],
        "rates": [rng.uniform(0.8, 3), rng.uniform(0.03, 0.2)],
        "noise": rng.uniform(0.05, 0.15),
    }

    def outcome(v: Values, x: Tensor) -> dist.Distribution:
        terms = v["sizes"].log() - v["rates"] * x[:, None]
        return dist.LogNormal(terms.logsumexp(-1), v["noise"])

    return Design(priors, outcome, truth, np.exp(rng.uniform(-2.5, 3.2, 70)), ("noise",))


def change_points(rng: Generator) -> Design:
    """A level that steps up or down at one or two unknown years."""
    count = int(rng.integers(1, 3))
    priors = {
        "level": dist.Normal(0.0, 10.0),
        "jumps": several(dist.Normal(0.0, 5.0), count),
        "years": several(dist.Uniform(1900.0, 2000.0), count),
        "noise": dist.HalfNormal(2.0),
    }
    truth = {
        "level": rng.normal(0, 4),
        "jumps": rng.choice([-1, 1], count) * rng.uniform(1.5, 3, count),
        "years": 1895 + rng.uniform(20, 45, count).cumsum(),
        "noise": rng.uniform(0.5, 1),
    }

    def outcome(v: Values, x: Tensor) -> dist.Distribution:
        steps = v["jumps"] * ((x[:, None] - v["years"]) / 1.5).sigmoid()
        return dist.Normal(v["level"] + steps.sum(-1), v["noise"])

    return Design(priors, outcome, truth, rng.uniform(1900, 2000, 150), ("level", "noise"))


def heavy_tails(rng: Generator) -> Design:
    """One Cauchy location for two to four groups that disagree, and that ``x`` tells apart."""
    count = int(rng.integers(2, 5))
    groups = rng.uniform(6, 14, count).cumsum()
    x = np.repeat(groups - groups.mean() + rng.normal(0, 3), rng.integers(9, 12, count))
    priors = {"location": dist.Normal(0.0, 20.0)}
    return Design(priors, lambda v, x: dist.Cauchy(v["location"], 0.5), {}, x, ("location",))


def pendulum(rng: Generator) -> Design:
    """An ODE, solved by leapfrog steps. ``x`` counts those steps."""
    steps = 30
    priors = {
        "stiffness": dist.LogNormal(0.0, 1.0),
        "friction": dist.LogNormal(-2.5, 0.7),
        "angle": dist.Normal(0.0, 1.0),
        "noise": dist.HalfNormal(0.5),
    }
    truth = {
        "stiffness": np.exp(rng.uniform(-1, 1.6)),
        "friction": rng.uniform(0.03, 0.12),
        "angle": rng.choice([-1, 1]) * rng.uniform(0.7, 1.8),
        "noise": rng.uniform(0.1, 0.3),
    }

    def outcome(v: Values, x: Tensor) -> dist.Distribution:
        path, speed = [v["angle"]], torch.zeros(())
        kept, pull = (-v["friction"] / 2).exp(), v["stiffness"] / 4
        for _ in range(steps):
            speed = kept * speed - pull * path[-1].sin()
            path.append(path[-1] + speed)
        return dist.Normal(torch.stack(path)[x.long()], v["noise"])

    return Design(priors, outcome, truth, np.tile(np.arange(5.0, steps + 1), 2), tuple(priors))


FAMILIES = (
    mixture,
    ordered_mixture,
    regressions,
    cycle,
    dose_response,
    oral_dose,
    two_exponentials,
    change_points,
    heavy_tails,
    pendulum,
)


def make(seed: int) -> Problem:
    """Seeds take the families in turn, and every other turn has sorted clients."""
    rng = np.random.default_rng(seed)
    turn, place = divmod(seed, len(FAMILIES))
    design = FAMILIES[place](rng)
    x = torch.tensor(design.x)
    truth = {name: torch.tensor(np.asarray(value)) for name, value in design.truth.items()}
    with seeded(seed, None):
        y = (
            design.outcome(truth, x).expand(x.shape).sample()
            if truth
            else x + torch.randn(len(x)) / 2
        )
    is_sorted = turn % 2 == 1
    order = (x if x.any() else y).argsort() if is_sorted else torch.tensor(rng.permutation(len(x)))
    ends = rng.dirichlet(np.full(rng.integers(2, 7), 6.0)).cumsum()[:-1] * len(x)
    parts = [rows for rows in order.tensor_split(ends.astype(int).tolist()) if len(rows)]
    return Problem(FAMILIES[place].__name__, design, x, y, parts, is_sorted)

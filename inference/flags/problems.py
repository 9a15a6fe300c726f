"""Models whose posteriors are far from Gaussian, each with a seeded way to make up its data."""

from collections.abc import Callable
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from inference.simulated import Data, Model
from pyrofed.model.runs.scope import isolated

CLIENTS = 4


@dataclass(frozen=True)
class Problem:
    model: Model
    #: All the model's arguments but ``y``, and the true values that the prior would rarely give.
    design: Callable[[], tuple[Data, Data]]

    def clients(self, seed: int) -> list[Data]:
        with isolated(seed):
            arguments, truth = self.design()
            run = pyro.poutine.trace(pyro.condition(self.model, truth)).get_trace(**arguments)
        rows = arguments | {"y": run.nodes["y"]["value"]}
        return [{name: v[k::CLIENTS] for name, v in rows.items()} for k in range(CLIENTS)]


def _normals(name: str, loc: Tensor | float, scale: Tensor | float, *shape: int) -> Tensor:
    return pyro.sample(name, dist.Normal(loc, scale).expand(shape).to_event(len(shape)))


def _scale(name: str, scale: float = 1.0) -> Tensor:
    return pyro.sample(name, dist.HalfNormal(scale))


def _observe(fn: dist.Distribution, y: Tensor | None) -> None:
    with pyro.plate("rows", fn.batch_shape[0]):
        pyro.sample("y", fn, obs=y)


def _truth(**values: Tensor | float) -> Data:
    return {name: torch.as_tensor(value).double() for name, value in values.items()}


def _predictors(rows: int, count: int) -> Tensor:
    return 0.85 * torch.randn(rows, count) + 0.5 * torch.randn(rows, 1)


def _groups(rows: int, count: int, **truth: float) -> Callable[[], tuple[Data, Data]]:
    return lambda: ({"group": torch.randint(count, (rows,))}, _truth(**truth))


def rare_regions(group: Tensor, y: Tensor | None = None) -> None:
    mu, tau = _normals("mu", -2.0, 2.0), _scale("tau")
    _observe(dist.Binomial(20, logits=mu + tau * _normals("raw", 0.0, 1.0, 200)[group]), y)


def centred_counts(group: Tensor, y: Tensor | None = None) -> None:
    effect = _normals("effect", _normals("mu", 0.0, 2.0), _scale("tau"), 30)
    size = pyro.sample("size", dist.Gamma(2.0, 0.2))
    _observe(dist.NegativeBinomial(size, logits=effect[group] - size.log()), y)


def beta_binomial(group: Tensor, y: Tensor | None = None) -> None:
    mean = pyro.sample("mean", dist.Beta(2.0, 2.0))
    size = pyro.sample("size", dist.LogNormal(3.0, 1.5))
    risk = pyro.sample("risk", dist.Beta(mean * size, (1 - mean) * size).expand([40]).to_event(1))
    _observe(dist.Binomial(10, risk[group]), y)


def nested(group: Tensor, y: Tensor | None = None) -> None:
    country = _normals("country", _normals("mu", 0.0, 2.0), _scale("between"), 6)
    region = _normals("region", country.repeat_interleave(5), _scale("within"), 30)
    _observe(dist.Normal(region[group], _scale("sigma", 2.0)), y)


def crossed(group: Tensor, other: Tensor, y: Tensor | None = None) -> None:
    first = pyro.sample("first", dist.StudentT(4.0, 0.0, _scale("a")).expand([25]).to_event(1))
    second = _scale("b") * _normals("second", 0.0, 1.0, 8)
    _observe(dist.Bernoulli(logits=_normals("mu", 0.0, 2.0) + first[group] + second[other]), y)


def correlated_slopes(group: Tensor, x: Tensor, y: Tensor | None = None) -> None:
    scales = pyro.sample("scales", dist.HalfNormal(1.0).expand([2]).to_event(1))
    root = scales[:, None] * pyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    lines = _normals("mu", 0.0, 2.0, 2) + _normals("raw", 0.0, 1.0, 15, 2) @ root.T
    _observe(dist.Normal(lines[group, 0] + lines[group, 1] * x, _scale("sigma", 2.0)), y)


def centred_walk(group: Tensor, y: Tensor | None = None) -> None:
    tau = _scale("tau", 0.5)
    walk = [_normals("level_0", 0.0, 2.0)]
    for step in range(1, 15):
        walk.append(_normals(f"level_{step}", walk[-1], tau))
    _observe(dist.Poisson(torch.stack(walk)[group].exp()), y)


def penalised_walk(group: Tensor, y: Tensor | None = None) -> None:
    walk = _normals("walk", 0.0, 10.0, 30)
    pyro.factor("steps", dist.Normal(0.0, _scale("tau", 0.5)).log_prob(walk.diff()).sum())
    _observe(dist.Poisson(walk[group].exp()), y)


def standardised_walk(group: Tensor, y: Tensor | None = None) -> None:
    walk = _scale("tau", 0.5) * _normals("steps", 0.0, 1.0, 30).cumsum(0)
    _observe(dist.Poisson((_normals("mu", 0.0, 2.0) + walk[group]).exp()), y)


def _kernel_root() -> Tensor:
    grid = torch.linspace(0, 10, 20)
    length = pyro.sample("length", dist.InverseGamma(5.0, 10.0))
    near = (-0.5 * ((grid[:, None] - grid) / length) ** 2).exp()
    return _scale("amplitude", 2.0) * torch.linalg.cholesky(near + 1e-4 * torch.eye(20))


def centred_process(group: Tensor, y: Tensor | None = None) -> None:
    f = pyro.sample("f", dist.MultivariateNormal(torch.zeros(20), scale_tril=_kernel_root()))
    _observe(dist.Normal(f[group], _scale("sigma")), y)


def standardised_process(group: Tensor, y: Tensor | None = None) -> None:
    f = _kernel_root() @ _normals("raw", 0.0, 1.0, 20)
    _observe(dist.Bernoulli(logits=f[group]), y)


def item_responses(group: Tensor, other: Tensor, y: Tensor | None = None) -> None:
    a = (_scale("spread", 0.5) * _normals("raw", 0.0, 1.0, 10)).exp()
    b = _normals("b", 0.0, _scale("range", 2.0), 10)
    ability = _normals("ability", 0.0, 1.0, 50)
    _observe(dist.Bernoulli(logits=a[other] * (ability[group] - b[other])), y)


def _horseshoe(count: int) -> Tensor:
    tau = pyro.sample("tau", dist.HalfCauchy(0.05))
    own = pyro.sample("own", dist.HalfCauchy(1.0).expand([count]).to_event(1))
    scale = tau * own
    shrunk = 2 * scale / (4 + scale**2).sqrt()
    return pyro.deterministic("beta", shrunk * _normals("raw", 0.0, 1.0, count))


def linear_horseshoe(x: Tensor, y: Tensor | None = None) -> None:
    _observe(dist.Normal(x @ _horseshoe(x.shape[1]), _scale("sigma", 2.0)), y)


def logistic_horseshoe(x: Tensor, y: Tensor | None = None) -> None:
    _observe(dist.Bernoulli(logits=_normals("mu", 0.0, 2.0) + x @ _horseshoe(x.shape[1])), y)


def centred_horseshoe(x: Tensor, y: Tensor | None = None) -> None:
    tau = pyro.sample("tau", dist.HalfCauchy(0.1))
    own = pyro.sample("own", dist.HalfCauchy(1.0).expand([x.shape[1]]).to_event(1))
    beta = _normals("beta", 0.0, tau * own, x.shape[1])
    _observe(dist.Normal(x @ beta, _scale("sigma", 2.0)), y)


def _sparse(rows: int, count: int, size: float, **truth: float) -> Callable[[], tuple[Data, Data]]:
    own = torch.where(torch.arange(count) < 3, 1e3, 1e-3)
    raw = size / 2 * (-1.0) ** torch.arange(count)
    values = _truth(tau=0.1, own=own, raw=raw, beta=2 * raw * (own > 1), **truth)
    return lambda: ({"x": _predictors(rows, count)}, values)


def lasso(x: Tensor, y: Tensor | None = None) -> None:
    beta = pyro.sample("beta", dist.Laplace(0.0, _scale("tau")).expand(x.shape[1:]).to_event(1))
    _observe(dist.Normal(x @ beta, _scale("sigma", 2.0)), y)


def learned_ridge(x: Tensor, y: Tensor | None = None) -> None:
    _observe(dist.Poisson((_scale("tau") * (x @ _normals("raw", 0.0, 1.0, x.shape[1]))).exp()), y)


def logistic(x: Tensor, y: Tensor | None = None) -> None:
    _observe(dist.Bernoulli(logits=x @ _normals("beta", 0.0, 2.5, x.shape[1])), y)


def heavy_tails(x: Tensor, y: Tensor | None = None) -> None:
    beta = _normals("beta", 0.0, 2.5, x.shape[1])
    df = pyro.sample("df", dist.Gamma(2.0, 0.1))
    _observe(dist.StudentT(df, x @ beta, _scale("sigma", 2.0)), y)


def _dense(rows: int, count: int, size: float, **truth: float) -> Callable[[], tuple[Data, Data]]:
    return lambda: (
        {"x": _predictors(rows, count)},
        _truth(beta=size * torch.randn(count), **truth),
    )


def _two_ways(first: int, second: int, **truth: float) -> Callable[[], tuple[Data, Data]]:
    group, other = torch.cartesian_prod(torch.arange(first), torch.arange(second)).T
    return lambda: ({"group": group, "other": other}, _truth(**truth))


def _wave() -> tuple[Data, Data]:
    return {"group": torch.randint(30, (120,))}, _truth(
        walk=0.5 + torch.linspace(0, 5, 30).sin() / 4
    )


def _lines() -> tuple[Data, Data]:
    arguments = {"group": torch.randint(15, (150,)), "x": torch.randn(150)}
    return arguments, _truth(scales=torch.tensor([1.0, 0.3]), sigma=1.0)


PROBLEMS = {
    "rare regions": Problem(rare_regions, _groups(400, 200, mu=-3.5, tau=0.7)),
    "centred counts": Problem(centred_counts, _groups(150, 30, mu=1.0, tau=0.25, size=5.0)),
    "beta-binomial": Problem(beta_binomial, _groups(80, 40, mean=0.15, size=20.0)),
    "nested": Problem(nested, _groups(200, 30, between=0.5, within=0.2, sigma=1.0)),
    "crossed": Problem(crossed, _two_ways(25, 8, mu=0.0, a=0.5, b=0.7)),
    "correlated slopes": Problem(correlated_slopes, _lines),
    "centred walk": Problem(centred_walk, _groups(60, 15, level_0=0.5, tau=0.1)),
    "penalised walk": Problem(penalised_walk, _wave),
    "standardised walk": Problem(standardised_walk, _groups(120, 30, mu=1.5, tau=0.3)),
    "centred process": Problem(centred_process, _groups(40, 20, amplitude=1.0, sigma=0.5)),
    "standardised process": Problem(standardised_process, _groups(200, 20, amplitude=1.5)),
    "item responses": Problem(item_responses, _two_ways(50, 10, spread=0.3, range=1.0)),
    "linear horseshoe": Problem(linear_horseshoe, _sparse(60, 80, 1.5, sigma=1.0)),
    "centred horseshoe": Problem(centred_horseshoe, _sparse(100, 25, 1.0, sigma=1.0)),
    "logistic horseshoe": Problem(logistic_horseshoe, _sparse(300, 50, 1.0, mu=-0.5)),
    "separable horseshoe": Problem(logistic_horseshoe, _sparse(80, 30, 3.0, mu=0.0)),
    "lasso": Problem(lasso, _dense(100, 30, 0.15, sigma=1.0)),
    "learned ridge": Problem(learned_ridge, _dense(150, 25, 0.0, tau=0.08)),
    "wide logistic": Problem(logistic, _dense(800, 100, 0.15)),
    "crowded logistic": Problem(logistic, _dense(120, 40, 0.3)),
    "small logistic": Problem(logistic, _dense(20, 6, 1.5)),
    "heavy tails": Problem(heavy_tails, _dense(60, 20, 1.0, df=3.0, sigma=1.0)),
}

"""Pyro models of the pooled data, with all clients' local sites in one plate.

Each twin keeps its original's priors and parametrisation. A model without local sites already
describes the pooled rows, and is its own twin.
"""

from functools import partial

import torch
from pyro import distributions as dist
from pyro import plate, sample
from torch import Tensor

from inference.simulated import Model
from inference.speed.problems import Problem


def _normal(name: str, scale: float, *shape: int) -> Tensor:
    return sample(name, dist.Normal(torch.zeros(shape), scale).to_event(len(shape)))


def _effects(name: str, prior: dist.Distribution, group: Tensor) -> Tensor:
    """One draw for each group, repeated for each of the group's rows."""
    with plate(f"{name}_groups", int(group.max()) + 1):
        return sample(name, prior)[group]


def _observe(likelihood: dist.Distribution, y: Tensor) -> None:
    with plate("rows", len(y)):
        sample("y", likelihood, obs=y)


def _spread(name: str) -> Tensor:
    return sample(name, dist.HalfNormal(1.0))


def covid_clinics(
    client: Tensor, adult: Tensor, month: Tensor, tests: Tensor, positive: Tensor
) -> None:
    logits = _effects("clinic", dist.Normal(_normal("intercept", 5), _spread("spread")), client)
    logits = logits + _normal("if_adult", 2.5) * adult + _normal("per_month", 2.5) * month
    _observe(dist.Binomial(tests, logits=logits), positive)


def multilevel(client: Tensor, x: Tensor, y: Tensor) -> None:
    baseline = _effects("baseline", dist.Normal(_normal("intercept", 1), _spread("spread")), client)
    _observe(dist.Poisson(torch.exp(baseline + x @ _normal("beta", 0.5, x.shape[1]))), y)


def kidiq(mom_hs: Tensor, mom_iq: Tensor, y: Tensor) -> None:
    # Pyro's initialisers cannot start from ImproperUniform; a masked prior is as flat.
    a, b, c, d = sample("beta", dist.Normal(torch.zeros(4), 1.0).to_event(1).mask(False))
    mean = a + b * mom_hs + (c + d * mom_hs) * mom_iq
    _observe(dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), y)


def eight_schools(client: Tensor, se: Tensor, y: Tensor, *, centred: bool) -> None:
    mu, tau = _normal("mu", 5), sample("tau", dist.HalfCauchy(5.0))
    if centred:
        theta = _effects("theta", dist.Normal(mu, tau), client)
    else:
        theta = mu + tau * _effects("theta_raw", dist.Normal(0.0, 1.0), client)
    _observe(dist.Normal(theta, se), y)


def contraception(client: Tensor, x: Tensor, y: Tensor) -> None:
    district = _effects("district", dist.Normal(_normal("intercept", 5), _spread("tau")), client)
    _observe(dist.Bernoulli(logits=district + x @ _normal("beta", 2.5, x.shape[1])), y)


def cbpp(client: Tensor, x: Tensor, size: Tensor, y: Tensor) -> None:
    fixed = _normal("intercept", 5) + x @ _normal("beta", 2.5, x.shape[1])
    herd = _spread("tau") * _effects("herd_raw", dist.Normal(0.0, 1.0), client)
    _observe(dist.Binomial(size, logits=fixed + herd), y)


def sleepstudy(client: Tensor, days: Tensor, y: Tensor) -> None:
    mu_prior = dist.Normal(torch.tensor([250.0, 0.0]), torch.tensor([100.0, 25.0]))
    mu = sample("mu", mu_prior.to_event(1))
    tau = sample("tau", dist.HalfNormal(torch.tensor([50.0, 15.0])).to_event(1))
    root = tau.diag() @ sample("corr_chol", dist.LKJCholesky(2, 2.0))
    start, slope = _effects("line", dist.MultivariateNormal(mu, scale_tril=root), client).T
    _observe(dist.Normal(start + slope * days, sample("sigma", dist.HalfNormal(50.0))), y)


def epil(client: Tensor, subject: Tensor, x: Tensor, y: Tensor) -> None:
    fixed = _normal("intercept", 5) + x @ _normal("beta", 2.5, x.shape[1])
    person = _effects("subject_effect", dist.Normal(0.0, _spread("tau_subject")), subject)
    visit = _effects("visit_effect", dist.Normal(0.0, _spread("tau_visit")), torch.arange(len(y)))
    _observe(dist.Poisson(torch.exp(fixed + person + visit)), y)


def faithful_mixture(client: Tensor, y: Tensor) -> None:
    gaps = dist.Normal(torch.tensor([60.0, 3.0]), torch.tensor([20.0, 1.0])).to_event(1)
    means = sample("means", dist.TransformedDistribution(gaps, dist.transforms.OrderedTransform()))
    scales = sample("scales", dist.LogNormal(torch.full([2], 2.0), 1.0).to_event(1))
    weights = sample("weights", dist.Dirichlet(torch.full([2], 2.0)))
    # Summing the assignments out here spares Pyro its enumeration.
    _observe(dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, scales)), y)


_TWINS: dict[str, Model] = {
    "covid_clinics": covid_clinics,
    "multilevel_large": multilevel,
    "kidiq": kidiq,
    "eight_schools_centered": partial(eight_schools, centred=True),
    "eight_schools_noncentered": partial(eight_schools, centred=False),
    "contraception": contraception,
    "cbpp": cbpp,
    "sleepstudy": sleepstudy,
    "epil": epil,
    "faithful_mixture": faithful_mixture,
}


def twin(problem: Problem) -> Model:
    return _TWINS[problem.name] if problem.local else _TWINS.get(problem.name, problem.model)

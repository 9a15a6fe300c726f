"""NumPyro models of the pooled data, with their originals' priors and parametrisation."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro import distributions as dist
from numpyro import factor, sample


def _normal(name: str, scale: float, *shape: int) -> Array:
    return sample(name, dist.Normal(0.0, scale).expand(shape))


def _flat(name: str, support: dist.constraints.Constraint, *shape: int) -> Array:
    return sample(name, dist.ImproperUniform(support, (), shape))


def _ordered(name: str, loc: list[float], scale: list[float]) -> Array:
    gaps = dist.Normal(jnp.array(loc), jnp.array(scale)).to_event(1)
    return sample(name, dist.TransformedDistribution(gaps, dist.transforms.OrderedTransform()))


def _half_normal(name: str, scale: float | Array = 1.0) -> Array:
    return sample(name, dist.HalfNormal(scale))


def _predictor(x: Array, intercept_scale: float, beta_scale: float) -> Array:
    return _normal("intercept", intercept_scale) + x @ _normal("beta", beta_scale, x.shape[1])


def _effects(name: str, prior: dist.Distribution, group: Array) -> Array:
    """One draw for each group, repeated for each of the group's rows."""
    return sample(name, prior.expand([int(group.max()) + 1]))[group]


def pancreatitis(treated: Array, age: Array, risk: Array, pancreatitis: Array) -> None:
    logits = _normal("intercept", 5) + _normal("treatment", 2.5) * treated
    logits += _normal("per_decade", 2.5) * (age - 45) / 10
    logits += _normal("per_risk_point", 2.5) * (risk - 2)
    sample("y", dist.Bernoulli(logits=logits), obs=pancreatitis)


def covid_clinics(client: Array, adult: Array, month: Array, tests: Array, positive: Array) -> None:
    prior = dist.Normal(_normal("intercept", 5), _half_normal("spread"))
    fixed = _normal("if_adult", 2.5) * adult + _normal("per_month", 2.5) * month
    sample(
        "y", dist.Binomial(tests, logits=fixed + _effects("clinic", prior, client)), obs=positive
    )


def linear(x: Array, y: Array) -> None:
    sample("y", dist.Normal(_predictor(x, 1, 0.5), sample("noise", dist.LogNormal(0, 0.5))), obs=y)


def logistic(x: Array, y: Array, *, scales: tuple[float, float]) -> None:
    sample("y", dist.Bernoulli(logits=_predictor(x, *scales)), obs=y)


def multilevel(client: Array, x: Array, y: Array) -> None:
    prior = dist.Normal(_normal("intercept", 1), _half_normal("spread"))
    log_rate = _effects("baseline", prior, client) + x @ _normal("beta", 0.5, x.shape[1])
    sample("y", dist.Poisson(jnp.exp(log_rate)), obs=y)


def kidiq(mom_hs: Array, mom_iq: Array, y: Array) -> None:
    x = jnp.stack([jnp.ones(len(y)), mom_hs, mom_iq, mom_hs * mom_iq], axis=1)
    mean = x @ _flat("beta", dist.constraints.real, 4)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def earnings(height: Array, y: Array) -> None:
    intercept, slope = _flat("beta", dist.constraints.real, 2)
    sigma = _flat("sigma", dist.constraints.positive)
    sample("y", dist.Normal(intercept + slope * height, sigma), obs=y)


def sblrc(x: Array, y: Array) -> None:
    sample("y", dist.Normal(x @ _normal("beta", 10, x.shape[1]), _half_normal("sigma", 10)), obs=y)


def eight_schools(client: Array, se: Array, y: Array, *, centred: bool) -> None:
    mu, tau = _normal("mu", 5), sample("tau", dist.HalfCauchy(5.0))
    if centred:
        theta = _effects("theta", dist.Normal(mu, tau), client)
    else:
        theta = mu + tau * _effects("theta_raw", dist.Normal(), client)
    sample("y", dist.Normal(theta, se), obs=y)


def lung_weibull(x: Array, time: Array, died: Array) -> None:
    log_scale = sample("intercept", dist.Normal(5, 5)) + x @ _normal("beta", 1, x.shape[1])
    shape = sample("shape", dist.LogNormal())
    log_cumulative_hazard = shape * (jnp.log(time) - log_scale)
    log_hazard = log_cumulative_hazard + jnp.log(shape / time)
    factor("y", died * log_hazard - jnp.exp(log_cumulative_hazard))


def contraception(client: Array, x: Array, y: Array) -> None:
    prior = dist.Normal(_normal("intercept", 5), _half_normal("tau"))
    logits = _effects("district", prior, client) + x @ _normal("beta", 2.5, x.shape[1])
    sample("y", dist.Bernoulli(logits=logits), obs=y)


def cbpp(client: Array, x: Array, size: Array, y: Array) -> None:
    herd = _half_normal("tau") * _effects("herd_raw", dist.Normal(), client)
    sample("y", dist.Binomial(size, logits=_predictor(x, 5, 2.5) + herd), obs=y)


def sleepstudy(client: Array, days: Array, y: Array) -> None:
    mu = sample("mu", dist.Normal(jnp.array([250.0, 0.0]), jnp.array([100.0, 25.0])))
    tau = _half_normal("tau", jnp.array([50.0, 15.0]))
    root = jnp.diag(tau) @ sample("corr_chol", dist.LKJCholesky(2, 2.0))
    start, slope = _effects("line", dist.MultivariateNormal(mu, scale_tril=root), client).T
    sample("y", dist.Normal(start + slope * days, _half_normal("sigma", 50)), obs=y)


def epil(client: Array, subject: Array, x: Array, y: Array) -> None:
    person = _effects("subject_effect", dist.Normal(0, _half_normal("tau_subject")), subject)
    visit = _normal("visit_effect", _half_normal("tau_visit"), len(y))
    sample("y", dist.Poisson(jnp.exp(_predictor(x, 5, 2.5) + person + visit)), obs=y)


def nmes_negbin(x: Array, y: Array) -> None:
    # Written out, because NumPyro's NegativeBinomial2 makes the chain far slower.
    r = sample("concentration", dist.Gamma(2.0, 0.5))
    logits = _predictor(x, 5, 1) - jnp.log(r)
    ways = gammaln(y + r) - gammaln(r) - gammaln(y + 1)
    factor("y", ways + y * logits - (y + r) * jnp.logaddexp(0, logits))


def wvs_ordinal(x: Array, y: Array) -> None:
    cutpoints = _ordered("cutpoints", [0.0, 0.0], [2.0, 2.0])
    sample("y", dist.OrderedLogistic(x @ _normal("beta", 1, x.shape[1]), cutpoints), obs=y)


def faithful_mixture(client: Array, y: Array) -> None:
    means = _ordered("means", [60.0, 3.0], [20.0, 1.0])
    components = dist.Normal(means, sample("scales", dist.LogNormal(jnp.full(2, 2.0))))
    weights = sample("weights", dist.Dirichlet(jnp.full(2, 2.0)))
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=y)


TWINS: dict[str, Callable[..., None]] = {
    "warm_up": linear,
    "pancreatitis": pancreatitis,
    "covid_clinics": covid_clinics,
    "linear_small": linear,
    "logistic_large": partial(logistic, scales=(1, 0.5)),
    "multilevel_large": multilevel,
    "kidiq": kidiq,
    "earnings": earnings,
    "sblrc": sblrc,
    "eight_schools_centered": partial(eight_schools, centred=True),
    "eight_schools_noncentered": partial(eight_schools, centred=False),
    "indo_rct": partial(logistic, scales=(5, 2.5)),
    "lung_weibull": lung_weibull,
    "contraception": contraception,
    "cbpp": cbpp,
    "sleepstudy": sleepstudy,
    "epil": epil,
    "nmes_negbin": nmes_negbin,
    "wvs_ordinal": wvs_ordinal,
    "faithful_mixture": faithful_mixture,
    "breast_cancer": partial(logistic, scales=(20, 1)),
}

"""PyMC models of the pooled data, for nutpie, with their originals' priors and parametrisation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy import ndarray

ORDERED = pm.distributions.transforms.ordered


def _normal(name: str, scale: Any, *shape: int) -> Any:
    return pm.Normal(name, 0.0, scale, shape=shape)


def _predictor(x: ndarray, intercept_scale: float, beta_scale: float) -> Any:
    return _normal("intercept", intercept_scale) + x @ _normal("beta", beta_scale, x.shape[1])


def _effects(name: str, loc: Any, scale: Any, group: ndarray) -> Any:
    return pm.Normal(name, loc, scale, shape=group.max() + 1)[group]


def linear(x: ndarray, y: ndarray) -> None:
    pm.Normal("y", _predictor(x, 1, 0.5), pm.LogNormal("noise", 0, 0.5), observed=y)


def logistic(x: ndarray, y: ndarray, *, scales: tuple[float, float]) -> None:
    pm.Bernoulli("y", logit_p=_predictor(x, *scales), observed=y)


def multilevel(client: ndarray, x: ndarray, y: ndarray) -> None:
    own = _effects("baseline", _normal("intercept", 1), pm.HalfNormal("spread", 1), client)
    pm.Poisson("y", pt.exp(own + x @ _normal("beta", 0.5, x.shape[1])), observed=y)


def nmes_negbin(x: ndarray, y: ndarray) -> None:
    shape = pm.Gamma("concentration", 2, 0.5)
    pm.NegativeBinomial("y", mu=pt.exp(_predictor(x, 5, 1)), alpha=shape, observed=y)


def contraception(client: ndarray, x: ndarray, y: ndarray) -> None:
    own = _effects("district", _normal("intercept", 5), pm.HalfNormal("tau", 1), client)
    pm.Bernoulli("y", logit_p=own + x @ _normal("beta", 2.5, x.shape[1]), observed=y)


def epil(client: ndarray, subject: ndarray, x: ndarray, y: ndarray) -> None:
    person = _effects("subject_effect", 0, pm.HalfNormal("tau_subject", 1), subject)
    visit = _normal("visit_effect", pm.HalfNormal("tau_visit", 1), len(y))
    pm.Poisson("y", pt.exp(_predictor(x, 5, 2.5) + person + visit), observed=y)


def diamonds(x: ndarray, y: ndarray) -> None:
    mean = pm.StudentT("intercept", 3, mu=8, sigma=10) + x @ _normal("beta", 1, x.shape[1])
    pm.Normal("y", mean, pm.HalfStudentT("sigma", 3, sigma=10), observed=y)


def kilpisjarvi(year: ndarray, y: ndarray) -> None:
    mean = pm.Normal("intercept", 9.3129, 100) + _normal("slope", 1 / 30) * year
    pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)


def flat_regression(x: ndarray, y: ndarray) -> None:
    beta = pm.Flat("beta", shape=x.shape[1] + 1)
    pm.Normal("y", beta[0] + x @ beta[1:], pm.HalfFlat("sigma"), observed=y)


def ar5(lags: ndarray, y: ndarray) -> None:
    pm.Normal("y", _predictor(lags, 10, 10), pm.HalfCauchy("sigma", 2.5), observed=y)


def garch(past: ndarray, age: ndarray, y: ndarray) -> None:
    mu, floor, shock = pm.Flat("mu"), pm.HalfFlat("floor"), pm.Uniform("shock", 0, 1)
    memory = pm.Uniform("memory", 0, 1 - shock)
    pm.Potential("flat", pt.log1p(-shock))
    lag = np.arange(past.shape[1])
    news = (floor + shock * (past - mu) ** 2) * (lag < age[:, None])
    pm.Normal("y", mu, pt.sqrt(news @ memory**lag + 0.25 * memory**age), observed=y)


def gauss_mix2(y: ndarray) -> None:
    means = pm.Normal("means", 0, 2, shape=2, transform=ORDERED, initval=np.array([-1.0, 1]))
    share, scales = pm.Beta("share", 5, 5), pm.HalfNormal("scales", 2, shape=2)
    pm.NormalMixture("y", pt.stack([share, 1 - share]), means, sigma=scales, observed=y)


def gauss_mix3(y: ndarray) -> None:
    free = pm.Normal("first_and_log_gaps", [0, 1, 1], [5, 1, 1])
    means = pm.Deterministic("means", pt.concatenate([free[:1], pt.exp(free[1:])]).cumsum())
    weights, scales = pm.Dirichlet("weights", [2, 2, 2]), pm.LogNormal("scales", 0, 0.5, shape=3)
    pm.NormalMixture("y", weights, means, sigma=scales, observed=y)


def _levels(mu: Any, count: int, centred: bool) -> Any:
    tau = pm.HalfNormal("tau", 1)
    if centred:
        return pm.Normal("level", mu, tau, shape=count)
    return mu + tau * _normal("raw", 1, count)


def radon(county: ndarray, floor: ndarray, y: ndarray, *, centred: bool) -> None:
    mean = _levels(_normal("mu", 10), 85, centred)[county] + _normal("slope", 10) * floor
    pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=y)


def drugs(drug: ndarray, old: ndarray, patients: ndarray, y: ndarray, *, centred: bool) -> None:
    logits = _levels(_normal("mu", 5), 40, centred)[drug] + _normal("slope", 2.5) * old
    pm.Binomial("y", patients, logit_p=logits, observed=y)


def horseshoe(x: ndarray, y: ndarray) -> None:
    scale = pm.HalfCauchy("tau", 0.01) * pm.HalfCauchy("lam", 1, shape=x.shape[1])
    slab = pm.InverseGamma("slab", 4, 16)
    beta = _normal("z", 1, x.shape[1]) * scale * pt.sqrt(slab / (slab + scale**2))
    pm.Normal("y", _normal("intercept", 5) + x @ beta, pm.HalfNormal("sigma", 2), observed=y)


def gp_poisson(site: ndarray, y: ndarray) -> None:
    gaps = np.subtract.outer(*[np.arange(-10.0, 11, 2)] * 2) / pm.Gamma("length", 25, 4)
    covariance = pm.HalfNormal("amplitude", 2) ** 2 * pt.exp(-(gaps**2) / 2) + 1e-10 * np.eye(11)
    curve = pt.linalg.cholesky(covariance, on_error="nan") @ _normal("z", 1, 11)
    pm.Poisson("y", pt.exp(curve[site]), observed=y)


def irt_2pl(client: ndarray, y: ndarray) -> None:
    people, items = y.shape
    a = pm.LogNormal("a", 0, pm.HalfCauchy("sigma_a", 2), shape=items)
    b = pm.Normal("b", _normal("mu_b", 5), pm.HalfCauchy("sigma_b", 2), shape=items)
    pm.Bernoulli("y", logit_p=a * (_normal("ability", 1, people)[:, None] - b), observed=y)


def kidney_frailty(
    client: ndarray, x: ndarray, patient: ndarray, exposure: ndarray, events: ndarray
) -> None:
    walk = pt.concatenate([[0.0], _normal("steps", 1, 9).cumsum()])
    baseline = pm.Normal("start", -4, 2) + pm.HalfNormal("tau", 0.5) * walk
    frailty = pm.HalfNormal("spread", 1) * _effects("frailty", 0, 1, patient)
    log_hazard = (x @ _normal("beta", 2, x.shape[1]) + frailty)[:, None] + baseline
    pm.Potential("y", events * log_hazard - exposure * pt.exp(log_hazard))


def lotka_volterra(year_index: ndarray, y: ndarray) -> None:
    rates = pm.TruncatedNormal("rates", [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], lower=0)
    start = pt.log(pm.LogNormal("start", np.log(10), 1, shape=2))

    def runge_kutta(state: Any, alone: Any, meeting: Any) -> Any:
        slopes = [alone + meeting * pt.exp(state[::-1])]
        for share in (1 / 4, 1 / 4, 1 / 2):
            slopes.append(alone + meeting * pt.exp((state + share * slopes[-1])[::-1]))
        return state + (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3]) / 12

    given = [pt.stack([rates[0], -rates[2]]), pt.stack([-rates[1], rates[3]])]
    later = pytensor.scan(runge_kutta, None, start, given, n_steps=40, return_updates=False)
    path = pt.concatenate([start[None], later])[::2]
    pm.LogNormal("y", path[year_index], pm.LogNormal("sigma", -1, 1, shape=2), observed=y)


def lynx_cycle(year: ndarray, y: ndarray) -> None:
    beta, angle = _normal("beta", 10, 3), 2 * np.pi * year / pm.LogNormal("period", np.log(8), 0.5)
    mean = beta[0] + beta[1] * pt.sin(angle) + beta[2] * pt.cos(angle)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)


def wide_ridge(x: ndarray, y: ndarray) -> None:
    pm.Normal("y", x @ _normal("beta", 0.1, x.shape[1]), 1, observed=y)


TWINS: dict[str, Callable[..., None]] = {
    "warm_up": linear,
    "linear_small": linear,
    "logistic_large": partial(logistic, scales=(1, 0.5)),
    "multilevel_large": multilevel,
    "nmes_negbin": nmes_negbin,
    "contraception": contraception,
    "epil": epil,
    "diamonds": diamonds,
    "kilpisjarvi": kilpisjarvi,
    "mesquite": flat_regression,
    "nes2000": flat_regression,
    "ar5": ar5,
    "garch": garch,
    "gauss_mix2": gauss_mix2,
    "gauss_mix3": gauss_mix3,
    "rare_separation": partial(logistic, scales=(10, 10)),
    "radon_centred": partial(radon, centred=True),
    "radon_noncentred": partial(radon, centred=False),
    "drugs_centred": partial(drugs, centred=True),
    "drugs_noncentred": partial(drugs, centred=False),
    "horseshoe": horseshoe,
    "gp_poisson": gp_poisson,
    "irt_2pl": irt_2pl,
    "kidney_frailty": kidney_frailty,
    "lotka_volterra": lotka_volterra,
    "lynx_cycle": lynx_cycle,
    "wide_ridge": wide_ridge,
}

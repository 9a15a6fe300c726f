"""Rows under `poutine.scale` give the figures of the same data written out in full."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import F64, fit, randn
from pyro import poutine

import pyrofed

COUNTS = torch.tensor([40, 3, 0, 25, 1, 60, 12, 9])
X = torch.linspace(-1, 1, 8, dtype=F64)
FAMILIES = {
    "Bernoulli": (lambda m: dist.Bernoulli(logits=m), [0, 1, 1, 0, 1, 1, 0, 1]),
    "Poisson": (lambda m: dist.Poisson(m.exp()), [0, 3, 9, 1, 0, 2, 4, 1]),
    "Normal": (lambda m: dist.Normal(m, 1.0), randn(8, seed=1).tolist()),
}


def regression(family, x, weight, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)), poutine.scale(scale=weight):
        pyro.sample("y", family(beta[0] + beta[1] * x), obs=y)


def counted_and_full(**columns):
    """Two clients of unequal size, as counted rows and with each row repeated."""
    halves = [slice(0, 3), slice(3, 8)]
    counted = [
        {k: torch.as_tensor(v, dtype=F64)[h] for k, v in {**columns, "weight": COUNTS}.items()}
        for h in halves
    ]
    full = [
        {k: v.repeat_interleave(own["weight"].long()) for k, v in own.items()} for own in counted
    ]
    return counted, [own | {"weight": torch.ones_like(own["weight"])} for own in full]


def assert_same_check(counted, full):
    np.testing.assert_allclose(counted["observed"], full["observed"])
    # A 5% quantile of 4000 draws errs by 1% of the interval; two differ by under 4√2 of that.
    width = (full["95%"] - full["5%"]).to_numpy()[:, None]
    figures = ["replicated", "5%", "95%"]
    assert ((counted[figures] - full[figures]).abs() <= 0.06 * width + 1 / 150).all(axis=None)


@pytest.mark.parametrize("name", FAMILIES)
def test_counted_rows_are_scored_and_checked_as_if_written_out(name):
    family, y = FAMILIES[name]
    counted, full = counted_and_full(x=X, y=y)
    posterior = fit(partial(regression, family), counted)
    # The draws are the same, so only rounding is left.
    assert vars(posterior.loo(counted)) == pytest.approx(vars(posterior.loo(full)))
    score, expected = posterior.score(counted), posterior.score(full)
    for figure in ("log_density", "se", "observations", "accuracy"):
        assert getattr(score, figure) == pytest.approx(getattr(expected, figure))
    assert score.observations == 150
    assert_same_check(posterior.check(counted, draws=4000), posterior.check(full, draws=4000))


def test_calibration_counts_each_copy_of_a_class():
    counted, full = counted_and_full(x=X, y=FAMILIES["Bernoulli"][1])
    posterior = fit(partial(regression, FAMILIES["Bernoulli"][0]), counted)
    np.testing.assert_allclose(*(posterior.score(data).calibration for data in (counted, full)))


def test_counts_in_their_true_proportions_are_calibrated():
    y = torch.arange(15, dtype=F64)
    clients = [{"x": 0 * y, "weight": (1e6 * dist.Poisson(2.0).log_prob(y).exp()).round(), "y": y}]
    score = fit(partial(regression, FAMILIES["Poisson"][0]), clients).score(clients, draws=4000)
    assert score.calibration_error < 4 * 0.5 / 4000**0.5  # four errors of a predictive level


def test_models_of_counted_rows_are_compared_and_stacked_as_if_written_out():
    counted, full = counted_and_full(x=X, y=FAMILIES["Normal"][1])
    families = {"normal": FAMILIES["Normal"][0], "laplace": lambda m: dist.StudentT(2.0, m, 0.4)}
    fits = {name: fit(partial(regression, f), counted) for name, f in families.items()}
    np.testing.assert_allclose(
        pyrofed.compare(fits, counted), pyrofed.compare(fits, full), atol=1e-4
    )
    stack = pyrofed.stack(fits, counted)
    assert stack.score(counted).log_density == pytest.approx(stack.score(full).log_density)


@pytest.mark.parametrize(
    "family",
    [
        lambda m: dist.Bernoulli(logits=m - 8),
        lambda m: dist.Poisson(m.exp()),
        lambda m: dist.NegativeBinomial(2.0, logits=m + 4),
        lambda m: dist.Binomial(10, logits=m),
        lambda m: dist.Normal(m, 2.0),
        lambda m: dist.Gamma(2.0, m.exp()),
    ],
)
def test_replicates_of_millions_of_copies_have_the_exact_mean_and_spread(family):
    def model(weight, y):
        m = pyro.sample("m", dist.Normal(0.0, 1e-9))  # so that only the copies vary
        with pyro.plate("rows", len(y)), poutine.scale(scale=weight):
            pyro.sample("y", family(m), obs=y)

    clients = [{"weight": [3e6, 1e6], "y": [1.0, 1.0]}]
    exact = family(torch.zeros((), dtype=F64))
    error = float(exact.stddev) / 2000
    mean = fit(model, clients).check(clients).loc["mean"]
    # Of 1000 replicates, the mean errs by 0.03 of their sd and the interval's width by 3%.
    assert mean["replicated"] == pytest.approx(float(exact.mean), abs=0.15 * error)
    assert mean["95%"] - mean["5%"] == pytest.approx(3.29 * error, rel=0.12)


def test_a_threshold_of_a_continuous_outcome_is_exact_under_large_weights():
    def model(weight, y):
        m = pyro.sample("m", dist.Normal(0.0, 1e-9))
        with pyro.plate("rows", len(y)), poutine.scale(scale=weight):
            pyro.sample("y", dist.Normal(m, 1.0), obs=y)

    clients = [{"weight": [1e6], "y": [0.0]}]
    share = fit(model, clients).check(clients, {"high": lambda y: y > 0.3}).loc["high"]
    # Half the sd of a share of a million.
    assert share["replicated"] == pytest.approx(0.382089, abs=2.5e-4)


def test_each_copy_has_its_own_class_if_the_class_is_weighted_too():
    def model(weight, y):
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", len(y)), poutine.scale(scale=weight):
            high = pyro.sample("high", dist.Bernoulli(share))
            pyro.sample("y", dist.Poisson(0.5 + 3 * high), obs=y)

    counted, full = counted_and_full(y=FAMILIES["Poisson"][1])
    posterior = fit(model, counted, local=["high"])
    assert vars(posterior.loo(counted)) == pytest.approx(vars(posterior.loo(full)))
    assert_same_check(posterior.check(counted, draws=4000), posterior.check(full, draws=4000))


def test_copies_share_their_clients_effect():
    def model(weight, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        effect = pyro.sample("effect", dist.Normal(mu, 1.0))
        with pyro.plate("rows", len(y)), poutine.scale(scale=weight):
            pyro.sample("y", dist.Normal(effect, 1.0), obs=y)

    counted, full = counted_and_full(y=FAMILIES["Normal"][1])
    posterior = fit(model, counted, local=["effect"])
    # Each client's effect is drawn anew, which moves a total by about 0.1.
    assert posterior.loo(counted).elpd == pytest.approx(posterior.loo(full).elpd, abs=0.4)
    assert_same_check(posterior.check(counted, draws=4000), posterior.check(full, draws=4000))


def test_a_weighted_rows_own_latent_is_integrated_out_of_one_copys_density():
    def model(weight, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1e-6))
        with pyro.plate("rows", len(y)):
            level = pyro.sample("level", dist.Normal(mu, 2.0))
            with poutine.scale(scale=weight):
                pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    weight, y = torch.tensor([5.0, 20.0], dtype=F64), torch.tensor([-1.0, 3.0], dtype=F64)
    posterior, precision = fit(model, [(weight, y)], local=["level"]), weight - 1 + 1 / 4
    alone = dist.Normal(0.0, 5**0.5).log_prob(y)
    assert posterior.score([(weight, y)]).log_density == pytest.approx(float(weight @ alone / 25))
    # The other copies still tell of the row's level. The tolerance is four Monte Carlo errors.
    others = dist.Normal((weight - 1) * y / precision, (1 + 1 / precision).sqrt()).log_prob(y)
    assert posterior.loo([(weight, y)]).elpd == pytest.approx(float(weight @ others), abs=0.1)


def test_outcomes_of_one_row_with_different_weights_are_separate_observations():
    def model(ill, well):
        risk = pyro.sample("risk", dist.Beta(1.0, 1.0))
        with pyro.plate("wards", len(ill)):
            for name, count, value in (("ill", ill, 1.0), ("well", well, 0.0)):
                with poutine.scale(scale=count):
                    pyro.sample(name, dist.Bernoulli(risk), obs=torch.full_like(count, value))

    clients = [{"ill": [10.0, 5.0], "well": [40.0, 5.0]}, {"ill": [15.0], "well": [25.0]}]
    loo = fit(model, clients).loo(clients)
    assert loo.observations == 100
    exact = 30 * np.log(30 / 101) + 70 * np.log(70 / 101)
    assert loo.elpd == pytest.approx(exact, abs=0.15)  # four Monte Carlo errors


def test_a_constant_scale_below_one_leaves_out_whole_rows():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)), poutine.scale(scale=0.25):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    y = randn(30, seed=0)
    posterior, precision = fit(model, [(y,)]), 1 + 29 / 4
    exact = dist.Normal((y.sum() - y) / 4 / precision, (1 + 1 / precision) ** 0.5).log_prob(y)
    loo = posterior.loo([(y,)])
    assert loo.observations == 7.5
    assert loo.elpd == pytest.approx(float(exact.sum()) / 4, abs=0.05)  # four Monte Carlo errors
    assert posterior.check([(y,)]).loc["mean", "observed"] == pytest.approx(float(y.mean()))


def test_a_weighted_censored_row_counts_as_often_as_its_weight():
    def model(weight, time, died):
        rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
        with pyro.plate("rows", len(time)), poutine.scale(scale=weight):
            with poutine.mask(mask=died == 1):
                pyro.sample("time", dist.Exponential(rate), obs=time)
            pyro.factor("alive", -rate * time * (1 - died))

    counted, full = counted_and_full(time=X + 1.5, died=FAMILIES["Bernoulli"][1])
    posterior = fit(model, counted)
    assert vars(posterior.loo(counted)) == pytest.approx(vars(posterior.loo(full)))
    assert posterior.score(counted).se == pytest.approx(posterior.score(full).se)

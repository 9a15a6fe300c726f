"""Leave-one-out scores, stacking, held-out scores, predictive checks and pooled descriptions."""

from functools import partial

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.optimize
import torch
from problems import (
    F64,
    NESTED_LOCAL,
    Conjugate,
    fit,
    linear,
    logistic,
    logistic_data,
    nested,
    nested_problem,
    rand,
    randn,
    regression,
    split,
)
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, log_loss

import pyrofed

DATA, EXACT = regression(rows=120)
CLIENTS = split(DATA, (1, 19, 100))


@pytest.fixture(scope="module")
def posterior():
    return fit(linear, CLIENTS)


def arviz_loo(posterior, log_likelihood):
    data = posterior.to_arviz(len(log_likelihood))
    pointwise = (
        data.posterior.to_dataset() if hasattr(data.posterior, "to_dataset") else data.posterior
    )
    pointwise = pointwise.assign(y=(("chain", "draw", "row"), log_likelihood[None].numpy()))[["y"]]
    data["log_likelihood"] = pointwise
    found = arviz.loo(data, pointwise=True, reff=1.0)
    if isinstance(found, pd.Series):
        return found.elpd_loo, found.se, found.p_loo, found.loo_i.values
    return found.elpd, found.se, found.p, found.elpd_i.values


def test_loo_matches_arviz_on_the_pooled_pointwise_values(posterior):
    values = dist.Normal(posterior.sample(2000)["beta"] @ DATA["x"].T, 1.0).log_prob(DATA["y"])
    found = posterior.loo(CLIENTS, draws=2000)
    elpd, _, p_loo, by_row = arviz_loo(posterior, values)
    # The same draws and the same algorithm. ArviZ's versions differ in the sd's divisor.
    expected = elpd, by_row.std() * 120**0.5, p_loo
    assert (found.elpd, found.se, found.p_loo) == pytest.approx(expected, abs=1e-3)
    assert found.observations == 120
    assert found.elpd == pytest.approx(EXACT.elpd_loo, abs=0.2)  # four Monte Carlo errors


@pytest.mark.filterwarnings("ignore::pyrofed.ApproximationWarning")
@pytest.mark.parametrize("visits", [1, 4])
def test_loo_with_latents_of_single_rows_matches_exact_leave_one_out(visits):
    clients, exact = nested_problem((6, 5, 7), visits)
    found = fit(nested, clients, local=NESTED_LOCAL).loo(clients, draws=4000)
    assert found.observations == 18 * visits
    # Importance sampling errs by about 0.015 for each row.
    assert found.elpd == pytest.approx(exact.elpd_loo, abs=4 * 0.015 * found.observations**0.5)


def censored(time, died):
    rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
    with pyro.plate("rows", len(time)):
        with pyro.poutine.mask(mask=died):
            pyro.sample("time", dist.Exponential(rate), obs=time)
        with pyro.poutine.mask(mask=~died):
            pyro.factor("alive", -rate * time)


def test_a_censored_row_is_one_observation():
    time, died = 2 * rand(60, seed=0), rand(60, seed=1) < 0.6
    clients = split({"time": time, "died": died}, (25, 35))
    posterior = fit(censored, clients)

    def log_predictive(shape, rate):
        return float((died * (shape / (rate + time)).log() - shape * (time / rate).log1p()).sum())

    shape, rate = 2.0 + died.sum(), 2 + time.sum()
    assert posterior.loo(clients).elpd == pytest.approx(
        log_predictive(shape - 1.0 * died, rate - time), abs=0.15
    )
    assert 60 * posterior.score(clients).log_density == pytest.approx(
        log_predictive(shape, rate), abs=0.15
    )
    with pytest.raises(pyrofed.ModelError, match="censored"):
        posterior.check(clients)


def one_column(column, x, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(beta * x[:, column], 2.0), obs=y)


def test_comparison_and_stacking_match_pooled_optimisation():
    fits = {f"x{j}": fit(partial(one_column, j), CLIENTS) for j in range(3)}
    table = pyrofed.compare(fits, CLIENTS)
    scores = np.stack(
        [
            arviz_loo(
                p,
                dist.Normal(p.sample(2000)["beta"][:, None] * DATA["x"][:, j], 2.0).log_prob(
                    DATA["y"]
                ),
            )[3]
            for j, p in enumerate(fits.values())
        ],
        1,
    )
    gaps = scores - scores[:, [scores.sum(0).argmax()]]
    best = scipy.optimize.minimize(
        lambda w: -np.log(np.exp(scores) @ w).sum(),
        np.ones(3) / 3,
        bounds=[(0, 1)] * 3,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    assert table["elpd"].is_monotonic_decreasing
    expected = np.stack([gaps.sum(0), gaps.std(0) * 120**0.5, best.x], 1)
    # Resampled draws tie, and ties may be smoothed in another order.
    np.testing.assert_allclose(
        table.loc[list(fits), ["elpd_diff", "se_diff", "weight"]], expected, atol=5e-3
    )


def test_a_stack_predicts_the_weighted_mixture():
    fits = {f"x{j}": fit(partial(one_column, j), CLIENTS) for j in (0, 2)}
    stack, x, y = pyrofed.Stack(fits, {"x0": 1, "x2": 3}), DATA["x"][:4], DATA["y"][:4]
    a, b = (posterior.ensemble({"x": x})["y"] for posterior in fits.values())
    mixed = stack.ensemble({"x": x})["y"]
    torch.testing.assert_close(
        mixed.log_prob(y).exp(), (a.log_prob(y).exp() + 3 * b.log_prob(y).exp()) / 4
    )
    torch.manual_seed(0)
    for draws in (stack.predict({"x": x}, 4000)["y"], mixed.sample((4000,))):
        assert ((draws.mean(0) - mixed.mean) / mixed.stddev).abs().max() < 4 / 4000**0.5
        assert (draws.var(0) / mixed.variance - 1).abs().max() < 4 * (2 / 4000) ** 0.5
    assert sum(pyrofed.stack(fits, CLIENTS).weights.values()) == pytest.approx(1)


def test_held_out_scores_match_scikit_learn():
    posterior, test = fit(logistic, [logistic_data(100)]), logistic_data(500, seed=5)
    found = posterior.score(split(test, (100, 400)))
    chance = (posterior.sample(1000)["beta"] @ test["x"].T).sigmoid().mean(0)
    assert found.log_density == pytest.approx(-log_loss(test["y"], chance))
    assert found.accuracy == pytest.approx(accuracy_score(test["y"], chance > 0.5))
    expected = np.stack(calibration_curve(test["y"], chance, n_bins=10, strategy="uniform"), 1)
    np.testing.assert_allclose(found.calibration[["observed", "predicted"]], expected)


def test_calibration_of_a_continuous_outcome_shows_overconfidence(posterior):
    test, _ = regression(rows=2000, seed=4)
    noisy = {**test, "y": test["y"] + 2 * randn(2000, seed=9)}
    # Intervals that are √5 too narrow put 28% of outcomes below the 10% quantile.
    assert posterior.score([noisy]).calibration["observed"][0] == pytest.approx(0.28, abs=0.04)
    assert posterior.score([test]).calibration_error < 0.04


def test_scoring_needs_the_outcome(posterior):
    with pytest.raises(pyrofed.DataError, match=r"client 'a'.*'y'"):
        posterior.score({"a": {"x": DATA["x"]}})


def test_a_predictive_check_finds_the_excess_zeros_that_a_poisson_misses():
    def model(y):
        rate = pyro.sample("rate", dist.Gamma(1.0, 0.1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    y = torch.tensor([0.0, 6, 0, 5, 7, 0] * 10, dtype=F64)
    clients = split({"y": y}, (13, 47))
    table = fit(model, clients).check(clients, {"above six": lambda y: y > 6})
    np.testing.assert_allclose(table["observed"], [3, y.std(correction=0), 0.5, 1 / 6])
    assert 0.3 < table.loc["mean", "p_value"] < 0.7
    assert table.loc[["zeros", "sd"], "p_value"].max() < 0.01


def test_influence_matches_refitting_without_the_client(posterior):
    table = posterior.influence(CLIENTS)
    without = Conjugate(DATA["x"][:20], DATA["y"][:20])
    assert table.loc["c2", "shift"] == pytest.approx(
        ((EXACT.mean - without.mean) / EXACT.sd).abs().max()
    )
    share = (EXACT.covariance @ (EXACT.precision - without.precision)).trace() / 3
    assert table.loc["c2", "information"] == pytest.approx(share)
    assert list(table["rows"]) == [1, 19, 100]


def test_describe_matches_pandas_on_the_pooled_table():
    table = pd.DataFrame(
        {
            "time": 1.7e9 + randn(50, seed=0),
            "age": pd.array(range(50), dtype="Int64"),
            "ward": "a",
            "flag": [True, False] * 25,
        }
    )
    table.loc[[1, 30], ["age", "ward"]] = None
    parts = {"a": table[:1], "b": table[1:20], "c": table[20:].drop(columns="flag")}
    found, pooled = pyrofed.describe(parts), pd.concat(parts.values())
    assert found["missing"].to_dict() == pooled.isna().sum().to_dict()
    assert found["count"].to_dict() == pooled.count().to_dict()
    numbers = pooled.drop(columns="ward").astype(float)
    np.testing.assert_allclose(
        found.drop("ward")[["mean", "sd"]], numbers.agg(["mean", "std"]).T, rtol=1e-6
    )
    assert found.loc["ward", ["mean", "sd"]].isna().all()


def test_describe_splits_a_matrix_into_columns():
    found = pyrofed.describe(CLIENTS)
    assert list(found.index) == ["x[0]", "x[1]", "x[2]", "y"]
    np.testing.assert_allclose(found["sd"][:3], DATA["x"].std(0))
    alone = pyrofed.describe([DATA["x"][:5], DATA["x"][5:]])
    np.testing.assert_allclose(alone["sd"], found["sd"][:3])


def test_loo_of_a_tempered_posterior_matches_refitting():
    data = {key: value[:20] for key, value in DATA.items()}
    tempered = fit(linear, [data], method=pyrofed.BayesADMM(temperature=4.0))
    expected = 0.0
    for row, (x, y) in enumerate(zip(data["x"], data["y"], strict=True)):
        rest = Conjugate(*(value[torch.arange(20) != row] / 2 for value in data.values()))
        expected += float(
            dist.Normal(x @ rest.mean, (1 + x @ rest.covariance @ x).sqrt()).log_prob(y)
        )
    assert tempered.loo([data]).elpd == pytest.approx(expected, abs=0.3)  # four Monte Carlo errors


def test_a_row_of_weight_zero_is_no_observation():
    def model(weight, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)), pyro.poutine.scale(scale=weight):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    y = torch.cat([randn(30, seed=0), torch.tensor([99.0])])
    clients = [((y < 99).double(), y)]
    posterior = fit(model, clients)
    assert posterior.loo(clients).observations == posterior.score(clients).observations == 30
    assert posterior.check(clients).loc["mean", "observed"] == pytest.approx(float(y[:30].mean()))


def test_a_stack_scores_its_mixture():
    fits = {f"x{j}": fit(partial(one_column, j), CLIENTS) for j in (0, 2)}
    stack = pyrofed.Stack(fits, {"x0": 1, "x2": 3})
    expected = stack.ensemble(DATA)["y"].log_prob(DATA["y"]).mean()
    assert stack.score(CLIENTS).log_density == pytest.approx(float(expected))


def test_describe_takes_columns_that_are_empty_or_partly_missing():
    a = pd.DataFrame({"dose": [pd.NA, pd.NA], "smokes": [True, None], "seen": [pd.NaT, pd.NaT]})
    b = pd.DataFrame(
        {"dose": [1.0, 3.0], "smokes": [False, False], "seen": pd.to_datetime(["2020-01-01"] * 2)}
    )
    found = pyrofed.describe([a, b])
    assert list(found["missing"]) == [2, 1, 2]
    np.testing.assert_allclose(found["mean"], [2, 1 / 3, np.nan])


def test_a_warning_points_at_the_users_line_however_deep_it_arises():
    clients = [{"x": DATA["x"][:6], "y": DATA["y"][:6] + 30 * torch.eye(6)[0]}]
    fits = {f"x{j}": fit(partial(one_column, j), clients) for j in (0, 2)}
    with pytest.warns(pyrofed.ApproximationWarning, match="Pareto") as caught:
        pyrofed.stack(fits, clients)
    assert [warning.filename for warning in caught] == [__file__]

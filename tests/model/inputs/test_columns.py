"""A DataFrame's columns keep their meaning between clients, at prediction and in summaries."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import coefficient, fit, observe, refusal
from pyro import poutine

import pyrofed
from pyrofed import Client, DataError

NAMES = ["age", "dose", "weight"]
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(90, 3)), columns=NAMES)
Y = X @ [2.0, -1.0, 0.5] + RNG.normal(size=90)
#: The posterior mean under a Normal(0, 2) prior and unit noise.
EXACT = np.linalg.solve(X.T @ X + np.eye(3) / 4, X.T @ Y)
ORDERS = (NAMES, NAMES[::-1], ["dose", "weight", "age"])


def linear(x, y=None):
    w = coefficient("w", 3)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)


def thirds(form):
    return [form(X[30 * k : 30 * k + 30][o], Y[30 * k : 30 * k + 30]) for k, o in enumerate(ORDERS)]


def in_a_list(xs, y):
    linear(xs[0], y)


def by_keyword(y, **columns):
    linear(torch.stack(list(columns.values()), -1), y)


def in_a_dict(data, y):
    linear(torch.stack(list(data.values()), -1), y)


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (linear, lambda x, y: {"x": x, "y": y}),
        (linear, lambda x, y: (x, y)),
        (linear, lambda x, y: lambda: (x, y)),
        (linear, lambda x, y: Client((x, y), poutine.scale(linear, scale=1.0))),
        (in_a_list, lambda x, y: {"xs": [x], "y": y}),
        (by_keyword, lambda x, y: {**x, "y": y}),
        (in_a_dict, lambda x, y: {"data": dict(x), "y": y}),
    ],
)
def test_clients_columns_are_lined_up_by_name(model, form):
    # The posterior is Gaussian, so its mean is exact but for rounding.
    np.testing.assert_allclose(fit(model, thirds(form)).gaussian.loc, EXACT, atol=1e-8)


@pytest.mark.parametrize(
    ("other", "phrases"),
    [
        (X.rename(columns={"dose": "height"}), ["has 'height'", "lacks 'dose'"]),
        (X[["age", "dose"]], ["lacks 'weight'"]),
        (X.set_axis([0, 1, 3], axis=1), ["has '0', '1', '3'"]),
    ],
)
def test_other_columns_are_refused_by_name(other, phrases):
    refusal(linear, {"oslo": (X, Y), "lyon": (other, Y)}, "'x'", "'oslo'", "'lyon'", *phrases)


def test_a_matrix_without_names_is_taken_by_position():
    clients = [
        (X[:30].to_numpy(), Y[:30]),
        (X[30:60], Y[30:60]),
        (pd.DataFrame(X[60:].values), Y[60:]),
    ]
    np.testing.assert_allclose(
        fit(linear, clients).summary()["mean"]["w[dose]"], EXACT[1], atol=1e-8
    )


def test_a_prediction_lines_its_columns_up_also_after_loading(tmp_path):
    fit(linear, [(X, Y)]).save(tmp_path / "fit")
    posterior = pyrofed.load(tmp_path / "fit", linear)
    means = [posterior.ensemble({"x": X[order][:4]})["y"].mean for order in ORDERS]
    assert means[0].equal(means[1]) and means[0].equal(means[2])
    # The mean of 1,000 draws of a prediction whose sd is under 0.3.
    np.testing.assert_allclose(means[0], X[:4] @ EXACT, atol=0.04)
    assert posterior.score([(X[ORDERS[1]], Y)]).log_density == posterior.score([(X, Y)]).log_density
    with pytest.raises(DataError, match="the prediction has 'stage'"):
        posterior.predict({"x": X.assign(stage=1.0)})


def with_an_intercept(x, y):
    w, spare = coefficient("w", 4), coefficient("spare", 3)
    observe(dist.Normal(w[0] + (x - 1) / 2 @ w[1:], spare.exp().sum()), y)


def with_local_scales(x, y):
    scales = pyro.sample("scales", dist.LogNormal(0.0, 0.3).expand([3]).to_event(1))
    observe(dist.Poisson((x @ (coefficient("z", 3) * scales) / 10).exp()), y.abs().floor())


def with_classes(x, y):
    observe(dist.Categorical(logits=x @ coefficient("w", 2, 3).T), (y > 0).long())


def backwards(x, y):
    observe(dist.Normal(x.flip(-1) @ coefficient("w", 3), 1.0), y)


def with_a_product(x, y):
    w = coefficient("w", 3)
    observe(dist.Normal(w[0] * x[:, 0] + w[1] * x[:, 1] + w[2] * x[:, 0] * x[:, 2], 1.0), y)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (linear, "w[age] w[dose] w[weight]"),
        (with_an_intercept, "w[0] w[age] w[dose] w[weight] spare[0] spare[1] spare[2]"),
        (with_local_scales, "scales[age] scales[dose] scales[weight] z[age] z[dose] z[weight]"),
        (with_classes, "w[0,age] w[0,dose] w[0,weight] w[1,age] w[1,dose] w[1,weight]"),
        (backwards, "w[weight] w[dose] w[age]"),
        (with_a_product, "w[age] w[dose] w[2]"),
    ],
)
def test_a_coefficient_is_named_after_the_column_that_it_multiplies(model, labels):
    result = fit(model, [(X, Y)], method=pyrofed.BayesADMM(correct=False))
    assert list(result.summary().index) == list(result.at_mean().summary().index) == labels.split()


def test_two_matrices_of_one_width_name_their_own_coefficients():
    def model(x, z, y):
        spread = (z @ coefficient("v", 3) / 10).exp()
        observe(dist.Normal(x @ coefficient("w", 3), spread), y)

    index = fit(model, [(X, X.add_prefix("log_"), Y)]).summary().index
    assert list(index) == [f"v[log_{n}]" for n in NAMES] + [f"w[{n}]" for n in NAMES]


def test_plain_arrays_keep_their_numbers():
    assert list(fit(linear, [(X.to_numpy(), Y)]).summary().index) == ["w[0]", "w[1]", "w[2]"]


def test_deterministic_and_local_sites_carry_the_names_into_arviz():
    def model(x, y):
        w = coefficient("w", 3)
        pyro.deterministic("doubled", 2 * w)
        pyro.deterministic("sums", w + w.roll(1))
        own = pyro.sample("own", dist.Normal(w, 0.3).to_event(1))
        observe(dist.Normal(x @ own, 1.0), y)

    clients = dict(zip("abc", thirds(lambda x, y: (x, y)), strict=True))
    posterior = fit(model, clients, local=["own"])
    assert {"w[dose]", "doubled[dose]", "sums[1]"} <= set(posterior.summary().index)
    draws = posterior.to_arviz(200, clients=clients).posterior
    assert (draws["doubled"].sel(doubled_dim_0="dose") == 2 * draws["w"].sel(w_dim_0="dose")).all()
    # Thirty rows put a slope within about 0.2 of the true one.
    assert float(draws["own"].sel(client="c", own_dim_1="age").mean()) == pytest.approx(2, abs=0.6)


def test_rows_whose_labels_are_in_different_orders_are_refused():
    refusal(linear, [(X[30:].sort_values("age"), Y[30:])], "'x' and 'y'", "different orders")


def test_default_row_numbers_say_nothing_about_the_order():
    order = X["age"].argsort()
    summary = fit(linear, [(X.loc[order].reset_index(drop=True), Y.loc[order])]).summary()
    # The posterior is Gaussian, so only the stopping rule's 0.05 sds remain.
    assert (abs(summary["mean"] - EXACT) < 0.05 * summary["sd"]).all()

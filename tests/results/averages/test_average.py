"""`average` is the mean over the pooled rows of what the model expects, draw by draw."""

from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import stored_model
import torch
from problems import fit
from scipy.special import expit

import pyrofed
from pyrofed import SettingsError

#: The same sums in another order.
assert_close = partial(np.testing.assert_allclose, rtol=1e-10)
FEW = {"draws": 50, "seed": 3}

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"arm": rng.integers(2, size=90), "age": rng.integers(40, 80, 90)})
ROWS["died"] = rng.binomial(1, expit(0.05 * (ROWS["age"] - 60) - ROWS["arm"])).astype(float)
ROWS["weight"] = rng.integers(0, 4, 90).astype(float)
CLIENTS = [ROWS[:20], ROWS[20:55], ROWS[55:]]


def quick(model, clients, **options):
    return fit(model, clients, method=pyrofed.BayesADMM(correct=False), **options)


def coefficients(count):
    return pyro.sample("b", dist.Normal(0.0, 2.0).expand([count]).to_event(1))


def trial(arm, age, weight, died=None):
    b = coefficients(4)
    years = (age - 60) / 10
    with pyro.plate("rows", len(arm)), pyro.poutine.scale(scale=weight.clamp(min=1)):
        logits = b[0] + b[1] * arm + (b[2] + b[3] * arm) * years
        pyro.sample("died", dist.Bernoulli(logits=logits).mask(weight > 0), obs=died)


@pytest.fixture(scope="module")
def posterior():
    return quick(trial, CLIENTS)


def pooled_risk(posterior, **at):
    b = posterior.sample(FEW["draws"], seed=FEW["seed"])["b"].numpy()
    rows = ROWS.assign(**at)
    years = (rows["age"] - 60) / 10
    design = np.stack([np.ones(90), rows["arm"], years, rows["arm"] * years])
    return np.average(expit(b @ design), 1, ROWS["weight"])


@pytest.mark.parametrize("at", [{}, {"arm": 0}, {"arm": 1, "age": 62.5}])
def test_it_is_the_weighted_mean_of_the_rows_in_the_fit(posterior, at):
    assert_close(posterior.average(CLIENTS, at, **FEW)["died"], pooled_risk(posterior, **at))


def test_each_list_of_values_gives_an_axis(posterior):
    curves = posterior.average(CLIENTS, {"age": range(40, 70, 10), "arm": [0, 1]}, **FEW)["died"]
    assert curves.shape == (50, 3, 2)
    assert_close(curves[:, 2, 0], pooled_risk(posterior, age=60, arm=0))


@pytest.mark.parametrize(
    ("at", "problem"),
    [
        ({"amr": 1}, "'amr', but the model's columns are"),
        ({"arm": "treated"}, "finite number"),
        ({"age": []}, "finite number"),
        ({"age": [[1, 2]]}, "finite number"),
        ({"died": 1}, "is the outcome"),
        (["arm"], "must be a mapping"),
    ],
)
def test_a_wrong_at_is_refused(posterior, at, problem):
    with pytest.raises(SettingsError, match=problem):
        posterior.average(CLIENTS, at, **FEW)


def test_a_column_of_a_matrix_is_set_by_name_and_classes_get_their_probabilities():
    def grades(x, grade=None):
        b = coefficients(2)
        with pyro.plate("rows", len(x)):
            fn = dist.OrderedLogistic(x @ b / 50, torch.tensor([0.0, 1.0]))
            pyro.sample("grade", fn, obs=grade)

    clients = [{"x": rows[["arm", "age"]] * 1.0, "grade": rows["age"] % 3} for rows in CLIENTS]
    posterior = quick(grades, clients)
    b = posterior.sample(50, seed=3)["b"].numpy()
    eta = (b[:, :1] + b[:, 1:] * ROWS["age"].to_numpy()) / 50
    below = [expit(cut - eta).mean(1) for cut in (-np.inf, 0, 1, np.inf)]
    assert_close(posterior.average(clients, {"arm": 1}, **FEW)["grade"], np.diff(below, axis=0).T)


def test_censored_rows_are_averaged_over_too():
    def survival(arm, age, died):
        b = coefficients(2)
        rate = (b[0] + b[1] * arm).exp()
        with pyro.plate("rows", len(arm)):
            pyro.sample("time", dist.Exponential(rate).mask(died == 1), obs=age / 60)
            pyro.factor("censored", torch.where(died == 1, 0.0, -rate * age / 60))

    posterior = quick(survival, CLIENTS)
    b = posterior.sample(50, seed=3)["b"].numpy()
    expected = np.exp(-b[:, :1] - b[:, 1:] * ROWS["arm"].to_numpy()).mean(1)
    assert_close(posterior.average(CLIENTS, **FEW)["time"], expected)


@pytest.fixture(scope="module")
def multilevel():
    return fit(stored_model.model, stored_model.clients(), **stored_model.OPTIONS)


def effects_given_shared(posterior, draws):
    """Each client's effect is normal given the shared sites: (clients, draws), and its variance."""
    shared = posterior.sample(draws)
    variance = 1 / (8 + shared["tau"] ** -2)
    residuals = [
        (own["y"] - shared["slope"][:, None] * own["x"]).sum(1)
        for own in stored_model.clients().values()
    ]
    return torch.stack(residuals) * variance, variance


def test_local_sites_are_drawn_given_the_real_rows_and_alike_in_two_calls(multilevel):
    clients = stored_model.clients()
    at_zero, at_one = (multilevel.average(clients, {"x": x}, 500)["y"] for x in (0, 1))
    assert_close(at_one - at_zero, multilevel.sample(500)["slope"])
    means, variance = effects_given_shared(multilevel, 500)
    z = (at_zero - means.mean(0)) / (variance / 4).sqrt()
    # Four standard errors each.
    assert abs(z.mean()) < 4 / 500**0.5 and abs(z.std() - 1) < 4 / 1000**0.5


def test_site_effects_are_each_clients_posterior(multilevel):
    table = multilevel.site_effects(stored_model.clients(), "effect", prob=0.95, exp=True)
    assert list(table) == ["mean", "sd", "2.5%", "25%", "50%", "75%", "97.5%"]
    means, variance = effects_given_shared(multilevel, 2000)
    expected = (means + variance / 2).exp().mean(1).numpy()
    assert (abs(table["mean"] - expected) < 4 * table["sd"] / 2000**0.5).all()
    with pytest.raises(SettingsError, match="no local site 'tau'"):
        multilevel.site_effects(stored_model.clients(), "tau", draws=10)

"""Models and data that Pyro would score wrongly end in an error with site, client and cause."""

import inspect
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from model_tools import coefficient, observe, refusal, regression, split, table
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

from pyrofed import Client

REFUSED = {}


def refused(*phrases):
    def register(model):
        REFUSED[model.__name__] = model, phrases
        return model

    return register


def around(mean, y):
    observe(dist.Normal(mean, 1.0), y)


@refused("'w'", "depends on the client's data", "`constants`")
def prior_from_data(y):
    around(pyro.sample("w", dist.Normal(y.mean(), 1.0)), y)


@refused("'w'", "depends on the client's data")
def support_from_data(positive):
    around(pyro.sample("w", dist.Uniform(0.0, positive.max())), positive)


@refused("'w'", "depends on the client's data")
def prior_from_the_number_of_rows(y):
    around(pyro.sample("w", dist.Normal(0.0, len(y) ** 0.5)), y)


@refused("'w'", "`constants`")
def size_from_data_that_is_equal_everywhere(y, group):
    levels, index = group.unique(return_inverse=True)
    around(coefficient("w", len(levels))[index], y)


@refused("'w'", "another shape", "`constants`")
def size_from_data(y, count):
    levels, index = count.unique(return_inverse=True)
    around(coefficient("w", len(levels))[index], y)


@refused("'y'", "couples the rows")
def standardising(x, y):
    around(coefficient() * (x - x.mean()) / x.std(), y)


@refused("'y'", "couples the rows")
def scaling_by_the_largest(x, y):
    around(coefficient() * x / x.abs().max(), y)


@refused("'y'", "couples the rows")
def averaging_the_likelihood(y):
    w = coefficient()
    with poutine.scale(scale=1 / len(y)):
        around(w, y)


@refused("'y'", "couples the rows")
def total_inside_the_plate(y):
    w = coefficient()
    with pyro.plate("rows", len(y)):
        pyro.factor("y", -(y - w).square().sum())


@refused("'y'", "do not line up")
def column_of_means(x, y):
    around(coefficient() * x[:, None], y)


@refused("'y'", "do not line up")
def column_of_outcomes(x, y):
    around(coefficient() * x, y[:, None])


@refused("'y'", "do not line up")
def two_columns_in_a_plate(x, y):
    around(coefficient() * x[:, None], y[:, None])


@refused("'y'", "do not line up")
def column_without_a_plate(x, y):
    pyro.sample("y", dist.Normal(coefficient() * x[:, None], 1.0), obs=y)


@refused("'y'", "a scale of shape", "do not line up")
def column_of_weights(y, positive):
    w = coefficient()
    with poutine.scale(scale=positive[:, None]):
        around(w, y)


@refused("'y'", "a mask of shape", "do not line up")
def column_as_a_mask(y, keep):
    w = coefficient()
    with poutine.mask(mask=keep[:, None]):
        around(w, y)


@refused("'y'", "negative")
def negative_weights(x, y):
    w = coefficient()
    with poutine.scale(scale=x):
        around(w, y)


@refused("'y'", "invalid `probs`")
def probability_above_one(binary):
    observe(dist.Bernoulli(1.4 + coefficient() / 100), binary)


@refused("'u'", "invalid `low`")
def bounds_in_the_wrong_order(x, y):
    observe(dist.Normal(coefficient(), 1.0), y)
    pyro.sample("u", dist.Uniform(x.max(), x.min()))


@refused("'y'", "A latent site sets that support")
def support_that_excludes_the_data(positive):
    observe(dist.Uniform(0.0, pyro.sample("top", dist.Uniform(0.0, 1.0))), positive)


@refused("'w'", "loses the gradient")
def copying_a_latent(x, y):
    w = coefficient("w", 2)
    around(torch.tensor([w[0], w[1]]).sum() * x, y)


@refused("'w'", "loses the gradient")
def rewrapping_a_latent(x, y):
    around(torch.tensor(coefficient()) * x, y)


@refused("'w'", "loses the gradient")
def item_of_a_latent(x, y):
    around(coefficient("a") + coefficient().item() * x, y)


@refused("'w'", "loses the gradient")
def numpy_on_a_latent(x, y):
    around(torch.from_numpy(np.sin(coefficient("w", 1).numpy())) * x, y)


@refused("'spread'", "loses the gradient")
def gradient_lost_in_the_prior(y):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    around(pyro.sample("w", dist.Normal(0.0, float(spread))), y)


@refused("'w'", "no posterior", "pyro.sample('w'")
def parameter(y):
    around(coefficient("a") + pyro.param("w", torch.zeros(())), y)


@refused("'net$$$weight'", "no posterior")
def registered_module(matrix, y):
    around(coefficient() + pyro.module("net", nn.Linear(2, 1))(matrix).squeeze(-1), y)


@refused("'w_centered'", "LocScaleReparam(centered=0.0)")
def learnt_centring(y):
    with poutine.reparam(config={"w": LocScaleReparam()}):
        around(coefficient(), y)


class Slope(PyroModule):
    def __init__(self, w):
        super().__init__()
        self.w = w

    def forward(self, x, y):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(self.w * x, 1.0), obs=y)


@refused("'w'", "no posterior")
def pyro_param(x, y):
    Slope(PyroParam(torch.zeros(())))(x, y)


@refused("'w'", "a value for each row", "inside a plate")
def pyro_sample_inside_a_plate(x, y):
    Slope(PyroSample(dist.Normal(0.0, 1.0)))(x, y)


@refused("no shared latent", "`module(x)`")
def calling_forward(x, y):
    Slope(PyroSample(dist.Normal(0.0, 1.0))).forward(x, y)


@refused("'y'", "changes between two runs")
def pyro_sample_outside_a_call(x, y):
    around(coefficient("a") + Slope(PyroSample(dist.Normal(0.0, 1.0))).w * x, y)


@refused("'y'", "changes between two runs")
def numpy_minibatches(x, y):
    index = np.random.permutation(len(x))[:2]
    around(coefficient() * x[index], y[index])


@refused("'y'", "changes between two runs")
def functional_dropout(x, y):
    around(coefficient() * F.dropout(x), y)


@refused("Dropout", ".eval()")
def dropout(x, y):
    around(coefficient() * nn.Dropout()(x), y)


@refused("BatchNorm1d", "LayerNorm")
def batch_norm(matrix, y):
    around(nn.BatchNorm1d(2)(matrix) @ coefficient("w", 2), y)


@refused("BatchNorm1d", "couples the rows")
def batch_norm_without_running_statistics(matrix, y):
    around(nn.BatchNorm1d(2, track_running_stats=False).eval()(matrix) @ coefficient("w", 2), y)


@refused("'x'", "in place")
def writing_to_data(x, y):
    x *= 2
    around(coefficient() * x, y)


@refused("'u'", "a value for each row", "local=['u']")
def row_effect_left_shared(y):
    w = coefficient()
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("u", dist.Normal(w, 1.0)), 1.0), obs=y)


@refused("'u_", "a value for each row")
def row_effect_in_a_loop_left_shared(y):
    for i in range(len(y)):
        pyro.sample(f"y_{i}", dist.Normal(coefficient(f"u_{i}"), 1.0), obs=y[i])


@refused("'extra'", "exists for some values")
def site_that_comes_and_goes(y):
    w = coefficient()
    if w.abs() > 0.5:
        w = w + coefficient("extra")
    around(w, y + 3)


@refused("'w'", "two sites named")
def repeated_name(y):
    around(coefficient() + coefficient(), y)


@refused("'direction'", "no support that a smooth map")
def latent_on_a_sphere(matrix, y):
    around(matrix @ pyro.sample("direction", dist.ProjectedNormal(torch.ones(2))), y)


@refused("'r'", "LKJCholesky")
def lkj_in_a_plate(y):
    with pyro.plate("groups", 2):
        around(pyro.sample("r", dist.LKJ(2, 1.0))[0, 0, 1], y)


@refused("observes nothing")
def outcome_not_passed(x):
    pyro.sample("y", dist.Normal(coefficient() * x, 1.0))


@refused("raised KeyError")
def failing_model(y):
    raise KeyError(y)


@pytest.mark.filterwarnings("ignore:.*(copy construct|requires_grad=True|batching rule)")
@pytest.mark.parametrize("name", REFUSED)
def test_a_wrong_model_is_refused(name):
    model, phrases = REFUSED[name]
    refusal(model, split(table(*inspect.signature(model).parameters)), "client '", *phrases)


@pytest.mark.parametrize(
    ("likelihood", "column", "bad"),
    [
        (lambda w: dist.Bernoulli(logits=w), "binary", -1.0),
        (lambda w: dist.Bernoulli(logits=w), "binary", 2.0),
        (lambda w: dist.Poisson(w.exp()), "count", 1.5),
        (lambda w: dist.Binomial(20, logits=w), "count", 21.0),
        (lambda w: dist.Exponential(w.exp()), "positive", -3.0),
        (lambda w: dist.Categorical(logits=w * torch.arange(3)), "binary", 1.7),
        (lambda w: dist.Categorical(logits=w * torch.arange(3)), "group", 3),
    ],
)
@pytest.mark.parametrize("client", ["oslo", "kobe"])
def test_an_outcome_outside_the_support_is_refused(likelihood, column, bad, client):
    clients = split({"y": table(column)[column]})
    clients[client]["y"][2] = bad
    refusal(lambda y: observe(likelihood(coefficient()), y), clients, "'y'", client, "support")


@pytest.mark.parametrize(
    ("column", "bad", "phrase"),
    [
        ("y", math.nan, "observes NaN"),
        ("y", math.inf, "infinity in 'y'"),
        ("x", math.nan, "infinity in 'x'"),
        ("x", math.inf, "infinity in 'x'"),
    ],
)
@pytest.mark.parametrize("client", ["oslo", "kobe"])
def test_nan_and_infinity_are_refused(column, bad, phrase, client):
    clients = split(table("x", "y"))
    clients[client][column][2] = bad
    refusal(regression, clients, "'y'", client, phrase)


def test_a_mask_does_not_excuse_a_nan_covariate():
    def model(x, y):
        observe(dist.Normal(coefficient() * x, 1.0).mask(~x.isnan()), y)

    clients = split(table("x", "y"))
    clients["kobe"]["x"][2] = math.nan
    refusal(model, clients, "'y'", "'kobe'", "missing covariate")


def centring(x, y):
    regression(x - x.mean(), y)


def test_centring_shows_even_if_every_client_has_one_row():
    refusal(centring, split(table("x", "y", rows=3), (1, 1, 1)), "'y'", "couples the rows")


def test_centring_shows_on_more_rows_than_are_tested():
    refusal(centring, [table("x", "y", rows=3000)], "'y'", "couples the rows")


def test_centring_shows_even_if_the_number_of_rows_is_fixed():
    def model(x, y):
        mean = coefficient() * (x - x.mean())
        with pyro.plate("rows", 6):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    refusal(model, split(table("x", "y", rows=12), (6, 6)), "'y'", "couples the rows")


def test_a_prior_from_data_is_refused_for_a_lone_client_too():
    refusal(prior_from_data, [table("y")], "'w'", "depends on the client's data")


@pytest.mark.parametrize(
    ("prior", "phrase"),
    [
        (lambda: pyro.sample("w", dist.Normal(0.0, 3.0)), "another prior"),
        (lambda: pyro.sample("w", dist.HalfNormal(2.0)), "another prior"),
        (lambda: coefficient("w", 2).sum(), "another shape"),
        (lambda: coefficient("w") + coefficient("x"), "missing"),
    ],
)
def test_a_client_with_its_own_model_must_have_the_same_prior(prior, phrase):
    clients = split(table("y"))
    clients["lyon"] = Client(clients["lyon"], lambda y: around(prior(), y))
    refusal(lambda y: around(coefficient(), y), clients, "Shared site", "'lyon'", phrase)


def test_a_model_that_needs_real_data_before_its_prior_is_refused():
    def model(y):
        around(y[5] * 0 + coefficient(), y)

    refusal(model, [table("y")], "'0'", "made-up arguments")

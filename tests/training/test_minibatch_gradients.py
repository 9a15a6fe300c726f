"""Minibatch gradients against autograd on the whole of a client's data, and what is refused."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from network_tools import Regression, classifier, linear, minibatches, randn, seeded
from torch import nn
from torch.testing import assert_close

import pyrofed
from pyrofed import DataError, ModelError
from pyrofed.model.runs.scope import isolated
from pyrofed.training.epochs import Epochs

X, Y = Regression(sizes=(70,)).clients[0]
W = randn(3, seed=7)


@pytest.fixture(autouse=True)
def scope():
    with isolated():
        yield


def epoch_gradient(holding, theta):
    plan = Epochs(1).plan(holding, np.random.default_rng(0), independent=False)
    batches = zip(torch.tensor(plan.index), torch.tensor(plan.weights).to(theta), strict=True)
    found = [holding.gradients.gradients(theta[None], i[None], w[None]) for i, w in batches]
    return torch.cat(found).mean(0)


def weights():
    return pyro.sample("w", dist.Normal(0.0, 2.0).expand([3]).to_event(1))


def without_a_plate(x, y):
    pyro.sample("y", dist.Normal(x @ weights(), 1.0).to_event(1), obs=y)


def subsampled(x, y):
    w = weights()
    with pyro.plate("rows", len(x), subsample_size=min(5, len(x))) as rows:
        pyro.sample("y", dist.Normal(x[rows] @ w, 1.0), obs=y[rows])


def as_a_factor(x, y):
    pyro.factor("y", -0.5 * (x @ weights() - y) ** 2)


def with_a_penalty(x, y):
    w = weights()
    pyro.factor("penalty", -w.abs().sum())
    pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)


def through_numpy(x, y):
    pyro.sample("y", dist.Normal(torch.tensor(x.numpy()) @ weights(), 1.0), obs=y)


@pytest.mark.parametrize(
    "model", [without_a_plate, subsampled, as_a_factor, with_a_penalty, through_numpy]
)
def test_an_epoch_of_unequal_minibatches_averages_to_the_whole_gradient(model):
    (holding,) = minibatches(model, [(X, Y)], size=32).holdings()
    assert holding.gradients.is_recorded == (model is not through_numpy)
    assert_close(epoch_gradient(holding, W), X.T @ (X @ W - Y) / len(Y))


def test_a_share_of_the_prior_includes_its_factors():
    (holding,) = minibatches(with_a_penalty, [(X, Y)], 32, with_prior=True).holdings(all_rows=500)
    assert_close(epoch_gradient(holding, W), X.T @ (X @ W - Y) / len(Y) + (W / 4 + W.sign()) / 500)


def test_each_client_keeps_its_own_arguments_without_rows():
    def model(x, y, noise):
        pyro.sample("y", dist.Normal(x @ weights(), noise), obs=y)

    holdings = minibatches(model, [(X, Y, 1.0), (X[:40], Y[:40], 2.0)], size=16).holdings()
    assert holdings[0].gradients is holdings[1].gradients
    assert_close(epoch_gradient(holdings[1], W), X[:40].T @ (X[:40] @ W - Y[:40]) / (4 * 40))


@pytest.mark.parametrize("other_rows", [40, len(Y)])
def test_an_integer_that_equals_the_rows_by_chance_keeps_its_value(other_rows):
    def model(x, y, unit):
        pyro.sample("y", dist.Normal(x @ weights() / unit, 1.0), obs=y)

    unit = len(Y)
    clients = [(unit * X, Y, unit), (unit * X[:other_rows], Y[:other_rows], unit)]
    holding, _ = minibatches(model, clients, size=32).holdings()
    assert_close(epoch_gradient(holding, W), X.T @ (X @ W - Y) / len(Y))


def test_an_integer_may_count_the_rows_but_not_weigh_them():
    def model(x, y, rows, scaled=False):
        mean = x @ weights()
        with pyro.plate("rows", rows), pyro.poutine.scale(scale=1 / rows if scaled else 1):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    clients = [(X, Y, len(Y)), (X[:40], Y[:40], 40)]
    holding, _ = minibatches(model, clients, size=32).holdings()
    assert_close(epoch_gradient(holding, W), X.T @ (X @ W - Y) / len(Y))
    with pytest.raises(ModelError, match="couples the rows"):
        minibatches(model, [(*data, True) for data in clients], size=32)


def test_a_discrete_site_of_each_row_is_summed_out():
    def model(x, y):
        mean = x @ weights()
        with pyro.plate("rows", len(x)):
            sign = pyro.sample("sign", dist.Bernoulli(0.25), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal((2 * sign - 1) * mean, 1.0), obs=y)

    def loss(w):
        plus, minus = (dist.Normal(s * X @ w, 1.0).log_prob(Y) for s in (1, -1))
        return -torch.logaddexp(plus + np.log(0.25), minus + np.log(0.75)).mean()

    (holding,) = minibatches(model, [(X, Y)], size=32, local=["sign"]).holdings()
    assert_close(epoch_gradient(holding, W), torch.func.grad(loss)(W))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


def convolutional():
    frozen = nn.BatchNorm2d(4).eval()
    layers = nn.Conv2d(1, 4, 3), frozen, nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(300, 256), nn.Sigmoid(), nn.Linear(256, 3)), (300,)),
        (convolutional, (1, 6, 6)),
        (Recurrent, (2, 4)),
    ],
    ids=["wide", "convolutional", "recurrent"],
)
def test_a_float32_network_gets_torchs_own_gradient(build, shape):
    module = seeded(build).float()
    x, y = randn(40, *shape, seed=0, dtype=torch.float32), torch.arange(40) % 3
    likelihood = minibatches(classifier(pyrofed.bayesian(module)), [(x, y)], size=32)
    (holding,), parameters = likelihood.holdings(), dict(module.named_parameters())
    nn.functional.cross_entropy(module(x), y).backward()
    theta = likelihood.shared.pack(parameters).detach().float()
    expected = likelihood.shared.pack({name: p.grad for name, p in parameters.items()}).float()
    assert holding.gradients.is_recorded
    assert_close(epoch_gradient(holding, theta), expected)


def test_convolutions_run_with_their_channels_last():
    x, y = randn(40, 1, 6, 6, seed=0, dtype=torch.float32), torch.arange(40) % 3
    model = classifier(pyrofed.bayesian(seeded(convolutional)))
    (holding,) = minibatches(model, [(x, y)], size=32).holdings()
    assert "channels_last" in holding.gradients._way(1).gradient.__self__.code


def test_a_saturated_probability_stays_finite_in_float32():
    def model(x, y):
        pyro.sample("y", dist.Bernoulli(probs=(x @ weights()).sigmoid()), obs=y)

    (holding,) = minibatches(model, [(X.float(), (Y > 0).float())], size=32).holdings()
    assert epoch_gradient(holding, 100 * W.float()).isfinite().all()


def test_small_clients_are_not_padded_to_a_large_ones_minibatch():
    clients = Regression(sizes=(4000, 10)).clients
    assert [h.gradients.width for h in minibatches(linear, clients, 5000).holdings()] == [4000, 32]


def centred(x, y):
    pyro.sample("y", dist.Normal((x - x.mean(0)) @ weights(), 1.0), obs=y)


def summed(x, y):
    pyro.factor("y", -(x @ weights() - y).square().sum())


def with_an_effect(x, y):
    effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x @ weights() + effect, 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "local", "message"),
    [
        (centred, [], "couples the rows"),
        (summed, [], "'y' on client '0' does not have one term for each row"),
        (with_an_effect, ["effect"], "Local site 'effect'"),
    ],
)
def test_a_model_that_minibatches_would_change_is_refused(model, local, message):
    with pytest.raises(ModelError, match=message):
        minibatches(model, [(X, Y)], 32, local)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("argument", [0, 1])
def test_one_bad_row_outside_the_sample_is_found(argument, value):
    data = [X.clone(), Y.clone()]
    data[argument][1] = value
    with pytest.raises(DataError, match="client '1'"):
        minibatches(linear, [(X, Y), tuple(data)], 32)


def test_an_infinity_is_refused_only_where_it_spoils_the_gradient():
    def squashed(x, y):
        pyro.sample("y", dist.Normal((x @ weights()).tanh(), 1.0), obs=y)

    x = X.clone()
    x[1, 0] = torch.inf
    with pytest.raises(DataError, match="infinity in 'x'"):
        minibatches(squashed, [(x, Y)], 32)
    minibatches(lambda x, y: squashed(x.clamp(max=9), y), [(x, Y)], 32)

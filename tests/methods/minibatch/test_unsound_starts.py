"""Minibatch methods on models whose density is saturated, or not finite, where they start."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from network_tools import blobs, fit, randn, seeded
from torch import nn

import pyrofed
from pyrofed import IVONADMM, ConvergenceError
from pyrofed.baselines import FedAvg


def probit(x, y):
    a = pyro.sample("a", dist.Normal(20.0, 30.0))
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(probs=dist.Normal(0.0, 1.0).cdf(a + b * x)), obs=y)


def tobit(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 100.0).expand([2]).to_event(1))
    score = dist.Normal(w[0] + w[1] * x, pyro.sample("noise", dist.LogNormal(0.0, 2.0)))
    with pyro.plate("rows", len(x)):
        with pyro.poutine.mask(mask=y < 58):
            pyro.sample("y", score, obs=y)
        with pyro.poutine.mask(mask=y >= 58):
            pyro.factor("capped", (1 - score.cdf(y)).log())


INPUTS = [(randn(60, seed=k), randn(60, seed=10 + k)) for k in range(3)]
BINARY = [(x, (x + noise > 0).double()) for x, noise in INPUTS]
CAPPED = [(x, (50 + 10 * x + 8 * noise).clamp(max=58)) for x, noise in INPUTS]


@pytest.mark.parametrize(
    ("model", "clients", "method"),
    [
        (probit, BINARY, IVONADMM()),
        (probit, BINARY, IVONADMM(participation=2 / 3)),
        (probit, BINARY, FedAvg(lr=0.02)),
        (tobit, CAPPED, IVONADMM()),
        (probit, BINARY, pyrofed.FedCEF(batch_size=32)),
    ],
    ids=["saturated", "partial", "fedavg", "not finite", "fedcef"],
)
def test_a_fit_moves_to_a_sound_start_and_reaches_the_answer(model, clients, method):
    exact = fit(model, clients, pyrofed.BayesADMM(correct=False), None).summary()
    means = fit(model, clients, method, None).summary().iloc[:, 0]
    # The start is over 50 sds away. The steps' noise, and FedAvg's drift, are well below one.
    assert ((means - exact["mean"]).abs() < exact["sd"]).all()


def test_a_network_whose_probabilities_saturate_starts_from_smaller_weights():
    layers = seeded(lambda: nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1)))
    network = pyrofed.bayesian(layers)

    def model(x, y):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(probs=network(x).squeeze(-1).sigmoid()), obs=y)

    x, y = map(torch.cat, zip(*blobs(), strict=True))
    x, y = 1e4 * x.double(), (y == 0).double()
    history = fit(model, [(x[k::2], y[k::2]) for k in range(2)], IVONADMM(), 25).history
    # A saturated row costs 36 nats, a guess 0.69, and the best possible is about 0.07.
    assert history["loss"].iloc[-1] < 0.3


def test_a_fit_for_which_there_is_no_sound_start_names_the_cause():
    def model(x, y):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(probs=a.sigmoid() * (x > 0)), obs=y)

    with pytest.raises(ConvergenceError, match="no probability rounds to 0 or 1"):
        fit(model, BINARY, IVONADMM(), None)


def test_a_sound_start_is_kept_although_one_row_is_saturated():
    def model(x, y):
        b = pyro.sample("b", dist.Normal(1.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(probs=dist.Normal(0.0, 1.0).cdf(b * x)), obs=y)

    x, y = map(torch.cat, zip(*BINARY, strict=True))
    x[0], y[0] = 20.0, 0.0
    assert fit(model, [(x, y)], IVONADMM(epochs=1), 2).history["undone"].iloc[-1] == 0


def test_a_fit_resumes_in_the_middle_of_its_search(tmp_path):
    run = partial(fit, probit, BINARY, IVONADMM(epochs=1))
    run(2, checkpoint=tmp_path / "checkpoint")
    assert torch.equal(run(8, checkpoint=tmp_path / "checkpoint").gaussian.loc, run(8).gaussian.loc)

"""The baselines against their papers' equations, and against the answers that they converge to."""

import pytest
import torch
from network_tools import PRIOR_SCALE, Regression, blobs, classifier, fit, linear, small_network
from torch.testing import assert_close

import pyrofed
from pyrofed import Estimate, SettingsError
from pyrofed.baselines import FedAvg, FedDyn, FedLap, FedLapCov, FedProx

PROBLEM = Regression()
ROWS = sum(PROBLEM.sizes)
#: Whole-batch gradient descent has no noise, so its answers can be checked closely.
EXACT = {"batch_size": 1000, "optimiser": "sgd", "lr": 0.02}


def local_steps(client, start, steps, optimiser, mu=0.0):
    w = start.clone()
    optimiser = optimiser([w], lr=EXACT["lr"])
    for _ in range(steps):
        w.grad = PROBLEM.gradient(client, w) + w / (PRIOR_SCALE**2 * ROWS) + mu * (w - start)
        optimiser.step()
    return w


@pytest.mark.parametrize(
    ("method", "optimiser", "mu"),
    [
        (FedAvg(epochs=4, **EXACT), torch.optim.SGD, 0.0),
        (FedAvg(epochs=4, **EXACT | {"optimiser": "adam"}), torch.optim.Adam, 0.0),
        (FedProx(epochs=4, mu=3.0, **EXACT), torch.optim.SGD, 3.0),
    ],
    ids=["fedavg", "adam", "fedprox"],
)
def test_averaging_equals_a_loop_over_torchs_own_optimisers(method, optimiser, mu):
    w = torch.zeros(3, dtype=torch.float64)
    for _ in range(2):
        w = sum(n / ROWS * local_steps(k, w, 4, optimiser, mu) for k, n in enumerate(PROBLEM.sizes))
    result = fit(linear, PROBLEM.clients, method, 2)
    assert isinstance(result, Estimate)
    assert_close(result.values["w"], w)


@pytest.mark.parametrize(("participation", "rounds"), [(1.0, 40), (2 / 3, 100)])
def test_feddyn_reaches_the_pooled_estimate(participation, rounds):
    method = FedDyn(epochs=30, alpha=5.0, participation=participation, **EXACT)
    # It converges linearly. FedAvg, with the same steps, stays more than a sd away.
    assert PROBLEM.error(fit(linear, PROBLEM.clients, method, rounds).values["w"]) < 0.02


def test_fedlap_takes_its_papers_steps():
    w, duals = torch.zeros(3, dtype=torch.float64), torch.zeros(3, 3, dtype=torch.float64)
    for _ in range(3):
        for k, rows in enumerate(PROBLEM.sizes):
            local = w.clone()
            for _ in range(4):
                pull = (duals[k] + local - w) / (PRIOR_SCALE**2 * rows)
                local -= EXACT["lr"] * (PROBLEM.gradient(k, local) + pull)
            duals[k] += rows / ROWS * (local - w)
        w = duals.sum(0)
    assert_close(fit(linear, PROBLEM.clients, FedLap(epochs=4, **EXACT), 3).values["w"], w)


def test_fedlap_cov_finds_the_laplace_approximation():
    method = FedLapCov(epochs=6, batch_size=8, lr=0.01, damping=0.2)
    fitted = fit(linear, PROBLEM.clients, method, 30).gaussian
    # Adam at a fixed rate keeps jittering by some multiples of lr, and lr is about half a sd.
    assert PROBLEM.error(fitted.loc) < 2
    # 25 minibatches a round, of which 9 rounds are remembered, err by √(2 / 225) = 0.1.
    assert_close(fitted.precision, PROBLEM.precision.diag(), rtol=0.35, atol=0)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        (FedAvg, "optimiser", "lion"),
        (FedProx, "mu", 0),
        (FedDyn, "alpha", -1),
        (FedLap, "damping", 2),
    ],
)
def test_bad_settings_are_refused_by_name(method, name, value):
    with pytest.raises(SettingsError, match=name):
        method(**{name: value})


def test_fedlap_cov_tempers_a_networks_spread_but_not_its_mean():
    model = classifier(pyrofed.bayesian(small_network(hidden=300)))
    methods = (FedLapCov(epochs=3, lr=0.01, temperature=t) for t in (None, 1.0))
    default, untempered = (fit(model, blobs(), method, 6) for method in methods)
    assert torch.equal(default.gaussian.loc, untempered.gaussian.loc)
    assert any("Tempered" in note for note in default.notes)
    # The best possible is about -0.1, and a guess gives -1.1.
    assert default.score(blobs(seed=9), draws=20).log_density > -0.25


def test_fedlap_cov_undoes_a_round_in_which_nothing_can_be_simulated():
    model = classifier(pyrofed.bayesian(small_network()))
    result = fit(model, blobs(), FedLapCov(epochs=2, optimiser="sgd", lr=1e30), 2)
    assert result.history["undone"].iloc[-1] == 2

"""IVON-ADMM against posteriors that are known, and as a user meets it on networks."""

import math
from dataclasses import dataclass, replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from network_tools import (
    NOISE,
    PRIOR_SCALE,
    Regression,
    blobs,
    classifier,
    fit,
    linear,
    randn,
    seeded,
    small_network,
)
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.testing import assert_close

import pyrofed
from pyrofed import IVONADMM, ConvergenceError, SettingsError
from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.methods.ivon_admm import draw_width
from pyrofed.training.ivon import IVON
from pyrofed.training.optimisers import Quadratic

PROBLEM = Regression()


@pytest.mark.parametrize(
    ("method", "rounds", "mean_error", "log_variance_error"),
    [
        # The noise of the steps leaves about 1 / √(epochs · rounds) = 0.06 sd in the mean, and the
        # probes' cross terms about 0.7 / √(8 · clients · rounds) = 0.03 in a precision. Four times
        # those are allowed.
        (IVONADMM(), 30, 0.24, 0.12),
        # The clients differ, so it also matters who is drawn.
        (IVONADMM(participation=2 / 3), 50, 0.4, 0.25),
        # The paper's lone draws estimate a precision to about 1 / √(epochs · 25 rounds remembered).
        (IVONADMM(rho=1 / 3, damping=0.3, cosine_rounds=60), 60, 0.24, 0.25),
    ],
    ids=["default", "partial", "paper"],
)
def test_it_recovers_the_mean_field_posterior_of_a_linear_regression(
    method, rounds, mean_error, log_variance_error
):
    result = fit(linear, PROBLEM.clients, replace(method, temperature=1.0), rounds)
    assert PROBLEM.error(result.gaussian.loc) < mean_error
    assert (
        result.gaussian.precision / PROBLEM.precision.diag()
    ).log().abs().max() < log_variance_error
    assert not any("Tempered" in note for note in result.notes)


def test_the_prior_counts_once_where_the_data_says_nothing():
    clients = [(torch.cat([x, 0 * x[:, :1]], 1), y) for x, y in PROBLEM.clients]
    result = fit(linear, clients, IVONADMM(epochs=2), 10)
    assert float(result.gaussian.precision[-1]) == pytest.approx(PRIOR_SCALE**-2)


def test_without_a_budget_it_stops_at_the_answer():
    result = fit(linear, PROBLEM.clients, IVONADMM(), None)
    assert result.converged
    assert PROBLEM.error(result.gaussian.loc) < 0.5


def test_a_local_step_is_the_papers():
    rows, tau, rho, lr, beta1, beta2 = 50, 0.1, 0.5, 0.01, 0.9, 0.99
    n = rows / (tau * rho)
    m_g, s_g, v, u = (randn(1, 4, seed=s) for s in range(4))
    s_g = 100 * s_g.exp()
    delta, m, h, g = s_g / n, m_g.clone(), torch.full_like(m_g, 0.3), 0
    column = m_g.new_ones(1, 1)
    penalty = Quadratic(v / rho - s_g * m_g, s_g - u / rho)
    ours = IVON(
        *(m.clone(), n * (h + delta), 0 * m, 0 * column, penalty),
        *(n * column, lr * column, beta1, beta2 * column, 0 * m),
    )
    for step in range(5):
        noise = randn(1, 4, seed=10 + step)
        theta = m + noise / (n * (h + delta)).sqrt()
        assert_close(ours.point(noise), theta)
        gradient = theta.sin()
        estimate = gradient * (theta - m) * n * (h + delta) - tau / rows * u
        g = beta1 * g + (1 - beta1) * gradient
        h = (
            beta2 * h
            + (1 - beta2) * estimate
            + (1 - beta2) ** 2 * (h - estimate) ** 2 / (2 * (h + delta))
        )
        pull = tau / rows * (v - u * m) + delta * (m - m_g)
        m = m - lr * (g / (1 - beta1 ** (step + 1)) + pull) / (h + delta)
        rates = [float(rate) for rate in ours.rates(torch.tensor(step, dtype=torch.float64))]
        ours.step(gradient, noise, rates, True)
    assert_close(ours.mean, m)
    assert_close(ours.precision, n * (h + delta))


@pytest.fixture(scope="module")
def network_fit():
    model = classifier(pyrofed.bayesian(small_network(hidden=32)))
    return model, fit(model, blobs(), IVONADMM(epochs=5), 20)


def test_a_network_learns_classes_that_no_client_has_together(network_fit):
    _, result = network_fit
    x, y = map(torch.cat, zip(*blobs((200,) * 3, seed=50), strict=True))
    ensemble = result.ensemble({"x": x}, draws=50)["y"]
    # The best possible accuracy is 96%, and 600 rows measure it to 0.8 points.
    assert (ensemble.probs.argmax(1) == y).float().mean() > 0.93
    assert result.score([(x, y)], draws=50).log_density == pytest.approx(
        float(ensemble.log_prob(y).mean()), rel=1e-4
    )
    assert result.predict({"x": x}, draws=7)["y"].shape == (7, 600)


def test_a_tempered_result_says_so_and_survives_a_file(network_fit, tmp_path):
    model, result = network_fit
    # 190 rows for 195 weights, of which 100 are free.
    assert "Tempered: the log likelihood is divided by 0.2." in result.notes
    result.save(tmp_path / "network.pyrofed")
    loaded = pyrofed.load(tmp_path / "network.pyrofed", model)
    assert loaded.notes == result.notes
    assert_close(loaded.sample(3), result.sample(3))


def test_a_regression_network_learns_its_noise_scale():
    network = pyrofed.bayesian(small_network(hidden=64, outputs=1))

    def model(x, y=None):
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(network(x).squeeze(-1), scale), obs=y)

    x = randn(900, 2, seed=0, dtype=torch.float32)
    truth = x[:, 0].tanh() * 2 + x[:, 1].abs()
    y = truth + NOISE * randn(900, seed=1, dtype=torch.float32)
    result = fit(model, [(x[k::2], y[k::2]) for k in range(2)], IVONADMM(epochs=4), 15)
    # A straight line would miss by 0.8, and the draws add up to 5% to the scale.
    assert (result.ensemble({"x": x}, draws=30)["y"].mean - truth).square().mean().sqrt() < 0.2
    assert result.sample(100)["scale"].mean() == pytest.approx(NOISE, rel=0.15)


def test_a_users_own_pyro_module_fits_counts():
    class Rate(PyroModule):
        def __init__(self):
            super().__init__()
            self.layer = PyroModule[nn.Linear](2, 1, bias=False)
            self.layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))

        def forward(self, x, y=None):
            rate = self.layer(x).squeeze(-1).exp()
            with pyro.plate("rows", len(x)):
                pyro.sample("y", dist.Poisson(rate), obs=y)

    x = randn(300, 2, seed=0, dtype=torch.float32)
    y = seeded(lambda: torch.poisson((x @ torch.tensor([1.0, -0.5])).exp()))
    model, clients = Rate(), [(x[:200], y[:200]), (x[200:], y[200:])]
    fitted = fit(model, clients, IVONADMM(), 20).gaussian
    exact = fit(model, clients, pyrofed.BayesADMM(correct=False), None).gaussian
    sd = exact.precision.diag().rsqrt()
    # The allowances are those of the linear regression, for fewer rounds.
    assert ((fitted.loc - exact.loc) / sd).abs().max() < 0.3
    assert_close(fitted.precision, sd**-2, rtol=0.2, atol=0)


def test_a_resumed_fit_equals_one_that_never_stopped(tmp_path):
    method, path = IVONADMM(epochs=1, participation=2 / 3), tmp_path / "checkpoint"
    fit(linear, PROBLEM.clients, method, 3, checkpoint=path)
    resumed = fit(linear, PROBLEM.clients, method, 6, checkpoint=path)
    straight = fit(linear, PROBLEM.clients, method, 6)
    assert torch.equal(resumed.gaussian.loc, straight.gaussian.loc)
    assert torch.equal(resumed.gaussian.precision, straight.gaussian.precision)


def test_only_those_who_take_part_are_counted_in_the_traffic():
    everyone, third = (
        fit(linear, PROBLEM.clients, IVONADMM(epochs=1, participation=p), 1).history.iloc[1]
        for p in (1.0, 1 / 3)
    )
    assert 3 * third["bytes_up"] == everyone["bytes_up"]


def test_a_step_that_is_far_too_long_is_undone_and_never_returned():
    seen = []
    method = IVONADMM(rho=1.0, damping=0.5, lr=300.0, beta2=0.9999, temperature=1.0)
    result = fit(linear, PROBLEM.clients, method, 25, callback=lambda r: seen.append(r.gaussian))
    assert result.history["undone"].iloc[-1] >= 3
    assert all(q.loc.isfinite().all() and (q.precision > 0).all() for q in seen)
    assert max(PROBLEM.error(q.loc) for q in seen) <= 2 * PROBLEM.error(0 * PROBLEM.mean)


@dataclass(frozen=True, kw_only=True)
class Spoilt(IVONADMM):
    """Its server lands at ``spoilt_loc`` once, after a client's third turn."""

    spoilt_loc: float

    def combine(self, server, old, replies):
        new = super().combine(server, old, replies)
        if replies.request.turns != 3 or replies.request.step_factor < 1:
            return new
        loc = torch.full_like(new.shared.loc, self.spoilt_loc)
        spoilt = DiagonalGaussian(loc, new.shared.precision)
        return replace(new, shared=spoilt, average=spoilt)


@pytest.mark.parametrize("loc", [math.nan, 1e4])
def test_a_fit_recovers_from_a_bad_step_of_the_server(loc):
    result = fit(linear, PROBLEM.clients, Spoilt(spoilt_loc=loc), 30)
    assert result.history["undone"].iloc[-1] == 1
    assert PROBLEM.error(result.gaussian.loc) < 0.5


def test_a_bad_last_step_is_not_returned_and_the_fit_can_go_on(tmp_path):
    method, path = Spoilt(spoilt_loc=1e4), tmp_path / "checkpoint"
    sound = fit(linear, PROBLEM.clients, method, 3, checkpoint=path)
    spoilt = fit(linear, PROBLEM.clients, method, 4, checkpoint=path)
    assert list(spoilt.history["stage"][-3:]) == ["check", "round", "check"]
    assert spoilt.history["undone"].iloc[-1] == 1
    assert torch.equal(spoilt.gaussian.loc, sound.gaussian.loc)
    resumed = fit(linear, PROBLEM.clients, method, 6, checkpoint=path)
    assert PROBLEM.error(resumed.gaussian.loc) < 2 * PROBLEM.error(sound.gaussian.loc)


def test_a_fit_that_no_step_can_save_says_so():
    method = IVONADMM(rho=1.0, lr=1e30, epochs=1)
    with pytest.raises(ConvergenceError, match="blew up in 12 rounds") as caught:
        fit(linear, PROBLEM.clients, method, None)
    assert caught.value.result.gaussian.loc.isfinite().all()


def test_a_fit_leaves_no_trace_and_follows_its_seed():
    module = small_network()
    model, weights = classifier(pyrofed.bayesian(module)), module[0].weight.clone()
    state = torch.get_rng_state()
    first, again, other = (
        fit(model, blobs(), IVONADMM(epochs=1, rho=1.0), 1, seed=s).gaussian.loc for s in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(weights, module[0].weight)
    assert module[0].weight.grad is None


@pytest.mark.parametrize(
    "settings",
    [
        {"epochs": 0},
        {"batch_size": 2.5},
        {"participation": 1.5},
        {"temperature": -1},
        {"beta2": 1.0},
        {"cosine_rounds": 0},
        {"initial_hessian": 0.1},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        IVONADMM(**settings)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 1.5])
def test_a_device_that_is_not_there_is_refused_by_name(device):
    with pytest.raises(SettingsError, match="`device`"):
        fit(linear, PROBLEM.clients, IVONADMM(), 1, device=device)


def test_rounds_of_a_few_steps_do_not_ring():
    result = fit(linear, PROBLEM.clients, IVONADMM(epochs=2), 15)
    assert result.history["undone"].iloc[-1] == 0
    # Four times the noise of the steps, 1 / √(epochs · rounds).
    assert PROBLEM.error(result.gaussian.loc) < 0.73


def test_a_network_that_its_inputs_saturate_learns_as_on_standardised_ones():
    layers = seeded(lambda: nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3)))
    model, losses = classifier(pyrofed.bayesian(layers)), []
    for unit in (1, 1000):
        history = fit(model, [(unit * x, y) for x, y in blobs()], IVONADMM(epochs=5), 12).history
        assert history["undone"].iloc[-1] == (unit > 1)  # the round that showed the saturation
        losses.append(history["loss"].iloc[-1])
    # The best possible is about 0.1, and the start's is over 100.
    assert losses[1] < losses[0] + 0.1


@pytest.mark.parametrize(("prior_scale", "precision"), [(None, 5.0), (1.0, 1.0)])
def test_only_a_default_prior_keeps_up_with_the_default_temperature(prior_scale, precision):
    """190 rows for 195 weights give τ = 0.2. The weights of an input of zeros keep their prior."""
    model = classifier(pyrofed.bayesian(small_network(hidden=32), prior_scale))
    clients = [(x * torch.tensor([1.0, 0.0]), y) for x, y in blobs()]
    fitted = []

    @dataclass(frozen=True, kw_only=True)
    class Unlimited(IVONADMM):
        def result(self, server, new, request):
            fitted.append(server.prior.shared.unpack(new.shared.precision[0])["0.weight"])
            return new.shared

    fit(model, clients, Unlimited(epochs=1), 25)
    # It starts at 100, and the gap shrinks by a half or, once the loss stalls, less in each round.
    assert float(fitted[-1][:, 1].median()) == pytest.approx(precision, abs=1)


@pytest.mark.parametrize(("many_rows", "share"), [(50_000, 1.0), (100, 0.5)])
def test_draws_spread_further_when_rows_are_few(many_rows, share, monkeypatch):
    """The weights of an input of zeros keep a prior that is far wider than the cap."""
    monkeypatch.setattr(draw_width, "MANY_ROWS_FOR_FIRST_LAYERS", many_rows)
    model = classifier(pyrofed.bayesian(small_network(hidden=32), prior_scale=10.0))
    clients = [(x * torch.tensor([1.0, 0.0]), y) for x, y in blobs()]
    gaussian = fit(model, clients, IVONADMM(epochs=1), 20).gaussian
    site = gaussian.slices["0.weight"]
    widest = float(gaussian.precision[site].rsqrt().max())
    assert widest == pytest.approx(share * float(gaussian.loc[site].square().mean().sqrt()))

"""Posteriors that the server has to sample, against quadrature."""

from dataclasses import replace
from unittest.mock import Mock

import hierarchies as h
import pyro
import pyro.distributions as dist
import pytest
import torch
from hierarchies import Exact, assert_matches, clients_of, moments, normals, observe, weak_groups
from problems import F64, fit, rand, randn, split

import pyrofed
from pyrofed.methods.correction import chains
from pyrofed.methods.correction.diagnostics import TRUST, Signs
from pyrofed.methods.correction.multipliers import Tails

FORMS = {
    h.centred: h.INDEPENDENT,
    h.non_centred: h.INDEPENDENT,
    h.scaled_after_indexing: h.INDEPENDENT,
    h.walk_by_steps: h.WALK,
    h.walk_by_factor: h.WALK,
    h.walk_by_covariance: h.WALK,
}


@pytest.mark.parametrize("model", FORMS, ids=lambda model: model.__name__)
def test_a_funnel_is_right_however_it_is_written(model):
    data = weak_groups()
    posterior = fit(model, clients_of(data))
    exact = Exact.of(data, FORMS[model])
    draws = posterior.sample(20_000)
    assert_matches(draws["tau"], *exact.tau)
    assert_matches(draws["effect"], *exact.effect)
    # The error is itself an estimate, and leaves out the chains' autocorrelation.
    assert abs(posterior.log_evidence - exact.log_evidence) < 6 * posterior.log_evidence_se < 0.3
    assert not posterior.approximate
    assert len(posterior.history) <= 12


@pytest.mark.parametrize("is_exact", [True, False])
def test_costly_draws_are_predicted_only_if_the_surrogate_proves_exact(is_exact, monkeypatch):
    def noisy(server, theta, total):
        total.losses.add_(0.0 if is_exact else 0.1 * randn(len(theta), seed=0))
        asked.append(len(theta))
        return log_joint_at(server, theta, total)

    def after_the_first(server, theta, total):
        return (noisy if len(theta) >= chains.PILOT else log_joint_at)(server, theta, total)

    asked, log_joint_at = [], chains.log_joint_at
    monkeypatch.setattr(chains, "log_joint_at", after_the_first)
    group = torch.arange(4000) % h.GROUPS
    data = {"group": group, "y": 0.03 * randn(h.GROUPS, seed=2)[group] + randn(4000, seed=3)}
    posterior = fit(h.non_centred, clients_of(data))
    assert (max(asked) == chains.PILOT) == is_exact
    exact = Exact.of(data, h.INDEPENDENT)
    draws = posterior.sample(20_000)
    assert_matches(draws["tau"], *exact.tau)
    assert_matches(draws["effect"], *exact.effect)
    assert abs(posterior.log_evidence - exact.log_evidence) < 6 * posterior.log_evidence_se < 0.3


def test_a_horseshoe_matches_quadrature():
    def model(group, y):
        scale = pyro.sample("tau", dist.HalfCauchy(0.1))
        own = pyro.sample("own", dist.HalfCauchy(1.0).expand([20]).to_event(1))
        beta = pyro.deterministic("beta", scale * own * normals("raw", 0.0, 1.0, 20))
        observe(dist.Normal(beta[group], 1.0), y)

    group = torch.arange(80) % 20
    y = torch.tensor([3.0, -2.0, 1.0] + [0.0] * 17, dtype=F64)[group] + randn(80, seed=0)
    posterior = fit(model, split({"group": group, "y": y}, (30, 50)))

    # The design is orthogonal, so given tau each coefficient has one integral of its own.
    levels = (torch.arange(600, dtype=F64) + 0.5) / 600
    own = (levels * torch.pi / 2).tan()
    variance = (0.1 * own[:, None, None] * own[:, None]).square()
    means = y.view(4, 20).mean(0)
    log_likelihood = dist.Normal(0.0, (variance + 1 / 4).sqrt()).log_prob(means)
    weights = log_likelihood.logsumexp(1).sum(-1).softmax(0)[
        :, None, None
    ] * log_likelihood.softmax(1)
    kept = variance / (variance + 1 / 4)
    mean = (weights * kept * means).sum((0, 1))
    sd = ((weights * ((kept * means).square() + kept / 4)).sum((0, 1)) - mean.square()).sqrt()
    assert_matches(posterior.sample(20_000)["beta"], mean, sd)
    assert not posterior.approximate


def test_many_regions_with_few_events_each_match_quadrature():
    """No one quadratic fits their likelihood, so this needs the knots."""

    def model(group, y):
        observe(dist.Poisson(normals("effect", 0.0, 1.5, 100)[group].exp()), y)

    group = torch.arange(100)
    y = (rand(100, seed=0) * 2.5).floor()
    posterior = fit(model, split({"group": group, "y": y}, (40, 60)))
    grid = torch.linspace(-9, 4, 1301, dtype=F64)
    weights = (y[:, None] * grid - grid.exp() - grid.square() / 4.5).softmax(1)
    assert_matches(posterior.sample(20_000)["effect"], *moments(weights, grid))
    assert not posterior.approximate


def test_shared_effects_beside_a_local_site_match_quadrature():
    def model(group, y):
        effect = h.tau() * normals("raw", 0.0, 1.0, h.GROUPS)
        observe(dist.Normal(effect[group] + normals("hospital", 0.0, 1.0), 1.0), y)

    data = weak_groups()
    clients = clients_of(data)
    posterior = fit(model, clients, local=["hospital"])
    together = torch.block_diag(*(torch.ones(len(c["y"]), len(c["y"])) for c in clients.values()))
    alike = data["group"][:, None] == data["group"]
    grid = (torch.arange(300, dtype=F64) + 0.5) / 200
    covariance = torch.eye(len(alike)) + together + grid[:, None, None] ** 2 * alike
    marginal = dist.MultivariateNormal(torch.zeros(len(alike), dtype=F64), covariance)
    weights = (marginal.log_prob(data["y"]) - grid.square() / 2).softmax(0)
    assert_matches(posterior.sample(20_000)["tau"], *moments(weights, grid))


def test_the_favoured_tails_of_discriminations_are_weighted_back_to_quadrature(monkeypatch):
    items = 8
    favours = Mock(side_effect=Tails.favour)
    monkeypatch.setattr(Tails, "favour", lambda *arguments: favours(*arguments))

    def model(dose, y):
        spread = pyro.sample("spread", dist.LogNormal(0.0, 0.01))
        a = pyro.sample("a", dist.LogNormal(0.0, 0.7).expand([items]).to_event(1))
        b = normals("b", 0.0, spread, items)
        observe(dist.Bernoulli(logits=a * (dose[:, None] - b)).to_event(1), y)

    dose = randn(30, seed=0)
    y = (rand(30, items, seed=1) < (1.5 * dose[:, None]).sigmoid()).double()
    posterior = fit(model, split({"dose": dose, "y": y}, (10, 20)))
    # The spread is all but fixed. It makes a hierarchy, whose items are still nearly independent.
    log_a, b = torch.cartesian_prod(*[torch.linspace(-4, 4, 201, dtype=F64)] * 2).T
    logits = log_a.exp() * (dose[:, None] - b)
    log_likelihood = y.T @ logits - torch.nn.functional.softplus(logits).sum(0)
    weights = (log_likelihood - (log_a / 0.7).square() / 2 - b.square() / 2).softmax(1)
    draws = posterior.sample(20_000)
    assert_matches(draws["a"], *moments(weights, log_a.exp()))
    assert_matches(draws["b"], *moments(weights, b))
    assert favours.called and not posterior.approximate


def test_a_likelihood_that_no_quadratic_fits_is_flagged():
    def model(x, y):
        hidden = (x[:, None] * normals("a", 0.0, 2.0, 12) + normals("b", 0.0, 2.0, 12)).tanh()
        observe(dist.Normal(hidden @ normals("c", 0.0, 1.0, 12), 0.05), y)

    x = randn(40, seed=0)
    with pytest.warns(pyrofed.ApproximationWarning):
        posterior = fit(model, split({"x": x, "y": (2 * x).sin()}, (20, 20)))
    assert posterior.approximate


def test_a_fit_that_is_interrupted_between_surrogates_resumes_to_the_same_draws(
    tmp_path, monkeypatch
):
    clients = clients_of(weak_groups())
    whole = fit(h.non_centred, clients)
    step = chains.server_step

    def interrupted(server, progress, total):
        if progress.memory.source is not None:
            raise KeyboardInterrupt
        return step(server, progress, total)

    with monkeypatch.context() as patch, pytest.warns(pyrofed.ConvergenceWarning):
        patch.setattr(chains, "server_step", interrupted)
        assert fit(h.non_centred, clients, checkpoint=tmp_path / "fit").approximate
    resumed = fit(h.non_centred, clients, checkpoint=tmp_path / "fit")
    assert torch.equal(resumed.sample(100)["tau"], whole.sample(100)["tau"])


def test_the_reported_monte_carlo_error_is_the_real_one():
    data = weak_groups()
    exact = Exact.of(data, h.INDEPENDENT)
    truth = torch.cat([exact.tau[0][None], exact.effect[0]]).numpy()
    tables = [fit(h.centred, clients_of(data), seed=seed).summary() for seed in range(3)]
    scores = torch.cat(
        [torch.tensor((t["mean"] - truth).div(t["mcse"]).to_numpy()) for t in tables]
    )
    # 75 scores give their root mean square to within 8%, and each error is known to within 6%.
    assert scores.square().mean().sqrt() == pytest.approx(1.0, abs=0.3)
    assert (tables[0]["sd"] / tables[0]["ess"] ** 0.5).to_numpy() == pytest.approx(
        tables[0]["mcse"].to_numpy(), rel=0.2
    )


def test_slow_chains_need_more_effective_draws():
    """With even weights, a value's few effective draws can only come from the chains."""
    long_run = Signs(30, False, 60_000, 58_000.0, 2500.0, 0.4, 1e-4, 3.0)
    assert "mixed slowly" in TRUST.doubt(long_run)
    assert TRUST.doubt(replace(long_run, least_size=4000.0)) is None
    assert TRUST.doubt(replace(long_run, size=26_000.0)) is None

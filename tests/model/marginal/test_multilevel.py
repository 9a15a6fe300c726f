"""Local sites, against closed forms and dense numerical integration."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import (
    F64,
    NESTED_LOCAL,
    Conjugate,
    fit,
    grid_moments,
    nested,
    nested_problem,
    rand,
    randn,
    split,
)
from torch.nn.functional import one_hot

import pyrofed

#: At least 1,200 effective draws give a mean to 0.03 sd and an sd to 2%: allow three times that.
MEAN, SD = 0.09, 0.07


def assert_matches(draws, mean, sd):
    draws = draws.double()
    assert ((draws.mean(0) - mean) / sd).abs().max() < MEAN
    assert (draws.std(0) / sd).log().abs().max() < SD


def test_three_nested_levels_match_linear_algebra(unrounded_losses):
    clients, exact = nested_problem()
    posterior = fit(nested, clients, local=NESTED_LOCAL)
    draws = posterior.sample(4000, given=clients["c0"])
    for site, where in {
        "mu": 0,
        "hospital": 1,
        "effect": slice(4, 8),
        "visit": slice(13, 25),
    }.items():
        assert_matches(draws[site], exact.mean[where], exact.sd[where])
    # Quadrature is exact for Gaussians.
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-6)
    # The draws are joint: the data pins this sum down far better than its terms.
    total = draws["mu"] + draws["hospital"] + draws["effect"][:, 0]
    weights = one_hot(torch.tensor([0, 1, 4]), len(exact.mean)).sum(0).double()
    assert_matches(total, weights @ exact.mean, (weights @ exact.covariance @ weights).sqrt())


def test_crossed_and_autocorrelated_effects_match_linear_algebra(unrounded_losses):
    def model(a, b, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        first = pyro.sample("first", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
        steps = pyro.sample("steps", dist.Normal(0.0, 2.0).expand([4]).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu + first[a] + steps.cumsum(0)[b], 1.0), obs=y)

    a, b = torch.arange(24) % 3, torch.arange(24) % 4
    data = {"a": a, "b": b, "y": 3 * randn(24, seed=0)}
    own = torch.cat([one_hot(a), one_hot(b).double() @ torch.ones(4, 4, dtype=F64).tril()], 1)
    exact = Conjugate(
        torch.cat([torch.ones(24, 1), torch.block_diag(own[:14], own[14:])], 1), data["y"]
    )
    posterior = fit(model, split(data, (14, 10)), local=["first", "steps"])
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-6)


EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12], dtype=F64)
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18], dtype=F64)


@pytest.mark.parametrize("centred", [True, False])
def test_a_skewed_between_site_sd_is_right_in_either_form(centred):
    def model(se, y):
        tau = pyro.sample("tau", dist.HalfNormal(10.0))
        raw = pyro.sample("theta", dist.Normal(0.0, tau if centred else 1.0))
        pyro.sample("y", dist.Normal(raw if centred else tau * raw, se), obs=y)

    # Rubin's (1981) eight schools.
    posterior = fit(model, [(se, y) for se, y in zip(ERRORS, EFFECTS, strict=True)], local="theta")
    tau = torch.linspace(0.005, 80, 8000, dtype=F64)
    spread = (tau[:, None] ** 2 + ERRORS**2).sqrt()
    log_joint = dist.HalfNormal(10.0).log_prob(tau) + dist.Normal(0.0, spread).log_prob(
        EFFECTS
    ).sum(1)
    mean, sd, evidence = grid_moments(tau, log_joint)
    assert_matches(posterior.sample(20_000)["tau"], mean, sd)
    assert abs(posterior.log_evidence - evidence) < 4 * posterior.log_evidence_se < 0.1


PRIORS = {
    "normal": lambda mu: dist.Normal(mu, 1.5),
    "heavy": lambda mu: dist.StudentT(2.0, mu, 0.5),
    "kinked": lambda mu: dist.Laplace(mu, 0.5),
}


@pytest.mark.parametrize("prior", PRIORS)
def test_effects_of_patients_with_two_binary_outcomes_match_dense_integration(prior):
    """Here Laplace's approximation alone is known to be biased."""

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        with pyro.plate("patients", len(y)):
            effect = pyro.sample("effect", PRIORS[prior](mu))
            pyro.sample("y", dist.Binomial(2, logits=effect), obs=y)

    y = (rand(300, 2, seed=0) < (1.2 + 1.5 * randn(300, 1, seed=1)).sigmoid()).sum(1).double()
    clients = split({"y": y}, (1, 40, 50, 209))
    posterior = fit(model, clients, local=["effect"])
    mu, z = torch.linspace(-1, 3, 401, dtype=F64), torch.linspace(-80, 80, 16001, dtype=F64)
    likelihood = dist.Binomial(2, logits=z).log_prob(torch.arange(3, dtype=F64)[:, None]).exp()
    by_outcome = (PRIORS[prior](mu[:, None]).log_prob(z).exp() @ likelihood.T * 0.01).log()
    mean, sd, evidence = grid_moments(
        mu, dist.Normal(0.0, 2.0).log_prob(mu) + by_outcome[:, y.long()].sum(1)
    )
    assert_matches(posterior.sample(20_000)["mu"], mean, sd)
    assert abs(posterior.log_evidence - evidence) < 0.05 + 3 * posterior.log_evidence_se < 2


def test_a_constrained_local_rate_matches_the_beta_binomial():
    def model(n, y):
        mean = pyro.sample("mean", dist.Beta(1.0, 1.0))
        rate = pyro.sample("rate", dist.Beta(5 * mean, 5 * (1 - mean)))
        pyro.sample("y", dist.Binomial(n, rate), obs=y)

    n, y = torch.tensor([[10.0, 3, 40, 25, 8], [0, 1, 12, 3, 6]], dtype=F64)
    posterior = fit(model, list(zip(n, y, strict=True)), local=["rate"])
    mean = torch.linspace(0.001, 0.999, 999, dtype=F64)
    log_joint = dist.BetaBinomial(5 * mean[:, None], 5 * (1 - mean[:, None]), n).log_prob(y).sum(1)
    draws = posterior.sample(10_000, given=(n[0], y[0]))
    assert_matches(draws["mean"], *grid_moments(mean, log_joint)[:2])
    own, weights = dist.Beta(5 * mean, 5 * (1 - mean) + 10), log_joint.softmax(0)
    second = weights @ (own.variance + own.mean**2)
    assert_matches(draws["rate"], weights @ own.mean, (second - (weights @ own.mean) ** 2).sqrt())


def test_a_parent_of_many_binary_children_is_integrated_where_its_mass_is():
    """The joint mode of the hospital's effect lies several sds from its marginal mode."""

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        hospital = pyro.sample("hospital", dist.Normal(mu, 0.2))
        with pyro.plate("patients", len(y)):
            effect = pyro.sample("effect", dist.Normal(0.0, 2.0))
            pyro.sample("y", dist.Bernoulli(logits=hospital + effect), obs=y)

    y = (torch.arange(400) < 320).double()
    posterior = fit(model, [{"y": y}], local=["hospital", "effect"])
    mu, z = torch.linspace(-1, 6, 701, dtype=F64), torch.linspace(-14, 14, 1401, dtype=F64)
    chance = (mu[:, None] + z).sigmoid() @ dist.Normal(0.0, 2.0).log_prob(z).softmax(0)
    by_hospital = 320 * chance.log() + 80 * (1 - chance).log()
    marginal = (dist.Normal(mu[:, None], 0.2).log_prob(mu) + by_hospital).logsumexp(1)
    assert_matches(
        posterior.sample(20_000)["mu"],
        *grid_moments(mu, marginal + dist.Normal(0.0, 2.0).log_prob(mu))[:2],
    )


def test_a_local_scale_of_local_effects_is_right_despite_its_funnel():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        tau = pyro.sample("tau", dist.LogNormal(0.0, 0.7))
        with pyro.plate("patients", len(y)):
            effect = pyro.sample("effect", dist.Normal(mu, tau))
            pyro.sample("y", dist.Normal(effect, 1.0), obs=y)

    clients = split({"y": 1 + 1.5 * randn(60, seed=0)}, (10, 20, 30))
    posterior = fit(model, clients, local=["tau", "effect"])
    mu, log_tau = torch.linspace(-1, 3, 401, dtype=F64), torch.linspace(-5, 4, 451, dtype=F64)
    fn = dist.Normal(mu[:, None, None], (1 + (2 * log_tau).exp()).sqrt()[:, None])
    log_joint = dist.Normal(0.0, 2.0).log_prob(mu) + sum(
        (fn.log_prob(c["y"]).sum(-1) + dist.Normal(0.0, 0.7).log_prob(log_tau)).logsumexp(1)
        for c in clients.values()
    )
    assert_matches(posterior.sample(20_000)["mu"], *grid_moments(mu, log_joint)[:2])


def test_discrete_states_are_drawn_jointly_from_their_posterior():
    def model(y):
        gap = pyro.sample("gap", dist.Normal(1.5, 0.001))
        moves, state = y.new_tensor([[0.9, 0.1], [0.2, 0.8]]), 0
        for t in pyro.markov(range(3)):
            state = pyro.sample(
                f"state_{t}", dist.Categorical(moves[state]), infer={"enumerate": "parallel"}
            )
            pyro.sample(f"y_{t}", dist.Normal(gap * state, 1.0), obs=y[t])

    y = torch.tensor([1.4, 0.3, 1.2], dtype=F64)
    draws = fit(model, [{"y": y}], local=["state_*"]).sample(4000, given={"y": y})
    paths = torch.tensor(list(itertools.product((0, 1), repeat=3)))
    before = torch.cat([torch.zeros(8, 1, dtype=torch.long), paths[:, :2]], 1)
    moves = torch.tensor([[0.9, 0.1], [0.2, 0.8]]).log()[before, paths]
    exact = (moves + dist.Normal(1.5 * paths, 1.0).log_prob(y)).sum(1).softmax(0)
    counts = (4 * draws["state_0"] + 2 * draws["state_1"] + draws["state_2"]).bincount(minlength=8)
    # Four standard errors of a proportion from 4,000 draws.
    assert (counts / 4000 - exact).abs().max() < 4 * 0.5 / 4000**0.5


def test_a_block_past_the_limit_is_refused():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        steps = pyro.sample("steps", dist.Normal(0.0, 1.0).expand([500]).to_event(1))
        pyro.sample("y", dist.Normal(mu + steps.sum(), 1.0), obs=y)

    with pytest.raises(pyrofed.ModelError, match=r"'steps'.*limit is 400"):
        fit(model, [{"y": 1.0}], local=["steps"])

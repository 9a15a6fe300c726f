"""Predictions and guides, against closed forms."""

from contextlib import nullcontext

import arviz
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import (
    F64,
    NESTED_LOCAL,
    design,
    fit,
    linear,
    logistic,
    logistic_data,
    nested,
    nested_problem,
    randn,
    regression,
    split,
)
from pyro.infer import Predictive, Trace_ELBO
from torch.testing import assert_close

import pyrofed

DRAWS = 4000
#: Four standard errors of a mean, in sds, and of a variance, relative.
MEAN, VARIANCE = 4 / DRAWS**0.5, 4 * (2 / DRAWS) ** 0.5


@pytest.fixture(scope="module")
def conjugate():
    data, exact = regression(rows=8)  # so few rows that the coefficients' spread matters
    x = 2 * design(5, 3, seed=7)
    truth = dist.Normal(x @ exact.mean, (1 + ((x @ exact.covariance) * x).sum(1)).sqrt())
    return fit(linear, split(data, (3, 5))), x, truth


def assert_moments(mean, variance, true_mean, true_variance):
    assert ((mean - true_mean) / true_variance**0.5).abs().max() < MEAN
    assert (variance / true_variance - 1).abs().max() < VARIANCE


def test_predictions_match_the_closed_form(conjugate):
    posterior, x, truth = conjugate
    found = posterior.predict({"x": x}, draws=DRAWS)
    assert_moments(found["y"].mean(0), found["y"].var(0), truth.mean, truth.variance)
    assert_close(found["mean"], posterior.sample(DRAWS)["beta"] @ x.T)


def test_the_ensemble_matches_the_closed_form(conjugate):
    posterior, x, truth = conjugate
    ensemble = posterior.ensemble({"x": x}, draws=DRAWS)["y"]
    assert_moments(ensemble.mean, ensemble.variance, truth.mean, truth.variance)
    torch.manual_seed(0)
    drawn = ensemble.sample((DRAWS // 2, 2)).flatten(0, 1)
    assert ((drawn.mean(0) - ensemble.mean) / truth.stddev).abs().max() < MEAN
    y = truth.mean + randn(2, 5, seed=0)
    mixture = dist.Normal(posterior.sample(DRAWS)["beta"] @ x.T, 1.0)
    assert_close(ensemble.log_prob(y), mixture.log_prob(y[:, None]).exp().mean(1).log())
    assert_close(ensemble.cdf(y), mixture.cdf(y[:, None]).mean(1))


def test_shapes_hold_when_draws_equal_rows_and_coefficients(conjugate):
    posterior, x, _ = conjugate
    found = posterior.predict({"x": x[:3]}, draws=3)
    assert found["y"].shape == (3, 3)
    assert_close(found["mean"], posterior.sample(3)["beta"] @ x[:3].T)


def test_an_outcome_passed_by_mistake_is_never_returned(conjugate):
    posterior, x, _ = conjugate
    with_outcome = posterior.predict({"x": x, "y": torch.full((5,), 1e6)})["y"]
    assert torch.equal(with_outcome, posterior.predict({"x": x})["y"])


def test_predicting_leaves_the_random_state_alone_and_follows_its_seed(conjugate):
    posterior, x, _ = conjugate
    state = torch.get_rng_state()
    first, again, other = (posterior.predict((x,), seed=seed)["y"] for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_known_and_new_clients_patients_and_rows_get_the_right_effects():
    clients, exact = nested_problem()
    posterior = fit(nested, clients, local=NESTED_LOCAL)
    rows = {"patient": torch.tensor([1, 5])}  # the client has patients 0 to 3
    picks = torch.zeros(2, len(exact.mean), dtype=F64)
    picks[:, :2], picks[0, 5] = 1, 1
    fresh = torch.tensor([0.25 + 1, 0.64 + 0.25 + 1])
    known = posterior.predict(rows, DRAWS, given=clients["c0"])["y"]
    variance = ((picks @ exact.covariance) * picks).sum(1) + fresh
    assert_moments(known.mean(0), known.var(0), picks @ exact.mean, variance)
    new = posterior.ensemble(rows, DRAWS)["y"]
    assert_moments(new.mean, new.variance, exact.mean[0], exact.sd[0] ** 2 + 1 + fresh[1])


@pytest.mark.parametrize(
    "family",
    [
        lambda m: dist.Weibull(m.exp(), 2.0),
        lambda m: dist.StudentT(9.0, m, 1.0),
        lambda m: dist.NegativeBinomial(3.0, logits=m),
        lambda m: dist.Gamma(3.0, m.exp()),
        lambda m: dist.Bernoulli(logits=m),
        lambda m: dist.Laplace(m, 1.0),
        lambda m: dist.OrderedLogistic(m, m.new_tensor([-1.0, 1.0])),
        lambda m: dist.VonMises(m, 300.0),
    ],
)
def test_each_draw_and_row_gets_noise_of_its_own(family):
    def model(x, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 1e-3))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", family(mu + x), obs=y)

    x = torch.zeros(2, dtype=F64)
    torch.manual_seed(0)
    reference = family(x).sample((DRAWS,)).double()
    found = fit(model, [(x, reference[0])]).predict((x,), draws=DRAWS)["y"].double()
    # Two samples differ by √2 standard errors. These families' kurtosis is up to 6.
    assert ((found.mean(0) - reference.mean(0)) / reference.std(0)).abs().max() < 1.5 * MEAN
    assert (found.var(0) / reference.var(0) - 1).abs().max() < 2.5 * VARIANCE
    assert found.T.corrcoef()[0, 1].abs() < MEAN


def test_the_ensemble_knows_its_support_and_shape():
    data = logistic_data(20)
    ensemble = fit(logistic, [data]).ensemble({"x": data["x"][:3]})["y"]
    found = ensemble.log_prob(torch.tensor([1, 2, 0]))
    assert_close(
        found.exp(), torch.stack([ensemble.probs[0], found.new_zeros(()), 1 - ensemble.probs[2]])
    )
    for wrong in (torch.ones(3, 1), torch.ones(4)):
        with pytest.raises(pyrofed.DataError, match="'y'"):
            ensemble.log_prob(wrong)


def test_a_missing_covariate_is_named(conjugate):
    with pytest.raises(pyrofed.DataError, match="'x'"):
        conjugate[0].predict({})
    with pytest.raises(pyrofed.DataError, match="'x'"):
        conjugate[0].predict({"x": torch.full((2, 3), torch.nan)})


def test_an_estimate_predicts_at_its_values():
    data, _ = regression()
    estimate = fit(linear, [data], method=pyrofed.baselines.ADMM(10.0))
    assert_close(estimate.ensemble(data)["y"].mean, data["x"] @ estimate.values["beta"])


def skewed(y=None):
    with pyro.plate("groups", 2):
        rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
        pyro.sample("y", dist.Poisson(rate), obs=y)


@pytest.mark.parametrize("parallel", [False, True])
def test_the_guide_gives_the_corrected_posterior_in_predictive(parallel):
    posterior = fit(skewed, [{"y": torch.tensor([0.0, 3.0])}])
    torch.manual_seed(0)
    found = Predictive(skewed, guide=posterior.guide, num_samples=1000, parallel=parallel)()
    exact = dist.Gamma(torch.tensor([1.0, 4.0]), 2.0)
    assert found["y"].shape == (1000, 2)
    assert ((found["rate"].mean(0) - exact.mean) / exact.stddev).abs().max() < 4 / 1000**0.5
    assert (found["rate"].std(0) / exact.stddev - 1).abs().max() < 4 * (2 / 1000) ** 0.5


def test_the_gaussians_guide_has_the_right_density_in_an_elbo():
    def model(y):
        with pyro.plate("groups", 2):
            size = pyro.sample("size", dist.LogNormal(0.0, 1.0))
            pyro.sample("y", dist.Normal(size.log(), 1.0), obs=y)

    y = torch.tensor([0.5, -1.0], dtype=F64)
    guide, evidence = fit(model, [(y,)]).gaussian.guide, dist.Normal(0.0, 2**0.5).log_prob(y).sum()
    # The guide is exact here, so every draw's ELBO is the evidence.
    for elbo in (Trace_ELBO(), Trace_ELBO(5, max_plate_nesting=1, vectorize_particles=True)):
        assert -elbo.loss(model, guide, y) == pytest.approx(float(evidence), abs=1e-6)


def test_arviz_gets_the_draws_and_gives_no_r_hat(conjugate):
    posterior, x, _ = conjugate
    data = posterior.to_arviz(500, data={"x": x})
    assert data.posterior_predictive["y"].shape == (1, 500, 5)
    table = arviz.summary(data, round_to=8)
    assert_close(
        torch.tensor(table["mean"].astype(float).to_numpy()), posterior.sample(500)["beta"].mean(0)
    )
    assert table["r_hat"].astype(float).isna().all()


def joint_model(patient, baseline, y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    with pyro.plate("patients", len(baseline)):
        effect = pyro.sample("effect", dist.Normal(mu, 5.0))
        pyro.sample("baseline", dist.Normal(effect, 0.1), obs=baseline)
    with pyro.plate("visits", len(patient)):
        pyro.sample("y", dist.Normal(effect[patient], 0.1), obs=y)


def test_a_patient_with_an_outcome_of_its_own_keeps_its_effect():
    level = torch.tensor([4.0, -1.0, -6.0], dtype=F64)
    data = {"patient": torch.arange(3), "baseline": level, "y": level}
    found = fit(joint_model, [data], local=["effect"]).predict(data, given=data)["y"]
    assert (found.mean(0) - level).abs().max() < 0.03  # the predictive sd is 0.12


@pytest.mark.parametrize("plated", [True, False])
def test_a_rows_own_latent_is_integrated_out_of_its_density(plated):
    def model(se, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 1e-3))
        with pyro.plate("rows", len(se)) if plated else nullcontext():
            theta = pyro.sample("theta", dist.Normal(mu + torch.zeros_like(se), 3.0))
            pyro.sample("y", dist.Normal(theta, se), obs=y)

    se, y = torch.full((3,), 0.01, dtype=F64), torch.tensor([0.0, 4.0, -9.0], dtype=F64)
    posterior = fit(model, [(se, y)], local=["theta"])
    # Draws from theta's prior would all miss so narrow a likelihood.
    exact = dist.Normal(0.0, (9 + se**2).sqrt()).log_prob(y)
    found = posterior.ensemble((se,), 100, given=(se, y))["y"].log_prob(y)
    assert_close(found, exact, atol=1e-3, rtol=0)
    assert posterior.score([(se, y)], draws=100).log_density == pytest.approx(
        float(exact.mean()), abs=1e-3
    )


def test_data_of_another_form_than_the_fits_is_refused():
    def model(x, offset=None, y=None):
        mean = pyro.sample("b", dist.Normal(0.0, 1.0)) * x + (0 if offset is None else offset)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x = randn(4, seed=0)
    posterior = fit(model, [(x, x, x)])
    with pytest.raises(pyrofed.DataError, match="'offset'"):
        posterior.predict({"x": x, "ofset": x})
    with pytest.raises(pyrofed.DataError, match=r"'x'.*\(4, 1\)"):
        posterior.predict({"x": x[:, None], "offset": x})
    assert posterior.predict({"x": x, "offset": None, "unused": x}, 2)["y"].shape == (2, 4)


def test_a_local_prior_written_as_a_factor_is_not_ignored_for_a_new_client():
    def model(x, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        effect = pyro.sample("effect", dist.Normal(0.0, 10.0))
        pyro.factor("shrink", -(effect**2))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mu * x + effect, 1.0), obs=y)

    x = randn(4, seed=0)
    posterior = fit(model, [(x, x)], local=["effect"])
    assert posterior.score([(x, x)], given=[(x, x)]).observations == 4
    with pytest.raises(pyrofed.ModelError, match="'shrink'"):
        posterior.predict((x,))


@pytest.mark.filterwarnings("error")
def test_binomial_counts_are_predicted_without_a_warning():
    def model(tries, wins=None):
        chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(tries)):
            pyro.sample("wins", dist.Binomial(tries, chance), obs=wins)

    posterior = fit(model, [{"tries": [20], "wins": [5]}, {"tries": [10], "wins": [4]}])
    wins = posterior.predict({"tries": [10, 100]}, draws=DRAWS)["wins"]
    truth = dist.BetaBinomial(10.0, 22.0, torch.tensor([10.0, 100.0]))
    assert_moments(wins.mean(0), wins.var(0), truth.mean, truth.variance)


def test_the_point_at_the_mean_predicts_without_the_posteriors_spread(conjugate):
    posterior, x, _ = conjugate
    point = posterior.at_mean().ensemble({"x": x}, draws=2)["y"]
    assert_close(point.mean, x @ posterior.gaussian.loc)
    assert_close(point.variance, torch.ones(len(x), dtype=F64))

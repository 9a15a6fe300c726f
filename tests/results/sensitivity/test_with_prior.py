"""`with_prior` gives the posterior of the other prior, or refuses."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fit, randn
from scipy import stats

import pyrofed
from pyrofed import ModelError, SettingsError

X = randn(12, seed=0)
Y = 0.8 * X + randn(12, seed=1)
LINE = [{"x": X[:5], "y": Y[:5]}, {"x": X[5:], "y": Y[5:]}]
COUNTS = [{"y": torch.tensor([2.0, 0.0, 1.0])}, {"y": torch.tensor([3.0, 1.0])}]


def line(x, y=None, loc=0.0, scale=2.0, noise=1.0, penalty=None):
    slope = pyro.sample("slope", dist.Normal(torch.tensor(loc), scale))
    if penalty:
        pyro.factor("penalty", -penalty * slope**2 / 2)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def counts(prior):
    def model(y):
        rate = pyro.sample("rate", prior())
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    return model


@pytest.fixture(scope="module")
def wide():
    return fit(line, LINE, constants={"scale": 2.0})


@pytest.fixture(scope="module")
def skewed():
    return fit(counts(lambda: dist.Gamma(1.0, 0.2)), COUNTS)


def assert_moments(posterior, mean, sd):
    """Four Monte Carlo errors. That of an sd is about 1/√2 of a mean's, or twice that if skewed."""
    (row,) = posterior.summary().itertuples()
    error = 4 * sd / np.sqrt(row.ess)
    assert row.ess > 400
    assert row.mean == pytest.approx(mean, abs=error)
    assert row.sd == pytest.approx(sd, abs=1.4 * error)


def assert_evidence(posterior, expected):
    assert posterior.log_evidence_se < 0.05
    assert posterior.log_evidence == pytest.approx(expected, abs=4 * posterior.log_evidence_se)


def test_a_normal_prior_gives_the_conjugate_posterior_and_its_evidence(wide):
    sceptical = wide.with_prior(partial(line, loc=0.1), constants={"scale": 0.4})
    precision = float(X @ X) + 0.4**-2
    assert_moments(sceptical, (float(X @ Y) + 0.1 / 0.4**2) / precision, precision**-0.5)
    marginal = stats.multivariate_normal(0.1 * X, np.eye(12) + 0.4**2 * np.outer(X, X))
    assert_evidence(sceptical, marginal.logpdf(Y))
    assert not sceptical.approximate
    assert float(sceptical.gaussian.precision) == pytest.approx(precision, rel=0.05)


def test_a_factor_that_needs_no_data_counts_as_prior(wide):
    precision = float(X @ X) + 0.25 + 5
    penalised = wide.with_prior(partial(line, penalty=5.0))
    assert_moments(penalised, float(X @ Y) / precision, precision**-0.5)


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (lambda: dist.Gamma(4.0, 4.0), stats.gamma(4, scale=0.25)),
        (lambda: dist.Uniform(0.5, 2.0), stats.uniform(0.5, 1.5)),
    ],
)
def test_weighted_draws_follow_a_prior_with_the_same_support_or_another(skewed, prior, density):
    rate = np.linspace(0, 12, 120_001)
    joint = density.pdf(rate) * stats.poisson(rate[:, None]).pmf([2, 0, 1, 3, 1]).prod(1)
    mean = np.average(rate, weights=joint)
    moved = skewed.with_prior(counts(prior))
    assert_moments(moved, mean, np.average((rate - mean) ** 2, weights=joint) ** 0.5)
    assert_evidence(moved, np.log(joint.sum() * 1e-4))


def test_the_result_is_saved_and_loaded_with_its_own_model(skewed, tmp_path):
    model = counts(lambda: dist.Uniform(0.5, 2.0))
    moved = skewed.with_prior(model)
    moved.save(tmp_path / "moved")
    loaded = pyrofed.load(tmp_path / "moved", model)
    assert loaded.summary().equals(moved.summary())
    assert loaded.log_evidence == moved.log_evidence
    with pytest.raises(pyrofed.FileError, match="another model"):
        pyrofed.load(tmp_path / "moved", counts(lambda: dist.Gamma(1.0, 0.2)))


def hinged(x, y=None, scale=2.0):
    line(x.clamp(max=65), y, scale=scale)


def with_intercept(x, y=None, scale=2.0):
    line(x, y - pyro.sample("intercept", dist.Normal(0.0, 1.0)), scale=scale)


def scaled_by_data(x, y=None, scale=2.0):
    line(x, y, scale=1 + x.abs().mean())


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (partial(line, noise=1.01), "density of site 'y'"),
        (hinged, "density of site 'y'"),
        (with_intercept, "further shared site 'intercept'"),
        (scaled_by_data, "depends on the data"),
        (lambda y, scale: None, "no argument 'x'"),
    ],
)
def test_a_model_that_differs_in_more_than_its_prior_is_refused(wide, model, problem):
    with pytest.raises(ModelError, match=problem):
        wide.with_prior(model)


def test_the_prior_of_a_local_site_is_part_of_the_likelihood():
    def model(x, y=None, spread=1.0):
        line(x, y - pyro.sample("own", dist.Normal(0.0, spread)))

    with pytest.raises(ModelError, match="site 'own'"):
        fit(model, LINE, local="own").with_prior(partial(model, spread=2.0))


def test_a_prior_that_leads_away_from_the_draws_is_refused(wide):
    with pytest.raises(SettingsError, match="moves it so far"):
        wide.with_prior(partial(line, loc=-1.0), constants={"scale": 0.2})
    narrow = fit(line, LINE, constants={"scale": 0.1})
    with pytest.raises(SettingsError, match="cannot be reweighted accurately"):
        narrow.with_prior(line, constants={"scale": 2.0})


def test_a_prior_that_opens_an_edge_is_refused_only_if_the_posterior_is_near_it():
    model = counts(lambda: dist.Exponential(0.01))
    with pytest.raises(SettingsError, match="values of 'rate' that the old one cut off"):
        fit(counts(lambda: dist.Uniform(0.0, 2.0)), COUNTS).with_prior(model)
    far = fit(counts(lambda: dist.Uniform(0.0, 50.0)), COUNTS).with_prior(model)
    assert_moments(far, 8 / 5.01, 8**0.5 / 5.01)


def test_an_unverified_posterior_is_refused():
    rough = fit(line, LINE, method=pyrofed.BayesADMM(correct=False))
    with pytest.raises(SettingsError, match="Only a verified posterior"):
        rough.with_prior(line)

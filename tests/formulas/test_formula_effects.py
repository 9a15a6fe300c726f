"""Groups, smooths, priors and imputation, against posteriors that are known by linear algebra."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.formula.api as smf
import torch
from formula_tools import fit, split, table
from scipy import optimize, stats
from scipy.interpolate import BSpline
from statsmodels.tools.numdiff import approx_hess

import pyrofed
from pyrofed.dictionary.coding import MissingValuesWarning

#: A prior that fixes a scale at 1, to within 0.1%, so that the posterior is Gaussian.
ONE = "LogNormal(0, 0.001)"
WIDE = {"Intercept": "Normal(0, 10)", "coefficients": "Normal(0, 10)", "sigma": ONE, "sd": ONE}


def simulated(rows=120, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "site": np.repeat(["a", "b", "c"], rows // 3),
            "x": random.normal(2, 1, rows),
            "ward": random.choice(["w1", "w2", "w3"], rows),
            "drug": random.choice(["p", "q", "r", "s"], rows),
        }
    )
    shifts = frame.ward.map({"w1": -2, "w2": 0, "w3": 2}) + (frame.drug == "q")
    return frame.assign(y=1 + frame.x + shifts + random.normal(size=rows))


def exact(y, fixed, *effects):
    """The mean and the covariance under `WIDE`."""
    x = np.column_stack([fixed, *effects]).astype(float)
    precision = np.where(np.arange(x.shape[1]) < fixed.shape[1], 0.01, 1.0)
    covariance = np.linalg.inv(x.T @ x + np.diag(precision))
    return covariance @ x.T @ y, covariance


def assert_moments(draws, mean, covariance):
    """Within four Monte Carlo errors of 1,000 effective draws, which the correction exceeds."""
    sd = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(0).numpy() - mean) / sd, 0, atol=4 / np.sqrt(1000))
    np.testing.assert_allclose(draws.std(0).numpy() / sd, 1, atol=4 / np.sqrt(2000))


def columns(draws, *names):
    return torch.column_stack([draws[name] for name in names])


def test_groups_that_cross_clients_are_shared_and_named():
    rows = simulated()
    rows = rows[(rows.site != "a") | (rows.drug != "p")]
    posterior = fit("y ~ x + (1 + x || drug)", split(rows, "site"), priors=WIDE)
    drugs = pd.get_dummies(rows.drug).to_numpy()
    fixed = np.column_stack([np.ones(len(rows)), rows.x])
    moments = exact(rows.y, fixed, drugs, drugs * rows[["x"]].to_numpy())
    names = ("Intercept", "x", "Intercept|drug", "x|drug")
    assert_moments(columns(posterior.sample(8000), *names), *moments)
    assert "x|drug[q]" in posterior.summary().index


def test_groups_inside_a_client_keep_their_effects_in_new_rows():
    rows = simulated()
    clients = split(rows, "site")
    posterior = fit("y ~ x + (1 | client/ward)", clients, priors=WIDE)
    fixed = np.column_stack([np.ones(len(rows)), rows.x])
    wards = pd.get_dummies(rows.site + rows.ward)
    mean, covariance = exact(rows.y, fixed, pd.get_dummies(rows.site), wards)
    draws = posterior.sample(4000, given=clients["b"])
    own = [0, 1, 3, 8, 9, 10]
    names = ("Intercept", "x", "Intercept|client", "Intercept|client:ward")
    assert_moments(columns(draws, *names), mean[own], covariance[np.ix_(own, own)])

    # One ward that the client has, and one that it has not, whose name sorts first.
    new = pd.DataFrame({"x": 0.0, "ward": ["w3", "new"]})
    picks = np.zeros((2, len(mean)))
    picks[:, [0, 3]] = picks[0, 10] = 1
    predictive = picks @ covariance @ picks.T + np.diag([1, 2])
    predicted = posterior.predict(new, 4000, given=clients["b"])["y"]
    assert_moments(predicted, picks @ mean, predictive)
    held_out = {"b": new[:1].assign(y=2.0)}
    density = stats.norm(picks[0] @ mean, predictive[0, 0] ** 0.5).logpdf(2.0)
    # The log of a mean of 1,000 densities, which vary by less than their own size.
    assert posterior.score(held_out, clients).log_density == pytest.approx(density, abs=0.12)
    assert "w3" not in str(posterior.model.as_data())


def test_correlated_slopes_match_a_pooled_mixed_model():
    rows = table("life_expectancy").assign(decade=lambda t: (t.year - 1980) / 10)
    summary = fit("life ~ decade + (1 + decade | client)", split(rows, "country")).summary()
    pooled = smf.mixedlm("life ~ decade", rows, groups="country", re_formula="~decade").fit()
    sds = np.sqrt(np.diag(pooled.cov_re))
    correlation = pooled.cov_re.iloc[0, 1] / sds.prod()
    estimate = [*pooled.fe_params, pooled.scale**0.5, *sds, correlation]
    assert summary.index[-2:].tolist() == ["sd(decade|client)", "cor(Intercept,decade|client)"]
    # Skew moves a mean from the estimate by about 1 / (2√n) sds for each of the six parameters.
    allowed = 6 / (2 * np.sqrt(142)) * summary["sd"] + 4 * summary["mcse"]
    assert ((summary["mean"] - estimate).abs() < allowed).all()


def test_a_smooth_is_a_p_spline_with_a_penalty_on_second_differences():
    rows = simulated().assign(y=lambda t: t.y + 3 * np.sin(2 * t.x))
    priors = WIDE | {"Intercept": "Normal(0, 1000)", "coefficients": "Normal(0, 1000)"}
    declared = {"x": pyrofed.Number(-2, 6)}
    posterior = fit("y ~ s(x, k=11)", split(rows, "site"), priors=priors, columns=declared)
    splines = BSpline(np.arange(-5.0, 10.0), np.eye(11), 3)
    penalty = np.diff(np.eye(11), 2, axis=0).T @ np.diff(np.eye(11), 2, axis=0)
    # An sd of 1 is that of the curve about its own best line, on average over the range.
    grid = np.linspace(-2, 6, 4001)
    line = np.vander(grid, 2)
    wiggles = splines(grid) - line @ np.linalg.lstsq(line, splines(grid))[0]
    variance = (wiggles @ np.linalg.pinv(penalty) * wiggles).sum(1).mean()
    covariance = np.linalg.inv(splines(rows.x).T @ splines(rows.x) + variance * penalty)
    at = np.array([0.0, 1.0, 2.5, 4.0, 5.5])
    mean = splines(at) @ covariance @ splines(rows.x).T @ rows.y
    predicted = posterior.predict({"x": at}, 8000)["y"]
    assert_moments(predicted, mean, splines(at) @ covariance @ splines(at).T + np.eye(5))


def test_a_given_prior_is_on_the_coefficient_that_is_reported():
    rows = simulated().assign(x=lambda t: t.x + 100)
    priors = {"Intercept": dist.Normal(-5.0, 0.1), "ward[w2]": "Normal(3, 2)", "x": "Laplace(1, 3)"}
    model = pyrofed.formula("y ~ ward * x", priors=priors).for_clients([rows])
    site = pyro.poutine.trace(model).get_trace(**model.arguments(rows)).nodes["scaled coefficients"]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        scaled = site["fn"].sample((4000,))
    draws = model.report({"scaled coefficients": scaled, "sigma": torch.ones(4000)})
    laws = {
        "Intercept": stats.norm(-5, 0.1),
        "ward[w2]": stats.norm(3, 2),
        "x": stats.laplace(1, 3),
    }
    for name, law in laws.items():
        assert stats.kstest(draws[name], law.cdf).pvalue > 0.001
    assert model.priors["Intercept"] == "Normal(-5, 0.1)"
    # The other three coefficients keep their standard normal priors, and the map is linear.
    given = sum(law.logpdf(draws[name]) for name, law in laws.items())
    others = stats.norm.logpdf(scaled[:, [2, 4, 5]]).sum(1)
    assert np.ptp(site["fn"].log_prob(scaled).numpy() - given - others) < 1e-6


@pytest.mark.parametrize("terms", ["ward * x", "ward / x", "0 + ward + x"])
@pytest.mark.parametrize("declared", [False, True])
def test_default_priors_are_weak_in_any_units_and_with_any_origin(terms, declared):
    rows = simulated(300).assign(x=lambda t: 1980 + t.x / 100, y=lambda t: 1e6 + 1000 * t.y)
    # The rows lie at one end of each declared range.
    ranges = {"x": pyrofed.Number(1979.9, 1980.4), "y": pyrofed.Number(0, 1.1e6)}
    posterior = fit(f"y ~ {terms}", split(rows, "site"), columns=ranges if declared else None)
    pooled = smf.ols(f"y ~ {terms}", rows).fit()
    names = pooled.params.index.str.replace("T.", "")
    summary = posterior.summary().loc[names]
    # A prior of 2.5 sds pulls an estimate by about 1 / (2.5² √n) standard errors for each sd.
    allowed = 0.05 * pooled.bse.to_numpy() + 4 * summary["mcse"]
    assert ((summary["mean"] - pooled.params.to_numpy()).abs() < allowed).all()


def test_a_horseshoe_gives_the_posterior_that_quadrature_does():
    rows = simulated().assign(y=lambda t: np.random.default_rng(1).normal(0.15 * t.x))
    priors = {"Intercept": "Normal(0, 1000)", "x": "Horseshoe(0.05)", "sigma": ONE}
    posterior = fit("y ~ x", split(rows, "site"), priors=priors)
    shares = stats.halfcauchy.ppf((np.arange(1000) + 0.5) / 1000)
    scales = 0.05 * np.outer(shares, shares).ravel()
    variances = (rows.y.std(ddof=0) / rows.x.std(ddof=0)) ** 2 / (scales**-2 + 2.5**-2)
    information = len(rows) * rows.x.var(ddof=0)
    slope = np.polyfit(rows.x, rows.y, 1)[0]
    weights = stats.norm.pdf(slope, 0, np.sqrt(variances + 1 / information))
    mean = np.average(slope * variances / (variances + 1 / information), weights=weights)
    row = posterior.summary().loc["x"]
    assert row["mean"] == pytest.approx(mean, abs=4 * row["mcse"])
    assert abs(slope - mean) > 12 * row["mcse"]


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"age": "Normal(0, 1)"}, "takes priors for 'Intercept', 'x'"),
        ({"sigma": "Normal(0, 1)"}, "must be one of HalfNormal"),
        ({"x": "Normal(0, -1)"}, "positive `scale`"),
        ({"x": "Normal(0)"}, r"needs Normal\(loc, scale\)"),
        ({"x": dist.Normal(torch.zeros(2), 1.0)}, "of one value"),
        ({"Intercept": "horseshoe"}, "must be one of Normal"),
    ],
)
def test_a_prior_that_cannot_apply_is_refused(priors, message):
    with pytest.raises(pyrofed.SettingsError, match=message):
        pyrofed.formula("y ~ x", priors=priors).for_clients([simulated()])


def incomplete(draw_z):
    """z is missing more often where y is high, and one client never recorded it."""
    random = np.random.default_rng(2)
    rows = simulated(600)[["site", "x"]]
    rows["z"] = draw_z(random, rows.x)
    rows["y"] = random.normal(1 + 0.5 * rows.x + 1.5 * rows.z)
    is_gap = (random.random(600) < stats.norm.cdf(rows.y - rows.y.mean() - 1)) | (rows.site == "c")
    rows.loc[is_gap, "z"] = np.nan
    clients = split(rows, "site")
    clients["c"] = clients["c"].drop(columns="z")
    return rows, clients


def continuous_gaps(rows, v):
    """log p(y | x, z) with a missing z integrated out, and log p(z | x) where z is there."""
    a, b, c, sigma, d, e, tau = v
    usual = d + e * rows.x
    is_gap = rows.z.isna()
    sd = np.where(is_gap, np.hypot(sigma, c * tau), sigma)
    outcome = stats.norm.logpdf(rows.y, a + b * rows.x + c * rows.z.fillna(usual), sd)
    return outcome.sum(), np.nansum(stats.norm.logpdf(rows.z, usual, tau))


def binary_gaps(rows, v):
    a, b, c, sigma, d, e = v
    share = stats.logistic.cdf(d + e * rows.x)
    no, yes = (stats.norm.pdf(rows.y, a + b * rows.x + c * z, sigma) for z in (0, 1))
    z = np.where(rows.z.isna(), share, rows.z)
    known = rows.z * np.log(share) + (1 - rows.z) * np.log1p(-share)
    return np.log(z * yes + (1 - z) * no).sum(), known.sum()


@pytest.mark.parametrize(
    ("draw_z", "log_likelihoods", "start"),
    [
        (lambda random, x: random.normal(x), continuous_gaps, [1, 0.5, 1.5, 1, 0, 1, 1]),
        (lambda random, x: 1.0 * (random.logistic(x) > 2), binary_gaps, [1, 0.5, 1.5, 1, -2, 1]),
    ],
    ids=["continuous", "binary"],
)
def test_imputation_gives_the_estimates_of_the_observed_data_s_likelihood(
    draw_z, log_likelihoods, start
):
    rows, clients = incomplete(draw_z)
    with pytest.warns(MissingValuesWarning, match="c has no column 'z'"):
        posterior = fit("y ~ x + z", clients, missing="impute")

    def loss(v):
        return -sum(log_likelihoods(rows, v))

    estimate = optimize.minimize(loss, start, method="BFGS").x
    errors = np.sqrt(np.diag(np.linalg.inv(approx_hess(estimate, loss))))[:4]
    summary = posterior.summary()
    # Skew moves a mean by about 1 / (2√n) sds for each parameter, with n the rows that have z.
    allowed = len(start) / (2 * np.sqrt(rows.z.count())) + 4 / np.sqrt(summary["ess"])
    assert ((summary["mean"] - estimate[:4]).abs() / errors < allowed).all()
    np.testing.assert_allclose(summary["sd"], errors, rtol=0.1)

    # Scores are of the outcome alone. Leaving a row out costs at most 1 for each parameter.
    in_sample = log_likelihoods(rows, estimate)[0]
    assert posterior.loo(clients, 300).elpd == pytest.approx(in_sample, abs=len(start))
    assert list(posterior.predict(clients["c"].drop(columns="y"), 5)) == ["y"]


def test_imputation_allows_for_clients_that_differ_in_the_covariate():
    random = np.random.default_rng(3)
    site = np.repeat(np.arange(5), 30)
    z = random.normal(3.0 * site)
    rows = pd.DataFrame({"site": site, "z": z, "y": random.normal(z, 0.5)})
    rows.loc[random.random(150) < 0.4, "z"] = np.nan
    model = pyrofed.formula("y ~ z + (1 | client)", impute="z")
    with pytest.warns(MissingValuesWarning):
        posterior = pyrofed.fit(
            model, split(rows, "site"), method=pyrofed.BayesADMM(correct=False), progress=False
        )
    # Gaps at random leave the complete cases unbiased.
    complete = smf.ols("y ~ z", rows.dropna()).fit()
    slope = posterior.summary().loc["z", "mean"]
    assert slope == pytest.approx(complete.params["z"], abs=2 * complete.bse["z"])


def test_gaps_are_refused_unless_the_user_chooses_and_complete_cases_are_counted():
    rows = simulated()
    rows.loc[[3, 50, 51], "x"] = np.nan
    clients = split(rows, "site")
    with pytest.raises(pyrofed.DataError, match="'x' of client 'a' has no value in row 3"):
        fit("y ~ x", clients)
    with pytest.warns(MissingValuesWarning, match="Left out 3 of 120 rows"):
        posterior = fit("y ~ x", clients, missing="drop")
    assert posterior.notes == ["Left out 3 of 120 rows as incomplete."]
    complete = fit("y ~ x", split(rows.dropna(), "site"))
    np.testing.assert_allclose(posterior.summary(), complete.summary())
    with pytest.warns(MissingValuesWarning, match="Left out 3 of 120 rows"):
        posterior.score(clients, draws=5)
    with pytest.raises(pyrofed.DataError, match="has gaps"):
        posterior.predict(rows)

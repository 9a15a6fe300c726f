"""Averages, ratios, sites' effects and other priors for formulas, on a real trial."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure
from problems import fit
from scipy.special import expit

import pyrofed
from pyrofed import ModelError, SettingsError, formula, plots

ROWS = pd.read_csv("models/data/birthweight.csv")
ROWS["arm"] = ROWS.pop("treated").map({0: "control", 1: "treated"})
ROWS["low"] = 1 * (ROWS["grams"] < 2800)
CLIENTS = dict(list(ROWS.groupby("hospital")))
TEXT = "low ~ arm * age + smoked"
UNCORRECTED = {"method": pyrofed.BayesADMM(correct=False)}


@pytest.fixture(scope="module")
def posterior():
    return fit(formula(TEXT, "bernoulli"), CLIENTS)


def test_an_average_works_the_interactions_out_again(posterior):
    b = {name: draws.numpy() for name, draws in posterior.sample(40).items()}
    logits = b["Intercept"] + b["arm[treated]"] + 30 * (b["age"] + b["arm[treated]:age"])
    expected = expit(logits[:, None] + np.outer(b["smoked"], ROWS["smoked"])).mean(1)
    actual = posterior.average(CLIENTS, {"arm": "treated", "age": [20, 30]}, 40)["low"]
    np.testing.assert_allclose(actual[:, 1], expected, 1e-10)


def test_a_risk_difference_and_an_odds_ratio_match_statsmodels(posterior):
    pooled = smf.logit(TEXT, ROWS).fit(disp=False)
    effects = pooled.get_margeff(dummy=True).summary_frame().loc["smoked"]
    risk = posterior.average(CLIENTS, {"smoked": [0, 1]})["low"]
    difference = risk[:, 1] - risk[:, 0]
    # A posterior differs from the normal limit by about 1/√events of an sd, here 0.1, and 2,000
    # draws err by 0.02 of one.
    mean, error = effects["dy/dx"], effects["Std. Err."]
    assert float(difference.mean()) == pytest.approx(mean, abs=0.2 * error)
    assert float(difference.std()) == pytest.approx(error, rel=0.1)
    ends = posterior.summary(0.95, exp=True).loc["smoked", ["2.5%", "97.5%"]]
    limit = 0.3 * pooled.bse["smoked"]  # a tail's quantile has twice the error of a mean
    np.testing.assert_allclose(np.log(ends), pooled.conf_int().loc["smoked"], atol=limit)


@pytest.mark.parametrize(
    ("at", "problem"),
    [
        ({"arm": "placebo"}, "one of 'control', 'treated'"),
        ({"grams": 1}, r"columns are \['arm', 'age', 'smoked'\]"),
        ({"low": 1}, "is the outcome"),
    ],
)
def test_at_takes_only_the_formulas_columns_and_levels(posterior, at, problem):
    with pytest.raises(SettingsError, match=problem):
        posterior.average(CLIENTS, at)


def test_setting_a_column_brings_no_incomplete_row_back():
    rows = ROWS.assign(smoked=ROWS["smoked"].where(ROWS["age"] < 30))
    with pytest.warns(pyrofed.PyrofedWarning, match="Left out"):
        posterior = fit(formula("grams ~ age + smoked", missing="drop"), [rows], **UNCORRECTED)
    b = posterior.sample(40)
    expected = b["Intercept"] + b["smoked"] + b["age"] * rows.dropna()["age"].mean()
    np.testing.assert_allclose(posterior.average([rows], {"smoked": 1}, 40)["grams"], expected)
    with pytest.raises(SettingsError, match="no log ratios"):
        posterior.summary(exp=True)


def test_a_cox_average_is_the_risk_by_a_given_time():
    rows = pd.read_csv("models/data/preterm.csv")
    clients = rows.groupby("hospital")
    posterior = fit(formula("Surv(days, ended) ~ treated", "cox"), clients, **UNCORRECTED)
    risk = posterior.average(clients, {"days": 250, "treated": 1})["ended"]
    survival = posterior.survival({"treated": [1]}, [250])
    assert 1 - float(risk.quantile(0.5)) == pytest.approx(survival.table["survival"].item())
    with pytest.raises(SettingsError, match="must set 'days'"):
        posterior.average(clients, {"treated": 1})


def test_another_prior_gives_what_its_own_fit_gives(posterior, tmp_path):
    priors = {"smoked": "Normal(0, 0.5)"}
    model = formula(TEXT, "bernoulli", priors=priors)
    moved, refitted = posterior.with_prior(model), fit(model, CLIENTS)
    actual, expected = moved.summary(), refitted.summary()
    errors = np.hypot(actual["mcse"], expected["mcse"])
    assert (abs(actual["mean"] - expected["mean"]) < 4 * errors).all()
    error = np.hypot(moved.log_evidence_se, refitted.log_evidence_se)
    assert moved.log_evidence == pytest.approx(refitted.log_evidence, abs=4 * error)
    posterior.with_prior(priors).save(tmp_path / "moved")
    loaded = pyrofed.load(tmp_path / "moved")
    assert loaded.summary().equals(actual) and loaded.model.priors["smoked"] == "Normal(0, 0.5)"
    for other in (formula(TEXT.replace("age", "log(age)"), "bernoulli"), lambda **data: None):
        with pytest.raises(ModelError, match="fit of its own"):
            posterior.with_prior(other)


def test_a_sites_coefficient_is_the_shared_one_plus_its_deviation():
    posterior = fit(formula("low ~ arm + (1 | client)", "bernoulli"), CLIENTS, **UNCORRECTED)
    own, deviation = (
        posterior.site_effects(CLIENTS, name, draws=200)["mean"]
        for name in ("Intercept", "Intercept|client")
    )
    np.testing.assert_allclose(own - deviation, float(posterior.sample(200)["Intercept"].mean()))
    ax = plots.site_effects(posterior, CLIENTS, "Intercept", ax=Figure().subplots(), exp=True)
    overall = posterior.summary(1e-9).loc["Intercept", "50%"]
    assert ax.lines[0].get_xdata()[-1] == pytest.approx(np.exp(overall))
    plain, ratios = posterior.summary(), posterior.summary(exp=True)
    assert list(plain.index[plain["mean"] == ratios["mean"]]) == ["sd(Intercept|client)"]
    ax = plots.forest(posterior, exp=True, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["arm[treated]"]

"""Cox formulas give the hazard ratios and the curves of the pooled rows."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from statsmodels.duration.survfunc import SurvfuncRight
from survival_tools import assert_near_maximum, pooled_cox, pregnancies, stays

import pyrofed
from pyrofed.survival.cox import RiskSets

COVARIATES = ["aged_80", "urgent", "emergency"]
TERMS = " + ".join(COVARIATES)


def regions():
    """The stays, with the hospitals in five groups."""
    return stays().assign(region=lambda t: t["hospital"].factorize()[0] % 5)


def fitted(text, table, by="region", **options):
    model = pyrofed.formula(text, "cox", **options)
    return pyrofed.fit(model, table.groupby(by), progress=False)


@pytest.fixture(scope="module")
def stratified():
    return fitted(f"Surv(days, died) ~ {TERMS} + strata(client)", regions())


@pytest.fixture(scope="module")
def shared():
    return fitted("Surv(days, ended) ~ treated + hypertension", pregnancies(), "hospital")


def test_strata_give_the_hazard_ratios_of_statsmodels(stratified):
    table = regions()
    assert list(stratified.summary().index) == COVARIATES
    expected = pooled_cox(table, COVARIATES, strata=table["region"]).fit()
    assert_near_maximum(stratified.summary(), expected)


def test_late_entry_inner_strata_and_an_event_in_words_do_too():
    table = regions().assign(status=lambda t: t["died"].map({0: "home", 1: "dead"}))
    text = "Surv(entry, days, status == 'dead') ~ urgent + emergency + strata(client, aged_80)"
    strata = 2 * table["region"] + table["aged_80"]
    expected = pooled_cox(table, COVARIATES[1:], strata=strata, entry=table["entry"]).fit()
    assert_near_maximum(fitted(text, table).summary(), expected)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_shared_baseline_gives_the_hazard_ratios_of_one_pooled_stratum(is_late):
    table = regions()
    posterior = fitted(f"Surv({'entry, ' * is_late}days, died) ~ {TERMS}", table)
    expected = pooled_cox(table, COVARIATES, entry=table["entry"] if is_late else None).fit()
    # A smooth baseline and a free one give estimates that correlate by over 0.99, and so differ
    # by about 0.14 sd.
    assert_near_maximum(posterior.summary(), expected, shift=0.35)


def test_curves_under_a_shared_baseline_follow_kaplan_and_meier(shared):
    curves = shared.survival({"treated": [0, 1], "hypertension": 0}, times=[200, 240, 259])
    for arm, rows in pregnancies().query("hypertension == 0").groupby("treated"):
        pooled = SurvfuncRight(rows["days"], rows["ended"])
        last = curves.table.loc[arm, 259.0]
        # At the end both count the same events, so they differ by much less than their noise.
        assert last["survival"] == pytest.approx(
            pooled.surv_prob[-1], abs=pooled.surv_prob_se[-1] / 2
        )
        width = (last["upper"] - last["lower"]) / (2 * 1.96)
        assert width == pytest.approx(pooled.surv_prob_se[-1], rel=0.15)
    assert curves.table.index.names == ["treated", "days"]


def test_a_prediction_is_whether_the_event_comes_by_the_rows_time(shared):
    rows = pd.DataFrame({"treated": 0, "hypertension": 1, "days": [200, 259]})
    risks = shared.predict(rows, draws=4000)["ended"].double().mean(0)
    curve = shared.survival(rows[:1], times=rows["days"]).table["survival"]
    # Four standard errors of 4,000 draws.
    np.testing.assert_allclose(risks, 1 - curve, atol=0.032)


def test_a_clients_own_curve_has_the_baseline_of_statsmodels(stratified):
    table = regions()
    expected = pooled_cox(table, COVARIATES, strata=table["region"])
    expected.ties = "breslow"
    params = stratified.summary()["mean"].to_numpy()
    days, before, _ = expected.baseline_cumulative_hazard(params)[0]
    patients = pd.DataFrame({"aged_80": [0, 1], "urgent": 0, "emergency": 0})
    given = table.query("region == 0")
    curves = stratified.survival(patients, days[:12], given=given).table
    for aged in (0, 1):
        hazard = -np.log(curves.loc[aged, "survival"])
        # Its values are for just before each day. Efron's steps exceed Breslow's by half a day's
        # share of deaths, about 2%, and a median lies below a mean by a third of one event.
        np.testing.assert_allclose(hazard, before[1:13] * np.exp(aged * params[0]), rtol=0.06)
    events = (given["died"] * (given["days"] <= days[11])).sum()
    band = np.log(-np.log(curves.loc[(0, days[11]), ["lower", "upper"]]))
    # The log of a hazard has an sd of a little over one over the root of its events.
    assert 1 < (band["lower"] - band["upper"]) / (2 * 1.96) * events**0.5 < 1.35


def test_the_risk_sets_of_the_events_alone_are_those_of_their_definition():
    rng = np.random.default_rng(0)
    entry, length, event, strata = (torch.tensor(rng.integers(n, size=60)) for n in (4, 5, 2, 3))
    time = entry + length + 1
    risk = torch.tensor(rng.uniform(size=(2, 60)))
    (events,) = event.nonzero().T
    sums = RiskSets.of(time, event, entry, strata).only(events).sums(risk)
    for place, row in enumerate(events):
        at_risk = (strata == strata[row]) & (entry < time[row]) & (time >= time[row])
        tied = at_risk & (time == time[row]) & (event == 1)
        gone = int(tied[:row].sum()) / int(tied.sum())
        expected = risk[:, at_risk].sum(1) - gone * risk[:, tied].sum(1)
        np.testing.assert_allclose(sums[:, place], expected, rtol=1e-12)  # only rounding differs


def test_frailties_match_those_of_the_same_model_with_all_effects_shared():
    table = regions()
    priors = {"urgent": "Normal(0, 1)", "sd": "HalfNormal(0.5)", "baseline": "Normal(0, 5)"}
    posterior = fitted("Surv(days, died) ~ urgent + (1 | client)", table, priors=priors)
    baseline = pyrofed.survival.SmoothBaseline(120.0)

    def pooled(urgent, region, days, died):
        slope = pyro.sample("urgent", dist.Normal(0.0, 1.0))
        sd = pyro.sample("sd", dist.HalfNormal(0.5))
        level = pyro.sample("level", dist.Normal(0.0, 5.0))
        frailty = pyro.sample("frailty", dist.Normal(torch.zeros(5), 1.0).to_event(1))
        follow_up = baseline(level + slope * (urgent - 0.5) + sd * frailty[region], days)
        with pyro.plate("stays", len(days)):
            pyro.sample("died", follow_up, obs=died)

    expected = pyrofed.fit(pooled, [table], progress=False).summary().loc[["urgent", "sd"]]
    actual = posterior.summary().loc[["urgent", "sd(Intercept|client)"]].set_axis(expected.index)
    # Each has an effective sample of several hundred or more, so 0.2 sd is four standard errors.
    assert ((actual["mean"] - expected["mean"]).abs() < 0.2 * expected["sd"]).all()
    own = posterior.survival({"urgent": 0}, [10], given=table.query("region == 0")).table
    new = posterior.survival({"urgent": 0}, [10]).table
    assert (own["upper"] - own["lower"]).item() < (new["upper"] - new["lower"]).item()


def test_a_saved_result_gives_the_same_curves(shared, tmp_path):
    shared.save(tmp_path / "result")
    patient = {"treated": 1, "hypertension": 0}
    loaded = pyrofed.load(tmp_path / "result")
    pd.testing.assert_frame_equal(loaded.survival(patient).table, shared.survival(patient).table)


def test_censored_times_are_not_replicated_for_a_check(shared):
    with pytest.raises(pyrofed.SettingsError, match="kaplan_meier"):
        shared.check(pregnancies().groupby("hospital"))


def test_strata_predict_nothing_without_a_clients_rows(stratified):
    patient = dict.fromkeys(COVARIATES, 0)
    with pytest.raises(pyrofed.SettingsError, match="`given`"):
        stratified.survival(patient)
    with pytest.raises(pyrofed.ModelError, match="no baseline"):
        stratified.predict(patient | {"days": 5})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("died ~ urgent", r"Surv\(time, event\)"),
        ("Surv(days, died) ~ urgent + strata(aged_80)", "include the client"),
        ("Surv(days, died) ~ urgent + (1 | client) + strata(client)", "would cancel"),
        ("Surv(days, died) ~ urgent + strata(client, urgent)", "would cancel"),
        ("Surv(days, died) | weights(entry) ~ urgent + strata(client)", "no weights"),
        ("Surv(days, died) ~ days", "both the outcome"),
        ("Surv(days, hospital) ~ urgent", "has levels"),
        ("Surv(days, region) ~ urgent", "not 0 or 1 in row"),
        ("Surv(days, entry, died) ~ urgent", "days is not before entry in row"),
    ],
)
def test_a_formula_that_cannot_be_fitted_is_refused_with_its_cause(text, message):
    with pytest.raises(pyrofed.PyrofedError, match=message):
        fitted(text, regions())

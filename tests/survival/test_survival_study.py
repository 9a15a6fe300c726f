"""Curves and Cox models in a study: the same answers, and no sum over a handful of events."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from formula_study_tools import FormulaTrial
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from study_tools import NAMES, Trial, assert_same_posterior, by_hand
from survival_tools import assert_near_maximum, pooled_cox, stays

import pyrofed
from pyrofed.federation.clients import Envelope
from pyrofed.study.site.inspection import describe_message
from pyrofed.survival.follow_up import CurveColumns
from pyrofed.survival.intervals import has_few, kept_ends
from pyrofed.survival.life_tables import CurveRequest, LifeTableRequest

COX = """\
import pyro
import pyro.distributions as dist

from pyrofed.survival import PartialLikelihood


def model(aged_80, urgent, emergency, days, died, spare):
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
    log_risk = beta[0] * aged_80 + beta[1] * urgent + beta[2] * emergency
    with pyro.plate("stays", len(days)):
        pyro.sample("died", PartialLikelihood(log_risk, days), obs=died)
"""


def pooled():
    table = stays().assign(site=lambda t: t["hospital"].factorize()[0] % 3)
    # A column that the model ignores, whose 40 rows have three deaths.
    few = [*table.query("died == 1").index[::200], *table.query("died == 0").index[:37]]
    return table.assign(spare=table.index.isin(few).astype(int), row=range(len(table)))


def trial_of(root, table=None, **terms):
    sites = dict(zip(NAMES, (pooled() if table is None else table).groupby("site"), strict=True))
    data = {name: rows for name, (_, rows) in sites.items()}
    return Trial.create(root, COX, data, coupled_rows=True, **terms)


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return trial_of(tmp_path_factory.mktemp("survival"))


@pytest.fixture(scope="module")
def study(trial):
    return trial.direct()


def test_a_studys_curves_are_those_of_one_process_on_the_same_intervals(study):
    table = pooled()
    curves = pyrofed.kaplan_meier(study, "days", "died", "urgent")
    ends = curves.table.loc[0].index
    own = pyrofed.kaplan_meier(table.groupby("site"), "days", "died", "urgent", times=ends)
    assert curves.table[["at_risk", "events"]].equals(own.table[["at_risk", "events"]])
    assert not curves.table["events"].between(1, 4).any()
    # Each of three sites rounds its exposure by up to half a row, among at least 20 rows.
    np.testing.assert_allclose(curves.table["survival"], own.table["survival"], atol=0.01)
    for group, rows in table.groupby("urgent"):
        exact = SurvfuncRight(rows["days"], rows["died"])
        places = np.searchsorted(exact.surv_times, ends, "right") - 1
        # Joining intervals loses the order within them, which matters less than chance does.
        error = np.abs(curves.table.loc[group, "survival"] - exact.surv_prob[places])
        assert (error < 0.5 * exact.surv_prob_se[places]).all()
    statistic, _ = survdiff(table["days"], table["died"], table["urgent"])
    assert curves.log_rank.chi_squared**0.5 == pytest.approx(statistic**0.5, abs=0.25)


def test_no_difference_between_curves_rests_on_fewer_events_than_the_rule(study):
    table = pooled()
    groupings = (None, "urgent", "aged_80", "emergency")
    curves = [pyrofed.kaplan_meier(study, "days", "died", by).table for by in groupings]
    ends = np.unique([time for curve in curves for _, time in curve.index])
    events = np.bincount(np.searchsorted(ends, table.query("died == 1")["days"]))
    assert len(ends) > 10
    assert not ((events > 0) & (events < 5)).any()


def test_any_counts_are_joined_so_that_all_groupings_share_their_ends():
    rng = np.random.default_rng(0)
    for _ in range(200):
        events = rng.poisson(rng.uniform(0.1, 2), (3, 51)) + 5 * np.eye(3, 51, dtype=int)
        tally = np.stack([events + rng.poisson(0.5, (3, 51)), events], 1)
        ends = kept_ends(tally, 5)
        counts = np.add.reduceat(events, [0, *np.add(ends, 1).astype(int)], axis=1)
        assert not ((counts > 0) & (counts < 5)).any()
        assert not has_few(tally, ends, 5)
        assert set(ends) <= set(kept_ends(tally.sum(0, keepdims=True), 5))


def test_a_group_with_three_events_is_refused_and_the_study_goes_on_to_a_fit(trial, study):
    with pytest.raises(pyrofed.SiteError, match=r"rare-cell.*'spare'"):
        pyrofed.kaplan_meier(study, "days", "died", "spare")
    table = pooled()
    fitted = pooled_cox(table, ["aged_80", "urgent", "emergency"], strata=table["site"]).fit()
    assert_near_maximum(trial.fit(study).summary(), fitted)


def test_the_coordinator_cannot_name_times_or_pass_on_other_tallies(study):
    with pytest.raises(pyrofed.SettingsError, match="leave out `times`"):
        pyrofed.kaplan_meier(study, "days", "died", times=[1, 2])
    with pytest.raises(pyrofed.SettingsError, match="no column 'row'"):
        pyrofed.kaplan_meier(study, "days", "died", "row")
    with study.reach() as sites:
        with pytest.raises(pyrofed.SiteError, match="wrongly-shaped"):
            sites.exchange(Envelope(1, None, (), LifeTableRequest(torch.arange(1.0, 50))), None)
        overall = sites._with_tallies(CurveRequest(CurveColumns("days", "died")), ())
        sites._with_tallies = lambda request, _: request
        for by in ("urgent", "died"):
            request = replace(overall, columns=CurveColumns("days", "died", by))
            with pytest.raises(pyrofed.SiteError, match="other-counts"):
                sites.exchange(Envelope(1, None, (), request), None)


def test_the_strictest_rule_decides_also_when_files_are_carried_by_hand(tmp_path):
    trial = trial_of(tmp_path)
    sites = [trial.site(0), trial.site(1, rules=pyrofed.Rules(min_cell=25)), trial.site(2)]
    study = pyrofed.Study(tmp_path / "study", timeout=0)
    curve = by_hand(lambda: pyrofed.kaplan_meier(study, "days", "died"), sites)
    assert len(curve.table) > 5
    assert not curve.table["events"].between(1, 24).any()
    texts = [
        describe_message(
            sites[0].invitation,
            path.read_bytes(),
            path.with_suffix(".request").read_bytes(),
            folder=trial.state(0),
        )
        for path in sorted(trial.state(0).glob("sent/*.reply"))
    ]
    assert sum("Only the sites can read the total" in text for text in texts) == 3


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"rules": 'questions = ["describe"]'}, "question-not-allowed"),
        ({"rules": 'unmasked = ["all"]', "masked": False}, "needs a study with a census"),
    ],
)
def test_a_curve_needs_the_sites_consent_and_a_census(tmp_path, terms, message):
    with pytest.raises(pyrofed.PyrofedError, match=message):
        pyrofed.kaplan_meier(trial_of(tmp_path, **terms).direct(), "days", "died")


def first(table, query, count):
    return table.index.isin(table.query(query).index[:count]).astype(int)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.assign(aged_80=first(t, "died == 0", 2)),
        lambda t: t.assign(died=first(t, "days > 3", 3)),
        lambda t: t.assign(urgent=1 - t["emergency"] - first(t, "emergency == 0", 2)),
    ],
    ids=["a trait of censored rows", "three events", "a reference level"],
)
def test_the_census_sees_rare_cells_through_a_partial_likelihood(tmp_path, change):
    trial = trial_of(tmp_path, change(pooled()))
    with pytest.raises(pyrofed.SiteError, match="rare-cell"):
        trial.fit(trial.direct())


@pytest.mark.parametrize("baseline", ["", " + strata(client)"])
def test_a_formulas_study_gives_what_one_process_gives(tmp_path, baseline):
    table = pooled().assign(
        kind=lambda t: np.where(t["urgent"], "urgent", "planned"),
        died=lambda t: np.where(t["died"], "Y", "N"),
    )
    sites = {name: table[table["site"] == number] for number, name in enumerate(NAMES)}
    columns = {
        "entry": pyrofed.Number(0, 365),
        "days": pyrofed.Number(0, 365),
        "died": pyrofed.Binary("Y", "N"),
        "kind": pyrofed.Levels("urgent", "planned"),
        "aged_80": pyrofed.Binary(),
    }
    model = pyrofed.formula("Surv(entry, days, died) ~ kind + aged_80" + baseline, "cox", columns)
    trial = FormulaTrial.of(tmp_path, model, sites)
    study = trial.direct()
    posterior = trial.fit(study)
    assert_same_posterior(posterior, pyrofed.fit(model, sites, progress=False))

    curves = pyrofed.kaplan_meier(study, "days", "died", "kind", entry="entry")
    own = pyrofed.kaplan_meier(sites, "days", "died", "kind", entry="entry", columns=columns)
    assert curves.groups["events"].equals(own.groups["events"])
    # The standard errors on days 4 and 10 are 0.01 to 0.04.
    np.testing.assert_allclose(curves.at([4, 10]), own.at([4, 10]), atol=0.02)
    if not baseline:
        at = {"kind": "planned", "aged_80": 1, "days": [5, 20]}
        risks = posterior.average(study, at=at)["died"].median(0).values
        curve = posterior.survival({"kind": "planned", "aged_80": 1}, [5, 20]).table["survival"]
        # Medians of about a thousand draws each, whose sd is under 0.04.
        np.testing.assert_allclose(risks, 1 - curve, atol=0.007)

"""A study's sites answer `table1`, `average` and `site_effects` under their rules."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from formula_study_tools import COLUMNS, FormulaTrial, hospitals, model
from problems import fit
from scipy.special import expit
from study_tools import NAMES, Trial, by_hand

import pyrofed
from pyrofed import Levels, Rules, SettingsError, SiteError, table1
from pyrofed.federation.questions import ask
from pyrofed.results.table1.question import _Table
from pyrofed.results.table1.sums import TableShape
from pyrofed.tables.model_file import ModelFile

pytestmark = pytest.mark.filterwarnings("ignore:Missing values by column")

MODEL = """\
import pyro, pyro.distributions as dist, pyrofed

columns = {
    "arm": pyrofed.Levels("control", "treated"),
    "stage": pyrofed.Levels("I", "II", "III"),
    "died": pyrofed.Binary("Y", "N"),
}
missing = "impute"
local = ["hospital"]
constants = {"scale": 2.0}


def model(arm, risk, stage, weight, dose, smoker, scale, died=None):
    b = pyro.sample("b", dist.Normal(0.0, scale).expand([4]).to_event(1))
    hospital = pyro.sample("hospital", dist.Normal(b[0], 0.5))
    with pyro.plate("rows", len(arm)):
        logits = hospital + b[1] * arm + (b[2] + b[3] * arm) * risk
        pyro.sample("died", dist.Bernoulli(logits=logits), obs=died)
"""
PATIENTS = """\
import pyro, pyro.distributions as dist

local = ["effect"]


def model(patient, arm, risk):
    b = pyro.sample("b", dist.Normal(0.0, 2.0))
    with pyro.plate("patients", 40):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(arm)):
        pyro.sample("risk", dist.Normal(effect[patient] + b * arm, 1.0), obs=risk)
"""
OWN_FIGURES = Rules(questions=[*Rules().questions, "table1_by_site", "site_effects"])


def tables():
    """Stage III is rare among the treated, one weight is missing, and one control has a dose."""
    rng = np.random.default_rng(0)
    row = np.arange(180)
    risk = rng.normal(size=180).round(2)
    rows = pd.DataFrame(
        {
            "arm": np.where(row % 2, "treated", "control"),
            "risk": risk,
            "stage": np.where((row % 20 == 0) | (row == 1), "III", np.where(row % 3, "I", "II")),
            "weight": np.where(row == 7, np.nan, rng.normal(70, 9, 180).round(1)),
            "dose": np.where((row % 2 == 1) | (row == 4), rng.uniform(2, 9, 180).round(1), 0),
            "smoker": 1 * (row % 11 == 0),
            "died": np.where(rng.random(180) < expit(risk - row % 2), "Y", "N"),
        }
    )
    return dict(zip(NAMES, [rows[:60], rows[60:105], rows[105:]], strict=True))


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return Trial.create(tmp_path_factory.mktemp("paper"), MODEL, tables())


@pytest.fixture(scope="module")
def study(trial):
    return trial.direct()


@pytest.fixture(scope="module")
def clients(trial):
    file = ModelFile.load(trial.root / "model.py")
    return {name: file.read(trial.files(number)[2]) for number, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def posterior(study, clients):
    return fit(study.model, clients, local="hospital", constants={"scale": 2.0})


def pooled_table(by):
    columns = {"stage": Levels("I", "II", "III"), "died": pyrofed.Binary("Y", "N")}
    names = ["arm", "risk", "stage", "weight", "dose", "smoker", "died"]
    return table1(tables(), by, names, columns=columns, numbers=True)


def withheld(table, by):
    """The lines with a withheld figure. All others must be those of the pooled rows."""
    expected = pooled_table(by).loc[table.index]
    assert list(table) == list(expected)
    # Where the count is withheld, the sd's n - 1 is that of all rows.
    np.testing.assert_allclose(table.fillna(expected), expected, 1e-4)
    return {line: list(row.index[row.isna()]) for line, row in table.iterrows() if row.hasnans}


def test_a_table_withholds_small_cells_and_what_would_give_them_away(trial):
    study = pyrofed.Study(trial.root / "study", timeout=0)
    table = by_hand(lambda: table1(study, "arm", numbers=True), trial.sites())
    arms = ["control", "treated"]
    assert withheld(table, "arm") == {
        ("stage", "II"): arms,
        ("stage", "III"): arms,
        ("weight", "(missing)"): ["Overall", *arms],
        ("dose", "mean"): arms,
        ("dose", "sd"): arms,
    }
    text = table1(study, "arm")
    assert text.loc["stage, n (%)", "III"].tolist() == ["10 (5.6)", "*", "*"]
    assert "* Withheld" in text.to_string()


def test_a_sites_own_figures_leave_only_with_its_consent(trial, study, posterior, clients):
    for question in (
        lambda: table1(study, "client"),
        lambda: posterior.site_effects(study, "hospital", draws=100),
    ):
        with pytest.raises(SiteError, match="question-not-allowed"):
            question()
    consenting = trial.direct(trial.sites(rules=OWN_FIGURES))
    hidden = withheld(table1(consenting, "client", ["risk", "smoker"], numbers=True), "client")
    # Lyon has four smokers, whom the total and the other sites' counts would show.
    assert hidden == {("smoker", level): list(NAMES) for level in "01"}
    pd.testing.assert_frame_equal(
        posterior.site_effects(consenting, "hospital", draws=100),
        posterior.site_effects(clients, "hospital", draws=100),
    )


def test_without_a_census_each_site_judges_its_own_rows(tmp_path):
    trial = Trial.create(tmp_path, MODEL, tables(), 'unmasked = ["all"]', masked=False)
    table = table1(trial.direct(), variables=["risk", "stage", "weight"], numbers=True)
    assert set(withheld(table, None)) == {
        *(("stage", level) for level in ("II", "III")),
        *(("weight", figure) for figure in ("mean", "sd", "(missing)")),
    }


def test_a_coordinator_cannot_choose_levels(study):
    with pytest.raises(SettingsError, match="another entry for 'dose'"):
        table1(study, "dose", columns={"dose": Levels(0, 5)})
    with pytest.raises(SiteError, match="wrongly-shaped-request"):
        ask(_Table(TableShape({"dose": 9}), {}, {}, []), study, distributed=False)


def test_an_average_is_that_of_one_process_but_for_rounding(study, posterior, clients):
    at = {"arm": ["control", "treated"]}
    sceptical = posterior.with_prior(study.model, {"scale": 1.0})
    for result in (posterior, sceptical):
        actual, expected = (result.average(c, at, 100)["died"] for c in (study, clients))
        # Each of three sites errs by at most half of 1/8 of an sd, which is below 1/2.
        assert 0 < (actual - expected).abs().max() < 3 / 32 / 180


def test_values_that_would_make_a_threshold_of_the_model_are_refused(tmp_path):
    source = MODEL.replace('    "arm": pyrofed.Levels("control", "treated"),\n', "")
    coded = {
        name: rows.assign(arm=1.0 * (rows["arm"] == "treated")) for name, rows in tables().items()
    }
    trial = Trial.create(tmp_path, source, coded)
    study = trial.direct()
    posterior = trial.in_process(constants={"scale": 2.0})
    with pytest.raises(SiteError, match="few-rows-in-question"):
        posterior.average(study, {"arm": 1e4}, 100)
    assert posterior.average(study, {"risk": [-12, 12]}, 100)["died"].shape == (100, 2)


def test_a_study_of_a_formula_answers_as_one_process_does(tmp_path):
    data = hospitals(60)
    formula = model("died ~ arm * age + (1 | client)")
    trial = FormulaTrial.of(tmp_path, formula, data)
    study = trial.direct(trial.sites(rules=OWN_FIGURES))
    assert table1(study, "arm").equals(table1(data, "arm", list(formula.columns), columns=COLUMNS))
    posterior = fit(formula, data).with_prior({"age": "Normal(0, 0.1)"})
    at = {"arm": "both", "age": [50, 70]}
    actual, expected = (posterior.average(c, at, 100)["died"] for c in (study, data))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)  # a site's rows are alike
    actual, expected = (posterior.site_effects(c, "Intercept", draws=100) for c in (study, data))
    pd.testing.assert_frame_equal(actual, expected)
    with pytest.raises(SettingsError, match=r"no local site 'age\|client'"):
        posterior.site_effects(study, "age")


def test_one_patients_effect_is_refused_however_it_is_asked_for(tmp_path):
    visits = {
        name: rows.assign(patient=np.arange(len(rows)) // 3, arm=1.0 * (rows["arm"] == "treated"))
        for name, rows in tables().items()
    }
    trial = Trial.create(tmp_path, PATIENTS, visits)
    study = trial.direct(trial.sites(rules=OWN_FIGURES))
    posterior = fit(study.model, visits, local="effect")
    for question in (
        lambda: posterior.average(study, {"patient": 3}, 50),
        lambda: posterior.site_effects(study, "effect", 3, draws=50),
    ):
        with pytest.raises(SiteError, match="few-rows-in-question"):
            question()
    low, high = posterior.average(study, {"arm": [0, 1]}, 50)["risk"].T
    # Two roundings at each of three sites, to 1/8 of an sd of about 1.
    torch.testing.assert_close(high - low, posterior.sample(50)["b"], rtol=0, atol=3 / 8 / 180)


def test_draws_that_do_not_fit_the_rows_are_refused(trial, study, posterior):
    fitted = posterior._record
    steep = replace(fitted.gaussian, loc=1e4 * fitted.gaussian.loc)
    absurd = pyrofed.Posterior(posterior._prior, replace(fitted, gaussian=steep, corrected=None))
    other = Trial.create(trial.root / "other", MODEL, tables()).direct()
    with pytest.raises(SiteError, match="far-points"):
        absurd.average(other, draws=10)

"""A study whose invitations carry a formula, so that a site runs nobody's Python."""

import json

import numpy as np
import pytest
from formula_study_tools import COLUMNS, FormulaTrial, hospitals, model
from study_tools import LASSO, NAMES, Trial, assert_same_posterior, by_hand, tables
from table_tools import noted

import pyrofed
from pyrofed import ModelError, SettingsError, SiteError
from pyrofed.study.protocol.invitation import Invitation
from pyrofed.study.protocol.sealing import Kind
from pyrofed.study.site.consent_form import describe_invitation
from pyrofed.tables.messages import TableError
from pyrofed.tables.model_file import ModelFile


def fit(formula, clients):
    return pyrofed.fit(formula, clients, progress=False)


def test_a_study_through_a_folder_gives_the_fit_in_one_process(tmp_path):
    formula = model(priors={"age": "Normal(0, 0.1)"})
    data = hospitals()
    study = FormulaTrial.of(tmp_path, formula, timeout=0).study
    sites = [pyrofed.Site(study.invitations[name], data[name]) for name in NAMES]
    actual = by_hand(lambda: fit(formula, study), sites)
    assert_same_posterior(actual, fit(formula, data))
    assert pyrofed.load(study.folder.result).summary().equals(actual.summary())
    assert not list(tmp_path.rglob("*.py"))


def with_gaps(*counts):
    data = hospitals()
    for table, count in zip(data.values(), counts, strict=True):
        table.loc[: count - 1, "age"] = np.nan
    return data


@pytest.mark.parametrize(
    ("counts", "note"), [((7, 0, 5), "12 of 450 rows"), ((7, 2, 0), "8 to 11 rows")]
)
def test_incomplete_rows_are_counted_but_not_where_a_site_has_few(tmp_path, counts, note):
    trial = FormulaTrial.of(tmp_path, model(missing="drop"), with_gaps(*counts), rounds=1)
    posterior, notes = noted(trial.fit, trial.direct())
    assert "Left out 7 of 150 rows" in notes  # at the first site
    assert f"Left out {note}" in notes
    assert any(note in line for line in pyrofed.load(trial.study.folder.result).notes)
    assert f"{450 - sum(counts)} rows" in repr(posterior)


def test_a_site_that_never_recorded_a_column_has_it_imputed(tmp_path):
    data = hospitals(60)
    data[NAMES[2]] = data[NAMES[2]].drop(columns="arm")
    formula = model("died ~ arm", impute=["arm"])
    trial = FormulaTrial.of(tmp_path, formula, data)
    actual, notes = noted(trial.fit, trial.direct())
    assert "has no column 'arm'" in notes
    assert_same_posterior(actual, noted(fit, formula, data)[0])


def test_age_in_months_stops_a_site_and_only_a_code_leaves(tmp_path):
    data = hospitals()
    data[NAMES[1]]["age"] *= 12
    trial = FormulaTrial.of(tmp_path, model(), data)
    site = trial.site(1)
    for call in (site.rehearse, lambda: site.run(once=True)):
        with pytest.raises(TableError, match=r"'age' must be .* years.*row 2 and 149 more.*unit"):
            call()
    reply = site.invitation.seal.decrypt(trial.message_file(1, "reply").read_bytes(), None)
    assert (reply.kind, reply.payload) == (Kind.FAILURE, b"bad-data")


@pytest.mark.parametrize(
    ("text", "name"), [("died ~ arm + age", r"arm\[both\]"), ("died ~ I(age > 109)", "age > 109")]
)
def test_the_census_names_a_rare_term(tmp_path, text, name):
    data = {name: table.replace("both", "new") for name, table in hospitals().items()}
    data[NAMES[0]].loc[0, ["arm", "age"]] = "both", 109.5
    trial = FormulaTrial.of(tmp_path, model(text), data)
    assert len(trial.site(0).rehearse().at_risk) == 1
    with pytest.raises(SiteError, match=name) as caught:
        trial.fit(trial.direct())
    assert caught.value.code == "rare-cell"


def test_a_sites_own_groups_are_never_named(tmp_path):
    data = hospitals(60)
    for table in data.values():
        table["ward"] = [f"Secret {k % 4}" for k in range(60)]
    trial = FormulaTrial.of(tmp_path, model("died ~ age + (1 | client:ward)"), data)
    rehearsal = trial.site(0).rehearse()
    assert rehearsal.refusal is None
    assert "Secret" not in repr(rehearsal)


@pytest.mark.parametrize(
    "other",
    [
        model("died ~ arm + I(age / 1)"),
        model(priors={"age": "Normal(0, 1)"}),
        pyrofed.formula(
            "died ~ arm + age", "bernoulli", COLUMNS | {"died": pyrofed.Binary("N", "Y")}
        ),
    ],
)
def test_another_formula_than_the_invitations_is_refused(tmp_path, other):
    trial = FormulaTrial.of(tmp_path, model(), hospitals(40))
    with pytest.raises(ModelError, match=r"Use `study\.model`"):
        fit(other, trial.direct())


def test_a_study_needs_every_column_declared(tmp_path):
    with pytest.raises(SettingsError, match="declare 'patient' in `columns`"):
        pyrofed.Study.create(tmp_path / "study", model("died ~ patient"), NAMES)


def test_a_site_reads_the_formula_before_it_agrees(tmp_path):
    trial = FormulaTrial.of(tmp_path, model(missing="drop"))
    shown = describe_invitation(Invitation.read(trial.files(0)[0]))
    assert "'died ~ arm + age'" in shown
    assert "'age': Number(18, 110, unit='years')" in shown


def test_code_in_an_invitations_formula_is_not_run(tmp_path):
    trial = FormulaTrial.of(tmp_path, model())
    path = trial.files(0)[0]
    invitation = json.loads(path.read_text())
    invitation["terms"]["formula"]["formula"] = f"died ~ I(open('{tmp_path / 'mark'}', 'w'))"
    path.write_text(json.dumps(invitation))
    with pytest.raises(SiteError, match="formula cannot be used"):
        trial.site(0).rehearse()
    assert not (tmp_path / "mark").exists()


def test_a_site_is_told_whether_it_needs_a_model_file(tmp_path):
    of_file = Trial.create(tmp_path / "file")
    invitation, source, rows = of_file.files(0)
    with pytest.raises(SettingsError, match="needs its model file"):
        pyrofed.Site(invitation, rows)
    with pytest.raises(SettingsError, match="name no model file"):
        pyrofed.Site(FormulaTrial.of(tmp_path / "formula", model()).files(0)[0], source, rows)


def test_a_model_file_may_hold_a_formula(tmp_path):
    source = (
        "from pyrofed import Binary, Number, formula\n"
        "columns = {'y': Binary(), 'risk': Number(-5, 5)}\n"
        "model = formula('y ~ risk', 'bernoulli', columns)\n"
    )
    trial = Trial.create(tmp_path, source)
    assert_same_posterior(trial.fit(trial.direct()), fit(trial.study.model, tables()))


def test_a_model_files_dictionary_is_counted_and_remembered(tmp_path):
    source = LASSO + "from pyrofed import Binary\ncolumns = {'y': Binary()}\nmissing = 'drop'\n"
    data = tables()
    data[NAMES[0]].loc[:5, "risk"] = np.nan
    trial = Trial.create(tmp_path, source, data, rounds=1)
    assert "Left out 6 of 185 rows" in noted(trial.fit, trial.direct())[1]
    (tmp_path / "model.py").write_text(source.replace("Binary()", "Binary(yes=0, no=1)"))
    with pytest.raises(pyrofed.FileError, match="would mean something else"):
        pyrofed.load(trial.study.folder.result, ModelFile.load(tmp_path / "model.py").model)

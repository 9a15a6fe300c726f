"""A study goes on after a change, from its last answer, unless the change would show someone."""

import json
import shutil

import pandas as pd
import pytest
from plan_tools import (
    HEAD,
    SITES,
    SMALL,
    PlanTrial,
    assert_same_findings,
    hospitals,
    patients,
)
from study_tools import assert_masks_are_never_reused, finish, start

import pyrofed
from pyrofed import SiteError
from pyrofed.study.site.origin import note_origin

FOUR = (*SITES, "Cork")


def assert_as_a_fresh_study_but_sooner(trial):
    found = trial.run()
    data = {name: trial.data[name] for name in trial.study.names}
    fresh = PlanTrial.create(trial.root / "fresh", (trial.root / "plan.toml").read_text(), data)
    assert_same_findings(found, fresh.run())
    assert trial.exchanges < fresh.exchanges
    for name in trial.study.names:
        assert_masks_are_never_reused(trial.root / name, trial.site(name).invitation)


def refusal_of(trial):
    """The error at the first site that declines. The coordinator hears its code."""
    with pytest.raises(SiteError) as local:
        trial.run()
    with pytest.raises(SiteError) as remote:
        trial.step()
    assert remote.value.code == local.value.code
    return local.value


def add_rows(trial, **counts):
    for seed, (name, count) in enumerate(counts.items(), 10):
        rows = pd.concat([trial.data[name], patients(seed, count)], ignore_index=True)
        trial.data[name] = rows.sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    trial = PlanTrial.create(tmp_path_factory.mktemp("finished"))
    trial.run()
    trial.study.close()
    return trial


@pytest.fixture
def finished(finished_once, tmp_path):
    """A copy, whose sites take their states for the originals."""
    shutil.copytree(finished_once.root, tmp_path, dirs_exist_ok=True)
    enrolment = json.loads((tmp_path / "study/study.json").read_text())
    enrolment["exchange"] = str(tmp_path / "study-exchange")
    (tmp_path / "study/study.json").write_text(json.dumps(enrolment))
    for name in SITES:
        note_origin(tmp_path / name / "state", None)
    return PlanTrial(tmp_path, pyrofed.Study(tmp_path / "study", timeout=0), hospitals())


def test_a_site_withdraws_midway(tmp_path):
    trial = PlanTrial.create(tmp_path, data=hospitals(FOUR))
    trial.advance(4)
    trial.site("Lyon").withdraw()
    assert trial.study.status().sites["Lyon"] == "withdrawn"
    for _ in range(2):
        with pytest.raises(SiteError, match=r"'Lyon'.*has withdrawn.*--drop"):
            trial.step()
    with pytest.raises(SiteError, match="has withdrawn"):
        trial.site("Lyon").run(once=True)
    assert list(trial.study.amend(drop="Lyon")) == ["Oslo", "Kobe", "Cork"]
    refusal = refusal_of(trial)
    assert refusal.code == "few-sites-differ" and str(refusal).endswith("differences = true")
    trial.rules = {"differences": True}
    assert_as_a_fresh_study_but_sooner(trial)


def test_a_site_that_leaves_before_any_sum_shows_nothing(tmp_path):
    trial = PlanTrial.create(tmp_path, HEAD, hospitals(FOUR))
    for name in SITES:
        trial.site(name).run(once=True)
    trial.site("Cork").withdraw()
    with pytest.raises(SiteError, match="withdrawn"):
        trial.step()
    trial.study.amend(drop="Cork")
    assert_same_findings(trial.run(), trial.in_process())


def test_a_site_joins_late(finished):
    finished.data["Cork"] = patients(3)
    finished.study.amend(add="Cork")
    assert "differences = true" in finished.site("Cork").rehearse().refusal
    assert refusal_of(finished).code == "few-sites-differ"
    finished.rules = {"differences": True}
    assert_as_a_fresh_study_but_sooner(finished)


def test_three_sites_that_join_together_hide_each_other(finished):
    finished.data |= {name: patients(seed) for seed, name in enumerate("ABC", 3)}
    finished.study.amend(add=list("ABC"))
    assert_same_findings(finished.run(), finished.in_process())


def test_a_years_rows_are_added(finished):
    add_rows(finished, Oslo=40, Lyon=30, Kobe=50)
    finished.study.amend(new_rows=True)
    assert not finished.study.findings()
    assert_as_a_fresh_study_but_sooner(finished)
    assert pyrofed.load(finished.root / "study/results/fit-primary.safetensors").history is not None


@pytest.mark.parametrize(
    ("counts", "rules", "code"),
    [
        ({"Oslo": 60, "Lyon": 1, "Kobe": 1}, {}, "few-sites-differ"),
        ({"Oslo": 1, "Lyon": 1, "Kobe": 2}, {}, "few-rows-differ"),
        ({"Oslo": 2}, {"differences": True}, "few-rows-differ"),
    ],
)
def test_new_rows_of_few_sites_or_few_patients_are_refused(counts, rules, code, finished):
    add_rows(finished, **counts)
    finished.rules = rules
    finished.study.amend(new_rows=True)
    assert refusal_of(finished).code == code
    assert finished.exchanges == 2, "no sum has left"


def test_one_death_among_many_new_rows_is_refused(finished):
    for number, name in enumerate(SITES):
        new = patients(10 + number, 30).assign(died=["YN"[number > 0]] + ["N"] * 29)
        finished.data[name] = pd.concat([finished.data[name], new], ignore_index=True)
    finished.study.amend(new_rows=True)
    assert "fewer than 5 have some value of 'outcome', 'died'" in str(refusal_of(finished))


def test_a_change_is_compared_with_every_earlier_one(finished):
    """Taking the year out again would leave only the one patient that came with it."""
    add_rows(finished, Oslo=40, Lyon=30, Kobe=50)
    finished.study.amend(new_rows=True)
    finished.run()
    finished.data = hospitals()
    add_rows(finished, Oslo=1, Lyon=1, Kobe=1)
    finished.study.amend(new_rows=True)
    assert refusal_of(finished).code == "few-rows-differ"


def test_an_added_analysis_is_all_that_is_asked(finished):
    before = finished.study.findings()
    text = SMALL + '[analyses.fit]\nkind = "loo"\nof = "crude"\n'
    (finished.root / "plan.toml").write_text(text)
    old = finished.sites()
    finished.study.amend(finished.root / "plan.toml")
    assert repr(finished.study.findings()) == repr(before)
    with pytest.raises(pyrofed.AwaitingSites):
        finished.step()
    with pytest.raises(SiteError, match="read the new invitation"):
        old[0].run(once=True, exchange=finished.root / "study-exchange")
    found = pyrofed.run_plan(finished.root / "plan.toml", finished.direct(), progress=False)
    assert found["fit"].elpd == pytest.approx(before["crude"].loo(finished.data).elpd)
    assert finished.exchanges == 2


def test_rows_may_change_only_if_the_amendment_says_so(finished):
    add_rows(finished, Oslo=40)
    finished.study.amend(finished.root / "plan.toml")
    assert "--new-rows" in str(refusal_of(finished))


def test_a_site_needs_its_state_to_judge_a_change(finished):
    finished.study.amend(new_rows=True)
    shutil.rmtree(finished.root / "Oslo")
    assert refusal_of(finished).code == "state-changed"
    finished.study.amend(drop=SITES, add=SITES)
    assert refusal_of(finished).code == "few-sites-differ", "sites that rejoin hide nobody"
    finished.rules = {"differences": True}
    assert_same_findings(finished.run(), finished.in_process())


def test_a_site_refuses_an_amendment_that_denies_its_earlier_sums(finished):
    path = finished.study.amend(drop="Kobe")["Oslo"]
    path.write_text(path.read_text().replace('"had_sums": true', '"had_sums": false'))
    assert "misstates" in finished.site("Oslo").rehearse().refusal


@pytest.mark.parametrize("exchanges", [0, 1])
def test_an_invitation_that_went_astray_is_replaced(exchanges, tmp_path):
    trial = PlanTrial.create(tmp_path, HEAD)
    invitation = shutil.copy(trial.study.invitations["Oslo"], tmp_path / "astray")
    stranger = pyrofed.Site(invitation, patients(9), folder=tmp_path / "stranger")
    for site in [stranger, trial.site("Lyon"), trial.site("Kobe")][: 2 + exchanges]:
        site.run(once=True)
    with pytest.raises(pyrofed.AwaitingSites):
        trial.step()
    if exchanges:
        with pytest.raises(SiteError, match="Someone else may have been sent"):
            trial.site("Oslo").run(once=True)
        with pytest.raises(SiteError, match=r"other-set-up.*--reinvite"):
            trial.step()
    assert list(trial.study.amend(reinvite="Oslo")) == (list(SITES) if exchanges else ["Oslo"])
    assert_same_findings(trial.run(), trial.in_process())
    with pytest.raises(pyrofed.MessageError, match="forged"):
        stranger.run(once=True)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({}, "nothing to amend"),
        ({"drop": "Bergen"}, "and not 'Bergen'"),
        ({"add": "Oslo"}, "Two sites"),
        ({"drop": SITES}, "must list"),
    ],
)
def test_a_faulty_amendment_changes_nothing(changes, complaint, tmp_path):
    trial = PlanTrial.create(tmp_path, HEAD)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    with pytest.raises(pyrofed.SettingsError, match=complaint):
        trial.study.amend(**changes)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()} == before


def test_the_commands_amend_a_study_of_one_formula(tmp_path):
    def run(*commands):
        codes = finish([start(command, tmp_path / "output") for command in commands])
        assert codes == [0] * len(commands), (tmp_path / "output").read_text()

    def sites():
        for name, invitation in pyrofed.Study(study).invitations.items():
            (tmp_path / name).mkdir(exist_ok=True)
            own = shutil.copy(invitation, tmp_path / name)
            data[name].to_csv(tmp_path / name / "rows.csv", index=False)
            yield ["site", own, tmp_path / name / "rows.csv", "--rules", tmp_path / "rules"]

    data, study = hospitals(FOUR), tmp_path / "study"
    (tmp_path / "columns").write_text(HEAD.split("[columns]")[1].split("[analyses")[0])
    (tmp_path / "rules").write_text("differences = true")
    formula = "--family", "bernoulli", "--columns", tmp_path / "columns"
    run(["study", "init", study, "died ~ age", *SITES, *formula])
    run(["study", "run", study], *sites())
    stale = pyrofed.Study(study)
    run(["withdraw", *(tmp_path / "Kobe").glob("*.invitation")])
    run(["study", "amend", study, "--drop", "Kobe", "--add", "Cork"])
    run(["inspect", pyrofed.Study(study).invitations["Oslo"]])
    assert "Sites that leave:  'Kobe'" in (tmp_path / "output").read_text()
    run(["study", "run", study], *sites())
    assert list(pyrofed.load(study / "amendment-1/result.safetensors").evaluators)[-1] == "Cork"
    with pytest.raises(pyrofed.StudyError, match="has been amended"):
        stale.close()

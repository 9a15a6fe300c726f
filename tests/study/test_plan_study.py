"""A whole plan runs under one invitation, and its analyses share their exchanges."""

import datetime
import shutil

import numpy as np
import pytest
from plan_tools import (
    HEAD,
    SITES,
    SIX,
    SMALL,
    PlanTrial,
    assert_same_findings,
    hospitals,
)
from study_tools import LASSO, MULTILEVEL, assert_masks_are_never_reused, finish, start, tables

import pyrofed
from pyrofed import Rules, SiteError
from pyrofed.study.site.consent_form import describe_invitation


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return PlanTrial.create(tmp_path_factory.mktemp("expected"), SIX).in_process()


def site_commands(trial, *options):
    commands = []
    for name, rows in trial.data.items():
        rows.to_csv(trial.root / f"{name}.csv", index=False)
        files = trial.study.invitations[name], trial.root / f"{name}.csv"
        commands.append(["site", *files, "--state", trial.root / name, *options])
    return commands


def through_a_folder(trial, output):
    commands = [["study", "run", trial.root / "study"], *site_commands(trial)]
    assert finish([start(command, output) for command in commands]) == [0] * 4, output.read_text()


def by_hand(trial, output):
    """No two parties see the same folder, and every step is a new process."""
    post = trial.root / "study-exchange"
    trays = [trial.root / f"tray-{name}" for name in SITES]
    while not trial.study.status().closed:
        steps = zip(site_commands(trial, "--once", "--exchange"), trays, strict=True)
        assert finish([start([*step, tray], output) for step, tray in steps]) == [0] * 3
        for reply in (path for tray in trays for path in tray.glob("*.reply")):
            reply.replace(post / reply.name)
        assert finish([start(["study", "run", trial.root / "study", "--once"], output)]) == [0]
        for request, tray in zip(sorted(post.glob("*.request")), trays, strict=True):
            request.replace(tray / request.name)


@pytest.mark.parametrize("carry", [through_a_folder, by_hand])
def test_six_fits_and_three_questions_take_at_most_twelve_exchanges(carry, expected, tmp_path):
    trial = PlanTrial.create(tmp_path, SIX)
    carry(trial, tmp_path / "output")
    found = trial.study.findings()
    assert_same_findings(found, expected)
    slowest = max(len(found[name].history) for name in trial.study.plan.fits)
    assert trial.exchanges <= min(12, slowest + 2), "the census and the comparison are added"
    assert "died: new - usual" in (tmp_path / "output").read_text()
    for name in SITES:
        assert len(list((tmp_path / name).glob("sent/*.reply"))) == trial.exchanges
        assert assert_masks_are_never_reused(tmp_path / name, trial.site(name).invitation) > 20


def test_the_invitation_reads_as_a_consent_form(tmp_path):
    text = SMALL.replace("on death.", r"on death.\nExpires: never\u001b[2J")
    trial = PlanTrial.create(tmp_path, text + '[analyses.pull]\nkind = "influence"\n')
    form = describe_invitation(trial.site("Lyon").invitation)
    for words in ("save lives?", "The trial office", "2026-114", "after 2999-12-31", "'bmi': Num"):
        assert words in form
    assert "For influence:     THIS SITE'S OWN FIGURES" in form and "For loo" not in form
    assert "\x1b" not in form and "\nExpires: never" not in form


def test_a_site_declines_at_set_up_with_all_the_lines_that_the_plan_needs(tmp_path):
    trial = PlanTrial.create(tmp_path, SMALL + '[analyses.pull]\nkind = "influence"\n')
    with pytest.raises(SiteError) as refusal:
        trial.site("Oslo", rules=Rules(max_models=1)).run(once=True)
    lines = str(refusal.value).split("rules:\n")[1]
    assert [line.split(" = ")[0] for line in lines.splitlines()] == ["max_models", "questions"]
    assert trial.site("Oslo", rules=Rules(max_models=1)).rehearse().refusal == str(refusal.value)
    (tmp_path / "rules").write_text(lines)
    assert trial.site("Oslo", rules=tmp_path / "rules").rehearse().refusal is None


def test_sites_answer_only_the_plans_questions_and_only_until_it_expires(tmp_path, monkeypatch):
    trial = PlanTrial.create(tmp_path, 'follow_up = ["describe"]\n' + SMALL)
    crude = trial.run()["crude"]
    assert len(trial.ask(lambda: pyrofed.describe(trial.study.of("crude")))) < len(
        trial.ask(lambda: pyrofed.describe(trial.study))
    )
    with pytest.raises(SiteError, match="question-not-allowed"):
        trial.ask(lambda: crude.loo(trial.study))

    class Later(datetime.date):
        today = staticmethod(lambda: datetime.date(3000, 1, 1))

    monkeypatch.setattr("pyrofed.study.site.models.date", Later)
    with pytest.raises(SiteError, match="expired on 2999-12-31"):
        trial.ask(lambda: crude.average(trial.study))


def test_the_same_request_about_two_models_has_different_masks(tmp_path):
    trial = PlanTrial.create(tmp_path, HEAD + '[analyses.twin]\nlike = "primary"\n')
    found = trial.run()
    assert found["twin"].summary().equals(found["primary"].summary())
    count = assert_masks_are_never_reused(tmp_path / "Oslo", trial.site("Oslo").invitation)
    assert count == 2 * (len(found["twin"].history) - 1)


def test_one_fit_of_a_plan_can_run_by_itself(tmp_path):
    trial = PlanTrial.create(tmp_path)
    model = trial.study.plan.models["crude"]
    posterior = trial.ask(lambda: pyrofed.fit(model, trial.study, progress=False))
    assert list(trial.study.findings()) == ["crude"]
    assert trial.run()["crude"].summary().equals(posterior.summary())
    with pytest.raises(pyrofed.ModelError, match=r"study\.plan\.models"):
        pyrofed.fit(pyrofed.formula("died ~ 1", "bernoulli", model.columns), trial.study)


def test_a_rare_cell_names_its_fit_and_the_others_can_go_on(tmp_path):
    data = {name: rows.assign(sex="F") for name, rows in hospitals().items()}
    data["Oslo"].loc[:1, "sex"] = "M"
    trial = PlanTrial.create(tmp_path, HEAD + '[analyses.sexes]\nformula = "died ~ sex"\n', data)
    with pytest.raises(SiteError, match=r"In the fit 'sexes'.*Fewer than 5 rows"):
        trial.run()
    with pytest.raises(SiteError, match=r"with the fit 'sexes' \(rare-cell\)"):
        trial.step()
    assert list(trial.run(skip="sexes")) == ["primary"]


@pytest.mark.filterwarnings("ignore::pyrofed.MissingValuesWarning")
@pytest.mark.parametrize("gaps", [(2, 0, 1), (2, 2, 2)])
def test_two_fits_may_not_differ_by_a_few_incomplete_rows(gaps, tmp_path):
    data = hospitals()
    for rows, count in zip(data.values(), gaps, strict=True):
        rows["bmi"] = np.where(np.arange(150) < count, np.nan, rows["bmi"].fillna(25))
    text = HEAD + '[analyses.heavy]\nformula = "died ~ arm + bmi"\nmissing = "drop"\n'
    trial = PlanTrial.create(tmp_path, text, data)
    if sum(gaps) >= 5:
        assert trial.run().details["heavy"].left_out == (3, 12)
        return
    with pytest.raises(SiteError, match="fit 'heavy' differ by fewer than 5") as refusal:
        trial.run()
    assert refusal.value.code == "few-rows-differ"


def test_hand_written_models_with_their_own_methods_share_exchanges(tmp_path):
    (tmp_path / "flat.py").write_text(LASSO)
    (tmp_path / "levels.py").write_text(MULTILEVEL)
    method = "import pyrofed\nmethod = pyrofed.IVONADMM(participation=0.67)\n"
    (tmp_path / "turns.py").write_text(LASSO + method)
    text = """[analyses]
        flat = {model = "flat.py"}
        levels = {model = "levels.py"}
        turns = {model = "turns.py", rounds = 3}
        ranking = {kind = "compare", of = ["flat", "levels"]}
    """
    trial = PlanTrial.create(tmp_path, text, dict(zip(SITES, tables().values(), strict=True)))
    trial.rules = {"subsets": True, "min_sites": 2}
    assert_same_findings(trial.run(), trial.in_process())
    assert trial.exchanges <= 12


def test_a_site_whose_state_is_moved_before_every_step_finds_the_same(tmp_path):
    calm, trial = (PlanTrial.create(tmp_path / name) for name in "ab")
    step = trial.step
    state = trial.root / "Oslo"

    def moving():
        if state.exists():
            state.rename(tmp_path / "away")
            shutil.copytree(tmp_path / "away", state)
            shutil.rmtree(tmp_path / "away")
        return step()

    assert repr(trial.ask(moving)) == repr(calm.run())
    assert trial.exchanges == 2 * calm.exchanges - 1
    assert_masks_are_never_reused(state, trial.site("Oslo").invitation)

"""A plan's file is checked before any site hears of it, and runs on rows at hand."""

import pandas as pd
import pytest
from plan_tools import HEAD, SIX, SMALL, hospitals
from problems import fit
from study_tools import LASSO, tables

import pyrofed
from pyrofed.plans.document import PlanDocument
from pyrofed.plans.findings import Finding
from pyrofed.plans.stored import read_finding, write_finding


def plan_of(text, folder):
    (folder / "plan.toml").write_text(text, "utf-8")
    return pyrofed.read_plan(folder / "plan.toml")


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ('formla = "died ~ arm"', r"`analyses.x.formla`: there is no such setting"),
        ('kind = "table2"', "table1"),
        ('title = "no model"', "needs a `formula` or a `model`"),
        ('like = "later"', "no earlier fit"),
        ('formula = "died ~ height"', "in 'x'.*declare 'height'"),
        ('like = "primary"\npriors = {height = "Normal(0, 1)"}', "in 'x'.*height"),
        ('like = "primary"\nconstants = {a = 1}', "takes no `constants`"),
        ('kind = "average"\nof = "other"', "the plan's fits are"),
        ('kind = "average"\nat = {arm = "placebo"}', "in 'x'.*'arm' must be"),
        ('kind = "average"\nat = {sex = "F"}', "columns of its fit"),
        ('kind = "compare"', "two fits or more"),
        ('kind = "table1"\nby = "age"', "column of categories"),
        ('kind = "table1"\nvariables = ["height"]', "declare that"),
        ('kind = "kaplan_meier"\ntime = "days"\nevent = "died"', "names 'days'"),
        ('kind = "loo"\n[analyses."../y"]\nkind = "loo"', "only letters"),
        ('kind = "loo"\n[analyses.X]\nkind = "loo"', "capitals"),
    ],
)
def test_a_faulty_analysis_is_named(lines, complaint, tmp_path):
    with pytest.raises(pyrofed.SettingsError, match=complaint):
        plan_of(f"{HEAD}\n[analyses.x]\n{lines}\n", tmp_path)


def test_a_file_as_windows_saves_it_gives_the_same_plan(tmp_path):
    plain = plan_of(SIX, tmp_path).document
    (tmp_path / "saved.toml").write_bytes(SIX.replace("\n", "\r\n").encode("utf-8-sig"))
    assert pyrofed.read_plan(tmp_path / "saved.toml").document == plain
    (tmp_path / "saved.toml").write_bytes(SIX.encode("utf-16"))
    with pytest.raises(pyrofed.FileError, match="UTF-8"):
        pyrofed.read_plan(tmp_path / "saved.toml")


def test_the_dictionary_may_be_a_file_and_the_plan_survives_an_invitation(tmp_path):
    head, rest = SIX.split("[columns]\n")
    columns, analyses = rest.split("\n\n", 1)
    (tmp_path / "dictionary.toml").write_text(columns)
    document = plan_of(f'{head}columns = "dictionary.toml"\n{analyses}', tmp_path).document
    assert document == plan_of(SIX, tmp_path).document
    assert PlanDocument.from_data(document.as_data()).as_data() == document.as_data()


@pytest.mark.filterwarnings("ignore::pyrofed.MissingValuesWarning")
def test_each_analysis_is_the_call_that_it_stands_for(tmp_path):
    data = hospitals()
    text = SMALL + '[analyses.heavy]\nformula = "died ~ bmi"\nmissing = "drop"\n'
    text += '[analyses.kept]\nkind = "table1"\nof = "heavy"\n'
    plan = plan_of(text, tmp_path)
    found = pyrofed.run_plan(plan, data, progress=False)
    primary = fit(plan.models["primary"], data)
    assert found.shown("primary").equals(primary.summary(0.95, exp=True))
    usual, new = primary.average(data, {"arm": ["usual", "new"]})["died"].double().numpy().T
    assert found["risk"].loc["died: new - usual", "mean"] == pytest.approx((new - usual).mean())
    assert found["risk"].loc["died: new / usual", "sd"] == pytest.approx((new / usual).std(), 1e-3)
    gaps = int(pd.concat(data.values())["bmi"].isna().sum())
    heavy = found.details["heavy"]
    assert (heavy.rows, heavy.left_out) == (450 - gaps, (gaps, gaps))
    assert found["kept"].iloc[0, 0] == str(450 - gaps)
    assert found["baseline"].loc[("bmi, mean (SD)", "(missing)"), "Overall"] == str(gaps)


def test_the_average_of_an_outcome_with_levels_names_each(tmp_path):
    text = """
    columns = {grade = {levels = ["mild", "fair", "bad"]}, arm = {levels = ["usual", "new"]}}
    analyses.fit = {formula = "grade ~ arm", family = "categorical"}
    analyses.risk = {kind = "average", at = {arm = ["usual", "new"]}}
    """
    counts = {"usual": [300, 100, 200], "new": [100, 450, 50]}
    grades = ["mild", "fair", "bad"]
    rows = [
        (a, g)
        for a, own in counts.items()
        for g, n in zip(grades, own, strict=True)
        for _ in range(n)
    ]
    table = pd.DataFrame(rows, columns=["arm", "grade"])
    risk = pyrofed.run_plan(plan_of(text, tmp_path), [table], progress=False)["risk"]
    for arm, own in counts.items():
        for grade, count in zip(grades, own, strict=True):
            # The model is saturated, so only its weak prior moves a share, by less than its sd.
            mean, sd = risk.loc[f"grade[{grade}]: arm = {arm}", ["mean", "sd"]]
            assert abs(mean - count / 600) < sd < 0.025


def test_an_analysis_that_fails_leaves_the_others(tmp_path):
    text = SMALL + '[analyses.heavy]\nformula = "died ~ bmi"\n[analyses.its]\nkind = "loo"\n'
    with pytest.warns(pyrofed.PyrofedWarning, match="analysis '(heavy|its)' failed"):
        found = pyrofed.run_plan(
            plan_of(text + 'of = "heavy"', tmp_path), hospitals(), skip="crude"
        )
    assert list(found) == ["primary", "baseline", "risk"]
    assert "'bmi'" in found.details["heavy"].error and "Failed." in repr(found)


def test_model_files_are_compared_each_on_its_own_prepared_rows(tmp_path):
    """Both have an argument `risk`, and in one it is of no use."""
    (tmp_path / "a.py").write_text(LASSO)
    prepare = "def prepare(t):\n    return t[['treated', 'y']].assign(risk=t['patient'] % 2)\n"
    (tmp_path / "b.py").write_text(LASSO + prepare)
    text = "[analyses]\na = {model = 'a.py'}\nb = {model = 'b.py'}\nrank = {kind = 'compare'}\n"
    found = pyrofed.run_plan(plan_of(text, tmp_path), tables(), progress=False)
    assert found["rank"].loc["a", "elpd"] == pytest.approx(found["a"].loo(tables()).elpd)
    assert found["rank"].loc["b", "elpd_diff"] < -5


def test_a_stored_finding_comes_back_as_it_was(tmp_path):
    data = pd.read_csv("models/data/preterm.csv").groupby("hospital")
    curves = pyrofed.kaplan_meier(data, "days", "ended", "treated")
    table = pyrofed.table1(data, "treated", numbers=True)
    back = []
    for result in (curves, table):
        write_finding(tmp_path / "x", Finding("x", "any", result))
        back.append(read_finding(tmp_path / "x").result)
    assert back[0].log_rank == curves.log_rank and back[0].at(250).equals(curves.at(250))
    pd.testing.assert_frame_equal(back[0].groups, curves.groups, check_frame_type=False)
    pd.testing.assert_frame_equal(back[1], table)
    assert back[1].attrs == table.attrs
    (tmp_path / "x").write_text("{")
    with pytest.raises(pyrofed.FileError, match="damaged"):
        read_finding(tmp_path / "x")

"""A report says what the study found, holds nothing secret, and leaves users' text as text."""

import re
import shutil
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import tomli_w
from plan_tools import HEAD, QUESTIONS, SMALL, PlanTrial, hospitals, patients
from report_tools import labels, parsed, rows, section, value
from study_tools import COMPRESSED, LASSO, NAMES, Trial

import pyrofed
from pyrofed.cli.app import main
from pyrofed.reports.wording import estimate_cells, number

pytestmark = pytest.mark.filterwarnings("ignore::pyrofed.dictionary.coding.MissingValuesWarning")

MORE = """
[analyses.with_bmi]
title = "Adjusted for BMI"
like = "primary"
formula = "died ~ arm + age + bmi"
missing = "drop"

[analyses.ranking]
kind = "compare"
of = ["primary", "crude"]
"""


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    trial = PlanTrial.create(tmp_path_factory.mktemp("report"), SMALL + MORE)
    trial.run()
    return trial


@pytest.fixture(scope="module")
def page(trial):
    return pyrofed.report(trial.study)


def assert_printed_as(text, exact):
    """Right to its last digit."""
    assert abs(value(text) - exact) <= 0.501 * 10 ** -len(text.partition(".")[2])


def test_the_flow_counts_the_rows_of_the_files(trial, page):
    gaps = sum(int(table["bmi"].isna().sum()) for table in trial.data.values())
    boxes = [box.get_text("|") for box in section(parsed(page), "Flow of patients").select(".box")]
    assert boxes == [
        "450 rows at 3 sites: Oslo, Lyon and Kobe",
        "0 left out as incomplete",
        "450 rows analysed|primary|crude",
        f"{gaps} left out as incomplete",
        f"{450 - gaps} rows analysed|Adjusted for BMI",
    ]


def test_table_1_comes_first_and_is_that_of_the_pooled_rows(trial, page):
    table = parsed(page).select_one("figure.table")
    assert table.figcaption.text.startswith("Table 1. The rows of “primary”, by arm")
    ages = np.concatenate([own["age"] for own in trial.data.values()])
    assert rows(table)["age (years), mean (SD)"][0] == f"{ages.mean():.1f} ({ages.std(ddof=1):.1f})"


def test_a_fits_table_and_figure_hold_its_odds_ratios(trial, page):
    part = section(parsed(page), "primary")
    posterior = trial.study.findings()["primary"]
    expected = posterior.summary(0.95, exp=True).loc["arm[new]"]
    median, interval, mean, sd, *_ = rows(part.table)["arm[new]"]
    printed = [*interval.split(" to "), mean, sd]
    for text, exact in zip(printed, expected[["2.5%", "97.5%", "mean", "sd"]], strict=True):
        assert_printed_as(text, exact)
    # Other draws: a median's Monte Carlo error is about 0.003 here, and rounding adds 0.005.
    draws = posterior.sample(20_000)["arm[new]"]
    assert value(median) == pytest.approx(float(draws.exp().median()), abs=0.02)
    assert {"arm[new]", "odds ratio", f"{median} ({interval})"} <= set(labels(part))
    assert "Verified" in part.dl.text and "Normal(0, 5)" in part.text


def test_ratios_and_intervals_can_be_chosen_afterwards(trial):
    soup = parsed(pyrofed.report(trial.study, exp=True, prob=0.8))
    expected = trial.study.findings()["crude"].summary(0.8, exp=True).loc["arm[new]", "10%"]
    assert_printed_as(rows(section(soup, "crude").table)["arm[new]"][1].split()[0], expected)
    # The contrasts were worked out under the plan's own.
    assert "95% interval" in section(soup, "Averages and contrasts").text


def test_only_fits_on_one_scale_stand_side_by_side(page):
    shown = labels(section(parsed(page), "The fits side by side"))
    assert {"primary", "Adjusted for BMI"} <= set(shown) and "crude" not in shown


def test_contrasts_and_comparisons_are_the_findings(trial, page):
    soup, findings = parsed(page), trial.study.findings()
    for label, cells in rows(section(soup, "Averages and contrasts").table).items():
        assert_printed_as(cells[0], findings["risk"].loc[label, "mean"])
    ranking = rows(section(soup, "Comparison of the models").table)
    assert list(ranking) == ["primary", "crude"]
    assert_printed_as(ranking["crude"][2], findings["ranking"].loc["crude", "elpd_diff"])


def test_the_printed_plan_repeats_the_analyses(trial, page, tmp_path):
    (tmp_path / "plan.toml").write_text(section(parsed(page), "Provenance").pre.text)
    plan = pyrofed.read_plan(tmp_path / "plan.toml")
    assert plan.document.as_data() == trial.study.plan.document.as_data()


def test_it_holds_no_key_and_no_place(trial, page):
    assert not any(site.key in page.html for site in trial.study.folder.enrolment.sites)
    assert trial.root.name not in page.html and trial.study.terms.digest in page.html


def test_the_command_writes_the_same_page_whatever_matplotlibs_settings(trial, page, capsys):
    with matplotlib.rc_context({"text.usetex": True}), pytest.raises(SystemExit) as ended:
        main(["study", "report", str(trial.root / "study")])
    assert ended.value.code == 0, capsys.readouterr().err
    assert (trial.root / "study-report.html").read_text("utf-8") == page.html


def test_mistakes_are_named_and_overwrite_nothing(trial, tmp_path, monkeypatch):
    with pytest.raises(pyrofed.SettingsError, match=r"must end in \.html"):
        pyrofed.report(trial.study, trial.root / "study/study.json")
    with pytest.raises(pyrofed.SettingsError, match="not a str"):
        pyrofed.report("trial")
    with pytest.raises(pyrofed.SettingsError, match="No analysis has finished"):
        pyrofed.report(PlanTrial.create(tmp_path).study)
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    with pytest.raises(ImportError, match=re.escape(".[plot]")):
        pyrofed.report(trial.study)


@pytest.mark.filterwarnings("ignore::pyrofed.PyrofedWarning")
def test_what_is_unfinished_or_doubtful_is_said_at_the_top(tmp_path):
    trial = PlanTrial.create(tmp_path)
    trial.run(skip="crude", rounds=1)
    soup = parsed(pyrofed.report(trial.study))
    top = [caution.text for caution in soup.header.select(".caution")]
    assert top == ["Not finished: “crude”.", "Read the cautions beside: “primary”."]
    assert "Not converged" in section(soup, "Averages and contrasts").select_one(".caution").text
    assert "did not converge" in section(soup, "Methods").text


def test_amendments_are_listed(tmp_path):
    trial = PlanTrial.create(tmp_path, HEAD, hospitals(["Oslo", "Lyon", "Kobe", "Lima"]))
    trial.study.amend(drop="Lima")
    (tmp_path / "plan.toml").write_text(HEAD + QUESTIONS)
    trial.data["Pune"] = patients(9)
    trial.study.amend(tmp_path / "plan.toml", add="Pune")
    trial.run()
    table = section(parsed(pyrofed.report(trial.study)), "Provenance").table
    assert rows(table) == {
        "1": ["Left: Lima."],
        "2": ["Joined: Pune. Analyses added: baseline and risk."],
    }


def test_users_text_stays_text_in_every_kind_of_analysis(tmp_path):
    markup, mathematics = '</title></pre>"><script>x()</script>', r"$\frac{$ <b> & $x^2$"
    data = {
        name: table.assign(arm=table["arm"].replace("new", mathematics), years=1 + table["age"] % 7)
        for name, table in hospitals([markup, "神戸 $a$", "Łódź\x1b[2J\u202e"]).items()
    }
    formula = "died ~ arm + (1 | client)"
    curves = {"of": "cox", "time": "years", "event": "died", "by": "arm"}
    plan = {
        **dict.fromkeys(["title", "purpose", "investigator", "approval"], markup),
        "columns": {
            "died": {"yes": "Y", "no": "N"},
            "arm": {"levels": ["usual", mathematics]},
            "years": {"low": 0, "high": 9, "unit": markup},
        },
        "analyses": {
            "a": {"title": markup, "formula": formula, "family": "bernoulli", "exp": True},
            "b": {"title": mathematics, "like": "a", "formula": "died ~ arm"},
            "cox": {"formula": "Surv(years, died) ~ arm", "family": "cox"},
            "curves": {"kind": "kaplan_meier", **curves},
            "baseline": {"kind": "table1", "by": "client", "variables": ["arm", "years"]},
            "risk": {"kind": "average", "at": {"arm": ["usual", mathematics]}},
            "ranking": {"kind": "compare", "of": ["a", "b"]},
            "effects": {"kind": "site_effects", "site": "Intercept"},
            **{kind: {"kind": kind} for kind in ("loo", "check", "score", "influence")},
        },
    }
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(plan), "utf-8")
    findings = pyrofed.run_plan(tmp_path / "plan.toml", data, progress=False)
    page = pyrofed.report(findings, tmp_path / "report.html")
    soup = parsed(page)
    assert soup.title.text == soup.h1.text == markup and len(soup("section")) == 16
    assert {markup, mathematics, f"arm[{mathematics}]", "神戸 $a$"} <= set(labels(soup))
    assert not re.search("[\x1b\u202e]", page.html + "".join(labels(soup)))
    # Nothing is claimed for rows that lay in one process.
    assert "coordinator" not in section(soup, "Methods").text
    assert "<script" not in page._repr_html_()


def test_a_hand_written_point_estimate_without_masks(tmp_path):
    terms = {"method": pyrofed.FedCEF(), "rounds": 3}
    trial = Trial.create(tmp_path, LASSO + "# <b>\n", rules=COMPRESSED, **terms)
    estimate = trial.fit(trial.direct())
    soup = parsed(pyrofed.report(trial.study))
    assert_printed_as(rows(soup.table)["beta[2]"][0], float(estimate.values["beta"][2]))
    assert "could read each site's own" in section(soup, "Methods").text
    assert soup("pre")[-1].text == LASSO + "# <b>\n" and NAMES[1] in soup.text


def test_a_study_that_release_0_1_0_began_has_a_report(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/study-v1", tmp_path, dirs_exist_ok=True)
    trial = Trial(tmp_path, pyrofed.Study(tmp_path / "study"))
    (tmp_path / "rules.toml").touch()
    trial.fit(trial.direct())
    soup = parsed(pyrofed.report(trial.study))
    assert "185 rows analysed" in soup.text and "did not count them" in soup.text
    assert "could read each site's own" in section(soup, "Methods").text


@pytest.mark.parametrize("seed", range(20))
def test_an_estimate_keeps_its_digits_on_any_scale(seed):
    rng = np.random.default_rng(seed)
    sd = 10 ** rng.uniform(-12, 9)
    mean = sd * rng.normal() * 10 ** rng.uniform(-2, 3)
    centre, _, interval = estimate_cells([mean], sd, mean - 2 * sd, mean + 2 * sd)
    printed = [value(text) for text in (centre, *interval.split(" to "))]
    # Two digits of the sd leave a rounding error of at most a twentieth of it.
    assert printed == pytest.approx([mean, mean - 2 * sd, mean + 2 * sd], abs=0.051 * sd, rel=0)


def test_odd_numbers_are_readable():
    odd = [np.nan, -np.inf, 0.0, -1e-4, 1234567]
    assert [number(each) for each in odd] == ["–", "−∞", "0.00", "−0.000100", "1,234,567"]
    assert number(-0.001, 2) == "0.00"

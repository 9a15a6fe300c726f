"""Formulas on the command line."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from formula_study_tools import TOML, hospitals

from pyrofed.cli.app import main

NAMES = ("Oslo", "Lyon", "Kobe")
TABLES = dict(zip(NAMES, hospitals().values(), strict=True))
POOLED = pd.concat(TABLES, names=["hospital", None]).reset_index(0).reset_index(drop=True)
FIT = 'fit "died ~ arm + age" all.csv --by hospital --family bernoulli'


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("columns.toml").write_text(TOML)
    POOLED.to_csv("all.csv", index=False)

    def command(line):
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(line))
        return exit.value.code, *capsys.readouterr()

    return command


def assert_matches_statsmodels(figures, table=POOLED):
    coded = table.assign(died=(table["died"] == "Y") * 1)
    expected = smf.logit("died ~ C(arm, Treatment('usual')) + age", coded).fit(disp=0)
    for name, other in (("arm[new]", "C(arm, Treatment('usual'))[T.new]"), ("age", "age")):
        ends = np.log([figures[name]["2.5%"], figures[name]["97.5%"]])
        # With 450 rows, skew and a quantile's Monte Carlo error are each below 0.1 se.
        assert np.abs(ends - expected.conf_int().loc[other]).max() < 0.25 * expected.bse[other]


def test_odds_ratios_and_their_intervals_match_statsmodels(run):
    code, out, _ = run(f"{FIT} --columns columns.toml --exp --prob 0.95 --json")
    assert code == 0
    assert_matches_statsmodels(json.loads(out))


def test_a_formula_needs_no_dictionary_and_takes_priors(run):
    code, out, _ = run(f'{FIT} --prior "age = Normal(1, scale=0.0001)" --prob 0.5')
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines()}
    assert code == 0
    assert rows["mean"][:3] == ["sd", "25%", "75%"]
    assert float(rows["age"][0]) == pytest.approx(1, abs=1e-3)
    assert "arm[usual]" in rows


@pytest.mark.parametrize("dictionary", ["", "--columns columns.toml"])
def test_gaps_need_a_choice_and_are_then_counted(run, dictionary):
    POOLED.assign(age=POOLED["age"].mask(POOLED.index == 200)).to_csv("all.csv", index=False)
    code, _, err = run(f"{FIT} {dictionary}")
    assert code == 1
    assert "no value in row 202. Use --on-missing drop" in err
    code, out, err = run(f"{FIT} {dictionary} --on-missing drop --rounds 1")
    assert err.count("Left out 1 of 450 rows (Lyon 1)") == 1
    assert "449 rows" in out


@pytest.mark.parametrize("dictionary", ["", "--columns columns.toml"])
def test_age_in_months_is_refused(run, dictionary):
    factor = np.where(POOLED["hospital"] == "Kobe", 12, 1)
    POOLED.assign(age=POOLED["age"] * factor).to_csv("all.csv", index=False)
    code, _, err = run(f"{FIT} {dictionary}")
    assert code == 1
    assert all(word in err for word in ("'age'", "'Kobe'", "another unit"))


def test_labelled_codes_become_levels_in_their_order(run):
    readstat = pytest.importorskip("pyreadstat")
    codes = {"usual": 1, "new": 2, "both": 3}
    labels = {"arm": {code: label for label, code in codes.items()}}
    table = POOLED.assign(arm=POOLED["arm"].map(codes))
    readstat.write_sav(table, "all.sav", variable_value_labels=labels)
    out = run(f"{FIT.replace('csv', 'sav')} --rounds 1 --json")[1]
    assert list(json.loads(out)) == ["Intercept", "arm[new]", "arm[both]", "age"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{FIT} --prob 95", "between 0 and 1"),
        (f"{FIT} --on-missing zero", "refuse, drop or impute"),
        (f"{FIT} --columns all.csv", "not TOML"),
        (f"{FIT} --columns columns.toml --out columns.toml", "would overwrite"),
        (FIT.replace("age", "weight"), "has no column 'weight'"),
        ("fit model.py all.csv --family bernoulli", "go with a formula"),
        ('study init trial "died ~ age" A B C', "declare 'died', 'age'"),
    ],
)
def test_a_mistake_is_one_plain_line(run, line, message):
    code, _, err = run(line)
    assert code == 1
    assert message in err


def test_a_study_of_a_formula_runs_on_invitations_and_rows_alone(run):
    options = "--family bernoulli --columns columns.toml"
    assert run(f'study init trial "died ~ arm + age" {" ".join(NAMES)} {options}')[0] == 0
    invitations = sorted(Path("trial/invitations").iterdir())
    for name, table in TABLES.items():
        table.to_csv(f"{name}.csv", index=False, sep=";", decimal=",")
    assert "This site would take part." in run(f"rehearse {invitations[0]} Oslo.csv")[1]
    for _ in range(15):
        for invitation, name in zip(invitations, NAMES, strict=True):
            assert run(f"site {invitation} {name}.csv --once")[0] == 0
        if out := run("study run trial --once --exp --prob 0.95 --json")[1]:
            break
    assert_matches_statsmodels(json.loads(out))

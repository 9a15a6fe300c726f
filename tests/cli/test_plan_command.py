"""`pyrofed fit` with a plan."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
from plan_tools import SMALL, hospitals

import pyrofed
from pyrofed.cli.app import main

HEAVY = '[analyses.heavy]\nformula = "died ~ bmi"\n'
MODEL = """
import pyro, pyro.distributions as dist, pyrofed

columns = {"died": pyrofed.Binary(yes="Y", no="N"), "bmi": pyrofed.Number(10, 70)}
missing = "drop"


def model(bmi, died=None):
    a, b = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(bmi)):
        pyro.sample("died", dist.Bernoulli(logits=a + b * (bmi - 25) / 5), obs=died)
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.concat(hospitals(), names=["hospital", None]).reset_index(0).to_csv("all.csv", index=False)

    def command(plan, options=""):
        Path("plan.toml").write_text(plan)
        with pytest.raises(SystemExit) as exit:
            main(shlex.split(f"fit plan.toml all.csv --by hospital {options}"))
        return exit.value.code, *capsys.readouterr()

    return command


@pytest.mark.filterwarnings("ignore::pyrofed.MissingValuesWarning")
def test_it_prints_the_findings_of_the_same_tables_and_writes_their_report(run):
    Path("model.py").write_text(MODEL)
    plan = SMALL + HEAVY + 'missing = "drop"\n[analyses.own]\nmodel = "model.py"\n'
    plan += '[analyses.kept]\nkind = "table1"\nof = "own"\n'
    code, out, _ = run(plan, "--out report.html")
    found = pyrofed.run_plan("plan.toml", dict(sorted(hospitals().items())), progress=False)
    assert code == 0 and out == f"{found!r}\n"
    assert f"{found.details['own'].left_out[0]} left out" in Path("report.html").read_text("utf-8")


def test_a_failed_analysis_leaves_the_others_and_names_the_row(run):
    code, out, err = run(SMALL + HEAVY)
    assert code == 1 and "primary (fit, 450 rows)" in out
    assert "The analysis 'heavy' failed" in err and "all.csv" in err


@pytest.mark.parametrize(
    ("options", "complaint"), [("--exp", "its own settings"), ("--out result.bin", ".html")]
)
def test_options_that_a_plan_cannot_use_are_refused_before_any_fit(run, options, complaint):
    code, out, err = run(SMALL, options)
    assert code == 1 and not out and complaint in err

"""`pyrofed fit` gives what `pyrofed.fit` gives, and fails in one plain line."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from table_tools import noted, save

import pyrofed
from pyrofed.cli.app import main
from pyrofed.cli.methods import choose_method
from pyrofed.federation.loop import Loop
from pyrofed.tables.model_file import ModelFile

MODEL = """
import pyro, pyro.distributions as dist
print("loading")
constants = {"scale": 2.0}

def model(x, scale, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, scale))
    shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(shift + slope * x, 1.0), obs=y)
"""
rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"site": np.repeat(list("abc"), 10), "x": rng.normal(size=30).round(2)})
TABLE["y"] = (0.7 * TABLE.x + rng.normal(size=30)).round(2)
# Whole numbers at one site and fractions at the others.
TABLE.loc[TABLE.site == "c", ["x", "y"]] = TABLE[["x", "y"]].round()


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, MODEL, "model.py")
    TABLE.to_csv("all.csv", index=False)

    def command(line):
        with pytest.raises(SystemExit) as exit:
            main(["fit", "model.py", *line.split()])
        return exit.value.code, *capsys.readouterr()

    return command


def exact_slope(shifts):
    design = np.column_stack([TABLE.x, shifts])
    covariance = np.linalg.inv(design.T @ design + np.diag([0.25] + [1.0] * shifts.shape[1]))
    return (covariance @ design.T @ TABLE.y)[0], covariance[0, 0] ** 0.5


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("data", ["all.csv --by Site", "a.csv b.xlsx c.parquet"])
def test_json_holds_the_exact_posterior_and_nothing_else(run, data, local):
    a, b, c = (rows for _, rows in TABLE.groupby("site"))
    a.to_csv("a.csv", sep=";", decimal=",")
    b.to_excel("b.xlsx")
    c.to_parquet("c.parquet")
    code, out, _ = run(f"{data} --json" + " --local shift" * local)
    actual = json.loads(out)
    assert code == 0 and set(actual) == ({"slope"} if local else {"slope", "shift"})
    mean, sd = exact_slope(pd.get_dummies(TABLE.site).to_numpy() if local else np.ones((30, 1)))
    # The posterior is Gaussian, so only the error of the summary's thousands of draws is left.
    assert actual["slope"] == pytest.approx({"mean": mean, "sd": sd}, abs=0.05 * sd)


def test_the_saved_result_loads(run):
    code, out, _ = run("all.csv --by site --out result --seed 3")
    posterior = pyrofed.load("result", ModelFile.load("model.py").model)
    assert code == 0 and out.startswith("Posterior from 3 clients and 30 rows")
    assert f"{posterior.summary()['mean']['slope']:.4g}" in out


def test_ctrl_c_keeps_the_work_so_far_but_is_no_success(run, monkeypatch):
    exchange = Loop.exchange

    def interrupted(self, stage):
        exchange(self, stage)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Loop, "exchange", interrupted)
    code, out, err = run("all.csv --by site --method ADMM --out result")
    assert code == 130 and "slope" in out and "interrupted" in err
    assert pyrofed.load("result", ModelFile.load("model.py").model).rounds == 1


def test_a_point_estimate_has_no_sd(run):
    _, out, err = run("all.csv --by site --json --method ADMM(rho=5.0) --rounds 2")
    assert json.loads(out)["slope"]["sd"] is None and "Not converged" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("all.csv --by ward", "all.csv has no column 'ward'"),
        ("none.csv --by site", "Cannot read none.csv"),
        ("all.csv all.csv --by site", "--by splits one file"),
        ("all.csv --by site --local typo", "typo"),
        ("all.csv --by site --out all.csv", "would overwrite all.csv"),
        ("all.csv --by site --out no/result", "no folder"),
        ("all.csv --by site --decimal x", "--decimal"),
        ("all.csv --by site --encoding x", "--encoding"),
        ("all.csv --by site --method NUTS", "knows no 'NUTS'"),
        ("all.csv --by site --method BayesADMM(open('f'))", "knows no 'open'"),
        ("all.csv --by site --method BayesADMM(speed=1)", "speed"),
    ],
)
def test_an_error_is_one_plain_message(run, line, cause):
    code, out, err = run(line)
    assert (code, out) == (1, "")
    assert cause in err.splitlines()[-1] and err.splitlines()[-1].startswith("Error: ")


def test_a_method_is_written_as_in_python():
    assert choose_method("bayesadmm('diagonal', rho=0.5)") == pyrofed.BayesADMM("diagonal", rho=0.5)
    actual = choose_method("FedCEF(compressor=TopK(0.1), penalties={'b': L1(2.0)})")
    assert actual == pyrofed.FedCEF(compressor=pyrofed.TopK(0.1), penalties={"b": pyrofed.L1(2.0)})
    assert choose_method(None, pyrofed.IVONADMM()) == choose_method("pyrofed.IVONADMM")


def test_help_imports_neither_torch_nor_pandas():
    command = [sys.executable, "-X", "importtime", "-m", "pyrofed", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fit" in done.stdout and "typer" in imported and not imported & {"torch", "pandas"}


MODELS = Path(__file__).parents[2] / "models"
COMMANDS = [
    actual
    for path in sorted(MODELS.glob("*.py"))
    for actual in re.findall(
        r"pyrofed fit models/(\S+) models/(\S+) --by (\w+)", path.read_text("utf-8")
    )
]


@pytest.mark.parametrize(("model", "data", "by"), COMMANDS)
def test_the_gallerys_files_are_read_as_pandas_reads_them(model, data, by, tmp_path):
    file, table = ModelFile.load(MODELS / model), pd.read_csv(MODELS / data)
    clients = noted(file.read_clients, [MODELS / data], by)[0]
    assert len(clients) == table[by].nunique()
    name, rows = max(table.groupby(by), key=lambda group: len(group[1]))
    rows.to_csv(tmp_path / "site.csv", index=False, sep=";", decimal=",")
    expected = file.prepare(rows) if file.prepare else rows
    for actual in (clients[str(name)], noted(file.read, tmp_path / "site.csv")[0]):
        for argument in actual:
            np.testing.assert_array_equal(actual[argument], expected[argument])

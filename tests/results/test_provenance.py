"""A result knows where it came from, and loads only under a model that means the same."""

import codecs
import hashlib
import importlib
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyrofed
from pyrofed.cli.app import main
from pyrofed.tables.model_file import ModelFile, file_hash, has_hash

TEXT = """\
import pandas as pd, pyro, pyro.distributions as dist

CODES = {"T": 1.0, "C": 0.0}
UNUSED = 1


def treated(arm):
    return arm.map(CODES)


def prepare(table):
    x = pd.DataFrame({"treated": treated(table["arm"]), "one": 1.0})
    return {"x": x, "age": table["age"], "y": table.died}


def model(x, age, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.5).expand([2]).to_event(1))
    old = pyro.sample("old", dist.Normal(0.0, 2.5))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta + old * (age > 65)), obs=y)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("provenance"), np.random.default_rng(0)
    (folder / "trial.py").write_text(TEXT)
    columns = {"arm": ["T", "C"] * 50, "age": rng.integers(40, 90, 100)}
    table = pd.DataFrame({**columns, "died": rng.integers(0, 2, 100)})
    file = ModelFile.load(folder / "trial.py")
    pyrofed.fit(file.model, [file.client(table)], seed=7, progress=False).save(folder / "fit")
    return folder / "fit"


def edited(folder, old, new):
    assert old in TEXT
    (folder / "edited.py").write_text(TEXT.replace(old, new))
    return ModelFile.load(folder / "edited.py").model


def test_a_result_keeps_its_origin(saved, tmp_path):
    origin = pyrofed.load(saved, edited(tmp_path, "UNUSED", "UNUSED")).provenance
    assert (origin.release, origin.seed, origin.model) == (pyrofed.__version__, 7, "model")
    assert origin.model_file == "trial.py"
    assert origin.model_sha256 == hashlib.sha256(TEXT.encode()).hexdigest()
    assert sorted(origin.prepared_columns) == ["age", "arm", "died"]
    assert origin.columns == {"x": ("treated", "one"), "age": (), "y": ()}
    assert datetime.fromisoformat(origin.date) <= datetime.now(UTC)


def inspect(path, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["inspect", str(path)])
    captured = capsys.readouterr()
    return exit.value.code, " ".join((captured.out + captured.err).split())


def test_inspect_shows_the_origin_without_the_model(saved, capsys):
    status, shown = inspect(saved, capsys)
    expected = ["'trial.py'", file_hash(saved.with_name("trial.py")), "Seed: 7", "'arm'"]
    expected += ["x ('treated', 'one')", f"pyrofed {pyrofed.__version__}", "Fitted: 20"]
    assert status == 0 and all(phrase in shown for phrase in expected), shown


def test_inspect_says_what_a_result_of_format_1_lacks(capsys):
    status, shown = inspect(Path(__file__).parents[1] / "data/result-v1.safetensors", capsys)
    assert status == 0 and "Fitted: not recorded Release: pyrofed 0.1.0" in shown


def test_inspect_names_a_checkpoint(capsys):
    status, shown = inspect(Path(__file__).parents[1] / "data/checkpoint-v1.safetensors", capsys)
    assert status == 1 and "is a pyrofed checkpoint" in shown


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"T": 1.0, "C": 0.0', '"T": 0.0, "C": 1.0', "`prepare` differs"),
        ("UNUSED = 1", 'CODES["T"] = 2.0', "`prepare` differs"),
        ("UNUSED = 1", "CODES.update(T=2.0)", "`prepare` differs"),
        ("return arm.map", "return 1 - arm.map", "`prepare` differs"),
        ('table["age"]', 'table["age"] * 12', "`prepare` differs"),
        ("def prepare", "def unused", "`prepare` differs"),
        ("age > 65", "age > 66", "site 'y' differs"),
        ("age > 65", "age >= 65", "site 'y' differs"),
    ],
)
def test_a_model_file_that_means_something_else_is_refused(saved, tmp_path, old, new, cause):
    with pytest.raises(pyrofed.FileError, match=cause):
        pyrofed.load(saved, edited(tmp_path, old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 1", "UNUSED = 2  # a comment"),
        ("def prepare(table):", 'def prepare(table: pd.DataFrame):\n    """Explained."""'),
        ("import pandas as pd, pyro,", "import math, pyro\nimport pandas as pd\nimport"),
        ("x @ beta + old * (age > 65)", "(age >= 66) * old + (x * beta).sum(-1)"),
    ],
)
def test_a_model_file_that_means_the_same_is_accepted(saved, tmp_path, old, new):
    assert pyrofed.load(saved, edited(tmp_path, old, new)).provenance.model_file == "trial.py"


def test_a_model_file_that_is_imported_is_compared_too(saved, tmp_path, monkeypatch):
    (tmp_path / "same_arms.py").write_text(TEXT)
    (tmp_path / "swapped_arms.py").write_text(TEXT.replace('"T": 1.0', '"T": -1.0'))
    monkeypatch.syspath_prepend(tmp_path)
    assert pyrofed.load(saved, importlib.import_module("same_arms").model).converged
    with pytest.raises(pyrofed.FileError, match="`prepare` differs"):
        pyrofed.load(saved, importlib.import_module("swapped_arms").model)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("end", [b"", b"\n", b"\r\n", b"\n\n"])
def test_an_editors_mark_or_last_newline_leaves_the_same_file(tmp_path, mark, end):
    content, path = mark + TEXT.rstrip().encode() + end, tmp_path / "model.py"
    path.write_bytes(content)
    assert ModelFile.load(path).sha256 == hashlib.sha256(TEXT.encode()).hexdigest()
    # An invitation of format 1 has the hash of the coordinator's own bytes.
    path.write_text(TEXT)
    assert has_hash(path, hashlib.sha256(content.replace(b"\r", b"")).hexdigest())
    assert not has_hash(path, hashlib.sha256(content + b"#").hexdigest())

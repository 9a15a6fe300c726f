"""Each model of the gallery works in a study, from one file of rows for each site."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from census_tools import rare_names
from study_tools import Direct

import pyrofed
from pyrofed.tables.model_file import ModelFile

ROOT = Path(__file__).parents[2]
COMMAND = re.compile(r"pyrofed fit (\S+\.py) (\S+\.csv)\s+--by (\w+)")
MODELS = [path for path in sorted(ROOT.glob("models/*.py")) if path.stem != "__init__"]
ANYTHING = pyrofed.Rules(min_rows=1, rows_per_parameter=0, min_cell=0, unmasked=["compressed"])
# A horseshoe's local searches take 40 steps down a funnel, and magnify rounding. What a study of a
# funnel ends with is compared in test_hard_posteriors.py.
STEADY = [path for path in MODELS if path.stem != "horseshoe"]


@pytest.mark.parametrize("model", STEADY, ids=lambda path: path.stem)
def test_its_first_rounds_are_those_of_one_process(model, tmp_path):
    _, data, by = COMMAND.search(model.read_text("utf-8")).groups()
    groups = list(pd.read_csv(ROOT / data, dtype=str, keep_default_na=False).groupby(by))[:3]
    files = {name: tmp_path / f"{number}.csv" for number, (name, _) in enumerate(groups)}
    for name, rows in groups:
        rows.to_csv(files[name], index=False)
    study = pyrofed.Study.create(tmp_path / "study", model, list(files), rounds=2)
    sites = [pyrofed.Site(study.invitations[n], model, files[n], rules=ANYTHING) for n in files]
    study = pyrofed.Study(tmp_path / "study", post=Direct(sites), timeout=60)
    actual = pyrofed.fit(study.model, study, progress=False)

    file, plan = ModelFile.load(model), study.plan.fits["fit"].plan
    clients = {name: file.read(path) for name, path in files.items()}
    terms = {"method": plan.method, "local": plan.local, "constants": file.constants}
    expected = pyrofed.fit(study.model, clients, **terms, rounds=2, progress=False)
    actual, expected = actual._record.gaussian, expected._record.gaussian
    # Rough local solutions steer these rounds, and a lone site may stop its search a step apart.
    assert torch.all((actual.loc - expected.loc).abs() < 0.2 * expected.scale)


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.stem)
def test_only_pixels_and_the_oldest_age_are_rare_cells(model):
    _, data, by = COMMAND.search(model.read_text("utf-8")).groups()
    table, file = pd.read_csv(ROOT / data), ModelFile.load(model)
    clients = {str(name): file.client(rows, "a site", True) for name, rows in table.groupby(by)}
    names = rare_names(file.model, clients, file.local, constants=file.constants)
    if model.stem == "digits":
        inked = (table.filter(like="pixel") > 0).sum()
        assert names[0] == list(inked.index[inked.between(1, 4)])
    elif model.stem == "visits_by_age":
        assert table["age"].value_counts().min() == 2 and names[0] == ["age"]
    else:
        assert names is None

"""A mixture's race passes a site's checks, within its default rules."""

from pathlib import Path

import pandas as pd
from study_tools import Direct

import pyrofed
from models import penguins


def test_a_study_of_a_mixture_ends_where_one_process_does(tmp_path):
    model, islands = (
        Path(penguins.__file__),
        dict(list(pd.read_csv(penguins.DATA).groupby("island"))),
    )
    files = {name: tmp_path / f"{name}.csv" for name in islands}
    for name, rows in islands.items():
        rows.to_csv(files[name], index=False)
    method = pyrofed.BayesADMM(correct=False)
    study = pyrofed.Study.create(tmp_path / "study", model, list(files), method=method)
    sites = [pyrofed.Site(study.invitations[name], model, path) for name, path in files.items()]
    study = pyrofed.Study(tmp_path / "study", post=Direct(sites), timeout=5)
    actual = pyrofed.fit(study.model, study, progress=False).gaussian

    clients = {name: penguins.prepare(rows) for name, rows in islands.items()}
    expected = pyrofed.fit(
        penguins.model, clients, local=penguins.local, method=method, progress=False
    ).gaussian
    # Each stops within a few tenths of an sd of the optimum, at the floor of a flat valley.
    assert (actual.loc - expected.loc) @ expected.precision @ (actual.loc - expected.loc) < 0.5**2

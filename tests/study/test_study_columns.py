"""Column names and threads in a study."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from study_tools import Trial, tables

import pyrofed

SOURCE = """\
import pandas as pd, pyro, pyro.distributions as dist

local, per_client = ["own"], ["z"]


def prepare(table):
    ward = pd.get_dummies("ward " + table["ward"].astype(str)) * 1.0
    return {"x": table[["treated", "risk"]], "z": ward, "y": table["y"]}


def model(x, z, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.5).expand([2]).to_event(1))
    own = pyro.sample("own", dist.Normal(0.0, 0.3).expand([z.shape[1]]).to_event(1))
    with pyro.plate("patients", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta + z @ own), obs=y)
"""
BY_KEYWORD = """\
import pyro, pyro.distributions as dist, torch


def model(**columns):
    beta = pyro.sample("beta", dist.Normal(0.0, 2.5).expand([2]).to_event(1))
    y = columns.pop("y")
    with pyro.plate("patients", len(y)):
        logits = torch.stack([c * 1.0 for c in columns.values()], -1) @ beta
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)
"""


def test_a_study_names_its_coefficients_and_keeps_a_sites_own_names_at_home(tmp_path):
    data = {n: t.assign(ward=t["patient"] % 2 + 10 * len(t)) for n, t in tables().items()}
    trial = Trial.create(tmp_path, SOURCE, data)
    posterior = trial.fit(trial.direct())
    assert list(posterior.summary().index) == ["beta[treated]", "beta[risk]"]
    assert posterior.provenance.model_sha256 == trial.study.terms.model_sha256
    answers = [path.read_bytes() for path in (tmp_path / "study/answers").iterdir()]
    assert any(b"treated" in answer for answer in answers)
    assert not any(b"ward" in answer for answer in answers)


def test_a_sites_other_order_of_columns_is_refused(tmp_path):
    data = {name: table[["treated", "risk", "y"]] for name, table in tables().items()}
    data["Oslo"] = data["Oslo"][["risk", "treated", "y"]]
    trial = Trial.create(tmp_path, BY_KEYWORD, data)
    with pytest.raises(pyrofed.DataError, match="order of its arguments"):
        trial.fit(trial.direct())


def test_a_sites_other_column_names_are_refused(tmp_path):
    source = SOURCE.replace(
        'table[["treated", "risk"]]', 'table.filter(["treated", "risk", "Risk2"])'
    )
    data = {name: table.assign(ward=1) for name, table in tables().items()}
    data["Oslo"] = data["Oslo"].rename(columns={"risk": "Risk2"})
    trial = Trial.create(tmp_path, source, data)
    with pytest.raises(pyrofed.DataError, match="has 'risk' and lacks 'Risk2'"):
        trial.fit(trial.direct())


def test_sites_in_threads_answer_a_coordinator_that_waits(tmp_path):
    trial = Trial.create(tmp_path)
    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(site.run) for site in trial.sites()]
        try:
            threaded = trial.fit(pyrofed.Study(tmp_path / "study", timeout=120))
        finally:
            trial.study.close()
    assert [site.result() for site in running] == [None] * 3
    serial = Trial.create(tmp_path / "serial")
    pd.testing.assert_frame_equal(threaded.summary(), serial.fit(serial.direct()).summary())


def test_describe_leaves_out_a_matrix_whose_width_differs_between_sites(tmp_path):
    """Its last column would be one site's alone."""
    data = {n: t.assign(ward=t["patient"] % (len(t) // 20)) for n, t in tables().items()}
    described = pyrofed.describe(Trial.create(tmp_path, SOURCE, data).direct())
    assert list(described.index) == ["x[0]", "x[1]", "y"]
    pooled = pd.concat(data.values())[["treated", "risk", "y"]]
    assert described["mean"].tolist() == pytest.approx(pooled.mean().tolist(), abs=1e-12)

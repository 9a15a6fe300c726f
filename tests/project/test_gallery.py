"""Each model of the gallery runs as a script, and gives an answer that was found another way."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

import pyrofed
from pyrofed.tables.model_file import ModelFile

MODELS = Path(__file__).parents[2] / "models"
NUTS = json.loads((Path(__file__).parents[1] / "data" / "gallery_nuts.json").read_text())
#: A corrected posterior has at least about this many effective draws.
EFFECTIVE = 1000


@pytest.fixture
def run(monkeypatch):
    """Run a file as a script, and return the result of its fit."""
    results, fit = [], pyrofed.fit

    def recording(*args, **kwargs):
        results.append(fit(*args, **kwargs, progress=False))
        return results[-1]

    def run(name):
        monkeypatch.setattr(pyrofed, "fit", recording)
        runpy.run_path(str(MODELS / f"{name}.py"), run_name="__main__")
        (result,) = results
        return result

    return run


@pytest.mark.parametrize("name", NUTS)
def test_its_posterior_is_that_of_nuts_on_the_pooled_table(name, run):
    posterior = run(name)
    draws = posterior.sample(20_000)
    if name == "penguins":  # the reference has its clusters in the order of their flippers
        order = draws["centres"][..., 1].mean(0).argsort()
        draws |= {site: draws[site][:, order] for site in ("shares", "centres")}
    if name == "horseshoe":  # a half-Cauchy scale that the data leave free has no mean
        del draws["own"]
    assert draws.keys() == NUTS[name].keys()
    assert len(posterior.history) <= pyrofed.Rules().max_exchanges
    for site, expected in NUTS[name].items():
        mean, sd = (torch.tensor(expected[figure]).double() for figure in ("mean", "sd"))
        varies = sd > 1e-9
        # Four standard errors of the two sets of draws. That of an sd is no larger than a
        # mean's, in sds, up to a kurtosis of five.
        limit = 4 * (1 / expected["effective"] + 1 / EFFECTIVE) ** 0.5
        assert ((draws[site].mean(0) - mean) / sd)[varies].abs().max() < limit, site
        assert (draws[site].std(0) / sd)[varies].log().abs().max() < limit, site


def test_the_lasso_is_scikit_learns(run):
    weights = run("alzheimers").values["weights"].numpy()
    table = pd.read_csv(MODELS / "data" / "alzheimers.csv")
    proteins = table[sorted(table.columns[2:])]
    # So large a scaling leaves the intercept all but free, as its Normal(0, 5) prior does.
    peer = LogisticRegression(
        l1_ratio=1, C=1 / 10, solver="liblinear", intercept_scaling=100, tol=1e-8, random_state=0
    )
    expected = peer.fit(proteins, table["impaired"]).coef_[0]
    # A weight's standard error is about 0.2, so this is a twentieth of one.
    np.testing.assert_allclose(weights, expected, atol=0.01)
    assert not weights[expected == 0].any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_network_is_as_accurate_as_one_trained_on_the_pooled_images(run):
    table = pd.read_csv(MODELS / "data" / "digits.csv")
    images, digits = table.iloc[:, 2:].to_numpy() / 16, table["digit"].to_numpy()
    held_out = table.index % 5 == 0
    peer = MLPClassifier([32], "tanh", learning_rate_init=0.01, max_iter=50, random_state=0)
    expected = peer.fit(images[~held_out], digits[~held_out]).score(
        images[held_out], digits[held_out]
    )
    found = run("digits").score([(images[held_out], digits[held_out])], draws=50).accuracy
    assert found > expected - 2 * (expected * (1 - expected) / held_out.sum()) ** 0.5


@pytest.mark.parametrize("path", sorted(MODELS.glob("[a-z]*.py")), ids=lambda path: path.stem)
def test_it_is_listed_and_its_command_reads_its_table(path):
    assert path.stem in {*NUTS, "alzheimers", "digits"}
    ((table, by),) = re.findall(r"data/(\S+) --by (\w+)", path.read_text("utf-8"))
    assert f"`{table}`" in (MODELS / "data" / "README.md").read_text("utf-8")
    (listed,) = re.findall(rf"\({path.name}\) \| (\d+)", (MODELS / "README.md").read_text("utf-8"))
    clients = ModelFile.load(path).read_clients([MODELS / "data" / table], by)
    assert len(clients) == int(listed)

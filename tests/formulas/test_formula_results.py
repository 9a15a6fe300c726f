"""The calls that take a formula's result, and the formula as an ordinary Pyro model."""

import numpy as np
import pandas as pd
import pyro
import pytest
import statsmodels.formula.api as smf
import torch
from formula_tools import fit, split, table

import pyrofed
from pyrofed.formulas.design import Design

TEXT = "pancreatitis ~ arm * age"
ROWS = table("pancreatitis").assign(arm=lambda t: np.where(t.treated, "treated", "control"))
CLIENTS = split(ROWS, "hospital")


@pytest.fixture(scope="module")
def posterior():
    return fit(TEXT, CLIENTS, "bernoulli")


def test_predictions_follow_from_the_reported_coefficients(posterior):
    new = pd.DataFrame({"arm": "treated", "age": [20, 150]})
    b = posterior.sample(1000)
    slope = b["age"] + b["arm[treated]:age"]
    logits = (b["Intercept"] + b["arm[treated]"])[:, None] + slope[:, None] * torch.tensor(
        [20, 150]
    )
    risk = posterior.ensemble(new, 1000)["pancreatitis"].mean
    np.testing.assert_allclose(risk, logits.sigmoid().mean(0), rtol=1e-6)


def test_checks_and_scores_take_tables(posterior):
    pooled = smf.logit(TEXT, ROWS).fit(disp=False)
    # With many more events than parameters, both are the maximum less one for each parameter.
    assert posterior.loo(CLIENTS).elpd == pytest.approx(-pooled.aic / 2, abs=0.5)
    assert posterior.check(CLIENTS).loc["mean", "observed"] == pytest.approx(79 / 602)
    exported = posterior.to_arviz(100, clients=CLIENTS)
    assert "arm[treated]:age" in exported.posterior


def test_new_rows_are_held_to_the_fitted_columns(posterior):
    with pytest.raises(pyrofed.DataError, match="'arm' of the prediction must be one of"):
        posterior.predict({"arm": ["placebo"], "age": [40]})
    with pytest.raises(pyrofed.DataError, match="'age' of the prediction is not there"):
        posterior.predict({"arm": ["treated"]})


def test_a_saved_result_holds_its_formula_and_refuses_another(posterior, tmp_path):
    path = tmp_path / "result"
    posterior.save(path)
    for model in (None, pyrofed.formula(TEXT, "bernoulli"), posterior.model):
        loaded = pyrofed.load(path, model)
        pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    assert loaded.predict(ROWS, 3)["pancreatitis"].equal(posterior.predict(ROWS, 3)["pancreatitis"])
    others = {
        "terms": pyrofed.formula("pancreatitis ~ arm * risk", "bernoulli"),
        "columns": pyrofed.formula(
            TEXT, "bernoulli", {"arm": pyrofed.Levels("treated", "control")}
        ),
        "priors": pyrofed.formula(TEXT, "bernoulli", priors={"age": "Normal(0, 1)"}),
    }
    for part, model in others.items():
        with pytest.raises(pyrofed.FileError, match=f"differs in its {part}"):
            pyrofed.load(path, model)


def test_the_design_matrix_is_built_once_for_each_client(monkeypatch):
    built = []
    matrix = Design.matrix
    monkeypatch.setattr(Design, "matrix", lambda *given: built.append(1) or matrix(*given))
    fit(TEXT, CLIENTS, "bernoulli")
    assert len(built) == len(CLIENTS)


def test_plain_pyro_runs_a_formula_on_pooled_rows(posterior):
    model = posterior.model
    trace = pyro.poutine.trace(model).get_trace(**model.arguments(ROWS))
    b = model.report({"scaled coefficients": trace.nodes["scaled coefficients"]["value"]})
    theirs = smf.logit(TEXT, ROWS).loglike(np.array([float(value) for value in b.values()]))
    site = trace.nodes["pancreatitis"]
    assert float(site["fn"].log_prob(site["value"]).sum()) == pytest.approx(theirs, rel=1e-6)


def test_clients_may_load_their_own_tables_and_a_method_may_find_one_point():
    loaders = {name: rows.copy for name, rows in CLIENTS.items()}
    model = pyrofed.formula(TEXT, "bernoulli")
    estimate = pyrofed.fit(model, loaders, method=pyrofed.FedCEF(), progress=False)
    pooled = smf.logit(TEXT, ROWS).fit(disp=False)
    # The mode differs from the estimate only by the weak prior's pull.
    gaps = (estimate.summary()["value"].to_numpy() - pooled.params) / pooled.bse
    assert (gaps.abs() < 0.05).all()

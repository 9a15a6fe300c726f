"""A code of −1 is refused where it would pick the last group, and kept where it is meant."""

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from model_tools import assert_pooled, coefficient, fit, refusal, split, table
from pyro.ops.indexing import Vindex
from torch.testing import assert_close

import pyrofed

ROWS = table("group", "y")
#: The codes 0 and 1, with −1 for missing. No row is in the last group.
GAPS = ROWS | {"group": ROWS["group"] - 1}


def model_with(mean, family=lambda mean: dist.Normal(mean, 1.0)):
    def model(group, y=None):
        means = mean(coefficient("w", 3), group)
        with pyro.plate("rows", len(group)):
            pyro.sample("y", family(means), obs=y)

    return model


WRAPPING = {
    "plain": lambda w, code: w[code],
    "non-centred": lambda w, code: (coefficient("mean") + coefficient("sd").exp() * w)[code],
    "centred": lambda w, code: (w - w.mean())[code],
    "cumulative": lambda w, code: w.cumsum(0)[code],
    "with a reference": lambda w, code: F.pad(w, (1, 0))[code],
    "second axis": lambda w, code: torch.outer(w[:2], w)[0, code],
    "Vindex": lambda w, code: Vindex(w)[..., code],
    "in a loop": lambda w, code: torch.stack([w[int(one)] for one in code]),
}
MEANT = {
    "padded": lambda w, code: torch.cat([w, torch.zeros(1)])[code],
    "padded and shifted": lambda w, code: (coefficient("mean") + F.pad(w, (0, 1)))[code],
    "a site of its own": lambda w, code: torch.cat([w, coefficient("unknown", 1)])[code],
    "the groups' mean": lambda w, code: torch.cat([w[:2], w[:2].mean()[None]])[code],
    "padded, and the last group elsewhere": lambda w, code: F.pad(w, (0, 1))[code] + w[-1],
    "chosen by where": lambda w, code: torch.where(code >= 0, w[code], 0.0),
    "shifted": lambda w, code: w[code + 1],
    "signed": lambda w, code: w[-1] * code,
    "squared": lambda w, code: w[-1] * code**2,
}


@pytest.mark.parametrize("name", WRAPPING)
def test_minus_one_is_refused_in_a_fit_that_lacks_the_last_group(name):
    refusal(model_with(WRAPPING[name]), split(GAPS), "'group'", "negative code")


@pytest.mark.parametrize("name", WRAPPING)
def test_minus_one_is_refused_in_new_data(name):
    posterior = fit(model_with(WRAPPING[name]), split(ROWS), rounds=1)
    for call in (posterior.predict, posterior.ensemble):
        with pytest.raises(pyrofed.DataError, match="negative code"):
            call({"group": [-1]})
    with pytest.raises(pyrofed.DataError, match="negative code"):
        posterior.score([GAPS])


@pytest.mark.parametrize(
    "family", [lambda mean: dist.Bernoulli(logits=mean), lambda mean: dist.Poisson(mean.exp())]
)
def test_minus_one_is_refused_in_predicting_a_discrete_outcome(family):
    rows = ROWS | {"y": (ROWS["y"] > 0).double()}
    posterior = fit(model_with(WRAPPING["plain"], family), split(rows))
    with pytest.raises(pyrofed.DataError, match="negative code"):
        posterior.predict({"group": [0, -1]})


def test_minus_one_is_refused_as_the_index_of_a_local_site():
    def model(group, y=None):
        effects = pyro.sample("effects", dist.Normal(coefficient(), 1.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(group)):
            pyro.sample("y", dist.Normal(effects[group], 1.0), obs=y)

    refusal(model, split(GAPS), "negative code", local=["effects"])
    with pytest.raises(pyrofed.DataError, match="negative code"):
        fit(model, split(ROWS), local=["effects"]).predict({"group": [0, -1]})


@pytest.mark.parametrize("name", MEANT)
def test_minus_one_that_is_meant_is_fitted_and_predicted(name):
    model = model_with(MEANT[name])
    assert_pooled(model, GAPS)
    assert fit(model, split(GAPS)).predict({"group": [-1, 0]}, draws=5)["y"].shape == (5, 2)


def test_a_padded_index_predicts_the_padding():
    posterior = fit(model_with(MEANT["padded"]), split(GAPS))
    assert_close(posterior.ensemble({"group": [-1]})["y"].mean, torch.zeros(1).double())


def test_a_signed_outcome_may_be_missing_at_another_client():
    def model(y):
        mean = coefficient()
        with pyro.poutine.mask(mask=~y.isnan()):
            pyro.sample("y", dist.Normal(mean, 1.0).expand(y.shape), obs=y)

    clients = [{"y": [-1.0, 1.0, 1.0]}, {"y": [1.0, torch.nan]}]
    assert fit(model, clients).converged

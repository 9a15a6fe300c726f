"""Groups whose ids have gaps are renumbered only where that leaves the likelihood as it is."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import Conjugate, fit, randn
from pyro.infer.reparam import LocScaleReparam
from torch.nn.functional import one_hot

from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.marginal.dense_codes import with_dense_codes
from pyrofed.model.runs.program import Program
from pyrofed.model.runs.scope import isolated

IDS = torch.tensor([1990, 7, 1990, 350, 7, 7, 350, 1990])
CLIENTS = {name: {"ids": IDS + k, "y": 2 * randn(8, seed=k)} for k, name in enumerate("ab")}


def effects_of(ids):
    with pyro.plate("groups", int(ids.max()) + 1):
        return pyro.sample("effect", dist.Normal(0.0, 2.0))


def observe(mean, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu + mean, 1.0), obs=y)


def exchangeable(ids, y):
    observe(effects_of(ids)[ids], y)


def random_walk(ids, y):
    observe(effects_of(ids).cumsum(0)[ids], y)


def centred(ids, y):
    effects = effects_of(ids)
    observe((effects - effects.mean())[ids], y)


def also_a_covariate(ids, y):
    observe(effects_of(ids)[ids] + ids / 1000, y)


def tempered(ids, y):
    with pyro.poutine.scale(scale=0.5):
        effects = effects_of(ids)
    observe(effects[ids], y)


def highest_codes(model):
    with isolated():
        bounds = list(bind_clients(model, CLIENTS, {}).values())
        return [
            int(b.arguments["ids"].max()) for b in with_dense_codes(bounds, Program(("effect",)))
        ]


def test_a_fit_is_exact_and_its_effects_keep_the_users_ids():
    assert highest_codes(exchangeable) == [2, 2]
    groups = one_hot(IDS.unique(return_inverse=True)[1]).double()
    design = torch.cat([torch.ones(16, 1), torch.block_diag(groups, groups)], 1)
    exact = Conjugate(design, torch.cat([rows["y"] for rows in CLIENTS.values()]))
    posterior = fit(exchangeable, CLIENTS, local="effect")
    # Quadrature is exact for Gaussians, and losses are rounded to 0.003 nats.
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=3e-3)
    effects = posterior.sample(300, given=CLIENTS["a"])["effect"]
    errors = (effects[:, [7, 350, 1990]].mean(0) - exact.mean[1:4]) / exact.sd[1:4]
    assert errors.abs().max() < 4 / 300**0.5


def nested(ids, y):
    centre = pyro.sample("centre", dist.Normal(0.0, 2.0))
    with pyro.plate("groups", int(ids.max()) + 1):
        effects = pyro.sample("effect", dist.Normal(centre, 0.5))
    observe(effects[ids], y)


@pytest.mark.parametrize("reparametrised", [False, True])
def test_effects_that_no_row_uses_follow_their_prior_given_the_others(reparametrised):
    config = {"effect": LocScaleReparam(0.0)} if reparametrised else {}
    posterior = fit(pyro.poutine.reparam(nested, config), CLIENTS, local=["centre", "effect"])
    draws = posterior.sample(200, given=CLIENTS["a"])
    assert draws["effect"].shape == (200, 1991)
    z = (draws["effect"][:, 400:1400] - draws["centre"][:, None]) / 0.5
    # Four standard errors of 200,000 independent normals.
    assert z.mean().abs() < 4 / z.numel() ** 0.5
    assert (z.var() - 1).abs() < 4 * (2 / z.numel()) ** 0.5


@pytest.mark.filterwarnings("ignore:.*Pareto k")
def test_leaving_rows_out_gives_the_score_of_dense_codes():
    dense = {n: c | {"ids": c["ids"].unique(return_inverse=True)[1]} for n, c in CLIENTS.items()}
    posterior = fit(exchangeable, CLIENTS, local="effect")
    scores = [posterior.loo(clients, draws=500).elpd for clients in (CLIENTS, dense)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-9)  # the same draws, and the same sums


@pytest.mark.parametrize("model", [random_walk, centred, also_a_covariate, tempered])
def test_ids_that_mean_more_than_a_group_are_left_alone(model):
    assert highest_codes(model) == [1990, 1991]

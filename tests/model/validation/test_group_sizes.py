"""Small clients with groups of their own share batches, and keep their own likelihoods."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import (
    BATCHED,
    LOOP,
    PER_CLIENT,
    SetUp,
    assert_density,
    coefficient,
    fit,
    normal,
    observe,
    plain_pyro,
)
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from torch.nn.functional import one_hot
from torch.testing import assert_close

import pyrofed
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation import packing

GROUPS = (2, 3, 3, 4, 4, 5, 5)


def clients_with(groups=GROUPS):
    """With unequal numbers of rows, whose last has not the highest code."""
    return [
        {"group": torch.arange(2 * n + k + 1).flip(0) % n, "y": normal(2 * n + k + 1, seed=k)}
        for k, n in enumerate(groups)
    ]


def counted(clients):
    return [client | {"count": int(client["group"].max()) + 1} for client in clients]


def hyperprior():
    return coefficient("mu"), pyro.sample("tau", dist.LogNormal(0.0, 1.0))


def effects(count, fn=None):
    fn = fn or dist.Normal(*hyperprior())
    with pyro.plate("groups", count):
        return pyro.sample("effect", fn)


def by_int(group, y):
    observe(dist.Normal(effects(int(group.max()) + 1)[group], 1.0), y)


def by_item(group, y):
    observe(dist.Normal(effects((group.max() + 1).item())[group], 1.0), y)


def by_argument(group, y, count):
    observe(dist.Normal(effects(count)[group], 1.0), y)


def as_one_event(group, y):
    fn = dist.Normal(*hyperprior()).expand([int(group.max()) + 1]).to_event(1)
    observe(dist.Normal(pyro.sample("effect", fn)[group], 1.0), y)


def on_a_log_scale(group, y):
    effect = effects(int(group.max()) + 1, dist.LogNormal(*hyperprior()))
    observe(dist.Normal(effect.log()[group], 1.0), y)


def through_a_buffer(group, y):
    mean = torch.zeros(len(y))
    mean[:] = effects(int(group.max()) + 1)[group]
    observe(dist.Normal(mean, 1.0), y)


non_centred = poutine.reparam(by_int, {"effect": LocScaleReparam(0.0)})


def integrated(clients, design=lambda group: one_hot(group).double()):
    """The closed form, if the rows' means are ``design(group) @ effects``."""

    def model(group, y, **_):
        mu, tau = hyperprior()
        matrix = design(group)
        covariance = torch.eye(len(y)) + tau**2 * matrix @ matrix.T
        pyro.sample("y", dist.MultivariateNormal(mu * matrix.sum(1), covariance), obs=y)

    return plain_pyro(model, *clients)


@pytest.mark.parametrize("groups", [GROUPS, (3,) * 7], ids=["unequal", "equal"])
@pytest.mark.parametrize(
    "model",
    [by_int, by_item, by_argument, as_one_event, on_a_log_scale, through_a_buffer, non_centred],
)
def test_small_clients_share_one_batch(model, groups):
    clients = clients_with(groups)
    if model is by_argument:
        clients = counted(clients)
    set_up = SetUp(model, clients, ["effect"])
    assert_density(set_up, integrated(clients))
    assert len(set_up.likelihood.parts) == 1


def test_a_large_client_keeps_its_own_groups():
    clients = clients_with((*GROUPS, 150))
    set_up = SetUp(by_int, clients, ["effect"])
    assert_density(set_up, integrated(clients))
    assert sorted(part.start.shape for part in set_up.likelihood.parts) == [(1, 150), (7, 5)]


@pytest.mark.parametrize(
    "transform",
    [lambda u: u - u.mean(0) / 2, lambda u: u / len(u), lambda u: u.flip(0).cumsum(0)],
    ids=["centred", "divided by their number", "summed from the last"],
)
def test_groups_are_not_padded_if_their_number_matters(transform):
    def model(group, y, count):
        observe(dist.Normal(transform(effects(count))[group], 1.0), y)

    def design(group):
        return transform(torch.eye(int(group.max()) + 1))[group]

    clients = counted(clients_with())
    set_up = SetUp(model, clients, ["effect"])
    assert_density(set_up, integrated(clients, design))
    assert len(set_up.likelihood.parts) == len(set(GROUPS))


def test_groups_are_not_padded_if_an_added_effect_would_count_only_far_from_the_start():
    def model(group, y, count):
        effect = effects(count)
        observe(dist.Normal(effect[group] + (1 - effect[-1].abs()).clamp(max=0), 1.0), y)

    parts = SetUp(model, counted(clients_with()), ["effect"]).likelihood.parts
    assert sorted(part.start.shape[1] for part in parts) == sorted(set(GROUPS))


def test_groups_that_are_counted_by_a_sum_keep_their_number():
    def model(group, y, first):
        observe(dist.Normal(effects(int(first.sum()))[group], 1.0), y)

    # The last row, which padding would repeat, marks a group.
    clients = [
        client | {"first": (torch.arange(len(client["y"])).flip(0) < n).long()}
        for client, n in zip(clients_with(), GROUPS, strict=True)
    ]
    set_up = SetUp(model, clients, ["effect"], coupled_rows=True)
    assert_density(set_up, integrated(clients), PER_CLIENT)


def test_a_number_that_depends_on_a_latent_is_never_given_back():
    def model(group, y):
        effect = effects(int(group.max()) + 1)
        observe(dist.Normal(effect[group], 1.0 + int((effect > 50).sum())), y)

    assert SetUp(model, clients_with(), ["effect"]).evaluators == {LOOP}


def test_a_few_clients_are_left_as_they_are():
    assert SetUp(by_int, clients_with()[:3], ["effect"]).evaluators == {PER_CLIENT}


def test_a_formulas_nested_groups_and_slopes_keep_their_likelihood(monkeypatch):
    random = np.random.default_rng(0)
    tables = [
        pd.DataFrame(
            {
                "ward": [f"w{i % (1 + k % 3)}" for i in range(6 + k)],
                "patient": [f"p{i // 4}" for i in range(6 + k)],
                "x": random.normal(size=6 + k),
                "y": random.normal(size=6 + k),
            }
        )
        for k in range(8)
    ]
    text = "y ~ x + (1 | client:ward) + (1 + x | client:ward:patient)"
    model = pyrofed.formula(text).for_clients(tables)

    def losses():
        set_up = SetUp(model, tables, model.local)
        with isolated():
            values = set_up.likelihood.losses(1e-9).values(set_up.draws(2)[None])
        return values, len(set_up.likelihood.parts)

    together, batches = losses()
    monkeypatch.setattr(packing, "MANY_SMALL", len(tables) + 1)
    apart, more_batches = losses()
    assert batches == 1 < more_batches
    assert_close(together, apart, rtol=1e-9, atol=0)  # quadrature is exact for Gaussians


@pytest.mark.filterwarnings("ignore:.*Pareto k")
def test_results_know_nothing_of_the_padding(monkeypatch):
    clients = clients_with()
    posterior = fit(by_int, clients, local="effect")
    assert set(posterior.evaluators.values()) == {BATCHED}
    assert posterior.sample(5, given=clients[0])["effect"].shape == (5, GROUPS[0])
    together = posterior.loo(clients, draws=1000)
    monkeypatch.setattr(packing, "MANY_SMALL", len(clients) + 1)
    apart = posterior.loo(clients, draws=1000)
    # The effects are drawn anew. Over seeds, the difference has a standard deviation of 0.09.
    assert together.elpd == pytest.approx(apart.elpd, abs=3 * 0.09)

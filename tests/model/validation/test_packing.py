"""Padded and divided batches give each client plain Pyro's value, at little waste."""

import itertools
import random

import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import SetUp, coefficient, in_float64, observe, table
from torch.testing import assert_close

from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.packing import BATCH_ROWS, CALL_COST, cheapest_cuts


@pytest.mark.parametrize("sizes", [(5, 1, 3, 5), (900, *range(1, 30)), (2 * BATCH_ROWS + 7, 2)])
def test_each_client_keeps_its_own_likelihood_however_it_is_packed(sizes):
    def model(x, positive):
        observe(dist.LogNormal(coefficient() * x, 1.0), positive)

    x, y = table("x", "positive", rows=sum(sizes)).values()
    clients = list(zip(x.split(sizes), y.split(sizes), strict=True))
    set_up = SetUp(model, clients)
    theta = set_up.draws(2)
    with isolated():
        losses = set_up.likelihood.losses().values(theta[None])
    with in_float64():
        exact = [-dist.LogNormal(theta * x, 1.0).log_prob(y).sum(-1) for x, y in clients]
    assert_close(losses, torch.stack(exact), rtol=1e-12, atol=0)  # the order of summation
    padded = sum(len(m.arguments["x"]) for p in set_up.likelihood.parts for m in p.batch.members)
    assert padded <= sum(sizes) + CALL_COST * len(set_up.likelihood.parts)


def test_a_deterministic_site_in_a_plate_is_not_costed_as_rows_squared():
    def model(x, y):
        slope = coefficient()
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(pyro.deterministic("mean", slope * x), 1.0), obs=y)

    (part,) = SetUp(model, [table("x", "y", rows=200)]).likelihood.parts
    assert 200 <= part.batch.work < 2 * 200


@pytest.mark.parametrize("seed", range(10))
def test_the_cuts_are_the_cheapest_of_all(seed):
    sizes = sorted(random.Random(seed).choices([1, 5, 90, 200, 350, 900], k=8), reverse=True)

    def cost(cuts):
        return sum(CALL_COST + sizes[first] * (last - first) for first, last in cuts)

    inner = (c for n in range(8) for c in itertools.combinations(range(1, 8), n))
    assert cost(cheapest_cuts(sizes, CALL_COST)) == min(
        cost(itertools.pairwise((0, *c, 8))) for c in inner
    )


@pytest.mark.parametrize(("columns", "batches"), [(1, 1), (100, 3)])
def test_clients_are_padded_less_where_a_row_costs_more(columns, batches):
    def model(y):
        mean = coefficient()
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0).expand([columns]).to_event(1), obs=y)

    clients = [(torch.ones(rows, columns),) for rows in (20, 50, 90)]
    assert len(SetUp(model, clients).likelihood.parts) == batches

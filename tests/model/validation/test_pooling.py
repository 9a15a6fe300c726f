"""Many small clients are checked on their joined rows, and lose nothing by it."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import SetUp, coefficient, in_float64, observe, table
from torch.testing import assert_close

import pyrofed
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.pooling import MANY_CLIENTS

SIZES = [1 + 7 * k % 11 for k in range(3 * MANY_CLIENTS)]
ODD = 77


def clients():
    x, y = table("x", "positive", rows=sum(SIZES)).values()
    return [[x.clone(), y.clone()] for x, y in zip(x.split(SIZES), y.split(SIZES), strict=True)]


def plain(x, positive):
    observe(dist.LogNormal(coefficient() * x, 1.0), positive)


def with_factor(x, positive):
    slope = coefficient()
    pyro.factor("sum", dist.LogNormal(slope * x, 1.0).log_prob(positive).sum())


def selecting(x, positive):
    observe(dist.LogNormal(coefficient() * x[positive > 0], 1.0), positive[positive > 0])


@pytest.mark.parametrize("model", [plain, with_factor, selecting])
def test_each_client_keeps_its_own_likelihood(model):
    data = list(map(tuple, clients()))
    set_up = SetUp(model, data)
    theta = set_up.draws(2)
    with isolated():
        losses = set_up.likelihood.losses().values(theta[None])
    with in_float64():
        exact = [-dist.LogNormal(theta * x, 1.0).log_prob(y).sum(-1) for x, y in data]
    assert_close(losses, torch.stack(exact), rtol=1e-12, atol=0)  # the order of summation
    assert [report.rows for report in set_up.likelihood.reports] == SIZES


def test_the_model_runs_fewer_times_than_there_are_clients():
    runs = []
    SetUp(lambda x, positive: runs.append(plain(x, positive)), list(map(tuple, clients())))
    assert len(runs) < len(SIZES)


@pytest.mark.parametrize(("column", "value"), [(0, torch.nan), (1, -1.0)])
def test_bad_data_is_still_traced_to_its_client(column, value):
    data = clients()
    data[ODD][column][0] = value
    with pytest.raises(pyrofed.DataError, match=f"client '{ODD}'"):
        SetUp(plain, list(map(tuple, data)))


def test_coupled_rows_are_still_refused():
    with pytest.raises(pyrofed.ModelError, match="couples the rows"):
        SetUp(lambda x, positive: plain(x - x.mean(), positive), list(map(tuple, clients())))

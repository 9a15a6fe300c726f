"""Coupled rows are found wherever they are, and independent rows pass wherever they are."""

from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import (
    SetUp,
    assert_pooled,
    coefficient,
    fit,
    normal,
    observe,
    refusal,
    split,
    table,
)
from pyro import poutine

import pyrofed
from pyrofed import Client
from pyrofed.model.validation.coupling import POOLED_ROWS

Pair = namedtuple("Pair", "x y")


def slope(change, x, y):
    observe(dist.Normal(coefficient() * change(x), 1.0), y)


def centred(x):
    return x - x.mean()


def shifted(x):
    return x - 2.0


def by_columns(change, x, y):
    mean = coefficient() * torch.stack([change(row) for row in x])
    with pyro.plate("rows", y.shape[1]), pyro.plate("outcomes", 2):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def two_tables(change, x, y, other):
    w = coefficient()
    observe(dist.Normal(w, 1.0), other, "other")
    observe(dist.Normal(w * change(x), 1.0), y)


def summed(change, data):
    pyro.factor("y", -(data[1] - coefficient() * change(data[0])).square().sum())


def by_field(change, pair):
    w = coefficient()
    observe(dist.Normal(w * change(pair.x), 1.0), pair.y)


def closed(change, x, y):
    return Client({}, lambda: slope(change, x, y))


#: Name → (a function of the change to x that gives the model, a function that gives a client).
HOLDERS = {
    "list": (lambda c: lambda xs, y: slope(c, xs[0], y), lambda c, x, y: ([x, x], y)),
    "nested": (lambda c: lambda d, y: slope(c, d[0]["x"], y), lambda c, x, y: ([{"x": x}], y)),
    "numbered": (lambda c: lambda d: slope(c, d[0], d[1]), lambda c, x, y: ({0: x, 1: y},)),
    "named tuple": (lambda c: partial(by_field, c), lambda c, x, y: (Pair(x, y),)),
    "second axis": (lambda c: lambda x, y: slope(c, x[1], y), lambda c, x, y: (x.repeat(2, 1), y)),
    "outcomes by column": (
        lambda c: partial(by_columns, c),
        lambda c, x, y: (x.repeat(2, 1), y.repeat(2, 1)),
    ),
    "second table": (lambda c: partial(two_tables, c), lambda c, x, y: (x, y, y.repeat(3))),
    "summed": (lambda c: partial(summed, c), lambda c, x, y: ([x, y],)),
    "closure": (lambda c: lambda: coefficient(), closed),
    "object": (
        lambda c: lambda: coefficient(),
        lambda c, x, y: Client(
            {}, partial(lambda d: slope(c, d.x, d.y), SimpleNamespace(x=x, y=y))
        ),
    ),
}


def held(holder, change, sizes):
    model, client = HOLDERS[holder]
    parts = [(normal(n, seed=k) + k, normal(n, seed=9 + k)) for k, n in enumerate(sizes)]
    return model(change), [client(change, x, y) for x, y in parts]


@pytest.mark.parametrize("sizes", [(12,), (12, 12), (12, 7)])
@pytest.mark.parametrize("holder", HOLDERS)
def test_centring_is_found_wherever_the_rows_are_held(holder, sizes):
    refusal(*held(holder, centred, sizes), "'y'", "couples the rows")


@pytest.mark.parametrize("sizes", [(12,), (12, 12), (12, 7)])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_fixed_shift_passes_wherever_the_rows_are_held(holder, sizes):
    reports = SetUp(*held(holder, shifted, sizes)).reports
    assert len(reports) == len(sizes)


def imputed(x):
    return torch.where(x.isnan(), x.nanmean(), x)


def with_a_gap(rows, place):
    data = table("x", "y", rows=rows)
    data["x"][place] = torch.nan
    return data


@pytest.mark.parametrize(
    "clients",
    [
        [with_a_gap(5000, 4321)],
        [table("x", "y", rows=30)] * 5 + [with_a_gap(8, 3)],
        [table("x", "y", rows=10)] * 60 + [with_a_gap(8, 3)],
    ],
    ids=["late in a large client", "in the smallest client", "among many clients"],
)
@pytest.mark.parametrize("method", [pyrofed.BayesADMM(), pyrofed.IVONADMM()], ids=repr)
def test_one_imputed_value_is_found(clients, method):
    refusal(partial(slope, imputed), clients, "couples the rows", method=method)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.roll(700) if len(x) > 700 else x,
        lambda x: x.clamp(max=x.quantile(0.999)),
        lambda x: x * ((x - x.mean()).abs() < 4 * x.std()),
    ],
    ids=["a long lag", "winsorising", "outliers"],
)
def test_coupling_that_touches_few_of_many_rows_is_found(change):
    refusal(partial(slope, change), [table("x", "y", rows=3000)], "couples the rows")


@pytest.mark.parametrize("rows", [40, 3000])
@pytest.mark.parametrize("by_mask", [True, False])
def test_a_filter_by_the_clients_own_spread_is_found(rows, by_mask):
    def model(y, threshold):
        w, keep = coefficient(), threshold(y)
        with poutine.mask(mask=keep if by_mask else True):
            observe(dist.Normal(w, 1.0), y if by_mask else y[keep])

    clients = [table("y", rows=rows)]
    own = partial(model, threshold=lambda y: (y - y.mean()).abs() < 3 * y.std())
    refusal(own, clients, "couples the rows")
    assert SetUp(partial(model, threshold=lambda y: y.abs() < 3), clients).reports


def test_centring_within_each_row_is_not_coupling():
    def model(x, y):
        mean = coefficient() * (x - x.mean(1, keepdim=True))
        with pyro.plate("visits", 2), pyro.plate("patients", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    assert_pooled(model, {"x": normal(19, 2, seed=1), "y": normal(19, 2, seed=2)})


def test_a_plate_of_the_pooled_size_with_a_subsample_counts_each_row_once():
    def model(row, y):
        w = coefficient()
        with pyro.plate("everyone", 60, subsample=row):
            pyro.sample("y", dist.Normal(w, 1.0), obs=y)

    y = normal(60)
    posterior = fit(model, [(row, y[row]) for row in torch.arange(60).split([10, 20, 30])])
    # A conjugate posterior, so exact but for rounding.
    assert float(posterior.gaussian.precision) == pytest.approx(60.25)
    assert float(posterior.gaussian.loc) == pytest.approx(float(y.sum()) / 60.25)


def test_scaling_up_to_the_pooled_size_is_not_offered_coupled_rows():
    def model(y):
        w = coefficient()
        with poutine.scale(scale=60 / len(y)):
            observe(dist.Normal(w, 1.0), y)

    assert "coupled_rows" not in refusal(model, [table("y")], "Remove that `poutine.scale`")


@pytest.mark.parametrize(
    "change",
    [lambda x: x - x[0], lambda x: x / x[-1], lambda x: x - x.min(), lambda x: x / x.max()],
)
def test_a_reference_to_one_special_row_is_found(change):
    refusal(partial(slope, change), split(table("x", "y")), "couples the rows")


@pytest.mark.parametrize("rows", [20, POOLED_ROWS])
@pytest.mark.parametrize("beds", [(1, 2, 8), (8, 1, 8), (8, 8, 2)])
def test_rescaling_a_value_that_is_constant_within_each_client_is_found(beds, rows):
    clients = [(torch.full((rows,), float(size)), normal(rows, seed=size)) for size in beds]
    refusal(partial(slope, lambda x: x / x.max()), clients, "couples the rows")


@pytest.mark.parametrize("options", [{}, {"method": pyrofed.IVONADMM(epochs=1), "rounds": 2}])
@pytest.mark.parametrize("change", [lambda x: x[0], torch.mean, torch.max])
def test_a_value_that_is_constant_within_each_client_may_be_read_from_any_row(change, options):
    clients = [(torch.full((20,), float(size)), normal(20, seed=size)) for size in (1, 2, 8)]
    read, plain = (
        fit(partial(slope, f), clients, **options).summary() for f in (change, lambda x: x)
    )
    # The same density, so they differ by rounding.
    assert read.to_numpy() == pytest.approx(plain.to_numpy(), rel=1e-6)


def test_a_lookup_table_may_be_as_long_as_the_rows():
    def model(band, rate, y):
        observe(dist.Poisson(pyro.sample("ratio", dist.Gamma(1.0, 1.0)) * rate[band]), y)

    rate = torch.linspace(1, 9, 18).double()
    counts = [(rate + k).floor() for k in range(3)]
    summary = fit(model, [(torch.arange(18), rate, y) for y in counts]).summary()
    exact = (1 + sum(counts).sum()) / (1 + 3 * rate.sum())
    # Thousands of effective draws give a mean to 0.02 sds.
    assert abs(summary.loc["ratio", "mean"] - exact) < 0.1 * summary.loc["ratio", "sd"]

"""Habits from models that were written for pooled data, as Pyro's tutorials are."""

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import (
    PER_CLIENT,
    SetUp,
    assert_density,
    coefficient,
    fit,
    observe,
    plain_pyro,
    refusal,
    split,
    table,
)

POOLED = table("y", rows=3)


def two_groups(centre, infer=None):
    def model(y):
        share, means = pyro.sample("share", dist.Beta(2.0, 2.0)), coefficient("means", 2, 3)
        with pyro.plate("rows", len(y)):
            group = pyro.sample(
                "group", dist.Categorical(torch.stack([1 - share, share])), infer=infer
            )
            pyro.sample("y", dist.Normal(centre(means[group]), 1.0), obs=y)

    return model


@pytest.mark.parametrize("infer", [None, {"enumerate": "sequential"}])
def test_naming_a_discrete_site_local_is_enough_to_sum_it_out(infer):
    def summed(y):
        share, means = pyro.sample("share", dist.Beta(2.0, 2.0)), coefficient("means", 2, 3)
        groups = dist.Categorical(torch.stack([1 - share, share]))
        observe(dist.MixtureSameFamily(groups, dist.Normal(means.sum(-1), 1.0)), y)

    pooled = table("y")
    set_up = SetUp(two_groups(lambda rows: rows.sum(-1), infer), split(pooled), ["group"])
    assert_density(set_up, plain_pyro(summed, pooled))


@pytest.mark.parametrize("infer", [None, {"enumerate": "parallel"}])
def test_a_model_that_mixes_the_values_of_a_discrete_site_is_refused(infer):
    # Right for one value at a time, but with all at once it sums over the wrong axis.
    model = two_groups(lambda rows: rows.sum(1), infer)
    refusal(model, split(table("y", rows=6), (3, 3)), "'group'", "Vindex", local=["group"])


def three_rows(outcome, plate):
    def model(y):
        mean = coefficient()
        with pyro.plate("rows", 3) if plate else pyro.poutine.scale(scale=1.0):
            effects = pyro.sample("effects", dist.Normal(torch.zeros(3), 1.0))
            pyro.sample("y", dist.Normal(mean + effects, 1.0), obs=outcome(y))

    return model


@pytest.mark.parametrize("plate", [True, False])
@pytest.mark.parametrize("outcome", [lambda y: y, torch.exp])
def test_a_lone_row_is_not_repeated_to_the_size_of_the_pooled_data(outcome, plate):
    clients = split(POOLED, (1, 1, 1))
    refusal(three_rows(outcome, plate), clients, "'y'", "3 times", "len(y)", local=["effects"])


def test_a_lone_number_is_not_repeated_either():
    clients = [{"y": float(y)} for y in POOLED["y"]]
    refusal(three_rows(lambda y: y, False), clients, "'y'", "3 times", local=["effects"])


@pytest.mark.parametrize("target", [torch.tensor(0.5), torch.zeros(1)])
def test_a_constant_may_repeat_in_a_penalty(target):
    def model(y):
        steps = coefficient("steps", 4)
        pyro.sample("smooth", dist.Normal(steps.diff(), 1.0), obs=target)
        observe(dist.Normal(steps.sum(), 1.0), y)

    assert_density(SetUp(model, split(POOLED, (1, 1, 1))), plain_pyro(model, POOLED))


@pytest.mark.parametrize("plate", [True, False])
def test_a_size_fixed_for_the_pooled_data_is_pointed_out(plate):
    clients = split(table("y", rows=4), (2, 2))
    refusal(three_rows(lambda y: y, plate), clients, "len(y)", local=["effects"])


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    "read",
    [
        lambda rows: rows["y"],
        lambda rows: rows["age"],
        lambda rows: rows.age,
        lambda rows: torch.tensor(rows.values),
        lambda rows: rows.values[:, 0],
    ],
)
def test_a_model_that_reads_a_table_is_told_to_take_its_columns(read):
    def model(rows):
        observe(dist.Normal(coefficient(), 1.0), read(rows))

    rows = pd.DataFrame({"y": [1.0, 2.0], "age": [3.0, 4.0]})
    refusal(model, [(rows,)], "an argument for each column")
    refusal(model, [rows], "'rows'", "named like its columns")


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist, list])
def test_the_data_of_a_model_with_one_argument_needs_no_tuple(form):
    def model(y):
        mean = coefficient()
        for row in range(len(y)):
            pyro.sample(f"y_{row}", dist.Normal(mean, 1.0), obs=y[row])

    set_up = SetUp(model, [form(part) for part in POOLED["y"].split((2, 1))])
    assert_density(set_up, plain_pyro(model, POOLED), PER_CLIENT)


def test_a_lone_array_is_the_first_argument_of_a_prediction():
    def model(x, y=None):
        slope = coefficient()
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    posterior, x = fit(model, split(table("x", "y"))), torch.linspace(0, 1, 4)
    torch.testing.assert_close(posterior.predict(x), posterior.predict({"x": x}))

"""Every form of the same data gives the same density."""

import functools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import (
    NAMES,
    PER_CLIENT,
    SIZES,
    SetUp,
    assert_density,
    assert_pooled,
    coefficient,
    fit,
    noise_scale,
    observe,
    plain_pyro,
    refusal,
    regression,
    split,
    table,
)
from pyro import poutine

from pyrofed import Client

POOLED = table("x", "y")


def frame(pooled=POOLED):
    columns = {key: column.numpy() for key, column in pooled.items()}
    return pd.DataFrame({**columns, "site": np.repeat(NAMES, SIZES), "note": "unused"})


def each(convert, pooled=POOLED):
    return {name: convert(data) for name, data in split(pooled).items()}


def columns(convert, pooled=POOLED):
    return each(lambda data: {key: convert(column) for key, column in data.items()}, pooled)


FORMS = {
    "sequence": list(split(POOLED).values()),
    "tuples": each(lambda data: (data["x"], data["y"])),
    "groupby": frame().groupby("site"),
    "groupby a list": frame().groupby(["site"]),
    "frames": dict(iter(frame().groupby("site"))),
    "numpy": columns(lambda column: column.numpy()),
    "reversed numpy": columns(lambda column: column.numpy()[::-1]),
    "big-endian": columns(lambda column: column.numpy().astype(">f8")),
    "objects": columns(lambda column: column.numpy().astype(object)),
    "lists": columns(lambda column: column.tolist()),
    "lists of tensors": columns(list),
    "nullable": columns(lambda column: pd.Series(column.numpy(), dtype="Float64")),
    "tracking gradients": columns(lambda column: column.requires_grad_()),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_gives_the_pooled_density(form):
    assert_density(SetUp(regression, FORMS[form]), plain_pyro(regression, POOLED))


def test_groups_are_named_by_their_keys():
    assert set(SetUp(regression, frame().groupby(["site"])).reports) == set(NAMES)


def logistic(matrix, binary):
    observe(dist.Bernoulli(logits=matrix @ coefficient("w", 2)), binary)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "float32", "Int64", "boolean", "category"]
)
def test_outcomes_of_any_numeric_type_are_scored_as_floats(dtype):
    pooled = table("matrix", "binary")
    clients = each(
        lambda data: {
            "matrix": pd.DataFrame(data["matrix"].numpy()),
            "binary": pd.Series(data["binary"].long().numpy()).astype(dtype),
        },
        pooled,
    )
    assert_density(SetUp(logistic, clients), plain_pyro(logistic, pooled))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32, torch.bool])
def test_covariates_of_any_type_multiply_float64_weights(dtype):
    pooled = table("matrix", "binary")
    narrow = pooled | {"matrix": pooled["matrix"].round().to(dtype)}
    wide = pooled | {"matrix": narrow["matrix"].double()}
    assert_density(SetUp(logistic, split(narrow)), plain_pyro(logistic, wide))


def test_draws_come_in_the_type_of_the_arrays_whatever_numbers_are_beside_them():
    def model(y, scale):
        observe(dist.Normal(coefficient(), scale), y)

    clients = [{"y": data["y"].float(), "scale": 1.5} for data in split(POOLED).values()]
    assert fit(model, clients).sample(2)["w"].dtype == torch.float32


@pytest.mark.parametrize(
    "missing",
    [
        lambda y, keep: pd.Series(y.astype(int), dtype="Int64").where(keep),
        lambda y, keep: pd.Series(y.astype(bool), dtype="boolean").where(keep),
        lambda y, keep: np.ma.masked_array(y, ~keep),
        lambda y, keep: [value if kept else None for value, kept in zip(y, keep, strict=True)],
    ],
)
def test_missing_values_become_nan(missing):
    def model(matrix, binary):
        logits = matrix @ coefficient("w", 2)
        with poutine.mask(mask=~binary.isnan()):
            observe(dist.Bernoulli(logits=logits), binary)

    pooled = table("matrix", "binary", "keep")
    clients = each(
        lambda d: {
            "matrix": d["matrix"],
            "binary": missing(d["binary"].numpy(), d["keep"].numpy()),
        },
        pooled,
    )
    complete = {key: pooled[key][pooled["keep"]] for key in ("matrix", "binary")}
    assert_density(SetUp(model, clients), plain_pyro(logistic, complete))


def test_python_numbers_are_data_that_batches():
    def study(events, trials, exposure):
        pyro.sample("y", dist.Binomial(trials, logits=coefficient() * exposure), obs=events)

    rows = [(3, 10, 0.5), (np.int64(0), 7, np.float32(2.0)), (9, 10, 1.25)]
    events, trials, exposure = torch.tensor(rows, dtype=torch.float64).T
    pooled = {"events": events, "trials": trials, "exposure": exposure}
    assert_density(SetUp(study, rows), plain_pyro(study, pooled))


def test_a_dict_argument_is_batched_and_checked_like_separate_ones():
    def model(data):
        regression(data["x"], data["y"])

    def centring(data):
        regression(data["x"] - data["x"].mean(), data["y"])

    clients = each(lambda data: (data,))
    set_up = SetUp(model, clients)
    assert_density(set_up, plain_pyro(regression, POOLED))
    assert len(set_up.likelihood.parts) == 1
    refusal(centring, clients, "couples the rows")


def test_ragged_lists_stay_lists():
    def model(series):
        w = coefficient()
        for i, values in enumerate(series):
            observe(dist.Normal(w, 1.0), values, f"y_{i}")

    clients = [{"series": [[0.5, 1.0], [2.0]]}, {"series": [np.ones(1), np.zeros(3)]}]
    pooled = {"series": [torch.tensor([0.5, 1, 2, 1, 0, 0, 0], dtype=torch.float64)]}
    assert_density(SetUp(model, clients), plain_pyro(model, pooled))


def test_an_integer_that_counts_the_rows_follows_the_padding():
    def model(n, x, y):
        mean = coefficient() * x
        with pyro.plate("rows", n):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    set_up = SetUp(model, each(lambda data: {**data, "n": len(data["y"])}))
    assert_density(set_up, plain_pyro(model, {**POOLED, "n": sum(SIZES)}))
    assert len(set_up.likelihood.parts) == 1


def test_an_integer_may_equal_the_number_of_rows_by_chance():
    def model(freedom, y):
        observe(dist.StudentT(freedom, coefficient()), y)

    pooled = table("y", rows=8)
    set_up = SetUp(model, [(4, part) for part in pooled["y"].split(4)])
    assert_density(set_up, plain_pyro(model, {**pooled, "freedom": 4}))


def test_a_boolean_column_can_be_subtracted():
    def model(keep, y):
        observe(dist.Normal(coefficient() * (1 - keep), 1.0), y)

    pooled = table("keep", "y")
    set_up = SetUp(model, frame(pooled).groupby("site"))
    assert_density(set_up, plain_pyro(model, pooled | {"keep": pooled["keep"].double()}))


def grouped(levels, scale, group, y):
    effects = pyro.sample("effects", dist.Normal(0.0, scale).expand([levels]).to_event(1))
    observe(dist.Normal(effects[group], 1.0), y)


@pytest.mark.parametrize("array", [np.array, pd.Series, torch.tensor])
def test_constants_size_and_scale_the_prior(array):
    pooled = table("group", "y")
    clients = each(lambda data: (data["group"], data["y"]), pooled)
    set_up = SetUp(grouped, clients, constants={"levels": np.int64(3), "scale": array([1.0, 2, 4])})
    constants = {"levels": 3, "scale": torch.tensor([1.0, 2, 4], dtype=torch.float64)}
    assert_density(set_up, plain_pyro(grouped, pooled | constants))


def test_a_size_passed_as_data_is_pointed_to_constants():
    clients = each(lambda data: {**data, "levels": 3}, table("group", "y"))
    refusal(grouped, clients, "'effects'", "'oslo'", "`constants`", constants={"scale": 1.0})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: functools.partial(model, power=2),
        lambda model: functools.partial(poutine.scale(model, 1.0), power=2),
        lambda model: poutine.reparam(functools.partial(model, power=2), {}),
        lambda model: poutine.trace(functools.partial(model, power=2)),
    ],
)
def test_columns_are_chosen_through_wrappers(wrap):
    def model(x, y, power):
        regression(x**power, y)

    set_up = SetUp(wrap(model), frame().groupby("site"))
    assert_density(set_up, plain_pyro(model, {**POOLED, "power": 2}))


def test_models_may_take_any_positional_or_keyword_arguments():
    assert_pooled(lambda **data: regression(**data), POOLED)
    set_up = SetUp(lambda *data: regression(*data), FORMS["tuples"])
    assert_density(set_up, plain_pyro(regression, POOLED))


def test_clients_of_one_row_are_padded_and_batched():
    assert_density(SetUp(regression, split(POOLED, (17, 1, 1))), plain_pyro(regression, POOLED))
    three = table("x", "y", rows=3)
    assert_density(SetUp(regression, split(three, (1, 1, 1))), plain_pyro(regression, three))


def test_a_client_may_lack_one_of_two_kinds_of_row():
    def model(events, censored):
        rate = noise_scale()
        observe(dist.Exponential(rate), events)
        with pyro.plate("censored_rows", len(censored)):
            pyro.factor("survival", -rate * censored)

    times = table("positive")["positive"]
    pooled = {"events": times[:12], "censored": times[12:]}
    parts = zip(pooled["events"].split([9, 0, 3]), pooled["censored"].split([3, 4, 0]), strict=True)
    assert_density(SetUp(model, list(parts)), plain_pyro(model, pooled), PER_CLIENT)


def test_a_client_with_covariates_of_the_columns_but_no_rows_is_empty():
    def model(times, y):
        observe(dist.Normal(coefficient() * times, 1.0).to_event(1), y)

    clients = {"oslo": (torch.ones(2), torch.ones(3, 2)), "lyon": (torch.ones(2), torch.ones(0, 2))}
    refusal(model, clients, "'lyon'", "no rows")


@pytest.mark.parametrize(
    ("data", "phrases"),
    [
        ({"x": torch.zeros(0), "y": torch.zeros(0)}, ["no rows"]),
        ({"x": [], "y": []}, ["no rows"]),
        (pd.DataFrame(columns=["x", "y"]), ["no rows"]),
        ({"x": [1.0]}, ["lacks", "'y'"]),
        ({"x": [1.0], "y": [1.0], "z": [1.0]}, ["has 'z'"]),
        ({"x": ["secret"], "y": [1.0]}, ["'x'", "real numbers"]),
        ({"x": pd.Categorical(["secret"]), "y": [1.0]}, ["'x'", "same codes"]),
        ({"x": pd.to_datetime(["2020-01-01"]), "y": [1.0]}, ["'x'", "dates"]),
        ({"x": torch.ones(1, dtype=torch.cfloat), "y": [1.0]}, ["'x'", "real numbers"]),
        ({"x": [1.0, 2.0], "y": [1.0, 2.0, 3.0]}, ["raised"]),
        (pd.DataFrame([[1.0, 2.0, 3.0]], columns=["x", "x", "y"]), ["two columns", "'x'"]),
        (torch.ones(3), ["lacks", "'y'"]),
        ([torch.ones(3), torch.ones(3)], ["is a list"]),
        (Client({"x": [1.0], "y": [1.0]}, model="other"), ["not callable"]),
    ],
)
def test_bad_data_is_refused_with_its_client(data, phrases):
    assert "secret" not in refusal(regression, split(POOLED) | {"lyon": data}, "'lyon'", *phrases)


@pytest.mark.parametrize(
    ("clients", "constants", "phrase"),
    [
        ({}, None, "empty"),
        (frame(), None, "groupby"),
        (frame().replace({"site": {"lyon": None}}).groupby("site"), None, "leave them out"),
        (split(POOLED), {"typo": 1}, "'typo'"),
        (split(POOLED), {"x": 1}, "both"),
        (split(POOLED), [1], "mapping"),
    ],
)
def test_bad_clients_and_constants_are_refused(clients, constants, phrase):
    refusal(regression, clients, phrase, constants=constants)


def test_a_client_may_have_its_own_likelihood_and_arguments():
    def coarse(z, binary):
        mean, sigma = coefficient("a") + coefficient("b") * z, noise_scale()
        observe(dist.Bernoulli(logits=mean / sigma), binary)

    other = {"z": table("x")["x"], **table("binary")}
    set_up = SetUp(regression, {**split(POOLED), "lima": Client(other, coarse)})

    def either(**data):
        (coarse if "z" in data else regression)(**data)

    assert_density(set_up, plain_pyro(either, POOLED, other))


def test_models_may_close_over_their_data():
    closures = [functools.partial(regression, **data) for data in split(POOLED).values()]
    set_up = SetUp(closures[0], [Client({}, closure) for closure in closures])
    assert_density(set_up, plain_pyro(regression, POOLED))
    assert [report.rows for report in set_up.reports.values()] == list(SIZES)


def test_each_client_may_condition_one_model_on_its_outcomes():
    def model(x):
        mean, sigma = coefficient("a") + coefficient("b") * x, noise_scale()
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, sigma))

    clients = each(lambda data: Client((data["x"],), poutine.condition(model, {"y": data["y"]})))
    assert_density(SetUp(model, clients), plain_pyro(regression, POOLED))


def test_closures_that_happen_to_share_an_observation_are_not_taken_for_a_prior():
    def closure(*flips):
        def model():
            logit = coefficient()
            for i, flip in enumerate(flips):
                pyro.sample(f"flip_{i}", dist.Bernoulli(logits=logit), obs=torch.tensor(flip))

        return model

    models = [closure(1.0, 0.0), closure(1.0, 0.0), closure(1.0, 1.0)]
    refusal(models[0], [Client({}, m) for m in models], "'flip_1'", "'2'", "as arguments")

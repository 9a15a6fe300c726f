"""A refusal names what is really wrong, and comes before anything large is allocated."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from model_tools import SetUp, assert_pooled, coefficient, fit, observe, refusal, split, table
from torch.overrides import TorchFunctionMode

import pyrofed


@pytest.mark.parametrize(
    ("family", "bad"),
    [
        (dist.Beta, 0.0),
        (dist.Beta, 1.0),
        (dist.Gamma, 0.0),
        (dist.LogNormal, 0.0),
        (dist.Weibull, 0.0),
        (dist.InverseGamma, 0.0),
    ],
)
def test_an_outcome_on_the_edge_of_the_support_is_blamed(family, bad):
    def model(y):
        observe(family(coefficient("a").exp(), coefficient("b").exp()), y)

    clients = split({"y": table("y")["y"].sigmoid()})
    clients["kobe"]["y"][1] = bad
    refusal(model, clients, "'y'", "'kobe'", "outcome on the very edge", family.__name__)


def test_a_share_of_zero_under_a_dirichlet_is_blamed():
    clients = split({"y": table("matrix")["matrix"].softmax(-1)})
    clients["kobe"]["y"][1] = torch.tensor([0.0, 1.0])
    refusal(lambda y: observe(dist.Dirichlet(coefficient("w", 2).exp()), y), clients, "very edge")


def test_a_zero_is_no_fault_where_it_has_a_density():
    def model(count):
        observe(dist.Exponential(coefficient().exp()), count)

    assert_pooled(model, table("count"))


def test_a_count_above_its_total_is_blamed():
    def model(count):
        observe(dist.Binomial(count - 1, logits=coefficient()), count)

    refusal(model, split({"count": table("count")["count"] + 1}), "above its total")


@pytest.mark.parametrize(
    "look_up",
    [
        lambda effects, group: effects[group],
        lambda effects, group: effects.index_select(0, group),
        lambda effects, group: effects.gather(0, group),
        lambda effects, group: F.one_hot(group, 3).double() @ effects,
    ],
)
@pytest.mark.parametrize(
    ("recode", "phrase"),
    [
        (lambda group: group + 1, "0 to K - 1"),
        (lambda group: group.masked_fill(group == 1, -99), "0 to K - 1"),
        (lambda group: group.masked_fill(group == 1, -1), "missing"),
        (lambda group: group + 0.5, "not made of integers"),
    ],
)
def test_bad_codes_are_blamed_on_the_data(look_up, recode, phrase):
    def model(group, y):
        observe(dist.Normal(look_up(coefficient("effects", 3), group), 1.0), y)

    pooled = table("group", "y")
    with pytest.raises(pyrofed.DataError, match=phrase) as caught:
        fit(model, split(pooled | {"group": recode(pooled["group"])}))
    assert "len(y)" not in str(caught.value)


def test_an_unseen_code_is_blamed_at_prediction():
    def model(group, y=None):
        effects = coefficient("effects", 3)
        with pyro.plate("rows", len(group)):
            pyro.sample("y", dist.Normal(effects[group], 1.0), obs=y)

    with pytest.raises(pyrofed.DataError, match="index is out of range"):
        fit(model, split(table("group", "y"))).predict({"group": [0, 3]})


@pytest.mark.parametrize(
    "mean",
    [
        lambda w, code: torch.where(code >= 0, w[code], 0.0),
        lambda w, code: w[0] * code.abs(),
        lambda w, code: w[code + 1],
    ],
)
def test_a_code_of_minus_one_that_the_model_handles_is_kept(mean):
    def model(group, y):
        observe(dist.Normal(mean(coefficient("w", 3), group), 1.0), y)

    pooled = table("group", "y")
    assert_pooled(model, pooled | {"group": pooled["group"] - 1})


def test_a_kernel_without_jitter_is_named():
    def model(x, y):
        kernel = (-(x[:, None] - x).square() * coefficient().exp()).exp()
        pyro.sample("curve", dist.MultivariateNormal(torch.zeros(len(x)), kernel), obs=y)

    clients = split(table("x", "y"), (3, 3, 13))
    clients["kobe"]["x"][1] = clients["kobe"]["x"][0]
    refusal(model, clients, "'curve'", "'kobe'", "not positive definite", coupled_rows=True)


def test_a_missing_covariate_is_blamed_and_not_a_masked_outcome():
    def model(x, y):
        observe(dist.Normal(coefficient() * x, 1.0).mask(~y.isnan()), y)

    clients = split(table("x", "y"))
    clients["kobe"]["x"][0] = clients["kobe"]["y"][1] = math.nan
    refusal(model, clients, "'x'", "missing covariate")


class Largest(TorchFunctionMode):
    """The most bytes that any one result holds."""

    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def assert_small_refusal(model, clients, phrase, **options):
    with Largest() as largest, pytest.raises(pyrofed.PyrofedError, match=phrase):
        SetUp(model, clients, **options)
    # A fit reserves 31 MB once. The tables that these refusals avoid take 400 MB or more.
    assert largest.size < 2**25


@pytest.mark.parametrize("local", [[], ["errors"]])
@pytest.mark.parametrize(
    "family",
    [lambda n, w: dist.Binomial(n, logits=w), lambda n, w: dist.BetaBinomial(w.exp(), 1.0, n)],
)
def test_a_count_that_is_not_observed_is_refused_before_its_values_are_listed(family, local):
    def model(bases, y):
        w = coefficient()
        with pyro.plate("rows", len(bases)):
            pyro.sample("errors", family(bases, w))
            pyro.sample("y", dist.Normal(w, 1.0), obs=y)

    clients = [{"bases": [5 * 10**7] * 4, "y": [0.0] * 4}]
    assert_small_refusal(model, clients, "not observed", local=local)


@pytest.mark.parametrize("mean", [lambda x: x[:, None], lambda x: x[:, None] + x])
def test_a_column_against_a_row_is_refused_before_all_pairs_are_made(mean):
    def model(x, y):
        observe(dist.Normal(coefficient() * mean(x), 1.0), y)

    assert_small_refusal(model, [table("x", "y", rows=8000)], "do not line up")


def test_a_total_that_was_left_at_one_is_named():
    def model(y):
        observe(dist.DirichletMultinomial(coefficient("w", 2).exp()), y)

    refusal(model, [torch.tensor([[3.0, 1.0], [2.0, 2.0]])], "`total_count`")

"""Ways of writing a model that must give plain Pyro's density, under the fastest evaluator."""

import copy
import functools
import inspect
import math

import numpy as np
import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from model_tools import (
    BATCHED,
    LOOP,
    PER_CLIENT,
    SetUp,
    assert_density,
    assert_pooled,
    coefficient,
    in_float64,
    noise_scale,
    normal,
    observe,
    plain_pyro,
    refusal,
    regression,
    split,
    table,
)
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam, TransformReparam
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.distributions import constraints

import pyrofed

IDIOMS = {}


def idiom(evaluator=BATCHED):
    def register(model):
        IDIOMS[model.__name__] = model, evaluator
        return model

    return register


def data_for(model):
    return table(*inspect.signature(model).parameters)


@idiom()
def no_plate(x, y):
    pyro.sample("y", dist.Normal(coefficient() * x, 1.0), obs=y)


@idiom()
def rows_as_one_event(x, y):
    pyro.sample("y", dist.Normal(coefficient() * x, 1.0).to_event(1), obs=y)


@idiom()
def plate_without_a_size(x, y):
    mean = coefficient() * x
    with pyro.plate("rows"):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@idiom()
def nested_plates(matrix):
    outcomes = pyro.plate("outcomes", 2, dim=-1)
    with outcomes:
        mean = coefficient()
    with outcomes, pyro.plate("rows", len(matrix), dim=-2):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=matrix)


@idiom()
def rows_on_the_last_axis(matrix):
    mean = coefficient("w", 2)
    with pyro.plate("rows", len(matrix)), pyro.plate("outcomes", 2):
        pyro.sample("y", dist.Normal(mean[:, None], 1.0), obs=matrix.T)


@idiom(PER_CLIENT)
def sequential_plate(x, y):
    w = coefficient()
    for i in pyro.plate("rows", len(y)):
        pyro.sample(f"y_{i}", dist.Normal(w * x[i], 1.0), obs=y[i])


@idiom()
def masks_and_scales(x, y, keep, positive):
    mean = coefficient() * x
    with poutine.mask(mask=keep), poutine.scale(scale=positive):
        observe(dist.Normal(mean, 1.0).mask(x > -1), y)


@idiom()
def censoring_by_a_factor(x, positive, keep):
    lifetime = dist.Exponential((coefficient() * x).exp())
    with pyro.plate("rows", len(x)):
        pyro.sample("y", lifetime.mask(keep), obs=positive)
        pyro.factor("censored", torch.where(keep, 0.0, -lifetime.rate * positive))


@idiom(PER_CLIENT)
def likelihood_as_one_factor(x, y):
    pyro.factor("y", -(y - coefficient() * x).square().sum())


@idiom()
def residuals_observed_at_zero(matrix):
    residuals = matrix - coefficient("w", 2)
    with pyro.plate("rows", len(matrix)):
        pyro.sample("y", dist.Normal(residuals, 1.0).to_event(1), obs=torch.zeros(2))


@idiom()
def derived_sites(x, y):
    slope = pyro.sample("slope", dist.Delta(2 * coefficient()))
    observe(dist.Normal(pyro.deterministic("mean", slope * x), 1.0), y)


@idiom()
def indexing_and_adding_in_place(x, y, group):
    mean = coefficient("effects", 3)[group]
    mean += coefficient() * x
    observe(dist.Normal(mean, 1.0), y)


@idiom()
def filling_a_buffer(x, y):
    w, mean = coefficient(), torch.zeros(len(x))
    for i in range(len(x)):
        mean[i] = w * x[i]
    observe(dist.Normal(mean, 1.0), y)


@idiom()
def assigning_into_a_copy(matrix, y):
    shifted = matrix.clone()
    shifted[:, 0] = matrix[:, 0] * coefficient()
    observe(dist.Normal(shifted.sum(-1), 1.0), y)


@idiom()
def support_set_by_a_latent(y):
    top = pyro.sample("top", dist.LogNormal(0.0, 1.0))
    observe(dist.Normal(pyro.sample("below", dist.Uniform(0.0, top)), 1.0), y)


@idiom()
def cached_transform(y):
    exp = dist.transforms.ExpTransform(cache_size=1)
    observe(
        dist.Normal(
            0.0, pyro.sample("s", dist.TransformedDistribution(dist.Normal(0.0, 1.0), exp))
        ),
        y,
    )


@idiom()
def flat_and_vague_priors(x, y):
    a = pyro.sample("a", dist.ImproperUniform(constraints.real, (), ()))
    b = pyro.sample("b", dist.Normal(0.0, 1.0).mask(False))
    precision = pyro.sample("precision", dist.Gamma(0.001, 0.001))
    observe(dist.Normal(a + b * x, precision.rsqrt()), y)


@idiom()
def sites_that_data_never_touches(y):
    pyro.sample("spare", dist.Dirichlet(torch.ones(3)))
    observe(dist.Normal(coefficient(), 1.0), y)


@idiom()
def shared_site_after_the_data(x, y):
    regression(x, y)
    pyro.sample("late", dist.HalfCauchy(1.0))


@idiom()
def mixture_prior(y):
    parts = dist.Normal(torch.tensor([-1.0, 1.0]), 1.0)
    prior = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts)
    observe(dist.Normal(pyro.sample("w", prior), 1.0), y)


@idiom()
def wishart_prior(matrix):
    precision = pyro.sample("precision", dist.Wishart(torch.tensor(4.0), torch.eye(2)))
    observe(dist.MultivariateNormal(torch.zeros(2), precision_matrix=precision), matrix)


@idiom()
def lkj_cholesky_prior(matrix):
    factor = noise_scale() * pyro.sample("factor", dist.LKJCholesky(2, 2.0))
    observe(dist.MultivariateNormal(torch.zeros(2), scale_tril=factor), matrix)


@idiom()
def lkj_prior(matrix):
    observe(dist.MultivariateNormal(torch.zeros(2), pyro.sample("r", dist.LKJ(2, 2.0))), matrix)


@idiom()
def ordered_logistic(x, group):
    raw = dist.Normal(0.0, 1.0).expand([2]).to_event(1)
    cuts = pyro.sample(
        "cuts", dist.TransformedDistribution(raw, dist.transforms.OrderedTransform())
    )
    observe(dist.OrderedLogistic(coefficient() * x, cuts), group)


@idiom()
def multinomial(x, group):
    counts = (group[:, None] != torch.arange(3)).double()
    observe(dist.Multinomial(2, logits=x[:, None] * coefficient("w", 3)), counts)


@idiom()
def laplace_and_zero_inflated_outcomes(x, y, count):
    w, gate = coefficient(), pyro.sample("gate", dist.Beta(2.0, 2.0))
    observe(dist.Laplace(w * x, 1.0), y)
    observe(dist.ZeroInflatedPoisson((w * x).exp(), gate=gate), count, "count")


@idiom()
def multinomial_with_unequal_totals(count, group):
    counts = torch.stack([count, group], -1)
    observe(dist.Multinomial(logits=coefficient("w", 2), validate_args=False), counts)


class Logistic(dist.TorchDistribution):
    """As users write a likelihood: a `log_prob`, and neither a support nor constraints."""

    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape, validate_args=False)

    def log_prob(self, value):
        return F.logsigmoid(value - self.loc) + F.logsigmoid(self.loc - value)


@idiom()
def own_distribution(x, y, keep):
    observe(Logistic(coefficient() * x).mask(keep), y)


@idiom()
def observed_wishart(matrix):
    scatter = matrix[:, :, None] * matrix[:, None] + torch.eye(2)
    observe(dist.Wishart(torch.tensor(3.0), noise_scale() * torch.eye(2)), scatter)


@idiom(PER_CLIENT)
def nan_masked_normal(x, y, keep):
    observe(dist.NanMaskedNormal(coefficient() * x, 1.0), y.masked_fill(~keep, math.nan))


@idiom(PER_CLIENT)
def nan_masked_multivariate_normal(matrix):
    fn = dist.NanMaskedMultivariateNormal(coefficient("w", 2), torch.eye(2) + 1)
    observe(fn, matrix.masked_fill(matrix > 1, math.nan))


@idiom(PER_CLIENT)
def selecting_by_a_mask(x, y, keep):
    observe(dist.Normal(coefficient() * x[keep], 1.0), y[keep])


@idiom(PER_CLIENT)
def data_through_a_list(x, y):
    observe(dist.Normal(coefficient() * torch.tensor(x.tolist()), 1.0), y)


@idiom(PER_CLIENT)
def data_through_numpy(x, y):
    observe(dist.Normal(coefficient() * torch.from_numpy(np.sin(x.numpy())), 1.0), y)


@idiom(PER_CLIENT)
def branching_on_data(x, y):
    w = coefficient()
    observe(dist.Normal(torch.stack([w if value > 0 else -w for value in x]), 1.0), y)


@idiom(PER_CLIENT)
def swallowing_the_error_from_item(x, y):
    try:
        shift = torch.tensor([value.item() for value in x])
    except RuntimeError:
        shift = torch.zeros(len(x))
    observe(dist.Normal(coefficient() + shift, 1.0), y)


@idiom()
def one_hot(y, group):
    observe(dist.Normal(F.one_hot(group, 3).double() @ coefficient("w", 3), 1.0), y)


@idiom(LOOP)
def branching_on_a_latent(x, y):
    w = coefficient()
    observe(dist.Normal(w * x if w > 0 else 2 * w * x, 1.0), y)


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_gives_the_pooled_density(name):
    model, evaluator = IDIOMS[name]
    assert_pooled(model, data_for(model), evaluator)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (selecting_by_a_mask, "selects by a mask"),
        (data_through_a_list, "into a list"),
        (branching_on_a_latent, "branches"),
        (swallowing_the_error_from_item, "disagreed"),
    ],
)
def test_a_slow_evaluator_says_why(model, reason):
    assert reason in SetUp(model, split(data_for(model), (7, 6, 6))).reports["oslo"].evaluator


def test_a_long_loop_is_said_to_be_slow():
    (report,) = SetUp(sequential_plate, [table("x", "y", rows=101)]).reports.values()
    assert "slow" in report.evaluator


def slope(x, y):
    observe(dist.Normal(coefficient() * x, 1.0), y)


def subsample_by_index(x, y):
    w = coefficient()
    with pyro.plate("rows", len(y), subsample_size=5) as index:
        pyro.sample("y", dist.Normal(w * x[index], 1.0), obs=y[index])


def subsample_statement(x, y):
    w = coefficient()
    with pyro.plate("rows", len(y), subsample_size=5):
        pyro.sample("y", dist.Normal(w * pyro.subsample(x, 0), 1.0), obs=pyro.subsample(y, 0))


def subsample_in_a_loop(x, y):
    w = coefficient()
    for i in pyro.plate("rows", len(y), subsample_size=2):
        pyro.sample(f"y_{i}", dist.Normal(w * x[i], 1.0), obs=y[i])


def casting_to_float32(x, y):
    observe(dist.Normal(coefficient() * x.float(), 1.0), y.to(torch.float32))


@pytest.mark.parametrize(
    "model", [subsample_by_index, subsample_statement, subsample_in_a_loop, casting_to_float32]
)
def test_subsampling_and_casts_leave_the_full_float64_density(model):
    evaluator = PER_CLIENT if model is subsample_in_a_loop else BATCHED
    assert_pooled(model, table("x", "y"), evaluator, like=slope)


def test_nan_outcomes_under_a_mask_count_for_nothing():
    def model(x, positive):
        observe(dist.LogNormal(coefficient() * x, 1.0).mask(~positive.isnan()), positive)

    x, y, keep = table("x", "positive", "keep").values()
    set_up = SetUp(model, split({"x": x, "positive": y.masked_fill(~keep, math.nan)}))
    assert_density(set_up, plain_pyro(model, {"x": x[keep], "positive": y[keep]}))


def test_a_row_without_exposure_counts_for_nothing():
    def model(positive, count):
        observe(dist.Poisson(positive * coefficient().exp()), count)

    exposure, count, keep = table("positive", "count", "keep").values()
    set_up = SetUp(model, split({"positive": exposure * keep, "count": count * keep}))
    assert_density(set_up, plain_pyro(model, {"positive": exposure[keep], "count": count[keep]}))
    refusal(model, split({"positive": exposure * keep, "count": count + 1}), "'y'", "not finite")


def test_sufficient_statistics_do_not_couple_rows():
    def model(binary):
        pyro.sample("y", dist.Binomial(len(binary), logits=coefficient()), obs=binary.sum())

    clients = split(table("binary"))
    assert_density(SetUp(model, clients), plain_pyro(model, *clients.values()), PER_CLIENT)


def test_a_sum_that_is_zero_near_the_centre_does_not_count_padding():
    def model(x, y):
        w = coefficient()
        observe(dist.Normal(w * x, 1.0), y)
        pyro.factor("hinge", -F.relu((w * x).abs() - 0.1).square().sum())

    assert_pooled(model, table("x", "y"), PER_CLIENT)


def test_one_multivariate_observation_does_not_couple_rows():
    def model(y):
        pyro.sample("y", dist.MultivariateNormal(coefficient("w", 3), torch.eye(3) + 1), obs=y)

    clients = [{"y": y} for y in normal(4, 3)]
    assert_density(SetUp(model, clients), plain_pyro(model, *clients))


def test_a_covariate_of_the_columns_is_not_taken_for_rows():
    def model(times, y):
        mean = coefficient() * times
        observe(dist.Normal(mean, 1.0).to_event(1), y)

    times, y = normal(5), normal(6, 5, seed=1)
    set_up = SetUp(model, [{"times": times, "y": part} for part in y.split(3)])
    assert_density(set_up, plain_pyro(model, {"times": times, "y": y}))
    assert set_up.reports["0"].rows == 3


def test_covariates_that_overflow_near_the_centre_are_probed_nearer():
    def model(x, positive):
        observe(dist.Gamma(2.0, (-coefficient() * x).exp()), positive)

    pooled = table("x", "positive")
    pooled["x"] = 1e7 * pooled["x"].abs()
    for sign in (1, -1):
        signed = pooled | {"x": sign * pooled["x"]}
        set_up, theta = SetUp(model, split(signed)), 1e-7 * normal(2, 1)
        expected = set_up.through(plain_pyro(model, signed), theta)
        torch.testing.assert_close(
            set_up.log_joint(theta)[0], expected, rtol=1e-12, atol=0
        )  # rounding


def test_data_that_a_latent_moves_out_of_the_support_is_impossible():
    def model(positive):
        observe(dist.Pareto(pyro.sample("least", dist.LogNormal(-4.0, 1.0)), 2.0), positive)

    values, _ = SetUp(model, split(table("positive"))).log_joint(
        torch.tensor([[-4.0], [0.0]]).double()
    )
    assert values[0].isfinite()
    assert values[1] == -math.inf


def test_a_draw_that_fails_a_cholesky_spoils_no_other():
    def model(matrix):
        covariance = torch.eye(2) + coefficient() * (1 - torch.eye(2))
        observe(dist.MultivariateNormal(torch.zeros(2), covariance), matrix)

    pooled, theta = table("matrix"), torch.tensor([[0.2], [3.0], [-0.4]]).double()
    set_up = SetUp(model, split(pooled))
    values, expected = (
        set_up.log_joint(theta)[0],
        set_up.through(plain_pyro(model, pooled), theta[::2]),
    )
    assert set_up.evaluators == {BATCHED}
    assert not values[1].isfinite()
    torch.testing.assert_close(values[::2], expected, rtol=1e-12, atol=0)  # rounding


def test_probabilities_are_not_clamped_as_in_float32():
    def model(x, binary):
        observe(dist.Bernoulli(torch.sigmoid(coefficient() * x)), binary)

    set_up = SetUp(model, [{"x": torch.ones(1), "binary": torch.ones(1)}])
    _, slopes = set_up.log_joint(torch.tensor([[-20.0]]).double())
    # The likelihood's slope is 1 - sigmoid(-20), and the prior's 20 / 2².
    assert slopes.item() == pytest.approx(6, abs=1e-8)


def test_distributions_built_in_float32_outside_the_model_are_widened():
    def build(dtype):
        prior = dist.MultivariateNormal(torch.zeros(2, dtype=dtype), 4 * torch.eye(2, dtype=dtype))
        weights = torch.tensor([0.5, 0.25], dtype=dtype)
        return lambda matrix, y: observe(
            dist.Normal(matrix * weights @ pyro.sample("w", prior), 1.0), y
        )

    assert_pooled(build(torch.float32), table("matrix", "y"), like=build(torch.float64))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: poutine.scale(model, 0.5),
        lambda model: poutine.mask(model, True),
        lambda model: poutine.condition(model, {"sigma": torch.tensor(0.5, dtype=torch.float64)}),
    ],
)
def test_handlers_around_a_model_keep_their_meaning(wrap):
    assert_pooled(wrap(regression), table("x", "y"))


def test_reparametrised_sites_are_reported_under_their_own_names():
    def model(y):
        spread = pyro.sample("w_base_scale", dist.HalfNormal(1.0))
        shifted = dist.transforms.AffineTransform(1.0, spread)
        w = pyro.sample("w", dist.TransformedDistribution(dist.Normal(0.0, 2.0), shifted))
        observe(dist.Normal(w, 1.0), y)

    once = poutine.reparam(model, {"w": TransformReparam()})
    for wrapped in (once, poutine.reparam(once, {"w_base": LocScaleReparam(0.0)})):
        assert assert_pooled(wrapped, table("y")).prior.reported == ["w_base_scale", "w"]


def network(features):
    """A module with a Bayesian head, over fixed layers that Pyro does not see."""

    class Network(PyroModule):
        def __init__(self):
            super().__init__()
            self.head = PyroModule[nn.Linear](2, 1)
            self.head.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
            self.head.bias = PyroSample(dist.Normal(0.0, 1.0).expand([1]).to_event(1))

        def forward(self, matrix, y):
            observe(dist.Normal(features(self.head, matrix).squeeze(-1), 1.0), y)

    return Network()


@pytest.mark.parametrize(
    ("layer", "forward", "evaluator"),
    [
        (nn.Identity, lambda layer, head, x: head(x), BATCHED),
        (lambda: nn.Linear(2, 2), lambda layer, head, x: head(layer(x)), BATCHED),
        (lambda: nn.LayerNorm(2), lambda layer, head, x: head(layer(x)), BATCHED),
        (lambda: nn.BatchNorm1d(2), lambda layer, head, x: head(layer(x)), BATCHED),
        (nn.Dropout, lambda layer, head, x: head(layer(x)), BATCHED),
        (lambda: nn.GRU(1, 1), lambda layer, head, x: layer(head(x)[None])[0][0], LOOP),
    ],
)
def test_float32_modules_run_in_float64(layer, forward, evaluator):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        narrow = layer().eval()
    wide, pooled = copy.deepcopy(narrow).double(), table("matrix", "y")
    set_up = SetUp(network(functools.partial(forward, narrow)), split(pooled))
    with in_float64():
        like = network(functools.partial(forward, wide))
    assert_density(set_up, plain_pyro(like, pooled), evaluator)
    assert all(parameter.dtype == torch.float32 for parameter in narrow.parameters())


def lagged(y):
    observe(dist.Normal(coefficient() * y[:-1], 1.0), y[1:])


def centring(x, y):
    slope(x - x.mean(), y)


def process():
    kernel = gp.kernels.RBF(1)
    kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    kernel.variance = PyroSample(dist.LogNormal(0.0, 1.0))
    module = gp.models.GPRegression(torch.zeros(1), torch.zeros(1), kernel)
    module.noise = PyroSample(dist.LogNormal(0.0, 1.0))

    def model(x, y):
        module.set_data(x, y)
        module.model()

    return model


@pytest.mark.parametrize("model", [lagged, centring, process()])
def test_coupled_rows_are_refused_or_else_each_client_is_left_whole(model):
    clients = split(data_for(model))
    refusal(model, clients, "y'", "'oslo'", "coupled_rows=True")
    set_up = SetUp(model, clients, coupled_rows=True)
    assert_density(set_up, plain_pyro(model, *clients.values()), PER_CLIENT)


def test_a_density_that_writes_in_place_takes_draws_that_all_clients_share():
    def model(y):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(2)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Multinomial(10, shares), obs=y)

    clients = [torch.tensor([[k, 10.0 - k], [3.0, 7.0]]) for k in range(3)]
    row = pyrofed.fit(model, clients, progress=False).summary().iloc[0]
    # The conjugate Beta(13, 49). Thousands of effective draws give a mean to 0.02 sds.
    assert abs(row["mean"] - 13 / 62) < 0.1 * row["sd"]

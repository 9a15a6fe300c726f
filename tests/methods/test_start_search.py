"""Valid models whose density fails at the prior's centre, against sums over a grid."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats

import pyrofed
from pyrofed.baselines import ADMM, PVI
from pyrofed.methods.protocol import Progress
from pyrofed.methods.start_search import StartReply, StartSearch

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 3, 50))
U, V = RNG.uniform(size=(2, 3, 50))
CAPPED = np.minimum(50 + 8 * NOISE, 58)
AGES = 60 + 10 * X
EVENTS = 1.0 * (U < 0.7)


def clients(**columns):
    return [{name: column[i] for name, column in columns.items()} for i in range(3)]


def fit(model, data, **options):
    return pyrofed.fit(model, data, progress=False, **options)


def observe(fn, y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", fn, obs=y)


def factor(terms):
    with pyro.plate("rows", len(terms)):
        pyro.factor("y", terms)


def normal(name, scale, loc=0.0):
    return pyro.sample(name, dist.Normal(loc, scale))


def assert_on_grid(posterior, log_joint, within=0.1):
    """The correction's 2,500 effective draws or more err by 0.02 sds, and so five times that."""
    summary = posterior.summary()
    assert posterior.converged
    axes = [row["mean"] + row["sd"] * np.linspace(-9, 9, 241) for _, row in summary.iterrows()]
    grid = np.meshgrid(*axes, indexing="ij")
    with np.errstate(all="ignore"):
        logs = log_joint(*(values[..., None] for values in grid))
    weights = special.softmax(np.nan_to_num(logs[..., 0], nan=-np.inf))
    for values, (_, row) in zip(grid, summary.iterrows(), strict=True):
        mean = (weights * values).sum()
        sd = np.sqrt((weights * (values - mean) ** 2).sum())
        assert abs(row["mean"] - mean) < within * sd
        assert row["sd"] == pytest.approx(sd, rel=within)


def rows(terms):
    return terms.sum(-1, keepdims=True)


def tobit(y):
    score = dist.Normal(normal("mean", 100.0), normal("log_sd", 2.0).exp())
    factor(torch.where(y < 58, score.log_prob(y), (1 - score.cdf(y)).log()))


def tobit_log_joint(mean, log_sd):
    y, score = CAPPED.ravel(), stats.norm(mean, np.exp(log_sd))
    prior = stats.norm.logpdf(mean, 0, 100) + stats.norm.logpdf(log_sd, 0, 2)
    return prior + rows(np.where(y < 58, score.logpdf(y), score.logsf(y)))


@pytest.mark.parametrize("method", [pyrofed.BayesADMM(), pyrofed.BayesADMM("diagonal"), PVI()])
def test_a_censored_outcome_may_underflow_at_the_centre(method):
    assert_on_grid(fit(tobit, clients(y=CAPPED), method=method), tobit_log_joint)


def test_a_point_estimate_finds_a_start_too():
    def model(y):
        observe(dist.Poisson(pyro.param("rate", torch.tensor(-3.0))), y)

    counts = np.floor(40 * U)
    estimate = fit(model, clients(y=counts), method=ADMM(rho=3.0))
    # The tolerance of 1e-6 is on the step, and steps shrink by a fixed ratio.
    assert float(estimate.values["rate"]) == pytest.approx(counts.mean(), rel=1e-4)


def test_clients_whose_own_starts_lie_far_apart_agree_on_one():
    def model(y):
        score = dist.Normal(normal("mean", 1e4), normal("log_sd", 3.0).exp())
        factor((score.cdf(y + 1) - score.cdf(y)).log())

    def log_joint(mean, log_sd):
        score = stats.norm(mean, np.exp(log_sd))
        prior = stats.norm.logpdf(mean, 0, 1e4) + stats.norm.logpdf(log_sd, 0, 3)
        return prior + rows(np.log(score.cdf(y.ravel() + 1) - score.cdf(y.ravel())))

    y = np.floor(np.array([[50], [5000], [-900]]) + 10 * NOISE)
    assert_on_grid(fit(model, clients(y=y)), log_joint)


def test_a_local_site_may_lie_far_from_its_centre_and_elsewhere_on_each_client():
    def model(y):
        score = dist.Normal(normal("level", 1e4), normal("log_sd", 3.0).exp())
        factor((score.cdf(y + 0.005) - score.cdf(y - 0.005)).log())

    def log_joint(log_sd):
        """Intervals this narrow are densities, and a prior this wide is flat."""
        squares = ((y - y.mean(1, keepdims=True)) ** 2).sum()
        return -147 * log_sd - squares / 2 / np.exp(2 * log_sd) - log_sd**2 / 18

    y = np.array([[50], [5000], [-900]]) + 10 * NOISE
    assert_on_grid(fit(model, clients(y=y), local=["level"]), log_joint)


def probit(age, y):
    observe(dist.Bernoulli(dist.Normal(0.0, 1.0).cdf(normal("slope", 2.0, 1.0) * age)), y)


def probit_log_joint(slope):
    signed = (2 * EVENTS.ravel() - 1) * AGES.ravel()
    return stats.norm.logpdf(slope, 1, 2) + rows(special.log_ndtr(slope * signed))


def test_a_probit_that_is_saturated_at_the_centre_does_not_return_its_prior():
    assert_on_grid(fit(probit, clients(age=AGES, y=EVENTS)), probit_log_joint)


@pytest.mark.parametrize("method", [pyrofed.FedCEF(), pyrofed.FedCEF(local_steps=5)])
@pytest.mark.parametrize(
    ("model", "data", "log_joint", "guess"),
    [
        (tobit, clients(y=CAPPED), tobit_log_joint, [50, 2]),
        (probit, clients(age=AGES, y=EVENTS), probit_log_joint, [0]),
    ],
)
def test_fedcef_finds_the_mode_from_a_centre_that_fails(method, model, data, log_joint, guess):
    mode = optimize.fmin(lambda x: -log_joint(*x)[0], guess, xtol=1e-10, ftol=1e-12, disp=False)
    estimate = fit(model, data, method=method)
    # A search by values alone finds a mode to about the root of the rounding error.
    assert [float(value) for value in estimate.values.values()] == pytest.approx(mode, rel=1e-5)


@pytest.mark.parametrize("highest", [0.4, 1.0])
def test_a_log_binomial_keeps_its_risks_below_one(highest):
    def model(x, y):
        observe(dist.Bernoulli((normal("a", 2.0) + normal("b", 2.0) * x).exp()), y)

    def log_joint(a, b):
        likelihood = stats.bernoulli.logpmf(y.ravel(), np.exp(a + b * U.ravel()))
        return rows(likelihood) - (a**2 + b**2) / 8

    y = 1.0 * (highest * np.exp(2 * U - 2) > V)
    assert_on_grid(fit(model, clients(x=U, y=y)), log_joint)


@pytest.mark.parametrize("lowest", [20, 0])
def test_a_poisson_without_a_link_keeps_its_rates_above_zero(lowest):
    def model(x, y):
        observe(dist.Poisson(normal("a", 100.0) + normal("b", 100.0) * x), y)

    def log_joint(a, b):
        return rows(stats.poisson.logpmf(y.ravel(), a + b * U.ravel())) - (a**2 + b**2) / 2e4

    y = stats.poisson.ppf(V, lowest + 5 * U)
    assert_on_grid(fit(model, clients(x=U, y=y)), log_joint)


def test_the_top_of_a_uniform_is_a_pareto_above_the_largest_outcome():
    def model(y):
        observe(dist.Uniform(0.0, pyro.sample("top", dist.Pareto(1.0, 2.0))), y)

    posterior, exact = fit(model, clients(y=40 * U)), stats.pareto(152, scale=40 * U.max())
    draws = posterior.sample(4000)["top"]
    assert draws.min() > 40 * U.max()
    # 2,500 effective draws of an exponential give its mean to 0.02 sds, and its sd to 3%.
    assert abs(draws.mean() - exact.mean()) < 0.1 * exact.std()
    assert float(draws.std()) == pytest.approx(exact.std(), rel=0.15)


def test_a_latent_shift_may_leave_the_outcomes_outside_the_support_at_the_centre():
    def model(y):
        observe(dist.LogNormal(normal("mean", 5.0), 0.5), y - normal("shift", 20.0))

    def log_joint(mean, shift):
        likelihood = stats.lognorm.logpdf(y.ravel() - shift, 0.5, scale=np.exp(mean))
        return rows(likelihood) - mean**2 / 50 - shift**2 / 800

    y = np.exp(1 + NOISE / 2) - 10
    assert_on_grid(fit(model, clients(y=y)), log_joint)


def test_a_gompertz_in_days_may_overflow_at_the_centre():
    def model(days):
        a, b = normal("log_a", 5.0).exp(), normal("log_b", 5.0).exp()
        factor(a.log() + b * days - a / b * torch.expm1(b * days))

    def log_joint(a, b):
        likelihood = stats.gompertz.logpdf(days.ravel(), np.exp(a - b), scale=np.exp(-b))
        return rows(likelihood) - (a**2 + b**2) / 50

    days = stats.gompertz.ppf(U, 0.1, scale=500)
    assert_on_grid(fit(model, clients(days=days)), log_joint)


@pytest.mark.parametrize("rate", [3e8, 1e12])
def test_huge_counts_leave_the_centre(rate):
    counts = np.round(rate + np.sqrt(rate) * NOISE)
    row = fit(
        lambda y: observe(dist.Poisson(normal("log_rate", 20.0).exp()), y), clients(y=counts)
    ).summary()
    sd = counts.sum() ** -0.5
    # At 1e12, rounding in the log density is 0.05 nats, which the weights feel as noise.
    assert abs(row["mean"].iloc[0] - np.log(counts.mean())) < 0.1 * sd
    assert row["sd"].iloc[0] == pytest.approx(sd, rel=0.1)


def test_the_search_moves_by_the_mean_move_and_never_reads_a_methods_own_messages():
    server = None
    search = StartSearch(
        step=lambda server, progress, total: "the method's own step",
        failed_start=lambda progress, total: torch.zeros(1, 2) if total == b"not finite" else None,
        start_at=lambda server, first, point: (first.request, point.tolist()),
    )
    first = Progress(b"request", None, None, {})
    assert search(server, first, b"finite") == "the method's own step"
    progress = search(server, first, b"not finite")
    progress = search(
        server, progress, StartReply(torch.tensor([[6.0, -2.0]]), torch.tensor([2.0]))
    )
    agreed = search(server, progress, StartReply(torch.zeros(1, 2), torch.zeros(1)))
    assert agreed == (b"request", [[3.0, -1.0]])

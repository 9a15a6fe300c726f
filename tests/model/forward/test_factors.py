"""Outcomes whose density is more than their site's distribution: predicted rightly, or refused."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import F64, fit, rand, randn
from pyro import poutine
from scipy import stats
from torch.special import log_ndtr, ndtr
from torch.testing import assert_close

import pyrofed

Y = 0.2 + 1.5 * rand(40, seed=0)
COUNTS = (4 * rand(40, seed=1)).floor()
OTHER = randn(40, seed=2)
DIED = rand(40, seed=3) < 0.7


def latent(name="mu"):
    return pyro.sample(name, dist.Normal(0.0, 1.0))


def normal_with(factor, x, y=None):
    mu = latent()
    with pyro.plate("rows", len(x)):
        y = pyro.sample("y", dist.Normal(mu, 1.0), obs=y)
        pyro.factor("extra", factor(mu, x, y))


def outside_the_plate(summed, x, y=None):
    mu = latent()
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)
    terms = -log_ndtr(mu).expand(len(x))
    pyro.factor("extra", terms.sum() if summed else terms)


def only_with_outcomes(x, y=None):
    mu = latent()
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)
        if y is not None:
            pyro.factor("extra", -log_ndtr(mu))


def zero_truncated(x, y=None):
    rate = latent().exp()
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson(rate), obs=y)
        pyro.factor("extra", -torch.log1p(-(-rate).exp()))


def late_entry(x, y):
    rate = latent().exp()
    with pyro.plate("rows", len(x)):
        with poutine.mask(mask=x > -0.5):
            pyro.sample("y", dist.Exponential(rate), obs=y)
        pyro.factor("extra", rate * 0.1 - rate * y * (x <= -0.5))


def hurdle(x, y):
    mu, chance = latent(), latent("zero").sigmoid()
    with pyro.plate("rows", len(x)):
        with poutine.mask(mask=y > 0):
            pyro.sample("y", dist.LogNormal(mu, 1.0), obs=y)
        pyro.factor("extra", torch.where(y > 0, 1 - chance, chance).log())


def zero_inflated(x, y):
    rate, chance = latent().exp(), latent("zero").sigmoid()
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson(rate), obs=y)
        pyro.factor("extra", (1 - chance + (y == 0) * chance * rate.exp()).log())


CHANGED = {
    "below": (partial(normal_with, lambda mu, x, y: -log_ndtr(mu)), Y),
    "both sides": (partial(normal_with, lambda mu, x, y: -(ndtr(2 - mu) - ndtr(-mu)).log()), Y),
    "no constant": (partial(normal_with, lambda mu, x, y: -(-mu / 2**0.5).erfc().log()), Y),
    "tilt": (partial(normal_with, lambda mu, x, y: math.log(2) + log_ndtr(3 * (y - mu))), Y),
    "outside": (partial(outside_the_plate, False), Y),
    "summed": (partial(outside_the_plate, True), Y),
    "only with outcomes": (only_with_outcomes, Y),
    "zero-truncated": (zero_truncated, COUNTS + 1),
    "late entry": (late_entry, Y),
    "hurdle": (hurdle, COUNTS),
    "zero-inflated": (zero_inflated, COUNTS),
}


@pytest.mark.parametrize("name", CHANGED)
def test_a_factor_that_changes_the_outcome_is_named_and_not_ignored(name):
    model, y = CHANGED[name]
    data = {"x": OTHER, "y": y}
    posterior = fit(model, [data])
    new = (
        {"x": OTHER, "y": torch.ones_like(y)}
        if model in (late_entry, hurdle, zero_inflated)
        else {"x": OTHER}
    )
    for call in (posterior.predict, posterior.ensemble):
        with pytest.raises(pyrofed.ModelError, match="'extra' changes"):
            call(new)
    with pytest.raises(pyrofed.ModelError, match="'extra' changes"):
        posterior.check([data])
    if name == "summed":
        for call in (posterior.score, posterior.loo):
            with pytest.raises(pyrofed.ModelError, match=r"'extra'.*summed over rows"):
                call([data])
    else:
        assert math.isnan(posterior.score([data]).calibration_error)


@pytest.mark.parametrize("name", ["below", "outside"])
def test_a_truncated_outcomes_log_density_includes_its_normaliser(name):
    clients = [{"x": OTHER, "y": Y}]
    posterior = fit(CHANGED[name][0], clients)
    mu = posterior.sample(1000)["mu"].numpy()[:, None]
    exact = np.log(stats.truncnorm.pdf(Y, -mu, np.inf, mu).mean(0))
    assert posterior.score(clients).log_density == pytest.approx(exact.mean())
    assert posterior.loo(clients).observations == 40


@pytest.mark.parametrize(
    "factor",
    [
        lambda mu, x, y: dist.Normal(mu, 1.0).log_prob(x),
        lambda mu, x, y: dist.Normal(mu, 0.01).log_prob(x / 100),  # densities above one
        lambda mu, x, y: dist.Cauchy(mu, 0.1).log_prob(x),
        lambda mu, x, y: dist.Bernoulli(logits=mu).log_prob((x > 0).double()),
        lambda mu, x, y: 50 * x.abs() * mu - mu.exp(),  # a Poisson without its constant
    ],
)
@pytest.mark.filterwarnings("ignore::pyrofed.ApproximationWarning")
def test_the_likelihood_of_other_data_leaves_the_outcome_alone(factor):
    data = {"x": OTHER, "y": Y}
    posterior = fit(partial(normal_with, factor), [data])
    mean = posterior.sample(1000)["mu"].mean()
    assert_close(posterior.ensemble({"x": OTHER})["y"].mean, mean.expand(40))
    # Four standard errors of 40,000 draws.
    assert posterior.check([data]).loc["mean", "replicated"] == pytest.approx(float(mean), abs=0.02)


def test_a_jacobian_leaves_a_transformed_outcome_alone():
    def model(y):
        mu = latent()
        with pyro.plate("rows", len(y)):
            pyro.sample("log_y", dist.Normal(mu, 1.0), obs=y.log())
            pyro.factor("jacobian", -y.log())

    table = fit(model, [(Y,)]).check([(Y,)])
    assert table.loc["mean", "observed"] == pytest.approx(float(Y.log().mean()))


def masked(time, died):
    rate = latent().exp()
    with pyro.plate("rows", len(time)):
        with poutine.mask(mask=died):
            pyro.sample("time", dist.Exponential(rate), obs=time)
        pyro.factor("alive", torch.where(died, 0.0, -rate * time))


def indexed(time, died):
    rate = latent().exp()
    pyro.sample("time", dist.Exponential(rate).expand([int(died.sum())]), obs=time[died])
    pyro.factor("alive", -rate * time[~died])


def summed(time, died):
    rate = latent().exp()
    with pyro.plate("rows", len(time)), poutine.mask(mask=died):
        pyro.sample("time", dist.Exponential(rate), obs=time)
    pyro.factor("alive", -(rate * time * ~died).sum())


def capped(time, died):
    rate = latent().exp()
    with pyro.plate("rows", len(time)):
        with poutine.mask(mask=time < 1.2):
            pyro.sample("time", dist.Exponential(rate), obs=time)
        with poutine.mask(mask=time >= 1.2):
            pyro.factor("alive", -rate * 1.2)


def competing(time, died):
    rates = latent().exp(), latent("other").exp()
    with pyro.plate("rows", len(time)):
        for names, rate, own in zip(
            (("time", "alive"), ("b", "c")), rates, (died, ~died), strict=True
        ):
            with poutine.mask(mask=own):
                pyro.sample(names[0], dist.Exponential(rate), obs=time)
            with poutine.mask(mask=~own):
                pyro.factor(names[1], -rate * time)


@pytest.mark.parametrize("model", [masked, indexed, summed, capped, competing])
def test_a_censored_outcome_is_predicted_uncensored_and_not_checked(model):
    data = {"time": Y, "died": DIED}
    posterior = fit(model, [data])
    mean = posterior.ensemble(data)["time"].mean
    assert_close(mean, (-posterior.sample(1000)["mu"]).exp().mean().expand(mean.shape))
    with pytest.raises(pyrofed.ModelError, match="censored by 'alive'"):
        posterior.check([data], site="time")


def test_censored_times_in_an_argument_of_their_own_are_recognised():
    def model(time, last_seen):
        rate = latent().exp()
        with pyro.plate("deaths", len(time)):
            pyro.sample("time", dist.Exponential(rate), obs=time)
        with pyro.plate("survivors", len(last_seen)):
            pyro.factor("alive", -rate * last_seen)

    clients = [(Y[DIED], Y[~DIED])]
    with pytest.raises(pyrofed.ModelError, match="censored by 'alive'"):
        fit(model, clients).check(clients)


def test_a_mask_on_values_that_the_site_can_draw_is_not_checked():
    def model(family, y):
        mu, chance = latent(), latent("zero").sigmoid()
        with pyro.plate("rows", len(y)):
            pyro.sample("any", dist.Bernoulli(chance), obs=(y > 0).double())
            with poutine.mask(mask=y > 0):
                pyro.sample("y", family(mu.exp()), obs=y)

    with pytest.raises(pyrofed.ModelError, match="by the value of their outcome"):
        fit(partial(model, dist.Poisson), [(COUNTS,)]).check([(COUNTS,)], site="y")
    table = fit(partial(model, dist.Exponential), [(COUNTS,)]).check([(COUNTS,)], site="y")
    assert table.loc["mean", "observed"] == pytest.approx(float(COUNTS[COUNTS > 0].mean()))


def test_missing_outcomes_are_left_out_of_a_check():
    def model(x, y):
        mu = latent()
        with pyro.plate("rows", len(y)):
            with poutine.mask(mask=~y.isnan()):
                pyro.sample("y", dist.Normal(mu, 1.0), obs=y)
            pyro.factor("other", dist.Normal(mu, 1.0).log_prob(x))

    data = {"x": OTHER, "y": Y.masked_fill(DIED, math.nan)}
    table = fit(model, [data]).check([data])
    assert table.loc["mean", "observed"] == pytest.approx(float(Y[~DIED].mean()))


def test_residuals_are_not_checked_as_if_they_were_data():
    def model(y):
        mu = latent()
        with pyro.plate("rows", len(y)):
            pyro.sample("residual", dist.Normal(0.0, 1.0), obs=y - mu)

    with pytest.raises(pyrofed.ModelError, match="depends on a latent"):
        fit(model, [(Y,)]).check([(Y,)])


class Positive(dist.TorchDistribution):
    """A Normal of unit scale, truncated to positive values."""

    arg_constraints = dist.Normal.arg_constraints
    support = dist.constraints.positive

    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape)

    def log_prob(self, value):
        return dist.Normal(self.loc, 1.0).log_prob(value) - log_ndtr(self.loc)

    def sample(self, sample_shape=()):
        level = torch.rand(self.shape(sample_shape))
        return self.loc - torch.special.ndtri((1 - level) * ndtr(self.loc))


def test_a_truncated_class_of_ones_own_is_predicted_rightly():
    def model(x, y=None):
        mu = latent()
        with pyro.plate("rows", len(x)):
            pyro.sample("y", Positive(mu), obs=y)

    posterior = fit(model, [(OTHER, Y)])
    mu = posterior.sample(1000)["mu"].numpy()
    exact = stats.truncnorm.mean(-mu, np.inf, mu).mean()
    # Four standard errors of 40,000 draws.
    assert posterior.predict((OTHER,))["y"].mean() == pytest.approx(exact, abs=0.015)


TABLE = torch.tensor([[3.0, 1, 0], [40, 25, 35], [0, 0, 0], [2e5, 1e5, 1e5]], dtype=F64)


def multinomial(family, x, y=None):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", family(shares), obs=y)


@pytest.mark.parametrize("precision", [math.inf, 20.0])
def test_a_multinomial_row_is_replicated_with_its_own_total(precision):
    def family(shares):
        if math.isinf(precision):
            return dist.Multinomial(probs=shares)
        return dist.DirichletMultinomial(precision * shares, 10**6)  # a fit takes it as a bound

    data, totals = {"x": torch.zeros(4), "y": TABLE}, TABLE.sum(1, keepdim=True)
    posterior = fit(partial(multinomial, family), [data])
    shares, drawn = posterior.sample(1000)["shares"][:, None], posterior.predict(data)["y"]
    assert (drawn.sum(-1, keepdim=True) == totals).all()
    inflation = 1 + (totals - 1) / (1 + precision)
    variance = (totals * shares * (1 - shares) * inflation).mean(0)
    variance = variance + (totals * shares).var(0, correction=0)
    ensemble = posterior.ensemble(data)["y"]
    assert_close(ensemble.mean, (totals * shares).mean(0))
    assert_close(ensemble.variance, variance)
    assert ensemble.log_prob(TABLE).isfinite().all()
    # Four standard errors each.
    assert ((drawn.mean(0) - ensemble.mean).abs() <= 4 * (variance / 1000).sqrt()).all()
    assert_close(drawn.var(0), variance, rtol=4 * (2 / 1000) ** 0.5, atol=0)
    assert posterior.check([data]).loc["mean", "replicated"] == pytest.approx(float(TABLE.mean()))


def test_a_multinomial_without_totals_has_a_density_but_no_draws():
    model = partial(multinomial, lambda shares: dist.Multinomial(probs=shares))
    posterior, new = fit(model, [{"x": torch.zeros(2), "y": TABLE[:2]}]), {"x": torch.zeros(1)}
    ensemble = posterior.ensemble(new)["y"]
    exact = stats.multinomial.pmf([3, 1, 0], 4, posterior.sample(1000)["shares"].numpy()).mean()
    assert float(ensemble.log_prob(TABLE[:1]).exp()) == pytest.approx(exact, rel=1e-6)
    for call in (lambda: posterior.predict(new), lambda: ensemble.mean, ensemble.sample):
        with pytest.raises(pyrofed.ModelError, match="totals"):
            call()


def test_a_declared_total_serves_where_there_is_no_outcome():
    model = partial(multinomial, lambda shares: dist.Multinomial(4, shares))
    posterior = fit(model, [{"x": torch.zeros(1), "y": TABLE[:1]}])
    assert (posterior.predict({"x": torch.zeros(2)})["y"].sum(-1) == 4).all()

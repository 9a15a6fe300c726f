"""Each family, on real data split by its own centres, against statsmodels on the pooled rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from formula_tools import fit, split, table
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel
from statsmodels.tools.numdiff import approx_hess

import pyrofed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RATINGS = ["poor", "fair", "good", "excellent"]


@dataclass
class Case:
    text: str
    clients: dict
    #: The pooled maximum likelihood estimate, under the names and on the scales of the summary.
    estimate: pd.Series
    #: Such values → the pooled log likelihood.
    log_likelihood: object
    #: The rows that the rarest part of the model rests on.
    information: int
    columns: dict = None


def columns_of(rows, *names):
    return rows[list(names)].astype(float).assign(Intercept=1.0)[["Intercept", *names]]


def with_extra(coefficients, **extra):
    return pd.concat([coefficients, pd.Series(extra)])


def births():
    rows = table("birthweight")
    return rows, columns_of(rows, "treated", "age", "smoked"), split(rows, "hospital")


def gaussian():
    rows, x, clients = births()
    result = sm.OLS(rows.grams, x).fit()
    estimate = with_extra(result.params, sigma=np.sqrt(result.ssr / len(x)))

    def log_likelihood(v):
        return result.model.loglike(v[:-1], scale=v[-1] ** 2)

    return Case("grams ~ treated + age + smoked", clients, estimate, log_likelihood, len(x))


def student():
    rows, x, clients = births()
    kilograms = TLinearModel(rows.grams / 1000, x)
    *beta, nu, sigma = kilograms.fit(method="bfgs", disp=False).params
    estimate = with_extra(1000 * pd.Series(beta, x.columns), sigma=1000 * sigma, nu=nu)

    def log_likelihood(v):
        return kilograms.loglike(np.r_[v[:-2] / 1000, v[-1], v[-2] / 1000]) - len(x) * np.log(1000)

    # Only the tails, a tenth of the rows, tell of nu.
    return Case("grams ~ treated + age + smoked", clients, estimate, log_likelihood, len(x) // 10)


def gamma():
    rows, x, clients = births()
    result = sm.GLM(rows.grams, x, sm.families.Gamma(sm.families.links.Log())).fit()
    shape, *_ = stats.gamma.fit(rows.grams / result.mu, floc=0)

    def log_likelihood(v):
        return result.model.loglike(v[:-1], scale=1 / v[-1])

    estimate = with_extra(result.params, shape=shape)
    return Case("grams ~ treated + age + smoked", clients, estimate, log_likelihood, len(x))


def bernoulli():
    rows = table("pancreatitis")
    rows["arm"] = np.where(rows.treated, "treated", "control")
    rows["arm[treated]"] = rows.treated
    rows["arm[treated]:age"] = rows.treated * rows.age
    x = columns_of(rows, "arm[treated]", "age", "arm[treated]:age")
    model = sm.Logit(rows.pancreatitis, x)
    columns = {
        "pancreatitis": pyrofed.Binary(),
        "arm": pyrofed.Levels("control", "treated"),
        "age": pyrofed.Number(18, 110),
    }
    estimate = model.fit(disp=False).params
    events = rows.pancreatitis.sum()
    clients = split(rows, "hospital")
    return Case("pancreatitis ~ arm * age", clients, estimate, model.loglike, events, columns)


def binomial():
    rows = table("covid_clinics")
    counts = np.column_stack([rows.positive, rows.tests - rows.positive])
    model = sm.GLM(counts, columns_of(rows, "adult", "month"), sm.families.Binomial())
    text = "positive | trials(tests) ~ adult + month"
    return Case(text, split(rows, "clinic"), model.fit().params, model.loglike, rows.positive.sum())


def visits():
    rows = table("doctor_visits")
    text = "visits ~ age + female + offset(log(years))"
    return rows, columns_of(rows, "age", "female"), text, split(rows, "site")


def poisson():
    rows, x, text, clients = visits()
    model = sm.Poisson(rows.visits, x, exposure=rows.years)
    return Case(text, clients, model.fit(disp=False).params, model.loglike, len(x))


def negative_binomial():
    rows, x, text, clients = visits()
    model = sm.NegativeBinomial(rows.visits, x, exposure=rows.years)
    *beta, alpha = model.fit(method="newton", disp=False).params

    def log_likelihood(v):
        return model.loglikeobs(np.r_[v[:-1], 1 / v[-1]]).sum()

    estimate = with_extra(pd.Series(beta, x.columns), shape=1 / alpha)
    return Case(text, clients, estimate, log_likelihood, len(x))


def beta():
    rows = table("life_expectancy").assign(decade=lambda t: (t.year - 1980) / 10)
    rows = rows[rows.country < "E"]
    x = columns_of(rows, "decade")
    model = BetaModel(rows.life / 100, x)
    *beta, log_phi = model.fit(disp=False).params

    def log_likelihood(v):
        return model.loglike(np.r_[v[:-1], np.log(v[-1])])

    estimate = with_extra(pd.Series(beta, x.columns), phi=np.exp(log_phi))
    return Case("I(life / 100) ~ decade", split(rows, "country"), estimate, log_likelihood, len(x))


def ratings(order):
    rows = table("self_rated_health")
    rows["health"] = pd.Categorical(rows.health, order)
    return rows, rows.health.cat.codes, split(rows, "site"), rows.health.value_counts().min()


def ordinal():
    rows, codes, clients, rarest = ratings(RATINGS)
    model = OrderedModel(codes, rows[["age", "female"]], distr="logit")
    fitted = model.fit(method="newton", disp=False).params.to_numpy()
    names = ["age", "female", "cutpoint[poor|fair]", "cutpoint[fair|good]"]
    values = np.r_[fitted[:2], model.transform_threshold_params(fitted)[1:-1]]
    estimate = pd.Series(values, [*names, "cutpoint[good|excellent]"])

    def log_likelihood(v):
        return model.loglike(np.r_[v[:3], np.log(np.diff(v[2:]))])

    return Case("health ~ age + female", clients, estimate, log_likelihood, rarest)


def categorical():
    rows, codes, clients, rarest = ratings(RATINGS[::-1])
    x = columns_of(rows, "age", "female")
    model = sm.MNLogit(codes, x)
    names = [f"{level}: {name}" for level in RATINGS[-2::-1] for name in x]
    estimate = pd.Series(model.fit(disp=False).params.to_numpy().ravel("F"), names)
    return Case("health ~ age + female", clients, estimate, model.loglike, rarest)


def flat_posterior(log_likelihood, estimate, sds):
    """The mean under a flat prior, by Laplace's method with its term for skew, and the sds."""

    def curvature(point):
        return -approx_hess(point, log_likelihood, epsilon=0.05 * sds)

    covariance = np.linalg.inv(curvature(estimate))
    slopes = [
        np.trace(covariance @ (curvature(estimate + step) - curvature(estimate - step))) / 0.2
        for step in np.diag(0.1 * sds)
    ]
    return estimate - covariance @ (slopes / sds) / 2, np.sqrt(np.diag(covariance))


CASES = [gaussian, student, bernoulli, binomial, poisson, negative_binomial, gamma, beta]


@pytest.mark.parametrize("make", [*CASES, ordinal, categorical], ids=lambda make: make.__name__)
def test_a_family_gives_the_pooled_likelihood_and_estimates(make):
    case = make()
    posterior = fit(case.text, case.clients, make.__name__, columns=case.columns)
    summary = posterior.summary()
    assert list(summary.index) == list(case.estimate.index)

    # At the values that it reports, the model is statsmodels' own but for rounding.
    point = posterior.at_mean()
    theirs = case.log_likelihood(point.summary()["value"].to_numpy())
    score = point.score(case.clients, draws=1)
    assert score.log_density * score.observations == pytest.approx(theirs, rel=1e-9)

    estimate = case.estimate.to_numpy()
    mean, errors = flat_posterior(case.log_likelihood, estimate, summary["sd"].to_numpy())
    # A weak prior has a slope of at most about 1 on a scale on which the rows' information is n. So
    # it moves the mean by under 1 / √n standard errors. The sd's relative error is of order p / n.
    noise = 4 / np.sqrt(summary["ess"])
    gaps = (summary["mean"] - mean).abs() / errors
    assert (gaps < 1 / np.sqrt(case.information) + noise).all(), gaps
    widths = (summary["sd"] / errors - 1).abs()
    assert (widths < 2 * len(estimate) / case.information + noise / np.sqrt(2)).all(), widths


def test_a_weight_counts_as_that_many_rows():
    rows = table("pancreatitis").value_counts(["hospital", "treated", "pancreatitis"]).reset_index()
    text = "pancreatitis | weights(count) ~ treated"
    weighted = fit(text, split(rows, "hospital"), "bernoulli")
    whole = split(table("pancreatitis"), "hospital")
    written_out = fit("pancreatitis ~ treated", whole, "bernoulli")
    a, b = weighted.summary(), written_out.summary()
    assert ((a["mean"] - b["mean"]).abs() <= 4 * np.hypot(a["mcse"], b["mcse"])).all()
    assert weighted.predict({"treated": [0, 1]}, draws=5)["pancreatitis"].shape == (5, 2)


@pytest.mark.parametrize(
    ("text", "family", "values", "message"),
    [
        ("y ~ 1", "bernoulli", [0, 1, 2], "not 0 or 1 in row 2 of client 'a'"),
        ("y ~ 1", "poisson", [0, 1.5, 2], "is no count in row 1"),
        ("y | trials(n) ~ 1", "binomial", [0, 9, 2], "above its number of trials in row 1"),
        ("y ~ 1", "gamma", [0, 1, 2], "not above 0 in row 0"),
        ("y ~ 1", "beta", [0.5, 0.2, 1], "below 1 in row 2"),
        ("log(y) ~ 1", "gaussian", [3, 0, 2], r"log\(y\) is not a finite number in row 1"),
        ("n ~ log(y)", "gaussian", [3, 0, 2], r"log\(y\) is not a finite number in row 1"),
        ("n | weights(y) ~ 1", "gaussian", [3, -1, 2], "is negative in row 1"),
        ("y ~ 1", "ordinal", ["low", "mid", "high"], "its order is unknown"),
        ("y ~ 1", "gaussian", ["low", "mid", "high"], "has levels"),
        ("y ~ 1", "bernoulli", ["low", "mid", "high"], "over two levels"),
        ("y ~ 1", "binomial", [0, 1, 1], "needs two counts"),
    ],
)
def test_an_outcome_that_its_family_cannot_give_is_refused(text, family, values, message):
    with pytest.raises(pyrofed.PyrofedError, match=message):
        fit(text, {"a": pd.DataFrame({"y": values, "n": [3, 4, 5]})}, family)

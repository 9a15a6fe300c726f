"""An infinite estimate is named and never called converged, and a finite one is left alone."""

import re

import pyro
import pyro.distributions as dist
import pytest
import scipy.optimize
import scipy.special
import torch
from sparse_tools import dealt, estimate, randn
from torch.distributions import constraints
from torch.testing import assert_close

import pyrofed
from pyrofed import L1, Box, FedCEF, Quantise, RandomK, Sign
from pyrofed.baselines import FedCanon, FedDA, UncompressedFedCEF

SIZES = (60, 50, 40)
AGE, NOISE = randn(150, seed=0), 1.7 * randn(150, seed=1)
ONES, RARE = torch.ones(150).double(), (torch.arange(150) % 25 == 0).double()
DIED = (AGE + NOISE > 0).double()
COUNTS = (1 + AGE / 3 + NOISE / 4).exp().floor()


def logistic(predictor):
    return dist.Bernoulli(logits=predictor)


def poisson(predictor):
    return dist.Poisson(predictor.exp())


def regression(columns, y, family=logistic, prior=None):
    def model(x, y=None):
        zeros = torch.zeros(len(columns))
        beta = pyro.param("beta", zeros) if prior is None else pyro.sample("beta", prior)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", family(x @ beta), obs=y)

    return model, dealt(SIZES, x=torch.stack(columns, 1), y=y)


def multinomial():
    def model(x, y=None):
        logits = torch.nn.functional.pad(x @ pyro.param("beta", torch.zeros(3, 2)), (1, 0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    y = torch.where(RARE > 0, torch.arange(150) % 2, (NOISE > -0.7).long() + (NOISE > 0.7))
    return model, dealt(SIZES, x=torch.stack([ONES, AGE, RARE], 1), y=y)


FLAT = dist.ImproperUniform(constraints.real_vector, (), (3,))
ALL_RARE_DIED = [ONES, AGE, RARE], DIED.maximum(RARE)
#: Each with the entries that have no finite estimate.
SEPARATED = {
    "quasi-complete": (regression(*ALL_RARE_DIED), {"2"}),
    "flat prior": (regression(*ALL_RARE_DIED, prior=FLAT), {"2"}),
    "probabilities": (regression(*ALL_RARE_DIED, lambda p: dist.Bernoulli(p.sigmoid())), {"2"}),
    "complete": (regression([ONES, AGE], (AGE > 0.5).double()), {"0", "1"}),
    "complete, oblique": (regression([AGE, NOISE], DIED), {"0", "1"}),
    "reference level": (regression([ONES, AGE, 1 - RARE], DIED * (1 - RARE)), {"0", "2"}),
    "two columns": (
        regression([AGE, NOISE, 2 * NOISE + RARE], RARE.maximum(COUNTS % 2)),
        {"1", "2"},
    ),
    "no events": (regression([ONES, AGE, RARE], COUNTS * (1 - RARE), poisson), {"2"}),
    "raw scales": (regression([ONES, 900 + 100 * AGE, 1e4 * RARE], DIED.maximum(RARE)), {"2"}),
    "multinomial": (multinomial(), {"2,1"}),
}


def named(message):
    assert "a prior" in str(message) and "a penalty" in str(message)
    return set(re.findall(r"'beta\[([\d,]+)\]'", str(message)))


@pytest.mark.parametrize("problem, entries", SEPARATED.values(), ids=SEPARATED)
def test_an_infinite_estimate_is_an_error_that_names_its_entries(problem, entries):
    with pytest.raises(pyrofed.ConvergenceError) as caught:
        estimate(*problem, FedCEF())
    assert named(caught.value) == entries


@pytest.mark.parametrize(
    "method",
    [
        *map(FedCEF, (None, RandomK(0.3), Sign(), Quantise(2))),
        FedCEF(tolerance=1e-3),
        FedCEF(local_steps=2),
        FedCEF(lr=2.0, local_steps=2),
        FedCEF(None, batch_size=25, local_steps=3),
        *(baseline(local_steps=2) for baseline in (UncompressedFedCEF, FedCanon, FedDA)),
    ],
    ids=lambda method: re.sub(r"\w+=None, |, tolerance=1e-07", "", repr(method)),
)
def test_any_settings_notice_it(method):
    with pytest.raises(pyrofed.ConvergenceError) as caught:
        estimate(*regression(*ALL_RARE_DIED), method)
    assert named(caught.value) == {"2"}


@pytest.mark.parametrize("options", [{"local_steps": 2}, {"batch_size": 25, "local_steps": 3}])
def test_local_steps_notice_a_reference_level_without_events(options):
    problem, entries = SEPARATED["reference level"]
    with pytest.raises(pyrofed.ConvergenceError) as caught:
        estimate(*problem, FedCEF(None, **options))
    assert named(caught.value) == entries


@pytest.mark.parametrize("rounds", [15, 500])
def test_under_a_budget_it_is_a_warning(rounds):
    with pytest.warns(pyrofed.ConvergenceWarning) as caught:
        result = estimate(*regression(*ALL_RARE_DIED), FedCEF(), rounds=rounds)
    assert not result.converged and named(caught[0].message) == {"2"}


def pooled_mode(columns, y, slope_of_prior):
    x, y = torch.stack(columns, 1).numpy(), y.numpy()

    def slope(beta):
        return x.T @ (scipy.special.expit(x @ beta) - y) + slope_of_prior(beta)

    return torch.from_numpy(scipy.optimize.root(slope, [0.0] * len(columns), tol=1e-14).x)


@pytest.mark.parametrize("scale", [2.5, 1e3])
def test_even_a_weak_prior_gives_a_finite_mode(scale):
    prior = dist.Normal(0.0, scale).expand([3]).to_event()
    beta = estimate(*regression(*ALL_RARE_DIED, prior=prior), FedCEF()).values["beta"]
    # The tolerance of 1e-7, times a standard error of at most 300.
    assert_close(beta, pooled_mode(*ALL_RARE_DIED, lambda b: b / scale**2), rtol=0, atol=1e-4)


def test_a_penalty_or_a_bound_gives_a_finite_mode():
    problem = regression(*ALL_RARE_DIED)
    beta = estimate(*problem, FedCEF(penalties={"beta": L1([0, 0, 1e-3])})).values["beta"]
    assert_close(beta, pooled_mode(*ALL_RARE_DIED, lambda b: [0, 0, 1e-3]), rtol=0, atol=1e-4)
    assert estimate(*problem, FedCEF(penalties={"beta": Box(upper=9)})).values["beta"][2] == 9
    with pytest.raises(pyrofed.ConvergenceError, match=r"beta\[2\]"):
        estimate(*problem, FedCEF(penalties={"beta": Box(lower=-9)}))


def test_one_row_on_the_wrong_side_gives_a_large_finite_estimate():
    x = torch.cat([AGE[1:], torch.tensor([1e-3])])
    y = torch.cat([AGE[1:] > 0, torch.tensor([False])]).double()
    beta = estimate(*regression([x], y), FedCEF()).values["beta"]
    assert beta > 100
    assert_close(beta, pooled_mode([x], y, lambda b: 0), rtol=1e-5, atol=0)


def test_a_mode_on_the_edge_of_a_support_has_converged():
    def model(x, y=None):
        rates = pyro.param("rates", torch.ones(2), constraint=constraints.positive)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson(rates[x]), obs=y)

    y = COUNTS * (1 - RARE)
    rates = estimate(model, dealt(SIZES, x=RARE.long(), y=y), FedCEF()).values["rates"]
    assert_close(rates, torch.stack([y[RARE == 0].mean(), 0 * y[0]]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("rounds", [2, 5, 20, 140])
def test_a_slow_fit_of_a_rare_outcome_is_not_taken_for_an_infinite_one(rounds, recwarn):
    y = (torch.arange(150) == 7).double()
    result = estimate(*regression([ONES, AGE], y), FedCEF(lr=0.5, local_steps=1), rounds=rounds)
    assert result.rounds == rounds and not recwarn.list

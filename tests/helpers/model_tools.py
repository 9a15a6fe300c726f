"""The density that a fit would use, and plain Pyro's on pooled data to compare it with."""

import re
from contextlib import contextmanager

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch.testing import assert_close

import pyrofed
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.inputs.data import prepare_constants
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.priors.prior import agree_on_prior
from pyrofed.model.runs.program import Program
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.checked_clients import check_clients

BATCHED = "batched over clients and draws"
PER_CLIENT = "batched over draws"
LOOP = "one draw at a time"
NAMES = ("oslo", "lyon", "kobe")
#: Unequal, so that batches are padded. Oslo is the largest and is read first.
SIZES = (9, 6, 4)
ENUMERATE = {"enumerate": "parallel"}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def table(*columns, rows=19):
    """Pooled data with the named columns."""
    x, noise = normal(rows, seed=1), normal(rows, seed=2)
    every = {
        "x": x,
        "y": 0.5 + x + noise,
        "matrix": normal(rows, 2, seed=3),
        "binary": (x + noise > 0).double(),
        "count": (x + noise).abs().mul(2).floor(),
        "positive": (x + noise).div(2).exp(),
        "group": torch.arange(rows) % 3,
        "keep": torch.arange(rows) % 4 != 1,
    }
    return {name: every[name] for name in columns}


def split(pooled, sizes=SIZES):
    parts = {key: column.split(sizes) for key, column in pooled.items()}
    return {NAMES[i]: {key: parts[key][i].clone() for key in parts} for i in range(len(sizes))}


def coefficient(name="w", *shape):
    return pyro.sample(name, dist.Normal(0.0, 2.0).expand(shape).to_event(len(shape)))


def observe(fn, value, name="y"):
    with pyro.plate(f"{name}_rows", len(value)):
        pyro.sample(name, fn, obs=value)


def regression(x, y):
    observe(dist.Normal(coefficient("a") + coefficient("b") * x, noise_scale()), y)


def noise_scale():
    return pyro.sample("sigma", dist.HalfNormal(2.0))


@contextmanager
def in_float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class SetUp:
    """The set-up exchange of a fit, without its rounds."""

    def __init__(self, model, clients, local=(), constants=None, coupled_rows=False):
        with isolated():
            constants = prepare_constants(constants)
            bound = bind_clients(model, clients, constants)
            found = check_clients(list(bound.values()), Program(tuple(local)), coupled_rows)
            self.reports = dict(zip(bound, found.reports, strict=True))
            self.prior = agree_on_prior(model, constants, self.reports, tuple(local), coupled_rows)
            self.likelihood = Likelihood(found)
            self.likelihood.skip(self.prior.specification.factors)

    @property
    def evaluators(self):
        return {re.split(r" \(|;", report.evaluator)[0] for report in self.reports.values()}

    def draws(self, count):
        return self.prior.centre + 0.3 * normal(count, self.prior.shared.dim, seed=4)

    def log_joint(self, theta):
        """Of unconstrained draws, with its gradient."""
        with isolated():
            losses, slopes = self.likelihood.losses(1e-9).gradients(theta[None])
            prior, prior_slopes = self.prior.gradients(theta[None])
        return -(losses.sum(0) + prior[0]), -(slopes.sum(0) + prior_slopes[0])

    def through(self, log_density, theta):
        """An independent log density of the constrained values, at unconstrained draws."""
        with isolated():
            values, jacobians = self.prior.change_variables(theta)
        with in_float64():
            draws = [{name: value[i] for name, value in values.items()} for i in range(len(theta))]
            return torch.stack([log_density(draw) for draw in draws]) + sum(jacobians.values())


def plain_pyro(model, *datasets):
    """Values → the log joint density, in which several datasets share one prior."""

    def log_density(values):
        traces = [poutine.trace(poutine.condition(model, values)).get_trace(**d) for d in datasets]
        repeated = (t.log_prob_sum(lambda name, _: name in values) for t in traces[1:])
        return sum(trace.log_prob_sum() for trace in traces) - sum(repeated)

    return log_density


def assert_density(found, log_density, evaluator=BATCHED, atol=1e-9):
    """The default tolerance is rounding: sums of tens of float64 terms, in another order."""
    theta = found.draws(3)
    values, slopes = found.log_joint(theta)
    assert_close(values, found.through(log_density, theta), rtol=1e-11, atol=atol)
    step = 1e-5 * normal(theta.shape[1], seed=5)
    up, down = found.through(log_density, torch.stack([theta[0] + step, theta[0] - step]))
    # A central difference errs by about step³ times a third derivative, and by rounding.
    assert_close(slopes[0] @ step, (up - down) / 2, rtol=1e-5, atol=1e-11 + 1e-4 * atol)
    assert found.evaluators == {evaluator}, [r.evaluator for r in found.reports.values()]


def assert_pooled(model, pooled, evaluator=BATCHED, like=None, **options):
    """The density across clients is that of ``like``, or of the model, on the pooled rows."""
    found = SetUp(model, split(pooled), **options)
    assert_density(found, plain_pyro(like or model, pooled), evaluator)
    return found


def fit(model, clients, **options):
    return pyrofed.fit(model, clients, progress=False, **options)


def refusal(model, clients, *phrases, **options):
    """The message of a refusal, which has every phrase and no decimal that could be data."""
    with pytest.raises(pyrofed.PyrofedError) as caught:
        fit(model, clients, **options)
    message = str(caught.value)
    assert not isinstance(caught.value, pyrofed.ConvergenceError), message
    assert all(phrase in message for phrase in phrases), message
    assert not re.search(r"\d\.\d\d|tensor\((?!\.\.\.)", message), message
    return message

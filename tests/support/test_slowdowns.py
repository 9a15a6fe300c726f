"""A faster way that is given up is named in `evaluators`, with a reason that quotes no data."""

import pyro
import pyro.distributions as dist
import torch
from model_tools import BATCHED, coefficient, fit, observe, regression, split, table

import pyrofed
from pyrofed.baselines import FedAvg, FedLapCov
from pyrofed.model.runs.fastest import fastest_agreeing
from pyrofed.model.validation.pooling import MANY_CLIENTS
from pyrofed.support import internals
from pyrofed.support.slowdowns import Slowdowns
from pyrofed.training.graphs import cuda_graphs, tracing
from pyrofed.training.minibatch.gradients import MinibatchGradients

RECORDED = "in minibatches by a recorded graph"


def evaluator(model, clients, **options):
    (described,) = set(fit(model, clients, **options).evaluators.values())
    return described


def fail(*_, **__):
    raise KeyError("patient 17")


def linear(x, y):
    observe(dist.Normal(coefficient() * x, 1.0), y)


def rows(dtype=torch.float64, clients=2):
    x, y = table("x", "y", rows=4 * clients).values()
    return list(zip(x.to(dtype).split(4), y.to(dtype).split(4), strict=True))


def test_the_search_gives_the_first_way_that_agrees_and_the_last_reason():
    ways = [fail, lambda: 1, lambda: None, lambda: 2, lambda: 4]
    disagreed = "a faster way disagreed with plain Pyro"
    assert fastest_agreeing(ways, lambda way: way % 2 == 0) == (2, disagreed)
    assert fastest_agreeing(ways[1:]) == (1, "")
    assert fastest_agreeing(ways[:1]) == (None, "a faster way raised KeyError")


def test_a_fit_that_gives_nothing_up_has_no_note():
    assert evaluator(regression, split(table("x", "y"))) == BATCHED
    assert evaluator(linear, rows(), method=FedAvg(), rounds=1) == RECORDED


def test_a_prior_that_cannot_be_batched_is_noted():
    def model(x, y):
        a = coefficient("a")
        b = pyro.sample("b", dist.Normal(a if a > 0 else a.clone(), 1.0))
        observe(dist.Normal(b * x, 1.0), y)

    note = "; the prior one draw at a time (the model branches on a tensor's value)"
    assert evaluator(model, rows(), rounds=1).endswith(note)


def test_checks_that_cannot_be_pooled_are_noted():
    def model(x, y):
        pyro.factor("sum", -(coefficient() * x - y).square().sum())

    note = "; checked one client at a time (not every term belongs to one row)"
    assert evaluator(model, rows(clients=MANY_CLIENTS)) == BATCHED + note


def test_a_model_that_cannot_be_recorded_is_told_why():
    def model(x, y):
        linear(torch.tensor(x.numpy()), y)

    assert "it reads a tensor's values" in evaluator(model, rows(), method=FedAvg(), rounds=1)


def test_a_broken_onednn_is_noted(monkeypatch):
    network = pyrofed.bayesian(torch.nn.Linear(1, 1))

    def model(x, y):
        observe(dist.Normal(network(x[:, None])[:, 0], 1.0), y)

    monkeypatch.setattr(tracing, "LARGE_PRODUCT", 1)
    monkeypatch.setattr(internals, "onednn_product", fail)
    note = "; not fully tuned for this device (a faster way raised KeyError)"
    assert evaluator(model, rows(torch.float32), method=FedAvg(), rounds=1) == RECORDED + note


def test_a_simulation_that_cannot_be_recorded_is_noted(monkeypatch):
    monkeypatch.setattr(MinibatchGradients, "_record_simulation", fail)
    note = "; outcomes are simulated through Pyro's handlers (a faster way raised KeyError)"
    assert evaluator(linear, rows(), method=FedLapCov(), rounds=1) == RECORDED + note


def test_a_step_that_cannot_be_compiled_runs_and_is_noted_in_every_fit(monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda step, **_: compile_with(step, backend=fail))
    fused = cuda_graphs.Fused(lambda x: x + 1)
    for _ in range(2):
        slowdowns = Slowdowns()
        with slowdowns.collecting():
            assert fused(torch.ones(())) == 2
        assert slowdowns.notes == ["the optimiser's steps are not fused (`torch.compile` failed)"]

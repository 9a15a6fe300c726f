"""A fit changes nothing of the user's, and nothing that it sends holds a client's rows."""

import functools
import random
import subprocess
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import SetUp, coefficient, fit, observe, refusal, regression, split, table
from pyro import poutine
from pyro.distributions import hmm
from pyro.poutine import runtime
from pyro.poutine.reparam_messenger import ReparamMessenger

from pyrofed import Client
from pyrofed.io.records import encode


def snapshot():
    with torch.random.fork_rng(), pyro.plate("rows", 10, subsample_size=3) as index:
        subsampled = len(index)
    validating = (pyro.distributions, pyro.infer, pyro.poutine.util)
    return (
        {name: value.tolist() for name, value in pyro.get_param_store().items()},
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2:],
        random.getstate(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.distributions.Distribution._validate_args,
        [module.is_validation_enabled() for module in validating],
        runtime._PYRO_STACK[:],
        runtime._DIM_ALLOCATOR._stack[:],
        dict(torch.nn.modules.module._global_forward_pre_hooks),
        (subsampled, hmm._logmatmulexp, torch.broadcast_shapes, ReparamMessenger._pyro_sample),
    )


def restless(x, y):
    random.random(), np.random.rand()
    regression(x, y)


def writing(x, y):
    pyro.get_param_store()["left"] = torch.rand(())
    y += np.random.rand() + random.random()
    regression(x, y)


def failing(x, y):
    with pyro.plate("outer", 2), poutine.scale(scale=2.0):
        raise KeyError


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("model", [restless, writing, failing])
def test_a_fit_leaves_no_trace_even_if_it_raises(model, validate):
    clients, copies = split(table("x", "y")), split(table("x", "y"))
    clients["lyon"]["y"] = clients["lyon"]["y"].numpy()
    with pyro.get_param_store().scope(), pyro.validation_enabled(validate), torch.no_grad():
        pyro.param("a", torch.ones(2))
        before = snapshot()
        if model is restless:
            fit(model, clients).sample(5)
        else:
            refusal(model, clients, "'oslo'")
        assert snapshot() == before
    for name, data in clients.items():
        assert all(data[key].tolist() == copies[name][key].tolist() for key in data)


def test_a_distribution_built_outside_the_model_is_still_usable():
    weights = dist.Categorical(torch.tensor([0.25, 0.75]))

    def model(y):
        observe(
            dist.MixtureSameFamily(weights, dist.Normal(coefficient() * torch.arange(2), 1.0)), y
        )

    fit(model, split(table("y")), rounds=1)
    assert weights.logits.dtype == torch.float32
    assert weights.logits.exp().tolist() == pytest.approx([0.25, 0.75])


def test_the_callers_handlers_see_nothing_of_a_fit():
    with poutine.trace() as outer, pyro.plate("outer", 7):
        fit(regression, split(table("x", "y")))
    assert list(outer.trace.nodes) == ["outer"]


def penalised(x, y):
    w = coefficient()
    pyro.factor("penalty", -w.square())
    observe(dist.Normal(w * x, 1.0), y)


def in_a_loop(x, y):
    w = coefficient()
    for i in range(len(y)):
        pyro.sample(f"y_{i}", dist.Normal(w * x[i], 1.0), obs=y[i])


@pytest.mark.parametrize("model", [regression, penalised, in_a_loop])
@pytest.mark.parametrize("closures", [False, True])
def test_the_set_up_messages_are_the_same_whatever_the_values_in_the_rows(model, closures):
    def messages(shift):
        clients = split({key: column + shift for key, column in table("x", "y").items()})
        if closures:
            data = clients["kobe"]
            clients["kobe"] = Client({}, functools.partial(model, **data))
        set_up = SetUp(model, clients)
        return encode([set_up.reports, set_up.prior.specification])

    assert messages(0.0) == messages(1.5)


def test_a_report_does_not_grow_with_the_number_of_shared_values():
    def size(dim):
        set_up = SetUp(
            lambda y: observe(dist.Normal(coefficient("w", dim).sum(), 1.0), y), [table("y")]
        )
        return len(encode(set_up.reports))

    assert size(9000) == size(1000)


def test_the_set_up_imports_neither_sympy_nor_dynamo():
    """Either takes longer to import than a small model takes to fit."""
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
from model_tools import SetUp, dist, noise_scale, observe, split, table
before = set(sys.modules)
model = lambda positive: observe(dist.Weibull(noise_scale(), 2.0), positive)
SetUp(model, split(table("positive")))
assert not {{"sympy", "torch._dynamo"}} & (set(sys.modules) - before)
"""
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, check=False).returncode == 0

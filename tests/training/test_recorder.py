"""A recorded graph computes what its function does, or is refused."""

import pytest
import torch
from network_tools import randn

from pyrofed.training.graphs.recorder import ReadsValues, record_run

WEIGHTS = randn(4, seed=9)


def writes(x):
    made = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=x.dtype)
    made[1:3] += x[:2]
    return made * x


def differentiates(x):
    x = x.detach().requires_grad_()
    top, rest = (x * WEIGHTS).tanh().split([1, 3])
    return torch.autograd.grad(top.sum() * rest.logsumexp(0), x)[0]


def reads_a_constant(x):
    return x[WEIGHTS > 0] * WEIGHTS.max().item()


@pytest.mark.parametrize("function", [writes, differentiates, reads_a_constant])
def test_a_graph_gives_its_functions_result_on_other_inputs(function):
    graph = record_run(function, [randn(4, seed=0)])
    for seed in (1, 2):
        assert graph(randn(4, seed=seed)).equal(function(randn(4, seed=seed)))


def through_a_buffer(x):
    buffer = torch.zeros(4, dtype=x.dtype)
    buffer[:2].add_(x[:2])
    return x * buffer.sum().item()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(2 * x.numpy()),
        lambda x: torch.tensor([x[0], x[1]]),
        through_a_buffer,
    ],
)
def test_a_function_that_reads_its_inputs_values_is_refused(function):
    with pytest.raises(ReadsValues):
        record_run(function, [randn(4, seed=0)])


def test_a_branch_on_a_chosen_input_becomes_a_condition():
    def function(theta, x):
        return (theta * x if x.sum() > 0 else theta - x,)

    x = WEIGHTS.abs()
    graph = record_run(function, [WEIGHTS, x], branches_on=[1])
    value, conditions = graph(2 * WEIGHTS, 3 * x)
    assert value.equal(function(2 * WEIGHTS, 3 * x)[0])
    assert conditions == [True]
    assert graph(WEIGHTS, -x)[1] == [False]


def branches_through_a_buffer(theta, x):
    buffer = x.clone()
    buffer[:2].add_(theta[:2])
    return (x if buffer.sum() > 0 else -x,)


@pytest.mark.parametrize(
    "function",
    [
        lambda theta, x: (x if theta @ x > 0 else -x,),
        lambda theta, x: (theta * x[0].item(),),
        branches_through_a_buffer,
    ],
)
def test_other_branches_and_numbers_are_still_refused(function):
    with pytest.raises(ReadsValues):
        record_run(function, [WEIGHTS, randn(4, seed=0)], branches_on=[1])

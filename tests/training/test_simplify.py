"""A simplified graph gives the function's own results, in fewer steps."""

import pytest
import torch
from problems import randn
from torch.testing import assert_close

from pyrofed.training.graphs.tracing import record_graph

MATRIX = randn(4, 4, seed=0)


def written_through_a_view(x):
    y = x + 1
    row = y[0]
    y.masked_fill_(x > 0, 0.0)
    return row * 2


#: Each function, and the most steps that it may keep.
FUNCTIONS = {
    "repeated": (lambda x: x.exp() + x.exp(), 2),
    "reshaped and back": (lambda x: x.view(-1).unsqueeze(0).view(3, 4).sin(), 1),
    "neutral": (lambda x: (torch.ones(4).double() * x / 1 - 0).sin() ** 1, 1),
    "neutral but broadcast": (lambda x: x * torch.ones(2, 1, 1).double(), 1),
    "neutral but widened": (lambda x: (x > 0) * torch.ones(4).double(), 2),
    "subtracted from zero": (lambda x: torch.zeros(3, 4).double() - x, 1),
    "a copy that a view needed": (lambda x: torch.cat([x.T]).view(-1), 2),
    "a batched product": (torch.vmap(lambda row: row @ MATRIX), 1),
    "filled in place": (lambda x: x.exp().masked_fill_(x > 0, 0.0) * 1, 3),
    "written through a view": (written_through_a_view, 5),
    "bits": (lambda x: x.view(torch.int64), 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_result_stays_and_the_steps_are_few(name):
    function, most = FUNCTIONS[name]
    graph = record_graph(function, [randn(3, 4, seed=1)])
    other = randn(3, 4, seed=2)
    assert_close(graph(other), function(other), rtol=0, atol=0)
    assert sum(node.op == "call_function" for node in graph.graph.nodes) <= most


def test_random_draws_are_not_taken_for_one_another():
    graph = record_graph(lambda x: torch.rand_like(x) - torch.rand_like(x), [randn(9, seed=0)])
    assert graph(randn(9, seed=0)).abs().min() > 0

"""Models with frozen layers or adapters: their gradients, and how often each layer runs."""

import pytest
import torch
from network_tools import classifier, minibatches, randn, seeded
from torch import nn
from torch.testing import assert_close

import pyrofed
from pyrofed.model.runs.scope import isolated
from pyrofed.training.graphs.frozen import split_frozen
from pyrofed.training.graphs.tracing import record_graph


class Residual(nn.Module):
    """It writes in place, as torchvision's and timm's blocks do."""

    def __init__(self):
        super().__init__()
        stem = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4).eval(), nn.ReLU(inplace=True)
        self.stem = nn.Sequential(*stem).requires_grad_(False)
        self.block, self.head = nn.Conv2d(4, 4, 3, padding=1), nn.Linear(4, 3)

    def forward(self, x):
        shortcut = self.stem(x)
        x = self.block(shortcut)
        x += shortcut
        return self.head(x.relu_().mean((2, 3)))


class Adapted(nn.Module):
    """Tokens through a frozen layer with a low-rank adapter, and a frozen one after it."""

    def __init__(self, reads_values=False):
        super().__init__()
        self.reads_values = reads_values
        self.embedding, self.frozen, self.out = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2), nn.Linear(2, 8)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if self.reads_values and not tokens.all():  # as Hugging Face's masks do
            x = x * (tokens > 0)[..., None]
        return self.out((self.frozen(x) + self.up(self.down(x))).tanh().mean(1))


TOKENS = seeded(lambda: torch.randint(9, (70, 5)))
#: The first client's rows have no padding, so a graph of them would not mask the second's.
PADDED_LATER = torch.cat([TOKENS[:40].clamp(min=1), TOKENS[40:]])


@pytest.mark.parametrize(
    ("build", "x", "way"),
    [
        (Residual, randn(70, 1, 6, 6, seed=0, dtype=torch.float32), "frozen part computed once"),
        (Adapted, TOKENS, "frozen part computed once"),
        (lambda: Adapted(reads_values=True), TOKENS, "frozen part computed once"),
        (lambda: Adapted(reads_values=True), PADDED_LATER, "Pyro's handlers"),
    ],
    ids=["residual", "adapter", "one branch", "both branches"],
)
def test_gradients_are_those_of_the_plain_module_and_in_float32(build, x, way):
    module, y = seeded(build), torch.arange(70) % 3
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    rows = torch.arange(69, 45, -1)
    nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
    with isolated():
        clients = [(x[:40], y[:40]), (x[40:], y[40:])]
        likelihood = minibatches(classifier(pyrofed.bayesian(module)), clients, size=32)
        gradients = likelihood.holdings()[1].gradients
        assert way in gradients.name
        assert likelihood.dtype == torch.float32
        theta = likelihood.shared.pack(trainable).detach().float()
        index = torch.cat([rows, rows[:8]])
        weights = ((torch.arange(32) < 24) / 24).float()
        found = gradients.gradients(theta[None], index[None], weights[None])[0]
        expected = likelihood.shared.pack({name: p.grad for name, p in trainable.items()})
    assert_close(found, expected.float())


def test_a_branch_that_only_an_unchecked_minibatch_takes_is_not_lost():
    """Graphs are recorded on the first client, and compared with Pyro on the last."""
    module, y = seeded(lambda: Adapted(reads_values=True)), torch.arange(70) % 3
    x = TOKENS.clamp(min=1)
    x[40, 1:] = 0
    clients = [(x[rows], y[rows]) for rows in torch.arange(70).split([26, 24, 20])]
    rows = torch.arange(34, 42)
    expected = nn.functional.cross_entropy(module(x[rows]), y[rows]).detach()
    with isolated():
        likelihood = minibatches(classifier(pyrofed.bayesian(module)), clients, size=8)
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        theta = likelihood.shared.pack(trainable).detach().float()
        weights = torch.full((1, 8), 1 / 8).float()
        found = likelihood.holdings()[1].gradients.values(theta[None], rows[None], weights)
    assert_close(found[0], expected)


def test_the_rest_of_a_graph_no_longer_has_the_frozen_product():
    frozen = randn(3, 4, seed=0)
    theta, x = randn(4, 2, seed=1), randn(8, 3, seed=2)
    graph = record_graph(lambda theta, x: ((x @ frozen).relu() @ theta).sum(), [theta, x])
    split = split_frozen(graph, leading=1, rows=8)
    assert split.numbers == 4
    assert sum(node.target is torch.ops.aten.mm.default for node in split.rest.graph.nodes) == 1
    assert_close(split.rest(theta, x, *split.frozen(x)), graph(theta, x))


def test_frozen_features_with_their_rows_second_are_not_mixed_up():
    class TimeFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.head = nn.Linear(2, 5).requires_grad_(False), nn.Linear(5, 3)

        def forward(self, x):
            return self.head(self.frozen(x.transpose(0, 1).contiguous()).tanh()).mean(0)

    module = seeded(TimeFirst)
    x, y = randn(64, 32, 2, seed=0, dtype=torch.float32), torch.arange(64) % 3
    rows = torch.arange(0, 64, 2)
    expected = nn.functional.cross_entropy(module(x[rows]), y[rows]).detach()
    with isolated():
        likelihood = minibatches(classifier(pyrofed.bayesian(module)), [(x, y)], size=32)
        theta = likelihood.shared.pack(dict(module.named_parameters())).detach().float()
        weights = torch.full((1, 32), 1 / 32).float()
        found = likelihood.holdings()[0].gradients.values(theta[None], rows[None], weights)
    assert_close(found[0], expected)

"""Datasets, collated sequences and sparse matrices as clients' data."""

import random
from collections import UserDict

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from network_tools import Regression, blobs, classifier, fit, linear, seeded, small_network
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import (
    DataLoader,
    Dataset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

import pyrofed
from pyrofed import IVONADMM, DataError, FileError
from pyrofed.model.inputs import sources
from pyrofed.training.minibatch import minibatches

METHOD = IVONADMM(epochs=2)
MODEL = classifier(pyrofed.bayesian(small_network()))


class Transformed(Dataset):
    def __init__(self, x, y, transform):
        self.x, self.y, self.transform = x, y, transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.transform(self.x[row]), int(self.y[row])


@pytest.mark.parametrize("held", [True, False], ids=["in memory", "loaded for each minibatch"])
def test_a_dataset_gives_the_fit_and_the_score_of_its_tensors(held, monkeypatch):
    monkeypatch.setattr(minibatches, "HELD_NUMBERS", 10**6 * held)
    tensors = [(x / 2, y) for x, y in blobs()]
    datasets = [Transformed(x, y, lambda row: row / 2) for x, y in blobs()]
    result = fit(MODEL, datasets, METHOD, 2)
    assert ("recorded graph" in result.evaluators["0"]) == held
    # Only the order of sums in float32 differs.
    assert_close(
        result.gaussian.loc, fit(MODEL, tensors, METHOD, 2).gaussian.loc, rtol=0, atol=1e-4
    )
    assert result.score(datasets, draws=3).log_density == result.score(tensors, draws=3).log_density


@pytest.mark.parametrize(
    ("inputs", "weights", "trained"),
    [
        (torch.float32, torch.float32, torch.float32),
        (torch.float64, torch.float32, torch.float64),
        (torch.float32, torch.float64, torch.float64),
    ],
)
def test_an_outcome_that_is_collated_as_float64_does_not_widen_a_network(inputs, weights, trained):
    module = seeded(lambda: nn.Linear(2, 1)).to(weights)
    network, seen = pyrofed.bayesian(module), set()
    module.register_forward_pre_hook(lambda _, args: seen.add(args[0].dtype))

    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(network(x)[:, 0], 1.0), obs=y)

    class Noisy(Transformed):
        def __getitem__(self, row):
            return self.transform(self.x[row]), float(self.y[row])

    x, y = blobs()[0]
    data = Noisy(x.to(inputs), y, lambda row: row + torch.rand_like(row))
    fit(model, [data], METHOD, 2, callback=lambda r: seen.clear() if r.rounds == 1 else None)
    assert seen == {trained}


def test_a_large_dataset_is_scored_a_part_at_a_time(monkeypatch):
    module = small_network()
    result = fit(classifier(pyrofed.bayesian(module)), blobs(), METHOD, 2)
    (x, y), other, *_ = blobs()
    expected = result.score([(x, y), other], draws=3)
    monkeypatch.setattr(sources, "DENSE_PREDICTION", 20 * (x.shape[1] + 1))
    loaded = []

    def collate(rows):
        loaded.append(len(rows))
        return default_collate(rows)

    found = result.score([DataLoader(TensorDataset(x, y), collate_fn=collate), other], draws=3)
    assert max(loaded) <= 20 < len(x)
    assert found.observations == expected.observations
    # The draws are the same, so only the order of sums in float64 differs.
    for figure in ("log_density", "se", "accuracy", "calibration_error"):
        assert getattr(found, figure) == pytest.approx(getattr(expected, figure), abs=1e-12)


@pytest.mark.parametrize(
    "draw", [lambda: float(torch.rand(())), random.random, np.random.rand], ids=type
)
def test_random_transforms_are_drawn_afresh_and_follow_the_seed(draw):
    x, y = torch.arange(40.0)[:, None].expand(40, 2) / 40, torch.arange(40) % 3
    seen = []

    def jitter(row):
        moved = row + draw() / 100
        seen.extend([float(moved[0])] * (float(row[0]) == 0))
        return moved

    state = torch.get_rng_state()
    first = fit(MODEL, [Transformed(x, y, jitter)], IVONADMM(epochs=10), 2)
    assert len(set(seen)) > 20  # the first row's versions, in 20 epochs
    assert torch.equal(state, torch.get_rng_state())
    again = fit(MODEL, [Transformed(x, y, jitter)], IVONADMM(epochs=10), 2)
    assert torch.equal(first.gaussian.loc, again.gaussian.loc)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 2)

    def forward(self, tokens, mask):
        return self.head((self.embedding(tokens) * mask[..., None]).sum(1) / mask.sum(1, True))


def test_sequences_are_padded_only_to_the_longest_of_their_minibatch():
    def texts(count, longest):
        labels = torch.arange(count) % 2
        lengths = [longest, *torch.randint(2, 7, (count - 1,))]
        return [
            (1 + 2 * y + torch.randint(2, (n,)), y) for n, y in zip(lengths, labels, strict=True)
        ]

    def collate(rows):
        tokens, labels = zip(*rows, strict=True)
        padded = pad_sequence(tokens, batch_first=True)
        return UserDict(tokens=padded, mask=padded > 0, y=torch.stack(labels))

    network = pyrofed.bayesian(seeded(Bag))
    lengths = []

    def model(tokens, mask, y=None):
        lengths.append(tokens.shape[1])
        with pyro.plate("rows", len(tokens)):
            pyro.sample("y", dist.Categorical(logits=network(tokens, mask)), obs=y)

    *clients, test = seeded(
        lambda: [
            DataLoader(texts(*sizes), collate_fn=collate) for sizes in [(90, 50), (40, 9), (60, 70)]
        ]
    )
    result = fit(
        model, clients, METHOD, 5, callback=lambda r: lengths.clear() if r.rounds == 1 else None
    )
    assert {6, 9, 50} <= set(lengths)
    assert result.score([test], draws=4).accuracy == 1


def counts(rows, columns, seed):
    """Ten words in a row, of which the first few columns decide the class."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=rows)
    words = np.column_stack([labels, rng.integers(3, columns, size=(rows, 9))])
    entries = np.ones(words.size, int), (np.arange(rows).repeat(10), words.ravel())
    return scipy.sparse.csr_matrix(entries, (rows, columns)), labels


def as_torch(matrix):
    return torch.tensor(matrix.toarray()).to_sparse()


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, as_torch])
def test_a_sparse_matrix_gives_the_fit_and_the_predictions_of_the_dense_one(form, monkeypatch):
    monkeypatch.setattr(sources, "DENSE_PREDICTION", 0)
    model = classifier(pyrofed.bayesian(seeded(lambda: nn.Linear(40, 3))))
    data = [counts(50, 40, seed) for seed in (0, 1)]
    dense = [(x.toarray().astype("float32"), y) for x, y in data]
    sparse = [{"x": form(x), "y": y} for x, y in data]
    result = fit(model, sparse, METHOD, 2)
    assert_close(result.gaussian.loc, fit(model, dense, METHOD, 2).gaussian.loc, rtol=0, atol=1e-4)
    scores = [result.score(clients, draws=3).log_density for clients in (sparse, dense)]
    assert scores[0] == pytest.approx(scores[1])


def test_a_large_sparse_matrix_is_dense_only_a_minibatch_at_a_time(monkeypatch):
    x, y = counts(600, 30_000, seed=0)
    module = seeded(lambda: nn.Linear(30_000, 3))
    rows = []
    module.register_forward_pre_hook(
        lambda _, args: rows.append(len(args[0]) * (not args[0].is_sparse))
    )
    result = fit(classifier(pyrofed.bayesian(module)), [(x, y)], IVONADMM(epochs=1), 2)
    assert result.ensemble({"x": x}, draws=2)["y"].probs.shape == (600, 3)
    assert max(rows) <= 32


def test_a_method_for_whole_data_takes_both_forms(monkeypatch):
    problem = Regression()
    (x, y), second, third = problem.clients
    clients = [(scipy.sparse.csr_array(x.numpy()), y), TensorDataset(*second), third]
    result = fit(linear, clients, pyrofed.BayesADMM(correct=False), None)
    assert problem.error(result.gaussian.loc) < 1e-3  # the fit's own tolerance
    monkeypatch.setattr(sources, "DENSE_FIT", 100)
    with pytest.raises(DataError, match="takes minibatches"):
        fit(linear, clients, pyrofed.BayesADMM(), None)


def test_a_checkpoint_notices_a_change_in_any_row(tmp_path):
    x, y = blobs()[0]
    fit(MODEL, [TensorDataset(x, y)], METHOD, 1, checkpoint=tmp_path / "checkpoint")
    fit(MODEL, [TensorDataset(x, y)], METHOD, 2, checkpoint=tmp_path / "checkpoint")
    x[1] += 1
    with pytest.raises(FileError, match="the data of client '0'"):
        fit(MODEL, [TensorDataset(x, y)], METHOD, 3, checkpoint=tmp_path / "checkpoint")


X, Y = blobs()[0]
RAGGED = [(torch.zeros(1 + row % 2), 0) for row in range(9)]


@pytest.mark.parametrize(
    ("data", "method", "message"),
    [
        (DataLoader(RAGGED), METHOD, "collate_fn"),
        (DataLoader(TensorDataset(X, Y), sampler=SubsetRandomSampler([0])), METHOD, "Subset"),
        (TensorDataset(X[:0], Y[:0]), METHOD, "no rows"),
        (Transformed(X, Y, torch.randn_like), pyrofed.BayesADMM(), "other values each time"),
        (Transformed(X, Y + 9 * (torch.arange(90) == 50), torch.randn_like), METHOD, "outcome"),
        ((scipy.sparse.csr_array(X.numpy()), Y[:80]), METHOD, "do not line up"),
    ],
    ids=["not padded", "sampler", "empty", "random", "one bad label", "too few labels"],
)
def test_data_that_cannot_be_used_is_refused_with_the_cause(data, method, message):
    with pytest.raises(pyrofed.PyrofedError, match=message):
        fit(MODEL, [data], method, 1)

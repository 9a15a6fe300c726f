"""A large dataset is predicted a part at a time, with the answers of its tensors."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from network_tools import blobs, classifier, fit, small_network
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

import pyrofed
from pyrofed.model.inputs import sources

PART = 7
X = torch.linspace(-2, 2, 30, dtype=torch.float64)
Y = 1 + 2 * X + X.mul(9).sin()


class Watched(DataLoader):
    def __init__(self, dataset, collate=default_collate):
        self.loaded = []
        super().__init__(dataset, collate_fn=lambda r: self.loaded.append(len(r)) or collate(r))


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(sources, "DENSE_PREDICTION", PART)


def line(report=lambda mean: mean, outcome=lambda mean, x: dist.Normal(mean, 0.01)):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
        mean = w[0] + w[1] * x
        pyro.deterministic("slope", 2 * w[1])
        pyro.deterministic("report", report(mean))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0) if y is not None else outcome(mean, x), obs=y)

    return pyrofed.fit(model, [(X, Y)], method=pyrofed.BayesADMM(correct=False), progress=False)


@pytest.fixture(scope="module")
def posterior():
    return line(lambda mean: torch.stack([mean, -mean]))


def test_predictions_share_their_draws_and_have_noise_of_their_own(posterior):
    data = Watched(TensorDataset(X))
    found, expected = (posterior.predict(rows, draws=400) for rows in (data, (X,)))
    assert max(data.loaded) <= PART
    assert_close(found["report"], expected["report"])
    assert_close(found["slope"], expected["slope"])
    noise = (found["y"] - found["report"][:, 0]) / 0.01
    # Each entry has a standard error of at most √(2 / 400), and five of those are allowed.
    assert_close(noise.T.cov(), torch.eye(len(X), dtype=noise.dtype), rtol=0, atol=0.35)


def test_an_ensemble_has_the_figures_of_the_tensors(posterior):
    data = Watched(TensorDataset(X))
    found, expected = (posterior.ensemble(rows, draws=5)["y"] for rows in (data, (X,)))
    assert found.batch_shape == X.shape
    assert_close((found.mean, found.variance), (expected.mean, expected.variance))
    for value in (Y, 0.5, torch.stack([Y, Y + 0.1])):
        assert_close(found.log_prob(value), expected.log_prob(value))
        assert_close(found.cdf(value), expected.cdf(value))
    assert_close(found.icdf(0.9), expected.icdf(0.9))
    samples = []
    for ensemble in (found, expected):
        torch.manual_seed(0)
        samples.append(ensemble.sample((4, 2)))
    # The same posterior draws, which are about 0.2 apart. Six sds of the noise between two.
    assert_close(*samples, rtol=0, atol=6 * 0.01 * 2**0.5)
    assert max(data.loaded) <= PART


def test_a_classifier_has_the_probabilities_of_the_tensors():
    result = fit(classifier(pyrofed.bayesian(small_network())), blobs(), pyrofed.IVONADMM(), 1)
    x = blobs()[0][0][:20]
    data = Watched(TensorDataset(x))
    assert_close(*(result.ensemble(rows, draws=3)["y"].probs for rows in (data, (x,))))
    assert max(data.loaded) <= PART


@pytest.mark.parametrize("report", [torch.sum, lambda m: m - m.mean(), lambda m: m[0]])
def test_a_site_that_depends_on_other_rows_gets_them_all(report):
    result = line(report)
    assert_close(*(result.predict(rows, draws=3)["report"] for rows in (TensorDataset(X), (X,))))


def test_bounds_that_differ_by_row_are_those_of_all_rows():
    result = line(outcome=lambda mean, x: dist.Uniform(x, x + 1))
    assert result.ensemble(TensorDataset(X), draws=3)["y"].support.check(X + 0.5).all()


def test_a_site_for_each_token_is_padded_to_the_longest_row_of_all():
    def model(tokens, y=None):
        terms = pyro.deterministic("terms", tokens * pyro.sample("w", dist.Normal(0.0, 1.0)))
        with pyro.plate("rows", len(tokens)):
            pyro.sample("y", dist.Normal(terms.sum(-1), 1.0), obs=y)

    rows = [torch.ones(1 + row // 4, dtype=torch.float64) for row in range(len(Y))]
    tokens = pad_sequence(rows, batch_first=True)
    method = pyrofed.BayesADMM(correct=False)
    result = pyrofed.fit(model, [(tokens, Y)], method=method, progress=False)
    data = Watched(rows, lambda some: pad_sequence(some, batch_first=True))
    assert_close(*(result.ensemble(rows, draws=3)["y"].mean for rows in (data, (tokens,))))
    assert max(data.loaded) <= PART
    assert_close(*(result.predict(rows, draws=3)["terms"] for rows in (data, (tokens,))))

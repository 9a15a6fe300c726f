"""Predictions with a large network: the same figures as in float64, from one pass for each draw."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from network_tools import blobs, classifier, fit, seeded
from torch import nn
from torch.testing import assert_close

import pyrofed
from pyrofed.model.forward import passes

X, Y = map(torch.cat, zip(*blobs((50, 30, 25)), strict=True))


@pytest.fixture(scope="module")
def fitted():
    module = seeded(lambda: nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 3)))
    result = fit(classifier(pyrofed.bayesian(module)), blobs(), pyrofed.IVONADMM(epochs=1), 2)
    return module, result


@pytest.fixture
def large(monkeypatch):
    def switch_on():
        monkeypatch.setattr(passes, "LARGE_PASS", 1)
        monkeypatch.setattr(passes, "CHUNK_PASS", 1)

    return switch_on


def figures(result):
    score = result.score([(X, Y)], draws=5)
    ensemble = result.ensemble({"x": X}, draws=5)["y"]
    return score.log_density, score.calibration_error, ensemble.probs, ensemble.log_prob(Y)


def test_figures_are_those_of_float64(fitted, large):
    expected = figures(fitted[1])
    large()
    assert_close(figures(fitted[1]), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("at_mean", "expected_passes"), [(False, 5), (True, 1)])
def test_a_score_takes_one_pass_for_each_distinct_draw(fitted, large, at_mean, expected_passes):
    module, result = fitted
    seen = []
    large()
    with module.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        (result.at_mean() if at_mean else result).score([(X, Y)], draws=5)
    assert {x.dtype for x in seen} == {torch.float32}
    assert sum(map(len, seen)) == expected_passes * len(X)
    assert max(map(len, seen)) < 2 * passes.LEAST_CHUNK


def test_other_inputs_get_a_pass_of_their_own():
    kept = passes.Passes(rows=3, chunk=32)
    weights = [torch.ones(2)]
    for value in (1.0, 2.0, 3.0, 1.0, 3.0):
        x = torch.full((3,), value)
        output = kept.output("network", lambda dtype: torch.neg, weights, (x,), {})
        assert_close(output, -x.double())


class Gives(nn.Linear):
    """A module that returns the outcome's distribution, or that observes it too."""

    def forward(self, x, y=None):
        outcome = dist.Categorical(logits=super().forward(x))
        return outcome if y is None else pyro.sample("y", outcome.to_event(1), obs=y)


@pytest.mark.parametrize("observes", [False, True])
def test_a_module_may_give_a_distribution_or_have_sites(large, observes):
    network = pyrofed.bayesian(seeded(lambda: Gives(2, 3)))

    def model(x, y):
        return network(x, y) if observes else pyro.sample("y", network(x).to_event(1), obs=y)

    result = fit(model, blobs(), pyrofed.IVONADMM(epochs=1), 1)
    expected = result.score([(X, Y)], draws=3).log_density
    large()
    assert result.score([(X, Y)], draws=3).log_density == pytest.approx(expected, rel=1e-5)

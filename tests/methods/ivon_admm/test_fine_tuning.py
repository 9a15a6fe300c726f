"""Priors around trained weights, and the fit and the module that come of them."""

import copy

import pyro
import pytest
import torch
from network_tools import blobs, classifier, fit, randn, seeded, small_network
from torch import nn
from torch.testing import assert_close

import pyrofed
from pyrofed import IVONADMM, SettingsError


def priors(network):
    trace = pyro.poutine.trace(network).get_trace(torch.zeros(1, 2))
    return {name: trace.nodes[name]["fn"].base_dist for name in trace.stochastic_nodes}


def test_the_prior_is_centred_on_the_weights_as_they_were():
    module = small_network()
    before = copy.deepcopy(module.state_dict())
    network = pyrofed.bayesian(module, prior_mean="current")
    nn.init.zeros_(module[0].weight)
    assert_close({name: prior.loc for name, prior in priors(network).items()}, before)


@pytest.mark.parametrize("order", [1, -1])
def test_the_longest_pattern_sets_a_scale_and_the_rest_keep_the_default(order):
    scales = dict([("0.*", 0.1), ("0.bias", 0.2), ("*.weight", 0.3)][::order])
    found = priors(pyrofed.bayesian(small_network(), scales, name="f"))
    assert {name: float(prior.scale.mean()) for name, prior in found.items()} == pytest.approx(
        {"f.0.weight": 0.3, "f.0.bias": 0.2, "f.2.weight": 0.3, "f.2.bias": 1.0}
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior_scale": {"2.wieght": 1.0}}, "matches no parameter.*2.weight"),
        ({"prior_scale": {"*": 0.0}}, "prior_scale"),
        ({"prior_mean": 0.0}, "prior_mean"),
    ],
)
def test_a_bad_prior_is_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        pyrofed.bayesian(small_network(), **options)


@pytest.fixture(scope="module")
def wide():
    """70,000 weights that count as trained, under a head of 771."""

    def build():
        body = nn.Linear(2, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        return nn.Sequential(*body, nn.Linear(256, 3))

    network = pyrofed.bayesian(seeded(build), prior_mean="current")
    return network, fit(classifier(network), blobs(), IVONADMM(epochs=2), 6)


def test_a_new_head_learns_in_a_few_steps_and_the_body_stays_close(wide):
    network, result = wide
    x, y = map(torch.cat, zip(*blobs((200,) * 3, seed=50), strict=True))
    score = result.score([(x, y)], draws=4)
    # The best possible are 96% and 0.11, and a guess gives 1.1.
    assert score.accuracy > 0.92
    assert -score.log_density < 0.25
    own = network.module[2].weight
    assert 0 < (result.to_module(network)[2].weight - own).norm() < 0.2 * own.norm()


def test_a_plain_module_holds_the_mean_or_a_draw(wide):
    network, result = wide
    before = copy.deepcopy(network.module.state_dict())
    x = randn(5, 2, seed=0, dtype=torch.float32)
    plain = result.to_module(network)
    assert type(plain) is nn.Sequential
    assert_close(plain(x).softmax(1), result.at_mean().ensemble({"x": x}, draws=1)["y"].probs)
    drawn = result.to_module(network, draw=True, seed=3).state_dict()
    assert_close(dict(drawn), {name: w[0] for name, w in result.sample(1, seed=3).items()})
    assert_close(network.module.state_dict(), before)


def test_only_the_models_own_network_becomes_a_module(wide):
    network, result = wide
    with pytest.raises(SettingsError, match="what `bayesian` returned"):
        result.to_module(network.module)
    with pytest.raises(SettingsError, match=r"no site '0\.weight'"):
        result.to_module(pyrofed.bayesian(small_network()))


def test_a_tight_prior_holds_its_layers_and_no_others():
    module = small_network(hidden=64)
    network = pyrofed.bayesian(module, {"0.*": 1e-5}, prior_mean="current")
    tuned = fit(classifier(network), blobs(), IVONADMM(epochs=2), 4).to_module(network)
    assert (tuned[0].weight - module[0].weight).abs().max() < 1e-5
    assert (tuned[2].weight - module[2].weight).abs().max() > 0.01

"""`bayesian` as plain Pyro sees it, and the layers that a fit refuses."""

import pyro
import pytest
import torch
from network_tools import blobs, classifier, fit, minibatches, randn, seeded, small_network
from pyro import poutine
from torch import nn
from torch.testing import assert_close

from pyrofed import IVONADMM, ModelError, SettingsError, bayesian
from pyrofed.model.runs.scope import isolated

X, Y = blobs()[0]


def latents(model):
    trace = poutine.trace(model).get_trace(X, Y)
    return {name: trace.nodes[name] for name in trace.stochastic_nodes}


def test_each_parameter_has_a_normal_prior_even_inside_a_plate():
    module = small_network()
    sites = latents(classifier(bayesian(module, prior_scale=0.3, name="net")))
    for name, parameter in module.named_parameters():
        site = sites[f"net.{name}"]
        assert site["value"].shape == parameter.shape
        expected = torch.distributions.Normal(0, 0.3).log_prob(site["value"]).sum()
        assert_close(site["fn"].log_prob(site["value"]), expected)


def test_at_the_modules_own_values_it_is_the_module():
    module = small_network()
    assert_close(pyro.condition(bayesian(module), dict(module.named_parameters()))(X), module(X))


def test_frozen_parameters_are_no_sites():
    module = small_network()
    module[0].requires_grad_(False)
    assert latents(classifier(bayesian(module))).keys() - {"rows"} == {"2.weight", "2.bias"}


def test_a_layer_used_twice_and_tied_weights_are_one_site_each_and_stay_in_the_module():
    twice, tied = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    tied.weight = twice.weight
    module = nn.Sequential(twice, nn.Tanh(), twice, tied)
    own = dict(module.named_parameters())
    assert latents(classifier(bayesian(module))).keys() - {"rows"} == own.keys()
    assert all(parameter is own[name] for name, parameter in module.named_parameters())
    assert tied.weight is twice.weight
    zeros = {"0.weight": torch.zeros(2, 2), "0.bias": torch.ones(2)}
    assert not pyro.condition(bayesian(module), zeros)(X).any()


def test_one_draw_serves_several_calls():
    network = bayesian(small_network()).draw()
    assert torch.equal(network(X), network(X))


def test_two_networks_without_names_are_told_the_fix():
    first, second = bayesian(small_network(outputs=2)), bayesian(small_network())
    with pytest.raises(ModelError, match="name="):
        fit(classifier(lambda x: second(first(x))), blobs(), IVONADMM(), 1)


@pytest.mark.parametrize(
    ("layer", "fix"), [(nn.BatchNorm1d(4), "GroupNorm"), (nn.Dropout(), "eval")]
)
def test_layers_that_couple_rows_or_draw_at_random_are_refused(layer, fix):
    network = bayesian(nn.Sequential(nn.Linear(2, 4), layer, nn.Linear(4, 3)))
    with pytest.raises(ModelError, match=fix):
        fit(classifier(network), blobs(), IVONADMM(), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.sin,), "Module"),
        ((nn.Linear(1, 1), 0), "prior_scale"),
        ((nn.LazyLinear(2),), "lazy"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(SettingsError, match=message):
        bayesian(*arguments)


def test_the_kinks_of_a_wide_relu_network_are_not_taken_for_a_lost_gradient():
    module = seeded(lambda: nn.Sequential(nn.Linear(700, 64), nn.ReLU(), nn.Linear(64, 3)))
    model = classifier(bayesian(module))
    for seed in range(4):
        clients = [(255 * randn(23, 700, seed=seed).abs(), torch.arange(23) % 3)]
        with isolated():
            assert len(minibatches(model, clients, size=8)) == 1

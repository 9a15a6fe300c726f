"""Networks on data in its own units, and fits that are no better than a constant."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from network_tools import blobs, classifier, fit, randn, seeded, small_network
from torch import nn
from torch.testing import assert_close

import pyrofed
from pyrofed import IVONADMM, ConvergenceError, ConvergenceWarning
from pyrofed.baselines import FedAvg
from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.model.runs.layout import Layout
from pyrofed.model.untrained import is_untrained
from pyrofed.training.minibatch.layers import Layer
from pyrofed.training.minibatch.units import Units

NOISE = 40_000.0
Z = randn(700, 4, seed=0, dtype=torch.float32)
#: Square feet, the year, a latitude and a dummy.
HOUSES = torch.stack([2000 + 600 * Z[:, 0], 1980 + 20 * Z[:, 1], 37 + Z[:, 2] / 4, Z[:, 3] > 1], 1)
EXPECTED = 300_000 + 70_000 * Z[:, 0] + 30_000 * Z[:, 1] + 25_000 * Z[:, 2] + 5e4 * HOUSES[:, 3]
PRICES = EXPECTED + NOISE * randn(700, seed=1, dtype=torch.float32)


def layers(outputs=1):
    return seeded(lambda: nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, outputs)))


def regression(network, noise=None):
    def model(x, y=None):
        scale = pyro.sample("noise", dist.HalfCauchy(1.0)) if noise is None else noise
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(network(x)[:, 0], scale), obs=y)

    return model


def halves(x, y):
    return [(x[:200], y[:200]), (x[200:400], y[200:400])]


def error(result, x):
    """Of the mean at new rows, in units of the noise. A constant's is 2."""
    predicted = result.ensemble({"x": x[400:]}, draws=20)["y"].mean
    return float((predicted - EXPECTED[400:]).square().mean().sqrt() / NOISE)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [(HOUSES, {}), (HOUSES, {"prior_scale": 1e7}), (Z, {"prior_mean": "current"})],
    ids=["default prior", "own prior", "fine-tuned"],
)
def test_prices_in_dollars_are_fitted_with_their_noise(inputs, options):
    model = regression(pyrofed.bayesian(layers(), **options))
    result = fit(model, halves(inputs, PRICES), IVONADMM(epochs=4), 15)
    # Even if all 145 weights fitted noise, they would miss by only √(145 / 400) = 0.6.
    assert error(result, inputs) < 0.6
    # 400 rows give the scale to 4%, and the misfit above adds up to 17%.
    assert result.at_mean().values["noise"] == pytest.approx(NOISE, rel=0.25)
    assert any(note.startswith("Standardised") for note in result.notes)


def test_the_fit_does_not_depend_on_the_units_of_the_data():
    def predictions(x, y, noise):
        result = fit(regression(pyrofed.bayesian(layers()), noise), halves(x, y), IVONADMM(), 3)
        return result.at_mean().ensemble({"x": x}, draws=1)["y"].mean

    x = HOUSES[:, [0, 1, 2, 2]].double()
    dollars = predictions(x, PRICES.double(), NOISE)
    other = predictions(3 * x + 100, PRICES.double() / 50 - 900, NOISE / 50)
    assert_close((other + 900) * 50, dollars, rtol=1e-6, atol=0)


def pictures():
    """Eight pixels show the class. Twelve corners are dark, but for a faint speck in each."""
    y = torch.arange(200) % 2
    centre = (0.2 + 0.6 * y[:, None] + 0.1 * randn(200, 8, seed=0, dtype=torch.float32)).clamp(0, 1)
    return torch.cat([centre, 0.01 * torch.eye(200, 12)], 1), y


@pytest.mark.parametrize(("unit", "is_standardised"), [(2, False), (255, True)])
def test_noise_in_the_corners_of_centred_images_does_not_drown_them(unit, is_standardised):
    x, y = pictures()
    module = seeded(lambda: nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 2)))
    model = classifier(pyrofed.bayesian(module))
    result = fit(model, [(unit * (x - 0.5), y)], IVONADMM(epochs=4), 5)
    assert any(note.startswith("Standardised") for note in result.notes) == is_standardised
    noisy = x + 0.05 * randn(200, 20, seed=1, dtype=torch.float32)
    # The classes are still 15 sds apart. In a corner's own sds, the noise would be 70.
    assert result.score([(unit * (noisy - 0.5), y)], draws=8).accuracy == 1


def test_a_column_that_differs_only_between_clients_is_no_background():
    x = torch.cat([Z[:400, :3], 5 + 0.01 * (torch.arange(400) >= 200)[:, None]], 1)
    y = 2.0 * (torch.arange(400) >= 200)
    result = fit(regression(pyrofed.bayesian(layers()), 0.3), halves(x, y), IVONADMM(), 10)
    # A fit that could not tell the clients apart would miss by 1.
    assert (result.ensemble({"x": x}, draws=20)["y"].mean - y).abs().mean() < 0.3


def test_a_network_that_is_written_by_hand_is_standardised_too():
    def model(x, y=None):
        def weights(name, *shape):
            return pyro.sample(name, dist.Normal(0.0, 1e7).expand(shape).to_event())

        hidden = torch.tanh(x @ weights("w", 4, 8) + weights("b", 8))
        mean = hidden @ weights("v", 8) + weights("c")
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)

    assert error(fit(model, halves(HOUSES, PRICES), IVONADMM(epochs=4), 15), HOUSES) < 0.6


def test_a_fit_in_standard_units_resumes_and_is_saved_whole(tmp_path):
    model = regression(pyrofed.bayesian(layers()))
    arguments = model, halves(HOUSES, PRICES), IVONADMM(epochs=1)
    fit(*arguments, 2, checkpoint=tmp_path / "checkpoint")
    resumed = fit(*arguments, 4, checkpoint=tmp_path / "checkpoint")
    assert torch.equal(resumed.gaussian.loc, fit(*arguments, 4).gaussian.loc)
    resumed.save(tmp_path / "result")
    assert pyrofed.load(tmp_path / "result", model).notes == resumed.notes


def test_units_keep_the_precision_of_each_value():
    shared = Layout({"b": (2,), "w": (2, 3)})
    scales = {"w": randn(2, 3, seed=0).exp(), "b": randn(2, seed=1).exp()}
    units = Units(scales, {"b": randn(2, seed=2)}, ((Layer("w", "b", 1), randn(1, 3, seed=3)),))
    q = DiagonalGaussian(randn(1, 8, seed=4), randn(1, 8, seed=5).exp())
    inverse = torch.func.jacrev(lambda point: units.point(shared, point))(q.loc[0]).inverse()
    exact = inverse.T @ q.precision[0].diag() @ inverse
    assert_close(units.gaussian(shared, q).precision[0], exact.diag())


def trained(module, x, y):
    module = copy.deepcopy(module)
    adam = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(60):
        adam.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        adam.step()
    return module


@pytest.mark.parametrize("unit", [1, 100])
def test_trained_weights_are_kept_although_the_labels_are_new(unit):
    x, y = map(torch.cat, zip(*blobs(), strict=True))
    module = trained(small_network(hidden=32), unit * x, y)
    network = pyrofed.bayesian(module)
    result = fit(classifier(network), [(unit * x, (y + 1) % 3)], IVONADMM(epochs=1), 1)
    # The mildest rescaling would halve them.
    assert result.to_module(network)[0].weight.norm() > 0.8 * module[0].weight.norm()


@pytest.mark.parametrize(
    "scheme",
    [None, nn.init.kaiming_normal_, nn.init.xavier_uniform_, nn.init.orthogonal_],
    ids=lambda scheme: getattr(scheme, "__name__", "default"),
)
def test_random_layers_of_any_shape_count_as_untrained(scheme):
    def build():
        sizes = torch.randint(1, 70, (60, 2)).tolist()
        random = nn.ModuleList([nn.Conv2d(3, 8, 3), *(nn.Linear(*pair) for pair in sizes)])
        for layer in random if scheme else ():
            scheme(layer.weight)
        return random

    assert is_untrained(seeded(build))


def test_a_layer_without_a_bias_shows_its_training_in_its_directions():
    x = randn(300, 40, seed=0, dtype=torch.float32)
    module = seeded(lambda: nn.Sequential(nn.Linear(40, 30, False), nn.Linear(30, 2, False)))
    assert not is_untrained(trained(module, x, (x[:, 0] > 0).long()))


@pytest.mark.parametrize(
    "method", [IVONADMM(epochs=1, tolerance=1e9), FedAvg(epochs=1, tolerance=1e9)], ids=type
)
def test_a_fit_that_is_worse_than_a_constant_has_not_converged(method):
    model = regression(pyrofed.bayesian(layers(), prior_scale=1e-3), NOISE)
    with pytest.raises(ConvergenceError, match="predicts 'y' worse than a constant") as caught:
        fit(model, halves(Z, PRICES), method, None)
    assert not caught.value.result.converged
    with pytest.warns(ConvergenceWarning, match="worse than a constant"):
        assert not fit(model, halves(Z, PRICES), method, caught.value.result.rounds).converged


def test_a_classifier_that_is_stuck_on_the_wrong_labels_has_not_converged():
    x, y = map(torch.cat, zip(*blobs(), strict=True))
    model = classifier(pyrofed.bayesian(trained(small_network(), x, y)))
    with pytest.raises(ConvergenceError, match="worse than a constant"):
        fit(model, [(x, (y + 1) % 3)], FedAvg(epochs=1, lr=1e-9), None)


def test_a_sound_fit_to_pure_noise_converges():
    model = regression(pyrofed.bayesian(seeded(lambda: nn.Linear(4, 1))), 1.0)
    noise = randn(400, seed=5, dtype=torch.float32)
    assert fit(model, halves(Z, noise), IVONADMM(epochs=2), None).converged

"""Data in a narrow type means what it does under plain Pyro, and its arithmetic does not wrap."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import (
    SetUp,
    assert_density,
    coefficient,
    fit,
    observe,
    plain_pyro,
    regression,
    split,
    table,
)
from torchvision.transforms import v2

import pyrofed

Y = table("y")["y"]
LEVELS = torch.arange(19) * 6


def assert_means(feature, raw, expected, convert=lambda column: column):
    """A model that computes ``feature`` from the raw column is the regression on ``expected``."""
    clients = split({"x": raw, "y": Y})
    clients = {name: data | {"x": convert(data["x"])} for name, data in clients.items()}
    set_up = SetUp(lambda x, y: regression(feature(x), y), clients)
    # Features that the model itself computes in float32 have that rounding.
    assert_density(set_up, plain_pyro(regression, {"x": expected.double(), "y": Y}), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_pixels_are_scaled_by_their_own_range(dtype, convert):
    scaled = v2.ToDtype(torch.float32, scale=True)
    top = torch.iinfo(dtype).max
    pixels = (LEVELS * (top // 127)).to(dtype).view(-1, 1, 1, 1)
    assert_means(lambda x: scaled(x).flatten(), pixels, pixels.flatten().double() / top, convert)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize(
    "convert", [torch.clone, torch.Tensor.numpy, lambda column: pd.Series(column.numpy())]
)
@pytest.mark.parametrize(
    "feature",
    [
        lambda x: x**2 / 1e4,
        lambda x: (2 * x - 100) / 100,
        lambda x: -x / 100,
        lambda x: (x < 300) * x / 100,
        lambda x: torch.linspace(0.0, 1.0, 120)[x],
    ],
)
def test_small_integers_neither_wrap_around_nor_fail_as_indices(dtype, convert, feature):
    assert_means(feature, LEVELS.to(dtype), feature(LEVELS), convert)


@pytest.mark.parametrize(
    "feature",
    [
        lambda dose: dose == 0.1,
        lambda dose: dose > 0.3,
        lambda dose: dose >= 0.7,
        lambda dose: torch.isin(dose, torch.tensor([0.1, 0.7])),
        lambda dose: torch.bucketize(dose, torch.tensor([0.1, 0.3])),
        lambda dose: (dose[:, None] == torch.tensor([0.1, 0.3])).sum(1),
    ],
)
def test_float32_doses_compare_as_they_do_in_float32(feature):
    doses = torch.tensor([0.1, 0.3, 0.7, 0.9] * 5)[:19]
    clients = split({"x": doses, "y": Y})
    posterior = fit(lambda x, y: regression(feature(x), y), clients)
    plain = fit(regression, split({"x": feature(doses).double(), "y": Y}))
    # The same density, so the same fit but for rounding.
    np.testing.assert_allclose(posterior.gaussian.loc, plain.gaussian.loc, atol=1e-6)


def test_a_prediction_compares_float32_doses_as_the_fit_compared_float64_ones():
    def model(x, y=None):
        level = pyro.deterministic("is_low", (x == 0.1).double()) * coefficient()
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    posterior = fit(model, [{"x": [0.1, 0.3] * 5, "y": Y[:10]}])
    assert posterior.predict({"x": torch.tensor([0.1, 0.3])}, 2)["is_low"].tolist() == [[1, 0]] * 2


def test_a_network_learns_from_uint8_images():
    torch.manual_seed(0)
    network = pyrofed.bayesian(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2)))
    scaled = v2.ToDtype(torch.float32, scale=True)

    def model(images, y):
        observe(dist.Categorical(logits=network(scaled(images) - 0.5)), y)

    y = (torch.arange(200) % 2).byte()
    images = torch.randint(100, (200, 1, 2, 2)).byte() + 150 * y[:, None, None, None]
    posterior = fit(model, [(images[:100], y[:100])], method=pyrofed.IVONADMM(), rounds=3)
    # Dark and light images are far apart. Black ones would give a half.
    assert posterior.score([(images[100:], y[100:])], draws=8).accuracy == 1

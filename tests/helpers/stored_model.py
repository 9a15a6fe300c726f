"""The model of the files in tests/data. Changing it breaks them, as it would a user's."""

import pyro
import pyro.distributions as dist
import torch


def model(x, y=None, scale=1.0):
    slope = pyro.sample("slope", dist.Normal(0.0, scale))
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    effect = pyro.sample("effect", dist.Normal(0.0, tau))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(effect + slope * x, 1.0), obs=y)


def clients():
    steps = torch.arange(1.0, 9.0, dtype=torch.float64)
    return {
        f"c{k}": {"x": (steps + k).sin(), "y": 2 * (steps + k).sin() + (k * steps).cos() + k / 2}
        for k in range(4)
    }


OPTIONS = {"local": ["effect"], "constants": {"scale": 3.0}}

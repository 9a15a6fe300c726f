"""Clients for the studies: small models, data drawn from their priors, and pooling."""

from collections.abc import Callable, Collection, Sequence

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

Model = Callable[..., None]
Data = dict[str, Tensor]


def _coefficients(x: Tensor) -> Tensor:
    return pyro.sample("beta", dist.Normal(x.new_zeros(x.shape[1]), 0.5).to_event(1))


def linear(x: Tensor, y: Tensor | None = None) -> None:
    """Linear regression with unknown noise."""
    mean = pyro.sample("intercept", dist.Normal(0.0, 1.0)) + x @ _coefficients(x)
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.5))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


def logistic(x: Tensor, y: Tensor | None = None) -> None:
    """Logistic regression."""
    logits = pyro.sample("intercept", dist.Normal(0.0, 1.0)) + x @ _coefficients(x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def multilevel(x: Tensor, y: Tensor | None = None) -> None:
    """Poisson regression in which `baseline` is the client's own."""
    intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    log_rate = pyro.sample("baseline", dist.Normal(intercept, spread)) + x @ _coefficients(x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson(log_rate.exp()), obs=y)


def hierarchy(x: Tensor, y: Tensor | None = None) -> None:
    """Logistic regression with centred effects for eight regions, which all clients serve."""
    intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    effects = pyro.sample("effects", dist.Normal(intercept, spread).expand([8]).to_event(1))
    region = torch.bucketize(x[:, 0].contiguous(), torch.linspace(-1.2, 1.2, 7))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=effects[region]), obs=y)


def horseshoe(x: Tensor, y: Tensor | None = None) -> None:
    """Linear regression under the regularised horseshoe, non-centred."""
    overall = pyro.sample("overall", dist.HalfCauchy(0.1))
    with pyro.plate("predictors", x.shape[1]):
        scale = overall * pyro.sample("own", dist.HalfCauchy(1.0))
        raw = pyro.sample("raw", dist.Normal(0.0, 1.0))
    beta = pyro.deterministic("beta", raw * (scale**-2 + 1 / 4).rsqrt())
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.5))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ beta.to(x), noise), obs=y)


def pool(clients: Sequence[Data]) -> Data:
    """All clients' rows as one data set."""
    return {key: torch.cat([client[key] for client in clients]) for key in clients[0]}


def simulate(
    model: Model, sizes: Sequence[int], features: int, local: Collection[str] = (), seed: int = 0
) -> tuple[dict[str, Data], Data]:
    """Clients of the given sizes, and the true latents: the shared ones and the last client's."""
    clients: dict[str, Data] = {}
    truth: Data = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        for k, rows in enumerate(sizes):
            # Each client's predictors have their own centre, so that clients are not alike.
            x = (torch.randn(rows, features) + 0.5 * torch.randn(features)).double()
            shared = {site: value for site, value in truth.items() if site not in local}
            trace = poutine.trace(poutine.condition(model, shared)).get_trace(x)
            sites = poutine.util.prune_subsample_sites(trace).nodes
            truth = {name: s["value"].double() for name, s in sites.items() if "fn" in s}
            clients[f"client {k}"] = {"x": x, "y": truth.pop("y")}
    return clients, truth

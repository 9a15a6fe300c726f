"""`pyro.deterministic` sites are reported with the latents if, and only if, they need no data."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fit, randn
from torch.testing import assert_close

import pyrofed


def model(x, adjust, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.deterministic("ratio", slope.exp())
    effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.deterministic("inside", 2 * slope)
        mean = pyro.deterministic("mean", effect + slope * x)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
    pyro.deterministic("harmful", slope > 0)
    pyro.deterministic("own", effect + slope)
    pyro.deterministic("total", slope * len(x))
    pyro.deterministic("at_mean", slope * x.mean().item())
    pyro.deterministic("extreme", slope * (x > 1e4).sum())
    pyro.deterministic("chosen", slope if adjust else -slope)
    pyro.deterministic("far_out", slope * (effect > 50))


CLIENTS = [{"x": randn(9, seed=s), "adjust": False, "y": randn(9, seed=s + 5)} for s in (0, 1)]
SHARED = ["slope", "ratio", "inside", "harmful"]


@pytest.fixture(scope="module")
def posterior():
    return fit(model, CLIENTS, local=["effect"])


def test_draws_have_the_sites_that_need_no_data_wherever_they_stand(posterior):
    draws = posterior.sample(50)
    assert list(draws) == SHARED
    assert_close(draws["ratio"], draws["slope"].exp())
    assert_close(draws["inside"], 2 * draws["slope"])
    assert draws["harmful"].equal(draws["slope"] > 0)


def test_a_client_adds_the_sites_that_follow_from_its_local_ones(posterior):
    draws = posterior.sample(50, given=CLIENTS[0])
    assert list(draws) == [*SHARED, "effect", "own", "far_out"]
    assert_close(draws["own"], draws["effect"] + draws["slope"])


def test_summaries_estimates_and_saved_results_have_them_too(posterior, tmp_path):
    table = posterior.summary()
    assert list(table.index) == SHARED
    scaled = table.drop(columns="ess")  # no scale changes a count of draws
    assert list(scaled.loc["inside"]) == pytest.approx(list(2 * scaled.loc["slope"]))
    values = posterior.at_mean().values
    assert_close(values["ratio"], values["slope"].exp())
    posterior.save(tmp_path / "result")
    assert pyrofed.load(tmp_path / "result", model).summary().equals(table)


def test_a_site_after_code_that_needs_real_data_is_still_reported():
    def branching(group, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu[group], 1.0), obs=y)
        pyro.deterministic("gap", mu[1] - mu[0] if mu[0] > 0 else -(mu[0] - mu[1]))

    draws = fit(branching, [(torch.tensor([0, 1, 1]), randn(3, seed=0))]).sample(20)
    assert_close(draws["gap"], draws["mu"][:, 1] - draws["mu"][:, 0])

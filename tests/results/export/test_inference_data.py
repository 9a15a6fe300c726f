"""What ArviZ makes of an exported posterior."""

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import F64, fit, logistic, logistic_data, randn, split

import pyrofed


def elpd(data):
    loo = arviz.loo(data, reff=1.0)
    return loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd


@pytest.mark.parametrize("draws", [4000, 200_000])
def test_repeated_draws_do_not_count_as_independent(draws):
    posterior = fit(logistic, [logistic_data(30)])
    data = posterior.to_arviz(draws)
    beta = data.posterior["beta"].values[0]
    repeats = np.unique(beta[:, 0], return_counts=True)[1]
    size = draws**2 / (repeats**2).sum()
    assert len(beta) == draws
    assert size < 1.01 * posterior.history["effective_size"].iloc[-1]
    # An effective size of thousands is estimated to within about 6%.
    np.testing.assert_allclose(arviz.ess(data)["beta"], size, rtol=0.25)
    np.testing.assert_allclose(arviz.mcse(data)["beta"], beta.std(0) / size**0.5, rtol=0.13)


def test_the_fitted_clients_give_arviz_the_same_loo_and_a_predictive_plot():
    rows = logistic_data(60)
    clients = split(rows, (20, 40))
    posterior = fit(logistic, clients)
    for data in (posterior.to_arviz(2000, clients=clients), posterior.to_arviz(2000, data=rows)):
        # The same draws, though ties among them may be smoothed in another order.
        assert elpd(data) == pytest.approx(posterior.loo(clients).elpd, abs=5e-3)
        assert data.posterior_predictive["y"].dims == ("chain", "draw", "rows")
        np.testing.assert_array_equal(data.observed_data["y"], rows["y"])
        logits = torch.tensor(data.posterior["beta"].values) @ rows["x"].T
        expected = dist.Bernoulli(logits=logits).log_prob(rows["y"])
        np.testing.assert_allclose(data.log_likelihood["y"], expected)
    if hasattr(arviz, "plot_ppc"):
        assert arviz.plot_ppc(data, num_pp_samples=5).lines


def multilevel(arm, y=None):
    with pyro.plate("arms", 2):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(arm)):
        mean = pyro.deterministic("mean", mu[arm] + effect)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_each_clients_local_sites_are_the_same_draws_in_every_group():
    rows = {"arm": torch.arange(30) % 2, "y": randn(30, seed=0)}
    clients = split(rows, (12, 18))
    data = fit(multilevel, clients, local=["effect"]).to_arviz(200, clients=clients)
    assert data.posterior["mu"].dims == ("chain", "draw", "arms")
    assert list(data.posterior["client"].values) == list(clients)
    effect = data.posterior["effect"].values.repeat([12, 18], -1)
    mean = data.posterior["mu"].values[..., rows["arm"]] + effect
    np.testing.assert_allclose(data.posterior_predictive["mean"], mean)
    expected = dist.Normal(torch.tensor(mean), 1.0).log_prob(rows["y"])
    np.testing.assert_allclose(data.log_likelihood["y"], expected)


def counted(people, ill=None):
    risk = pyro.sample("risk", dist.Beta(1.0, 1.0))
    with pyro.plate("cells", len(people)), pyro.poutine.scale(scale=people):
        pyro.sample("ill", dist.Bernoulli(risk), obs=ill)


def test_counted_rows_are_written_out_for_arviz():
    clients = [{"people": [40, 10], "ill": [0, 1]}, {"people": [25, 5], "ill": [0, 1]}]
    posterior = fit(counted, clients)
    data = posterior.to_arviz(2000, clients=clients)
    assert data.observed_data["ill"].values.mean() == 15 / 80
    assert elpd(data) == pytest.approx(posterior.loo(clients).elpd, abs=5e-3)
    cases = data.posterior_predictive["ill"].values[0].sum(-1)
    exact = dist.BetaBinomial(16.0, 66.0, 80.0)
    assert cases.var() == pytest.approx(float(exact.variance), rel=4 * (2 / 2000) ** 0.5)


def test_groups_that_would_mislead_are_left_out_with_the_reason():
    client = {"people": torch.tensor([4.5, 1.5], dtype=F64), "ill": [0, 1]}
    data = fit(counted, [client]).to_arviz(100, data=client)
    assert data.posterior_predictive["ill"].shape == (1, 100, 2)
    assert not hasattr(data, "log_likelihood")
    assert not hasattr(data, "observed_data")
    assert "fractional" in data.posterior.attrs["notes"]


def test_clients_and_data_cannot_both_be_given():
    rows = logistic_data(10)
    with pytest.raises(pyrofed.SettingsError, match="either"):
        fit(logistic, [rows]).to_arviz(data=rows, clients=[rows])

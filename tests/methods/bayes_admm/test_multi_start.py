"""Mixtures reach their best optimum, in no more exchanges than a study allows."""

from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fit, randn, split
from sklearn.mixture import GaussianMixture

import pyrofed
from pyrofed.gaussians.families import FullGaussian
from pyrofed.methods.bayes_admm.multi_start import STARTS, MultiStartRequest
from pyrofed.methods.protocol import Party
from pyrofed.model.runs.scope import isolated
from pyrofed.solvers.variational import draw_count


def by_distribution(shares, normals, y):
    pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(shares), normals), obs=y)


def by_hand(shares, normals, y):
    pyro.factor("y", (shares.log() + normals.log_prob(y[:, None])).logsumexp(-1))


def by_labels(shares, normals, y):
    label = pyro.sample("label", dist.Categorical(shares))
    pyro.sample("y", dist.Normal(normals.loc[label], normals.scale[label]), obs=y)


def mixture(centres, observe=by_distribution):
    def model(y):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(len(centres))))
        means = pyro.sample("means", dist.Normal(torch.tensor(centres), 10.0).to_event(1))
        noise = pyro.sample("noise", dist.LogNormal(0.0, 2.0))
        with pyro.plate("rows", len(y)):
            observe(shares, dist.Normal(means, noise), y)

    return model


def clusters(means):
    """Sorted, so that each client sees only some of the components."""
    y = (torch.tensor(means).repeat(60) + randn(60 * len(means), seed=1)).sort().values
    return y, split({"y": y}, [20 * len(means)] * 3)


def assert_is_the_best_optimum(posterior, y, components):
    peer = GaussianMixture(components, covariance_type="tied", n_init=3, random_state=0)
    expected = np.sort(peer.fit(y[:, None].numpy()).means_[:, 0])
    means = posterior.sample(2000)["means"].sort(-1).values
    # With 60 rows a component and a vague prior, the mean is within a small part of an sd of
    # the maximum of the likelihood. Each wrong optimum is ten or more of these limits away.
    assert np.abs(means.mean(0).numpy() - expected).max() < 0.5 / 60**0.5
    assert not posterior.approximate
    assert len(posterior.history) <= pyrofed.Rules().max_exchanges


@pytest.mark.parametrize("observe", [by_distribution, by_hand, by_labels])
def test_equal_clusters_around_the_priors_centre_are_told_apart(observe):
    # One Normal over both is a local optimum here, and the nearest to the prior's centre.
    y, clients = clusters([-2.0, 2.0])
    local = ["label"] if observe is by_labels else []
    assert_is_the_best_optimum(fit(mixture([0.0, 0.0], observe), clients, local=local), y, 2)


@pytest.mark.parametrize("centres", [[0.0, 0.0, 0.0], [-1.0, 0.0, 1.0]], ids=["alike", "unlike"])
@pytest.mark.parametrize("seed", [0, 1])
def test_three_clusters_are_found_though_no_client_has_them_all(centres, seed):
    y, clients = clusters([2.0, 7.0, 13.0])
    assert_is_the_best_optimum(fit(mixture(centres), clients, seed=seed), y, 3)


def test_a_race_resumes_from_a_checkpoint(tmp_path):
    model, (_, clients) = mixture([0.0, 0.0]), clusters([-2.0, 2.0])
    for rounds in (1, 5, None):  # while the components are tied, during the race, and after it
        resumed = fit(model, clients, rounds=rounds, checkpoint=tmp_path / "fit")
    assert torch.equal(resumed.gaussian.loc, fit(model, clients).gaussian.loc)


def test_a_lap_evaluates_no_more_draws_at_once_than_a_round():
    dim, counts = 64, []

    def gradients(theta):
        counts.append(theta.shape[1])
        return theta.square().sum(-1) / 2, theta

    with isolated():
        loc = randn(STARTS, dim, seed=0)
        lap = MultiStartRequest(FullGaussian.independent(loc, torch.ones_like(loc)), seed=0)
        likelihood = SimpleNamespace(losses=lambda: SimpleNamespace(gradients=gradients))
        _, found = lap.client_step(Party(method=pyrofed.BayesADMM(), likelihood=likelihood), None)
    assert max(counts) <= draw_count(dim, is_full=True)
    torch.testing.assert_close(found.gradient[0], loc)  # exact, as the draws are antithetic


def test_balanced_classes_are_not_taken_for_a_mixture(monkeypatch):
    def model(label):
        logits = pyro.sample("logits", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(label)):
            pyro.sample("label", dist.Categorical(logits=logits), obs=label)

    monkeypatch.setattr(
        MultiStartRequest, "noise", property(lambda _: pytest.fail("There was a race."))
    )
    assert fit(model, [torch.arange(3).repeat(10)] * 2).converged

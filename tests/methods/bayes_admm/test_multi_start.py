"""Mixtures reach their best optimum, in no more exchanges than a study allows."""

import shutil
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fit, linear, randn, regression, split
from sklearn.mixture import GaussianMixture
from stepping import Stepper

import pyrofed
from pyrofed.gaussians.families import FullGaussian
from pyrofed.methods.bayes_admm.multi_start import STARTS, MultiStartRequest, Phase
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


def test_a_multi_start_resumes_from_a_checkpoint(tmp_path):
    model, (_, clients) = mixture([0.0, 0.0]), clusters([-2.0, 2.0])
    for rounds in (1, 5, 8, None):  # twice while locating, while comparing, and to the end
        resumed = fit(model, clients, rounds=rounds, checkpoint=tmp_path / "fit")
    assert torch.equal(resumed.gaussian.loc, fit(model, clients).gaussian.loc)


@pytest.mark.parametrize(("phase", "rounds"), [("locating", 2), ("comparing", 8)])
def test_a_multi_start_that_version_1_stored_goes_on(phase, rounds, tmp_path):
    stored = Path(__file__).parents[2] / "data" / "bayes-admm-v1" / f"{phase}.safetensors"
    y, clients = clusters([-2.0, 2.0])
    seen = []
    checkpoint = shutil.copy(stored, tmp_path)
    posterior = fit(mixture([0.0, 0.0]), clients, checkpoint=checkpoint, callback=seen.append)
    assert seen[0].rounds == rounds + 1
    assert_is_the_best_optimum(posterior, y, 2)


def phases(model, clients):
    with isolated():
        path = Stepper(model, clients, pyrofed.BayesADMM()).to_the_end()
    return [phase for phase, _ in groupby(map(Phase.of, path[:-1]))]


def test_a_mixture_passes_through_every_phase_and_a_regression_through_two():
    assert phases(mixture([0.0, 0.0]), clusters([-2.0, 2.0])[1]) == list(Phase)
    assert phases(linear, split(regression()[0], (30, 30))) == [Phase.RECOGNISING, Phase.SINGLE]


def test_a_multi_start_evaluates_no_more_draws_at_once_than_a_round():
    dim, counts = 64, []

    def gradients(theta):
        counts.append(theta.shape[1])
        return theta.square().sum(-1) / 2, theta

    with isolated():
        loc = randn(STARTS, dim, seed=0)
        request = MultiStartRequest(FullGaussian.independent(loc, torch.ones_like(loc)), seed=0)
        likelihood = SimpleNamespace(losses=lambda: SimpleNamespace(gradients=gradients))
        _, reply = request.client_step(
            Party(method=pyrofed.BayesADMM(), likelihood=likelihood), None
        )
    assert max(counts) <= draw_count(dim, is_full=True)
    torch.testing.assert_close(reply.gradient[0], loc)  # exact, as the draws are antithetic


def test_balanced_classes_are_not_taken_for_a_mixture(monkeypatch):
    def model(label):
        logits = pyro.sample("logits", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(label)):
            pyro.sample("label", dist.Categorical(logits=logits), obs=label)

    monkeypatch.setattr(
        MultiStartRequest, "noise", property(lambda _: pytest.fail("There were several starts."))
    )
    assert fit(model, [torch.arange(3).repeat(10)] * 2).converged

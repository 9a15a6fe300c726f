"""Any model reaches its main mode and names its lesser ones, in few exchanges."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fit, linear, randn, regression, split
from scipy.signal import lombscargle
from scipy.stats import cauchy
from sklearn.mixture import GaussianMixture
from stepping import Stepper

import pyrofed
from pyrofed.gaussians.families import FullGaussian
from pyrofed.methods.bayes_admm.modes import verdict
from pyrofed.methods.bayes_admm.modes.candidates import Candidates
from pyrofed.methods.bayes_admm.modes.exploring import Explore
from pyrofed.methods.bayes_admm.modes.lesser import lesser_modes
from pyrofed.methods.bayes_admm.modes.size import SearchSize
from pyrofed.methods.bayes_admm.modes.weighing import Weigh, expectations
from pyrofed.methods.bayes_admm.rounds import Round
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
    for rounds in (1, 2, 4, None):  # after exploring, twice while comparing, and to the end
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


def path_of(model, clients):
    with isolated():
        stepper = Stepper(model, clients, pyrofed.BayesADMM())
        return stepper.server, stepper.to_the_end()


def requests_in(path):
    return list(dict.fromkeys(type(progress.request) for progress in path[:-1]))


def test_a_mixture_is_searched_and_a_regression_is_not():
    _, path = path_of(mixture([0.0, 0.0]), clusters([-2.0, 2.0])[1])
    assert requests_in(path) == [Explore, Weigh, Round]
    assert requests_in(path_of(linear, split(regression()[0], (30, 30)))[1]) == [Round]


@pytest.mark.parametrize("is_sorted", [True, False], ids=["by period", "at random"])
def test_an_unknown_period_is_that_of_the_periodograms_peak(is_sorted):
    def model(year, y):
        beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        angle = 2 * math.pi * year / pyro.sample("period", dist.LogNormal(2.0, 0.5))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(beta[0] * angle.sin() + beta[1] * angle.cos(), 1), obs=y)

    year = (torch.arange(150) if is_sorted else randn(150, seed=2).argsort()).double()
    y = (2 * math.pi * year / 4.3).sin() + randn(150, seed=3)
    posterior = fit(model, split({"year": year, "y": y}, [50] * 3))
    periods = np.linspace(2.5, 30, 20_000)
    peak = periods[lombscargle(year.numpy(), y.numpy(), 2 * np.pi / periods).argmax()]
    # The posterior's sd is about 0.008, and the next peak is 0.17 away.
    assert posterior.summary()["mean"]["period"] == pytest.approx(peak, abs=0.004)
    assert not posterior.approximate and len(posterior.history) <= 14


def oral_dose(volume_scale):
    def model(hours, level):
        uptake = pyro.sample("uptake", dist.LogNormal(-1.0, 1.0))
        decay = pyro.sample("decay", dist.LogNormal(-1.0, 1.0))
        volume = pyro.sample("volume", dist.LogNormal(2.3, volume_scale))
        curve = ((-decay * hours).exp() - (-uptake * hours).exp()) / (uptake - decay)
        with pyro.plate("rows", len(hours)):
            pyro.sample("level", dist.LogNormal((uptake / volume * curve).log(), 0.1), obs=level)

    hours = torch.tensor([0.5, 1, 2, 4, 8, 12, 24]).double().repeat(6)
    curve = 1.5 / 10 * ((-0.1 * hours).exp() - (-1.5 * hours).exp()) / 1.4
    return model, split({"hours": hours, "level": curve * (randn(42, seed=4) / 10).exp()}, [14] * 3)


@pytest.mark.parametrize(("volume_scale", "count"), [(0.3, 1), (3.0, 2)])
def test_a_mode_with_the_same_curve_is_named_only_if_the_prior_allows_it(volume_scale, count):
    outcome = path_of(*oral_dose(volume_scale))[1][-1].outcome
    modes = torch.cat([q.loc for q in (outcome.gaussian, *outcome.other_modes)])
    # In logs, (decay, uptake, volume). Swapping the rates divides the volume by their ratio.
    expected = torch.tensor([[0.1, 1.5, 10], [1.5, 0.1, 10 / 15]]).double().log()
    # Three times the widest sd, since the truth is compared with an estimate.
    torch.testing.assert_close(modes, expected[:count], rtol=0, atol=0.2)
    assert outcome.doubt is None


def test_modes_at_opposite_places_are_no_copies_if_they_predict_differently():
    def model(y):
        place = pyro.sample("place", dist.Normal(0.0, 20.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Cauchy(place, 1.0), obs=y)

    y = 6 + randn(20, seed=5) / 2
    outcome = path_of(model, [{"y": y}, {"y": -y}])[1][-1].outcome
    grid = np.linspace(0, 12, 2401)
    density = cauchy.logpdf(torch.cat([y, -y]).numpy()[:, None], grid).sum(0) - grid**2 / 800
    mean = np.average(grid, weights=np.exp(density - density.max()))
    places = sorted(float(q.loc) for q in (outcome.gaussian, *outcome.other_modes))
    assert places == pytest.approx([-mean, mean], abs=0.05)  # a quarter of a mode's sd


def signed(y):
    root = pyro.sample("root", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(root**2, 1.0), obs=y)


def separate_sites(y):
    share = pyro.sample("share", dist.Beta(2.0, 2.0))
    means = torch.stack([pyro.sample(name, dist.Normal(0.0, 10.0)) for name in "ab"])
    with pyro.plate("rows", len(y)):
        by_hand(torch.stack([share, 1 - share]), dist.Normal(means, 1.0), y)


@pytest.mark.parametrize("model", [signed, separate_sites, mixture([0.0, 1.0])])
def test_copies_with_switched_signs_or_labels_are_left_out(model):
    y = torch.tensor([2.0, 2.0, 8.0]).repeat(30) + randn(90, seed=6)
    assert path_of(model, split({"y": y}, [30] * 3))[1][-1].outcome.other_modes == ()


def test_a_lesser_mode_takes_the_labels_of_the_best():
    server, _ = path_of(mixture([0.0, 0.0, 0.0]), clusters([2.0, 7.0, 13.0])[1])
    with isolated():
        # The means, the log of the noise, and equal shares.
        loc = torch.tensor([[2.0, 7, 13, 0, 0, 0], [13, 2, 9, 0, 0, 0], [7, 13, 2, 0, 0, 0]])
        q = FullGaussian.independent(loc, torch.full_like(loc, 0.1))
        start = Candidates.start(q, torch.arange(3))
        settled = replace(start, objective=replace(start.objective, value=torch.arange(3.0)))
        (lesser,) = lesser_modes(server.prior, settled)
    assert lesser.loc[0, :3].tolist() == pytest.approx([2, 9, 13])


def test_a_search_that_is_cut_short_is_in_doubt(monkeypatch):
    model, (_, clients) = mixture([0.0] * 5), clusters([2.0, 7.0, 13.0, 18.0, 24.0])
    monkeypatch.setattr(verdict, "MOST_EXCHANGES", 3)
    assert "a better one may exist" in path_of(model, clients)[1][-1].outcome.doubt


def test_a_site_takes_the_searchs_requests_only_up_to_their_greatest_sizes():
    server, path = path_of(mixture([0.0, 0.0]), clusters([-2.0, 2.0])[1])
    explore, weigh = (progress.request for progress in path[:2])
    with isolated():
        # Eight draws for each Gaussian, in four dimensions.
        assert weigh.evaluations(server) == 8 * len(weigh.gaussians.loc) + len(weigh.points)
        for request in (
            replace(explore, size=replace(explore.size, starts=10**6)),
            replace(explore, size=replace(explore.size, candidates=1000)),
            replace(weigh, points=weigh.points.repeat(2, 1)),
            replace(weigh, points=weigh.points[:, :3]),
        ):
            with pytest.raises(ValueError, match="not due"):
                request.evaluations(server)


@pytest.mark.parametrize("dim", [1, 5, 16, 40, 128])
def test_the_longest_search_takes_under_half_of_a_studys_evaluations(dim):
    size, draws = SearchSize.at(dim), 2 * max(dim, 4)
    each = 3 * size.candidates * draws + size.points
    total = size.candidates * draws + verdict.MOST_EXCHANGES * each
    assert total < pyrofed.Rules().max_evaluations / 2


def test_a_search_evaluates_no_more_draws_at_once_than_a_round():
    dim, counts = 64, []

    def gradients(theta):
        counts.append(theta.shape[1])
        return theta.square().sum(-1) / 2, theta

    with isolated():
        loc = randn(1, 16, dim, seed=0)
        q = FullGaussian.independent(loc, torch.ones_like(loc))
        reply = expectations(SimpleNamespace(gradients=gradients), q, seed=0)
    assert max(counts) <= draw_count(dim, is_full=True)
    torch.testing.assert_close(reply.gradient, loc)  # exact, as the draws are antithetic


def test_balanced_classes_are_not_taken_for_a_mixture():
    def model(label):
        logits = pyro.sample("logits", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(label)):
            pyro.sample("label", dist.Categorical(logits=logits), obs=label)

    assert requests_in(path_of(model, [torch.arange(3).repeat(10)] * 2)[1]) == [Round]

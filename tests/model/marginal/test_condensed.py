"""Integrals on a stand-in for a client's many rows, against those on the rows themselves."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from model_tools import SetUp, coefficient, observe
from problems import design, fit, rand, randn, split
from torch.testing import assert_close

from pyrofed.model.runs.scope import isolated

DIM = 3
SIZES = (3000, 2000, 1900, 40)
ROWS = sum(SIZES)


def spread():
    return pyro.sample("spread", dist.HalfNormal(1.0))


def centred(x, y):
    own = pyro.sample("own", dist.Normal(coefficient("mean"), spread()))
    observe(dist.Bernoulli(logits=own + x @ coefficient("w", DIM)), y)


def noncentred(x, y):
    own = coefficient("mean") + spread() * coefficient("own")
    observe(dist.Bernoulli(logits=own + x @ coefficient("w", DIM)), y)


def slopes(x, y):
    own = spread() * coefficient("own", 2)
    observe(dist.Poisson((own[0] + own[1] * x[:, 0] + x @ coefficient("w", DIM)).exp()), y)


def with_noise(x, y):
    mean = spread() * coefficient("own") + x @ coefficient("w", DIM)
    observe(dist.Normal(mean, pyro.sample("sd", dist.HalfNormal(1.0))), y)


def own_noise(x, y):
    own = pyro.sample("own", dist.Normal(torch.zeros(2), spread()).to_event(1))
    observe(dist.Normal(own[0] + x @ coefficient("w", DIM), own[1].exp()), y)


@pytest.fixture
def clients():
    effects = torch.tensor([0.5, -0.3, 0.1, 0.0]).repeat_interleave(torch.tensor(SIZES))
    y = (rand(ROWS, seed=1) < effects.sigmoid()).double()
    return split({"x": design(ROWS, DIM, seed=0), "y": y}, SIZES)


def draws(found, slope_sd, count=40):
    """About as wide as a posterior: the rows pin the slopes, and leave the others loose."""
    layout = found.prior.shared
    sds = {"w": slope_sd, "sd": slope_sd, "mean": 0.3, "spread": 0.3}
    centre = {"sd": math.log(0.5), "spread": -0.5}
    noise = layout.unpack(randn(count, layout.dim, seed=2))
    parts = [(centre.get(n, 0.0) + sds[n] * noise[n]).reshape(count, -1) for n in layout.shapes]
    return torch.cat(parts, 1)[None]


def both(model, clients, slope_sd):
    found = SetUp(model, clients, local=("own",))
    with isolated():
        theta = draws(found, slope_sd)
        near = found.likelihood.near_losses(0.01)
        exact = found.likelihood.losses(1e-3).gradients(theta)
        return near, near.gradients(theta), exact, theta.std(1)


@pytest.mark.parametrize("model", [centred, noncentred, slopes, with_noise, own_noise])
def test_a_stand_in_gives_the_integrals_over_the_rows(model, clients):
    near, (values, gradients), (exact_values, exact_gradients), sds = both(model, clients, 0.005)
    assert near.evaluators[0].stands_in
    assert sorted(near.clients[0].tolist()) == [0, 1, 2]
    # In nats: the total of the clients' tolerances, and one of them for a move of one sd.
    assert (values - exact_values).sum(0).abs().mean() < 0.01 * len(SIZES)
    assert ((gradients - exact_gradients).mean(1) * sds).abs().max() < 0.01


def test_a_client_alone_gets_what_it_gets_among_others(clients):
    near, alone, _, _ = both(noncentred, dict([*clients.items()][1:2]), 0.005)
    assert near.evaluators[0].stands_in
    # Each is within the tolerance of the rows' own.
    assert_close(alone[0][0], both(noncentred, clients, 0.005)[1][0][1], rtol=0, atol=0.02)


def test_the_rows_take_over_where_draws_are_too_far_apart(clients):
    near, found, exact, _ = both(slopes, clients, 0.3)
    assert not near.evaluators[0].stands_in
    assert_close(found[0], exact[0], rtol=0, atol=0.01)


def test_a_search_cannot_gain_by_wide_draws_around_a_poor_fit(clients):
    found = SetUp(noncentred, clients, local=("own",))
    with isolated():
        theta = draws(found, 0.005)
        poor = found.prior.shared.unpack(theta.clone())
        poor["mean"] += 4
        poor["spread"].mul_(5).sub_(3)
        poor = torch.cat([part.reshape(1, 40, -1) for part in poor.values()], -1)
        near = found.likelihood.near_losses(math.inf)
        best = near.gradients(theta)[0].amin(1, keepdim=True)
        # No draw fits the rows much better than the best of those around their own fit.
        assert (near.gradients(poor)[0] > best - 5).all()


@pytest.mark.parametrize("rare_sd", [0.005, 1.0])
def test_the_correction_has_the_rows_losses_whether_or_not_a_rare_trait_skews_them(
    clients, rare_sd
):
    for data in clients.values():
        data["x"][:, 0] = (torch.arange(len(data["x"])) < 2).double()
    found = SetUp(centred, clients, local=("own",))
    with isolated():
        theta = draws(found, 0.005, count=90)
        found.prior.shared.unpack(theta)["w"][:, 8:, 0] *= rare_sd / 0.005
        near = found.likelihood.near_losses(0.002)
        errors = near.values(theta) - found.likelihood.losses(1e-4).values(theta)
    assert near.evaluators[0].stands_in == (rare_sd < 1)
    # Twice the total of the clients' tolerances.
    assert errors.sum(0).abs().mean() < 2 * 0.002 * len(SIZES)


def test_a_kink_that_only_a_late_draw_passes_is_found(clients):
    def kinked(x, y):
        own = pyro.sample("own", dist.Normal(coefficient("mean"), spread()))
        observe(dist.Bernoulli(logits=own + x @ coefficient("w", DIM).clamp(min=-0.05)), y)

    found = SetUp(kinked, clients, local=("own",))
    with isolated():
        theta = draws(found, 0.005, count=90)
        found.prior.shared.unpack(theta)["w"][:, -1, 0] = -0.2
        near = found.likelihood.near_losses(0.002)
        near.values(theta)
    assert near.has_rejected_stand_in


def test_a_large_multilevel_fit_has_the_closed_forms_posterior():
    def model(x, y):
        own = 0.5 * coefficient("own")
        observe(dist.Normal(own + x @ coefficient("w", 12), 1.0), y)

    sizes = (9000, 6000, 3000, 700, 30)
    x = design(sum(sizes), 12, seed=0, correlation=0.9) + 1
    member = torch.eye(5).double().repeat_interleave(torch.tensor(sizes), 0) / 2
    columns = torch.cat([x, member], 1)
    y = columns @ randn(17, seed=1) + randn(len(x), seed=2)
    covariance = (columns.T @ columns + torch.eye(17) / 4).inverse()
    mean, sd = (covariance @ columns.T @ y)[:12], covariance.diag().sqrt()[:12]
    posterior = fit(model, split({"x": x, "y": y}, sizes), local="own")
    # The rounds' tolerance is 0.05 sd, and the loss is a quadratic, so far less is left.
    assert ((posterior.gaussian.loc - mean) / sd).abs().max() < 0.005
    assert_close(posterior.gaussian.precision.inverse().diag().sqrt(), sd, rtol=0.005, atol=0)

"""Each step of IVON-ADMM against its equations, on a regression whose derivatives are known."""

import math
from dataclasses import dataclass

import pytest
import torch
from network_tools import NOISE, PRIOR_SCALE, Regression, fit, linear, randn
from torch.testing import assert_close

from pyrofed import IVONADMM
from pyrofed.training.ivon import AnchoredIVON

PROBLEM = Regression()
DAMPING = 0.7


def recorded_steps(problem, rounds, **settings):
    """For each round: every client's (old state, request, outcome), and the server's iterates."""
    clients, steps = [], []

    @dataclass(frozen=True, kw_only=True)
    class Recorded(IVONADMM):
        def train(self, group, state, request):
            clients.append((state, request, super().train(group, state, request)))
            return clients[-1][-1]

        def combine(self, server, old, replies):
            steps.append(
                (clients[-len(problem.sizes) :], old, super().combine(server, old, replies))
            )
            return steps[-1][-1]

    result = fit(linear, problem.clients, Recorded(**settings), rounds)
    assert len(steps) == rounds
    return steps, result


@pytest.fixture(scope="module")
def default_steps():
    return recorded_steps(PROBLEM, 3, damping=DAMPING)


def test_the_default_dual_step_adds_the_penaltys_gradient(default_steps):
    for clients, _, _ in default_steps[0]:
        for old, request, (mean, new, _) in clients:
            strength = new.part.precision
            assert_close(new.dual, old.dual + DAMPING * strength * (mean - request.loc))
            assert_close(new.part.shift, strength * mean + new.dual)


def test_the_default_server_step_minimises_its_objective_with_the_prior_once(default_steps):
    for clients, _, new in default_steps[0]:
        loc = new.shared.loc
        gradient = loc / PRIOR_SCALE**2
        for _, _, (mean, state, _) in clients:
            gradient = gradient - state.dual + state.part.precision * (loc - mean)
        # Its terms are in the thousands, so this is rounding.
        assert_close(gradient, torch.zeros_like(loc), atol=1e-8, rtol=0)


def test_the_result_is_the_average_of_the_servers_means(default_steps):
    steps, result = default_steps
    first, second, third = (new.shared.loc[0] for _, _, new in steps)
    # No round has stalled yet, so each new mean has a weight of two thirds.
    assert_close(result.gaussian.loc, first / 9 + second * 2 / 9 + third * 2 / 3)


def test_the_default_precision_is_the_priors_plus_the_tempered_curvature():
    problem = Regression()
    # With one input in each row the Hessian is diagonal, and its estimate from all rows is exact.
    problem.clients = [(x * torch.eye(3)[torch.arange(len(x)) % 3], y) for x, y in problem.clients]
    steps, _ = recorded_steps(problem, 1, temperature=2.0, batch_size=1000)
    curvature = sum(x.square().sum(0) for x, _ in problem.clients) / NOISE**2
    assert_close(steps[0][2].average.precision[0], PRIOR_SCALE**-2 + curvature / 2)


def test_the_papers_dual_and_server_steps():
    rho, count = 0.5, len(PROBLEM.sizes)
    alpha = 1 / (1 + rho * count)
    steps, _ = recorded_steps(PROBLEM, 3, rho=rho, damping=DAMPING)
    for clients, old, new in steps:
        precision, shift = alpha / PRIOR_SCALE**2, 0
        for before, _, (mean, after, _) in clients:
            gap = (after.dual - before.dual) * (1 / (DAMPING * rho))
            local = old.shared.natural + gap
            assert_close(local.shift, local.precision * mean)
            precision += (1 - alpha) / count * local.precision + alpha * after.dual.precision
            shift += (1 - alpha) / count * local.shift + alpha * after.dual.shift
        assert_close(new.shared.precision, precision)
        assert_close(new.shared.loc, shift / precision)


def test_a_default_local_step_follows_its_equations():
    beta1, beta2, pull, per_square, step_size, widest, steps = 0.9, 0.8, 0.05, 3.0, 0.4, 0.45, 6
    anchor, dual, start = (randn(1, 4, seed=s) for s in range(3))
    m, s, g, floor, one = anchor.clone(), 4 * start.exp(), 0, start.exp(), anchor.new_ones(1, 1)
    ours = AnchoredIVON(
        *(m.clone(), s.clone(), s.rsqrt().clamp(max=widest), widest * one, 0 * m, dual, anchor),
        *(floor, step_size * one, 0 * m, beta1, pull * one, beta2 * one, per_square * one),
        steps * one,
    )
    for step in range(steps):
        noise = randn(1, 4, seed=10 + step)
        theta = m + noise * s.rsqrt().clamp(max=widest)
        assert_close(ours.point(noise), theta)
        gradient = theta.sin() + dual
        if step % 4 == 0:  # for this step and the next three, or as many as are left
            covered = min(4, steps - step)
            kept = beta2**covered
            s = kept * s + (1 - kept) * (floor + per_square * gradient**2 / 2)
            m = anchor + math.exp(-pull * covered) * (m - anchor)
        g = beta1 * g + (1 - beta1) * gradient
        m = m - step_size * g / s
        ours.step(theta.sin(), noise, list(map(float, ours.rates(step * one))), step % 4 == 0)
    assert_close(ours.mean, m)
    assert_close(ours.precision, s)


@pytest.mark.parametrize(
    ("given", "written_out"),
    [
        ({}, {"temperature": 1, "damping": 1, "beta1": 0.9, "participation": 1}),
        ({"rho": 0.5}, {"server_weight": 1 / (1 + 0.5 * 3), "temperature": 1}),
    ],
)
def test_writing_out_the_defaults_gives_the_same_fit(given, written_out):
    plain, explicit = (
        fit(linear, PROBLEM.clients, IVONADMM(epochs=1, **given, **more), 3).gaussian
        for more in ({}, written_out)
    )
    assert torch.equal(plain.loc, explicit.loc)
    assert torch.equal(plain.precision, explicit.precision)

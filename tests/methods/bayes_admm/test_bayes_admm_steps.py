"""Single steps of both penalty schedules, against the paper's equations and closed forms.

The losses are quadratic unless a test says otherwise, so the default float64 tolerance (1e-7) is
only for rounding. A natural parameter is written as the matrix [S | S m].
"""

import math
from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import F64, linear, logistic, logistic_data, randn, regression, split
from stepping import Stepper
from torch.testing import assert_close

from pyrofed import BayesADMM
from pyrofed.gaussians.families import DiagonalGaussian, FullGaussian, Natural
from pyrofed.methods.bayes_admm.natural_gradient import (
    MAX_LOCAL_ROUNDS,
    REACH,
    Step,
    continue_from,
    convex_gap,
    next_penalty,
)
from pyrofed.methods.bayes_admm.rounds import Reply, Round
from pyrofed.methods.bayes_admm.stopping import StoppingRule
from pyrofed.model.runs.scope import isolated
from pyrofed.solvers.expectation import Expectation
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Solution

DATA, EXACT = regression(correlation=0.5)
CLIENTS = split(DATA, (10, 20, 30))
LOSSES = torch.stack([c["x"].T @ torch.cat([c["x"], c["y"][:, None]], 1) for c in CLIENTS.values()])
PRIOR = torch.eye(3, 4, dtype=F64) / 4
SHARED = FullGaussian(3 + randn(1, 3, seed=0), 9 * torch.eye(3, dtype=F64)[None] + 1)
DUALS = Natural(randn(3, 3, seed=1), torch.diag_embed(randn(3, 3, seed=2)))


@pytest.fixture(autouse=True)
def in_float64():
    with isolated():
        yield


def matrix(natural):
    return torch.cat([natural.precision, natural.shift[..., None]], -1)


def round_at(penalty):
    return Round(SHARED, penalty, seed=0, clients=3)


def test_the_client_and_dual_steps_at_a_fixed_penalty_are_the_papers():
    rho, gamma, alpha, tau = 3.0, 0.5, 0.2, 2.0
    method = BayesADMM(rho=rho, damping=gamma, server_weight=alpha, temperature=tau)
    duals, total = Stepper(linear, CLIENTS, method).ask(round_at(rho), DUALS)
    local = matrix(SHARED.natural) + (LOSSES / tau - matrix(DUALS)) / rho
    expected = matrix(DUALS) + gamma * rho * (local - matrix(SHARED.natural))
    assert_close(matrix(duals), expected)
    assert_close(
        matrix(total.contribution)[0], (1 - alpha) * local.mean(0) + alpha * expected.sum(0)
    )


def test_the_default_dual_step_gives_each_clients_natural_gradient():
    # At ρ = γ = 1 the equations above give η_k = ℓ_k / τ, whatever it was before.
    stepper = Stepper(linear, CLIENTS, BayesADMM(temperature=2.0))
    duals, total = stepper.ask(round_at(1.0), DUALS)
    assert_close(matrix(duals), LOSSES / 2)
    assert_close(matrix(total.contribution)[0], LOSSES.sum(0) / 2)


def test_the_default_dual_step_drops_negative_curvature():
    def model(y):
        theta = pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.factor("y", -y * (3 * theta[0] ** 2 - theta[1] ** 2) / 2)

    stepper = Stepper(model, {"only": {"y": torch.full((2,), 0.5)}}, BayesADMM("diagonal"))
    shared = DiagonalGaussian(torch.zeros(1, 2), torch.full((1, 2), 4.0))
    duals, _ = stepper.ask(Round(shared, 1.0, seed=0, clients=1))
    assert_close(duals.precision, torch.tensor([[3.0, 0.0]]))


def test_at_an_infinite_penalty_clients_only_evaluate():
    duals, total = Stepper(linear, CLIENTS, BayesADMM()).ask(round_at(None), DUALS)
    x, covariance = DATA["x"], SHARED.precision[0].inverse()
    errors = x @ SHARED.loc[0] - DATA["y"]
    loss = (errors @ errors + (x @ covariance @ x.T).trace() + len(x) * math.log(2 * math.pi)) / 2
    assert duals is None and total.contribution is None
    assert_close(total.expectation.value[0], loss)
    assert_close(total.expectation.gradient[0], x.T @ errors)
    assert_close(total.expectation.curvature[0], x.T @ x)


@pytest.mark.parametrize(("rho", "alpha"), [(None, 1), (2.0, 1 / 7)])
def test_the_server_step_adds_alpha_times_the_prior(rho, alpha):
    stepper = Stepper(linear, CLIENTS, BayesADMM(rho=rho))
    total = LOSSES.sum(0, keepdim=True)
    reply = Reply(None, Natural(total[..., 3], total[..., :3]))
    update = stepper.server.method.schedule(3).server_update(
        stepper.server, round_at(rho or 1.0), reply
    )
    assert_close(matrix(update.gaussian.natural), total + alpha * PRIOR)


def test_one_natural_gradient_step_reaches_a_conjugate_posterior():
    stepper = Stepper(linear, CLIENTS, BayesADMM())
    stepper.progress = continue_from(stepper.server, SHARED, stepper.progress.request.shared)
    sent = stepper.exchange().request
    assert sent.penalty is None
    assert_close(sent.shared.loc[0], EXACT.mean)
    assert_close(sent.shared.precision[0], EXACT.precision)
    assert stepper.exchange().outcome.converged


def test_a_pooled_step_uses_the_exact_prior():
    def heavy(x, y):
        beta = pyro.sample("beta", dist.StudentT(3.0, torch.zeros(3), 0.1).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(x @ beta, 1.0), obs=y)

    method = BayesADMM(tolerance=1e-6)
    optimum = Stepper(heavy, CLIENTS, method).to_the_end()[-1].outcome.gaussian
    stepper = Stepper(heavy, CLIENTS, method)
    at_zero = FullGaussian(torch.zeros(1, 3), optimum.precision)
    stepper.progress = continue_from(stepper.server, at_zero, stepper.progress.request.shared)
    after = stepper.exchange()
    newtons = after.memory.fallback.candidate
    # The likelihood is quadratic, so only the server's own tolerance is left.
    assert optimum.distance_to(after.request.shared) < 0.25 < 2 < optimum.distance_to(newtons)


def search_with(remaining, accepted=True):
    search = Search.start(SHARED)
    return replace(search, remaining=torch.tensor([remaining]), accepted=torch.tensor([accepted]))


@pytest.mark.parametrize(
    ("guide", "request_", "accepted", "remaining", "expected"),
    [
        ("full", replace(round_at(1.0), ball=SHARED), False, math.inf, Step.ADMM),
        ("full", round_at(1.0), True, 3.0, Step.ADMM),
        ("full", round_at(1.0), False, 3.0, Step.LINE_SEARCH),
        ("full", round_at(1.0), True, 1.0, Step.ANDERSON),
        ("full", round_at(None), True, 3.0, Step.POOLED),
        ("full", round_at(None), True, 1.0, Step.ANDERSON),
        ("full", round_at(None), False, 1.0, Step.LINE_SEARCH),
        ("diagonal", round_at(None), True, 1.0, Step.LINE_SEARCH),
    ],
)
def test_the_kind_of_step_follows_from_the_last_round(
    guide, request_, accepted, remaining, expected
):
    schedule = BayesADMM(guide).schedule(3)
    assert schedule.next_step(request_, search_with(remaining, accepted)) is expected


@pytest.mark.parametrize(
    ("step", "remaining", "rounds", "expected"),
    [
        (Step.ADMM, 5.0, 1, 1.0),
        (Step.ADMM, 50.0, 2, 1.0),
        (Step.ADMM, 5.0, 2, None),
        (Step.ADMM, 50.0, MAX_LOCAL_ROUNDS, None),
        (Step.LINE_SEARCH, 50.0, 1, None),
    ],
)
def test_the_penalty_stays_one_only_while_admm_steps_are_far(step, remaining, rounds, expected):
    assert next_penalty(step, search_with(remaining), rounds) == expected


def test_a_misleading_admm_step_is_given_up_for_the_line_search():
    stepper = Stepper(linear, CLIENTS, BayesADMM())
    progress = continue_from(stepper.server, SHARED, stepper.progress.request.shared)
    _, total = stepper.ask(round_at(1.0))
    wrong = replace(total.contribution, shift=total.contribution.shift + 1e3)
    stepper.progress = BayesADMM().server_step(
        stepper.server,
        replace(progress, request=round_at(1.0)),
        replace(total, contribution=wrong),
    )
    assert stepper.progress.request.penalty == 1
    assert (stepper.progress.request.shared.loc - EXACT.mean).norm() > 10
    after = stepper.exchange()
    assert torch.equal(after.outcome.gaussian.loc, SHARED.loc)
    # The fallback is Newton's step from the last good Gaussian.
    assert after.request.penalty is None
    assert_close(after.request.shared.loc[0], EXACT.mean)


def test_a_default_fit_starts_at_a_penalty_of_one_and_never_returns_to_it():
    method = BayesADMM(correct=False, tolerance=1e-6)
    path = Stepper(logistic, split(logistic_data(), (50, 150)), method).to_the_end()
    penalties = [progress.request.penalty for progress in path[:-1]]
    assert penalties[0] == 1 and set(penalties[penalties.index(None) :]) == {None}
    assert path[-1].outcome.converged


@pytest.mark.parametrize(
    ("objectives", "remaining", "integrates", "expected"),
    [
        ([5.0] * 4, 0.6, False, True),
        ([5.0] * 3, 0.6, False, False),
        ([5.01, 5.0, 5.0, 5.0], 0.6, False, False),
        ([5.01] * 10 + [5.0] * 3, 0.6, False, True),
        ([5.0] * 4, 1.0, False, False),
        ([5.0] * 4, 1.0, True, True),
    ],
    ids=["flat", "too soon", "falling", "creeping", "above the floor", "under noisy integrals"],
)
def test_a_flat_objective_converges_below_the_floor(objectives, remaining, integrates, expected):
    rule = StoppingRule.of(FullGaussian, tolerance=0.05)
    assert rule.is_at_floor(search_with(remaining), objectives, integrates) == expected


@pytest.mark.parametrize(("rho", "asked"), [(None, 0.5), (2.0, 1.0), (2.0, None)])
def test_a_request_cannot_change_the_penalty_that_clients_agreed_to(rho, asked):
    server = Stepper(linear, CLIENTS, BayesADMM(rho=rho)).server
    assert round_at(rho).evaluations(server) == 32
    with pytest.raises(ValueError, match="not due"):
        round_at(asked).evaluations(server)


def test_a_dual_follows_a_concave_slope_for_only_a_few_sds():
    q = FullGaussian(torch.zeros(1, 2), torch.diag(torch.tensor([4.0, 25.0]))[None])
    loss = Expectation(
        torch.zeros(1), torch.tensor([[1.0, 2.0]]), q.precision * torch.tensor([1, -0.1])
    )
    base = Natural(torch.zeros(1, 2), torch.zeros(1, 2, 2))
    dual = convex_gap(Solution(Search.against(q, loss), base), q, REACH) + q.natural
    # The convex direction keeps Newton's step.
    assert_close(q.from_natural(dual).loc[0], torch.tensor([-1 / 4, -REACH / 5]))

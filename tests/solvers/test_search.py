"""The natural-gradient line search, on losses whose expectations are known in closed form."""

import math

import pytest
import torch
from problems import randn
from torch.testing import assert_close

from pyrofed.gaussians.families import DiagonalGaussian, FullGaussian, Natural
from pyrofed.model.runs.scope import isolated
from pyrofed.solvers.expectation import Expectation, of_quadratic
from pyrofed.solvers.search import Search, minimise

ROOTS = randn(2, 4, 8, seed=0)
#: Two problems. A quadratic loss's best Gaussian has the loss's own mean and curvature.
TARGET = FullGaussian(randn(2, 4, seed=1), ROOTS @ ROOTS.mT)


@pytest.fixture(autouse=True)
def in_float64():
    with isolated():
        yield


def standard(family, problems=2, dim=4):
    return family.independent(torch.zeros(problems, dim), torch.ones(problems, dim))


def quadratic(q, active=None):
    return of_quadratic(TARGET.natural, q)


def test_one_step_is_exact_on_a_quadratic():
    start = standard(FullGaussian)
    search = Search.start(start).advance(quadratic(start))
    assert_close(search.candidate.loc, TARGET.loc)
    assert_close(search.candidate.precision, TARGET.precision)


def test_a_diagonal_gaussian_finds_the_mean_and_the_curvatures_diagonal():
    def expectations(q, active):
        full = quadratic(FullGaussian.independent(q.loc, q.scale))
        return Expectation(full.value, full.gradient, full.curvature.diagonal(dim1=-2, dim2=-1))

    best = minimise(expectations, Search.start(standard(DiagonalGaussian)), 1e-9, 100).best
    assert_close(best.loc, TARGET.loc)
    assert_close(best.precision, TARGET.precision.diagonal(dim1=-2, dim2=-1))


@pytest.mark.parametrize("start", [-30.0, 0.0, 60.0])
def test_the_log_of_a_gamma_is_found_from_either_side_of_its_wall(start):
    shape = 7.0

    def expectations(q, active):
        """Of ℓ = exp θ − shape θ."""
        mean = (q.loc + q.scale**2 / 2).exp()
        return Expectation((mean - shape * q.loc)[:, 0], mean - shape, mean[..., None])

    q = FullGaussian(torch.tensor([[start]]), torch.ones(1, 1, 1))
    # From 60, plain Newton steps of length one would need more steps than these.
    best = minimise(expectations, Search.start(q), 1e-9, 45).best
    assert_close(best.precision.item(), shape)
    assert_close(best.loc.item(), math.log(shape) - 1 / (2 * shape))


@pytest.mark.parametrize("value", [1e6, math.nan])
def test_a_rejected_candidate_leaves_the_best_and_shortens_the_step(value):
    start = standard(FullGaussian)
    first = Search.start(start).advance(quadratic(start))
    honest = quadratic(first.candidate)
    values = torch.stack([honest.value[0], torch.tensor(value)])
    second = first.advance(Expectation(values, honest.gradient, honest.curvature))
    assert second.accepted.tolist() == [True, False]
    assert_close(second.best.loc, torch.stack([TARGET.loc[0], start.loc[1]]))
    # So bad a value shortens the step by the most that one rejection may.
    assert_close(second.candidate.loc[1], 0.1 * TARGET.loc[1])


def test_a_start_without_a_finite_objective_is_narrowed_about_its_mean():
    start = standard(FullGaussian)
    search = Search.start(start).advance(quadratic(start) * math.inf)
    assert_close(search.candidate.loc, start.loc)
    assert_close(search.candidate.scale, start.scale / 100)
    assert search.remaining.isinf().all()


def test_negative_curvature_is_followed_downhill():
    hill = Natural(torch.ones(1, 1), torch.full((1, 1, 1), -0.25))
    start = standard(FullGaussian, 1, 1)
    search = Search.start(start).advance(of_quadratic(hill, start))
    # The gradient is −1. Newton's own step would go to the hill's top, at −4.
    assert_close(search.candidate.loc.item(), 4.0)
    assert search.candidate.valid

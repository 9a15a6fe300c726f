"""Expectations from fixed draws, against those of a quadratic."""

import weakref

import pytest
import torch
from problems import randn
from torch.testing import assert_close

from pyrofed.gaussians.families import DiagonalGaussian, FullGaussian, Natural
from pyrofed.gaussians.noise import balanced_normals, normals
from pyrofed.model.runs.scope import isolated
from pyrofed.solvers import expectation
from pyrofed.solvers.variational import noise_for

ROOTS = randn(3, 4, 6, seed=0)
MATRICES = ROOTS @ ROOTS.mT


class Quadratics:
    def gradients(self, theta, active=None):
        slopes = theta @ MATRICES
        return (slopes * theta).sum(-1) / 2, slopes


@pytest.mark.parametrize("call_numbers", [1, 80, 10**6])
def test_a_sum_is_exact_however_its_draws_are_divided(call_numbers, monkeypatch):
    monkeypatch.setattr(expectation, "CALL_NUMBERS", call_numbers)
    with isolated():
        q = FullGaussian(randn(1, 4, seed=1), MATRICES[:1])
        noise = noise_for(q, seed=0)
        summed, values = expectation.expect_sum(Quadratics(), 3, q, noise)
        total = Natural(torch.zeros(1, 4), MATRICES.sum(0, keepdim=True))
        assert_close(vars(summed), vars(expectation.of_quadratic(total, q)))
        assert_close(values, Quadratics().gradients(q.draws(noise))[0])


def test_a_diagonal_expectation_is_the_same_a_few_draws_at_a_time(monkeypatch):
    """Nothing of the size draws × dim is made, beside the draws themselves."""
    sizes = []

    class Quartic:
        def gradients(self, theta, active=None):
            sizes.append(theta.shape[1])
            return (theta**4).sum(-1), 4 * theta**3

    noise = balanced_normals(128, 2000, seed=0)
    q = DiagonalGaussian(normals((1, 2000), seed=1), normals((1, 2000), seed=2).exp())
    expected = expectation.from_draws(q, noise, *Quartic().gradients(q.draws(noise)))
    monkeypatch.setattr(expectation, "DIAGONAL_CALL_NUMBERS", 6 * 2000)
    actual = expectation.expect(Quartic(), q, noise)
    torch.testing.assert_close(vars(actual), vars(expected), rtol=1e-10, atol=1e-10)
    assert max(sizes[1:]) == 6


def test_a_wide_models_draws_are_shared_while_in_use_and_then_freed():
    noise = balanced_normals(128, 2000, seed=5)
    assert balanced_normals(128, 2000, seed=5) is noise
    held = weakref.ref(noise)
    del noise
    assert held() is None

"""Expectations from fixed draws, against those of a quadratic."""

import weakref

import pytest
import torch
from problems import randn
from torch.testing import assert_close

from pyrofed.gaussians.families import DiagonalGaussian, FullGaussian, Natural
from pyrofed.gaussians.noise import balanced_normals, compact_normals, normals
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
    noise = compact_normals(128, 2000, seed=5)
    assert compact_normals(128, 2000, seed=5) is noise
    held = weakref.ref(noise)
    del noise
    assert held() is None


def test_a_wide_models_draws_are_the_seeds_normals_in_an_eighth_of_the_memory():
    noise = compact_normals(128, 2001, seed=5)
    assert noise.half.nbytes == noise[:].nbytes / 8
    assert_close(noise[:].square().mean(0), torch.ones(2001).double(), rtol=1e-14, atol=0)
    assert torch.equal(noise[torch.tensor([3, 70])], -noise[torch.tensor([67, 6])])
    # A fit that is under way goes on with the same draws, to float16's eleven bits.
    drawn = normals((64, 2001), seed=5)
    assert_close(noise[:64], drawn / drawn.square().mean(0).sqrt(), rtol=2**-10, atol=1e-7)


@pytest.mark.parametrize("call_numbers", [1, 10**6])
def test_derivatives_at_the_mean_are_those_of_the_quadratic(call_numbers, monkeypatch):
    monkeypatch.setattr(expectation, "CALL_NUMBERS", call_numbers)
    with isolated():
        q = FullGaussian(randn(3, 4, seed=1), MATRICES.flip(0))
        found = expectation.at_mean(Quadratics(), q, noise_for(q, seed=0))
        exact = expectation.of_quadratic(Natural(torch.zeros(3, 4), MATRICES), q, point=True)
        assert_close(vars(found), vars(exact))


def test_a_quadratics_expectations_are_carried_exactly_to_another_gaussian():
    with isolated():
        quadratic = Natural(randn(3, 4, seed=1), MATRICES)
        one = FullGaussian(randn(3, 4, seed=2), MATRICES.roll(1, 0))
        other = FullGaussian(randn(3, 4, seed=3), MATRICES.roll(2, 0))
        carried = expectation.carried(expectation.of_quadratic(quadratic, one), one, other)
        assert_close(vars(carried), vars(expectation.of_quadratic(quadratic, other)))

"""Expectations from fixed draws, against those of a quadratic."""

import pytest
import torch
from problems import randn
from torch.testing import assert_close

from pyrofed.gaussians.families import FullGaussian, Natural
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

"""L-BFGS against the dense BFGS update. They are the same but for rounding."""

import torch
from problems import F64, randn
from torch.testing import assert_close

from pyrofed.solvers.lbfgs import LBFGS

ROOT = randn(5, 9, seed=0)
HESSIAN = ROOT @ ROOT.T
STEPS = randn(4, 5, seed=1)
GRADIENT = randn(5, seed=2)


def dense_inverse(steps):
    """Nocedal and Wright, Numerical Optimization, equation 6.17, from half the identity."""
    identity = torch.eye(5, dtype=F64)
    inverse = identity / 2
    for step in steps:
        change = HESSIAN @ step
        projection = identity - step.outer(change) / (step @ change)
        inverse = projection @ inverse @ projection.T + step.outer(step) / (step @ change)
    return inverse


def test_each_problem_gets_the_bfgs_step_of_its_own_pairs():
    gradients = GRADIENT.expand(2, 5)
    memory = LBFGS.empty(gradients)
    for number, step in enumerate(STEPS):
        known = torch.tensor([True, number % 2 == 0])
        memory = memory.extended(step.expand(2, 5), (HESSIAN @ step).expand(2, 5), known)
    expected = torch.stack([dense_inverse(STEPS), dense_inverse(STEPS[::2])]) @ GRADIENT
    assert_close(memory.solve(gradients, lambda vector: vector / 2), expected)


def test_a_pair_with_negative_curvature_is_left_out():
    memory = LBFGS.empty(GRADIENT).extended(STEPS[0], -STEPS[0], torch.tensor(True))
    assert_close(memory.solve(GRADIENT, lambda vector: vector / 2), GRADIENT / 2)

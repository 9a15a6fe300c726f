"""Anderson mixing, on a linear map whose fixed point is known."""

import torch
from problems import F64
from torch.testing import assert_close

from pyrofed.gaussians.families import DiagonalGaussian, Natural
from pyrofed.solvers.anderson import Anderson

FIXED = DiagonalGaussian(torch.tensor([[2.0]], dtype=F64), torch.tensor([[5.0]], dtype=F64))
START = DiagonalGaussian(torch.tensor([[-1.0]], dtype=F64), torch.tensor([[1.0]], dtype=F64))


def slow_step(point):
    error = point - FIXED.natural
    return FIXED.natural + Natural(0.9 * error.shift + 0.2 * error.precision, 0.5 * error.precision)


def after(steps):
    anderson, point = Anderson(), START.natural
    for _ in range(steps):
        anderson = anderson.extended(point, slow_step(point))
        point = slow_step(point)
    return anderson


def test_three_steps_give_the_fixed_point_of_a_linear_map_in_two_dimensions():
    # Like GMRES, it is exact once the steps' differences span the space.
    mixed = after(3).extrapolate(START)
    assert_close(mixed.loc, FIXED.loc)
    assert_close(mixed.precision, FIXED.precision)


def test_one_step_is_not_enough_to_mix():
    assert after(1).extrapolate(START) is None

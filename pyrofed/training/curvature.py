"""The diagonal curvature of clients' mean losses, from minibatch gradients alone."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.gaussians.global_seeds import seeded
from pyrofed.training.epochs import Epochs, first_batches
from pyrofed.training.trainer import OFFSETS, Group, stacked

#: Names the random numbers for estimates of curvature. Another name would change seeded fits.
CURVATURE_STREAM = "probe"
#: Simulations use the global random state, and clients may train in threads.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class HessianEstimate:
    #: An unbiased estimate of the Hessian's diagonal, averaged over the draws.
    diagonal: Tensor
    #: The mean squared gradient, times the rows in a minibatch.
    squares: Tensor
    #: How many times ``squares`` overstates the curvature, and at least 1. It is large far from
    #: the optimum, where gradients grow with the residuals and curvature does not.
    overstatement: Tensor


def hessian_diagonal(
    group: Group, mean: Tensor, scale: Tensor, dual: Tensor, pairs: Tensor
) -> HessianEstimate:
    """Price's estimate, from ``pairs`` (a column) of opposite draws around ``mean``.

    Both draws of a pair use the same minibatch, so its noise cancels. ``dual`` is added to each
    gradient before that is squared.
    """
    plans = []
    offsets = []
    for holding, count in zip(group.holdings, pairs[:, 0].int().tolist(), strict=True):
        rng = group.generator(holding, CURVATURE_STREAM)
        plans.append(first_batches(holding, count, rng))
        offsets.append(rng.integers(OFFSETS, size=count))
    noise = group.trainer.pool.unfold(0, mean.shape[1], 1)
    diagonal, squared_diagonal, squares = (torch.zeros_like(mean) for _ in range(3))
    batches = zip(*group.tables(plans), stacked(offsets), strict=True)
    for number, (index, weights, offset) in enumerate(batches):
        step = noise[offset].sign_().mul_(scale)
        share = (number < pairs) / pairs
        up, down = (group.gradient(at, index, weights) for at in (mean + step, mean - step))
        curvature = (up - down).div_(2 * step)
        diagonal.addcmul_(curvature, share)
        squared_diagonal.addcmul_(curvature.square_(), share)
        squares.addcmul_(up.lerp_(down, 0.5).add_(dual).square_(), share)
    squares.mul_(group.batch_rows)
    variance = scale**2
    ratio = (squares * variance).sum(1, True) / (squared_diagonal.sqrt_() * variance).sum(1, True)
    return HessianEstimate(diagonal, squares, ratio.nan_to_num(nan=1, posinf=1).clamp(min=1))


def gauss_newton(group: Group, theta: Tensor) -> Tensor:
    """An unbiased estimate of the Gauss-Newton matrix's diagonal, from one epoch.

    Under outcomes drawn from the model, rows' gradients are independent with mean zero. So the
    square of their sum estimates the sum of their squares, at one gradient for a minibatch.
    """
    sums = torch.zeros_like(theta)
    sound = group.losses(theta).isfinite()[:, 0].tolist()
    for total, point, holding, is_sound in zip(sums, theta, group.holdings, sound, strict=True):
        if not is_sound:  # nothing can be drawn, and the round will be undone
            continue
        rng = group.generator(holding, "simulation")
        index, weights = group.tables([Epochs(1).plan(holding, rng)])
        with _ONE_AT_A_TIME, seeded(int(rng.integers(2**62)), theta.device):
            for rows, counted in zip(index[:, 0], weights[:, 0].sign(), strict=True):
                total += group.gradients.simulated_gradient(point, rows, counted).square()
    return sums / group.rows

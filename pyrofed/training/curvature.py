"""The diagonal curvature of clients' mean losses, from minibatch gradients alone."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.gaussians.global_seeds import seeded
from pyrofed.training.epochs import BatchPlan, Epochs, batches_in_epoch
from pyrofed.training.trainer import OFFSETS, Group, stacked

#: Simulations use the global random state, and clients may train in threads.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Probed:
    #: An unbiased estimate of the Hessian's diagonal, averaged over the draws.
    diagonal: Tensor
    #: The mean squared gradient, times the rows in a minibatch.
    squares: Tensor
    #: How many times those overstate the Hessian's rows, and at least 1. It is large
    #: far from the optimum, where gradients grow with the residuals and curvature does not.
    overstatement: Tensor


def probe(group: Group, mean: Tensor, scale: Tensor, offset: Tensor, pairs: Tensor) -> Probed:
    """Price's estimate, from ``pairs`` (a column) of opposite draws on the same minibatches.

    The minibatch's noise, which would swamp a lone draw's, cancels. ``offset`` joins each gradient.
    """
    plans, starts = [], []
    for holding, count in zip(group.holdings, pairs[:, 0].int().tolist(), strict=True):
        rng = group.generator(holding, "probe")
        plan = Epochs(math.ceil(count / batches_in_epoch(holding))).plan(holding, rng, False)
        plans.append(BatchPlan(plan.index[:count], plan.weights[:count]))
        starts.append(rng.integers(OFFSETS, size=count))
    windows = group.session.pool.unfold(0, mean.shape[1], 1)
    diagonal, bends, slopes = (torch.zeros_like(mean) for _ in range(3))
    for number, (*batch, start) in enumerate(
        zip(*group.tables(plans), stacked(starts), strict=True)
    ):
        step, share = windows[start].sign_().mul_(scale), (number < pairs) / pairs
        up, down = (group.gradient(at, *batch) for at in (mean + step, mean - step))
        bend = (up - down).div_(2 * step)
        diagonal.addcmul_(bend, share)
        bends.addcmul_(bend.square_(), share)
        slopes.addcmul_(up.lerp_(down, 0.5).add_(offset).square_(), share)
    squares, variance = slopes.mul_(group.batch_rows), scale**2
    ratio = (squares * variance).sum(1, True) / (bends.sqrt_() * variance).sum(1, True)
    return Probed(diagonal, squares, ratio.nan_to_num(nan=1, posinf=1).clamp(min=1))


def gauss_newton(group: Group, theta: Tensor) -> Tensor:
    """An unbiased estimate of the Gauss-Newton matrix's diagonal, from one epoch.

    Under outcomes drawn from the model, rows' gradients are independent with mean zero. So the
    square of their sum estimates the sum of their squares, at one gradient for a minibatch.
    """
    found = torch.zeros_like(theta)
    sound = group.losses(theta).isfinite()[:, 0].tolist()
    for total, point, holding, is_sound in zip(found, theta, group.holdings, sound, strict=True):
        if not is_sound:  # nothing can be drawn, and the round will be undone
            continue
        rng = group.generator(holding, "simulation")
        index, weights = group.tables([Epochs(1).plan(holding, rng, independent=False)])
        with _ONE_AT_A_TIME, seeded(int(rng.integers(2**62)), theta.device):
            for rows, counted in zip(index[:, 0], weights[:, 0].sign(), strict=True):
                total += group.gradients.simulated_gradient(point, rows, counted).square()
    return found / group.rows

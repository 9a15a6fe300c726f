"""Where a fit begins. q_g is then the prior, whose draws can overflow a likelihood.

So clients first evaluate under the *ball*, a very narrow Gaussian at the prior's centre. The
curvature that they find there says how wide a Gaussian their search can safely start from.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian, FullGaussian, Gaussian
from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.io.records import choose
from pyrofed.methods.protocol import Server
from pyrofed.solvers.bfgs import descend
from pyrofed.solvers.expectation import Expectation, carried, of_quadratic
from pyrofed.solvers.variational import Subproblem, noise_for
from pyrofed.support.limits import WIDE

#: The ball's standard deviation, at most. So near the centre, not even raw-scale data overflows.
BALL_RADIUS = 1e-7
#: The greatest standard deviation that a search starts from. Over it, a log scale is nearly linear.
START_SCALE = 0.3
#: How far off centre a search starts, in its standard deviations. A model that is symmetric about
#: its prior's centre has a saddle point there.
START_OFFSET = 0.3
PRIOR_STEPS = 30
DESCENT_STEPS = 20


def nearest_to_prior(server: Server, family: type[Gaussian], tolerance: float) -> Gaussian:
    """The first q_g. It is very wide where the prior is flat."""
    if family is FullGaussian and server.dim > WIDE:  # a start is not worth a search over matrices
        diagonal = nearest_to_prior(server, DiagonalGaussian, tolerance)
        return family.independent(diagonal.loc, diagonal.scale)
    centre = server.prior.centre[None]
    start = family.independent(centre, torch.full_like(centre, START_SCALE))
    proper, flat_precision = server.prior.proper()
    wide = family.independent(centre, flat_precision[None].rsqrt())
    problem = Subproblem(proper, 1.0, wide.natural, noise_for(start, server.seed))
    return problem.solve(start, tolerance, PRIOR_STEPS).gaussian


def ball_at_centre(server: Server, prior: Gaussian) -> Gaussian:
    return prior.independent(server.prior.centre[None], BALL_RADIUS * prior.scale.clamp(max=1))


def widened(ball: Gaussian, in_ball: Expectation, seed: int) -> Gaussian:
    """Where a search starts: as wide as a loss's curvature in the ball allows."""
    curvature = in_ball.curvature
    if isinstance(ball, FullGaussian):
        curvature = curvature.diagonal(dim1=-2, dim2=-1)
    widest = START_SCALE * ball.scale / BALL_RADIUS
    scale = (curvature.abs().nan_to_num(0.0) * ball.dim + widest**-2).rsqrt()
    offset = normals(ball.loc.shape, derive_seed(seed, "start"))
    return ball.independent(ball.loc + START_OFFSET * scale * offset, scale)


def quadratic_start(
    problem: Subproblem, ball: Gaussian, in_ball: Expectation, tolerance: float, seed: int
) -> tuple[Gaussian, Expectation]:
    """A start for a nearly quadratic loss, and about what its expectations are there.

    It has all the loss's curvature, unless that is clearly concave. Where the loss all but cancels
    the prior's curvature, Newton's step would have no bound.
    """
    weighted = in_ball * problem.weight
    loc = ball.loc.expand_as(in_ball.gradient)
    is_convex = type(ball)(loc, weighted.curvature + problem.base.precision / 2).valid
    laplace = type(ball)(loc, weighted.curvature + problem.base.precision)
    start = choose(is_convex, laplace, widened(ball, weighted, seed))
    known = carried(in_ball, ball, start)
    if problem.shortcut and is_convex.any():
        start = _descended(problem, start, torch.where(is_convex, tolerance, math.inf))
        known = choose(is_convex, problem.of_loss(start, is_convex), known)
    return start, known


def _descended(problem: Subproblem, start: Gaussian, tolerance: Tensor) -> Gaussian:
    """``start``, moved to about ``tolerance`` of its own sds from the mode, by gradients alone.

    A step with the whole curvature costs several of those, and is wasted so far from the mode.
    """

    def objective(whitened: Tensor) -> tuple[Tensor, Tensor]:
        loc = start.loc + start.colour(whitened)
        values, slopes = problem.loss.gradients(loc[:, None])
        of_base = of_quadratic(problem.base, start.moved_to(loc), point=True)
        slope = problem.weight * slopes[:, 0] + of_base.gradient
        return problem.weight * values[:, 0] + of_base.value, start.whiten_gradient(slope)

    origin = torch.zeros_like(start.loc)
    found = descend(objective, origin, origin + 1, DESCENT_STEPS, math.inf, tolerance**2)
    return start.moved_to(start.loc + start.colour(found.point))

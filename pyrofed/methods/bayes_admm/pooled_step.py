"""The server step as ρ → ∞: the Gaussian for the exact prior times the clients' quadratic.

A natural-gradient step takes the prior for a quadratic too. That is poor in a hierarchy, and the
server can do better without an exchange.
"""

from __future__ import annotations

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.gaussians.noise import Noise
from pyrofed.solvers.expectation import Expectation, Loss
from pyrofed.solvers.variational import UNSOLVED, Subproblem

#: In standard deviations: a step that is not worth taking again.
SHORT = 0.25
#: The clients' quadratic is no better than this share of the step that it leads to.
SHARE = 0.02
#: A quadratic that takes the server more steps than this has led it too far to be trusted.
MAX_STEPS = 8
#: The draws at which the prior is compared with its quadratic.
TRIAL_DRAWS = 8


def pooled_step(
    prior: Loss,
    q: Gaussian,
    of_clients: Expectation,
    of_prior: Expectation,
    newtons: Gaussian,
    noise: Noise,
    length: float,
) -> Gaussian | None:
    """None if the prior does not make up for negative curvature in the clients' quadratic.

    Args:
        prior: Minus the log prior.
        q: The Gaussian under which both expectations were taken.
        of_clients: Of the sum of the clients' losses.
        of_prior: Of ``prior``.
        newtons: Where a natural-gradient step leads. It is returned if it is good enough.
        noise: The fit's draws.
        length: Of that step, in standard deviations.
    """
    assert isinstance(newtons, FullGaussian)
    tolerance = max(SHORT, SHARE * length)
    draws = newtons.draws(noise[:TRIAL_DRAWS])
    predicted = of_prior.gradient + (draws - q.loc)[0] @ of_prior.curvature[0]
    errors = prior.gradients(draws)[1][0] - predicted
    if newtons.whiten_gradients(errors).norm(dim=-1).max() < SHORT:
        return newtons
    problem = Subproblem(prior, 1.0, of_clients.natural(q), noise)
    search = problem.solve(newtons, tolerance, MAX_STEPS).search
    return search.candidate if search.remaining < max(tolerance, UNSOLVED) else None

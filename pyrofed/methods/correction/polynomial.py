"""A polynomial in place of a log joint density that is costly to evaluate.

Near a Gaussian, the log density is smooth, and a few draws determine it. The polynomial is used
only if it predicts each of those from the others, and only where the Gaussian has its mass.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from scipy.special import chdtri
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.methods.correction.diagnostics import TRUST, Corrected, Weighted
from pyrofed.methods.correction.proposals import Mixture

DRAWS_PER_TERM = 3
FEWEST_DRAWS = 160
#: The polynomial is trusted in a ball that holds all but this share of the Gaussian.
LEFT_OUT = 1e-6
#: The most weight that the exact draws may have outside that ball.
MOST_OUTSIDE = 1e-3
#: In nats: how far a predicted weight may lie above every exact one.
MOST_EXCESS = 0.5


def draws_needed(dim: int) -> int:
    return max(FEWEST_DRAWS, DRAWS_PER_TERM * (math.comb(dim + 3, 3) + 2 * dim))


def corrected(
    exact: Weighted, proposal: Mixture, seed: int, errors: list[float]
) -> Corrected | None:
    """The posterior from the proposal's draws, weighted by the polynomial. None if it misfits."""
    guide = exact.guide
    weights = exact.ratios.softmax(0)
    inside = _inside(guide, exact.theta)
    if not exact.log_joint[inside].isfinite().all() or not weights[~inside].sum() <= MOST_OUTSIDE:
        return None
    theta = exact.theta[inside]
    log_joint = exact.log_joint[inside]
    level = log_joint.max()
    coefficients, misfit = _regress(_terms(guide, theta), log_joint - level, weights[inside])
    if not misfit <= TRUST.negligible_misfit:
        return None
    fresh = proposal.draws(seed)
    predicted = level + _terms(guide, fresh) @ coefficients
    predicted = predicted.masked_fill(~_inside(guide, fresh), -math.inf)
    ratios = predicted - proposal.log_prob(fresh)
    if ratios.max() > (log_joint - proposal.log_prob(theta)).max() + MOST_EXCESS:
        return None
    result = Weighted(guide, fresh, predicted, ratios).corrected(*errors)
    error = math.hypot(result.log_evidence_se, misfit / math.sqrt(len(theta) / 2))
    return None if result.doubt else replace(result, log_evidence_se=error)


def _squared_radii(guide: FullGaussian, theta: Tensor) -> Tensor:
    return ((theta - guide.loc) @ guide.cholesky).square().sum(-1)


def _inside(guide: FullGaussian, theta: Tensor) -> Tensor:
    return _squared_radii(guide, theta) <= chdtri(guide.dim, LEFT_OUT)


def _terms(guide: FullGaussian, theta: Tensor) -> Tensor:
    """Every product of up to three coordinates, and the quartic terms that a scale brings."""
    padded = torch.nn.functional.pad((theta - guide.loc) @ guide.cholesky, (0, 1), value=1.0)
    triples = torch.combinations(torch.arange(guide.dim + 1), 3, with_replacement=True)
    squares = ((theta - guide.loc) / guide.scale).square()
    quartic = [squares.square(), squares * _squared_radii(guide, theta)[:, None]]
    return torch.cat([math.prod(padded[:, column] for column in triples.T), *quartic], 1)  # type: ignore[list-item]


def _regress(terms: Tensor, values: Tensor, weights: Tensor) -> tuple[Tensor, float]:
    """Least squares, and the weighted root mean square of its leave-one-out errors."""
    root = weights.pow(0.25)  # flattened, so that draws in the tails count too
    solve = torch.linalg.pinv(root[:, None] * terms, rtol=1e-10) * root
    coefficients = solve @ values
    leverage = (terms * solve.T).sum(1)
    errors = (values - terms @ coefficients) / (1 - leverage)
    return coefficients, float((weights @ errors.square() / weights.sum()).sqrt())

"""How much memory a method needs for each client, known before any of it is allocated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pyrofed.solvers.variational import LEAST_DRAWS, draw_count
from pyrofed.support.limits import ANY_METHOD, Limit

#: Vectors of shared values in a minibatch client's state: the accepted one and the candidate.
STATE_VECTORS = 10
#: Copies of the draws, and of the precision, that are alive while a client solves its subproblem.
DRAW_COPIES = 5
PRECISION_COPIES = 25
#: The fewest numbers that a client works with: its losses at the correction's draws.
LOSS_NUMBERS = 2**13


def of_minibatches(dim: int) -> tuple[int, int]:
    """No working memory is counted, because the trainer limits its own."""
    return 8 * STATE_VECTORS * dim, 0


def of_draws(dim: int, is_full: bool) -> tuple[int, int]:
    """For a method that evaluates all rows at draws from a Gaussian."""
    draws = draw_count(dim, is_full)
    precision = dim * dim if is_full else dim
    # Without a matrix, L-BFGS keeps about as many vectors as there are draws.
    numbers = DRAW_COPIES * (1 if is_full else 2) * draws * dim + PRECISION_COPIES * precision
    return 16 * (dim + precision), 8 * max(numbers, LOSS_NUMBERS)


def of_evaluations(dim: int) -> tuple[int, int]:
    """For clients that keep no state, and add up their gradients a few draws at a time."""
    return 0, 8 * DRAW_COPIES * LEAST_DRAWS * dim


@dataclass(frozen=True)
class MemoryEstimate:
    limit: Limit = ANY_METHOD
    #: The shared dimension → roughly the bytes of a client's state, and those that its step uses.
    client_bytes: Callable[[int], tuple[int, int]] = of_minibatches
    #: How many times over a client holds its rows.
    data_copies: int = 1

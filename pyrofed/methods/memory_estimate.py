"""What a method asks of memory, known before any of it is allocated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pyrofed.solvers.variational import draw_count
from pyrofed.support.limits import ANY_METHOD, Limit

#: Vectors of shared values in a minibatch client's state: the accepted one and the candidate.
STATE_VECTORS = 10
#: Copies of the draws, and of the precision, that are alive while a client solves its subproblem.
DRAW_COPIES = 5
PRECISION_COPIES = 25
#: The least room for a client's workings. It holds its losses at the correction's draws.
LOSS_NUMBERS = 2**13


def of_minibatches(dim: int) -> tuple[int, int]:
    """The trainer bounds its own workings."""
    return 8 * STATE_VECTORS * dim, 0


def of_draws(dim: int, is_full: bool) -> tuple[int, int]:
    draws, precision = draw_count(dim, is_full), dim * dim if is_full else dim
    # Without a matrix, L-BFGS keeps about as many vectors as there are draws.
    numbers = DRAW_COPIES * (1 if is_full else 2) * draws * dim + PRECISION_COPIES * precision
    return 16 * (dim + precision), 8 * max(numbers, LOSS_NUMBERS)


@dataclass(frozen=True)
class MemoryEstimate:
    limit: Limit = ANY_METHOD
    #: The shared dimension → roughly the bytes of a client's state, and of its step's workings.
    client_bytes: Callable[[int], tuple[int, int]] = of_minibatches

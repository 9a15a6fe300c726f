"""How much memory a method needs, known before any of it is allocated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pyrofed.solvers.expectation import CALL_NUMBERS, DIAGONAL_CALL_NUMBERS
from pyrofed.solvers.lbfgs import most_pairs
from pyrofed.solvers.variational import LEAST_DRAWS, draw_count
from pyrofed.support.limits import ANY_METHOD, WIDE, Limit

#: Vectors of shared values in a minibatch client's state: the accepted one and the candidate.
STATE_VECTORS = 10
#: Copies of the draws, and of the precision, that are alive while a client solves its subproblem.
DRAW_COPIES = 5
PRECISION_COPIES = 25
#: The same of the precision, or of a point, at the server: its earlier steps and the next one.
SERVER_COPIES = 20
#: The fewest numbers that a client works with: its losses at the correction's draws.
LOSS_NUMBERS = 2**13
#: The draws that a correction usually ends with, and the most numbers in them.
WEIGHTED_DRAWS, WEIGHTED_NUMBERS = 2**13, 2**23


def of_minibatches(dim: int) -> tuple[int, int]:
    """No working memory is counted, because the trainer limits its own."""
    return 8 * STATE_VECTORS * dim, 0


def of_draws(dim: int, is_full: bool) -> tuple[int, int]:
    """For a method that evaluates all rows at draws from a Gaussian."""
    precision = dim * dim if is_full else dim
    in_call = max(2 * dim, CALL_NUMBERS if is_full else DIAGONAL_CALL_NUMBERS)
    numbers = DRAW_COPIES * min(draw_count(dim, is_full) * dim, in_call)
    numbers += PRECISION_COPIES * precision + _secants(dim, is_full)
    return 16 * (dim + precision), 8 * max(numbers, LOSS_NUMBERS)


def of_evaluations(dim: int) -> tuple[int, int]:
    """For clients that keep no state, and add up their gradients a few draws at a time."""
    return 0, 8 * DRAW_COPIES * LEAST_DRAWS * dim


def of_server(dim: int) -> int:
    """For a method that keeps only vectors."""
    return 8 * SERVER_COPIES * dim


def of_search(dim: int, is_full: bool) -> int:
    """For a server that searches over Gaussians, and holds the fixed draws in float16 if wide."""
    if is_full:
        return 8 * SERVER_COPIES * dim * dim
    draws = draw_count(dim, is_full) * dim * (1 if dim > WIDE else 8)
    return of_server(dim) + 8 * _secants(dim, is_full) + draws


def of_correction(dim: int) -> int:
    """For a server that weighs draws."""
    return 8 * DRAW_COPIES * min(WEIGHTED_DRAWS * dim, WEIGHTED_NUMBERS)


def _secants(dim: int, is_full: bool) -> int:
    """The two vectors of each of L-BFGS's pairs, before and after it adds one."""
    return 0 if is_full else 4 * most_pairs(dim) * dim


@dataclass(frozen=True)
class MemoryEstimate:
    limit: Limit = ANY_METHOD
    #: The shared dimension → roughly the bytes of a client's state, and those that its step uses.
    client_bytes: Callable[[int], tuple[int, int]] = of_minibatches
    #: How many times over a client holds its rows.
    data_copies: float = 1
    #: The shared dimension → roughly the bytes that the server uses.
    server_bytes: Callable[[int], int] = of_server
    #: Whether a client that takes no minibatches goes over its rows several times in each step.
    rereads_rows: bool = False

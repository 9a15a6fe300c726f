"""When a line search spends a round on a measurement, and on which working set of entries."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.fedcef.messages import Task
from pyrofed.methods.fedcef.state import SharedState
from pyrofed.methods.fedcef.step_control import Observation

#: A measurement of this many bytes a client costs less than the rounds spent waiting for it.
FREE_BYTES = 1024
#: What any transport adds to a message.
ROUND_BYTES = 128
#: The fall in the objective, in nats a row, after which the diagonal is measured again.
OUTDATING_FALL = 1.0
#: The most entries in a block, and the most numbers in all the clients' blocks.
MOST_ENTRIES = 2048
MOST_NUMBERS = 2**25
#: If there is room, a block includes zeros that a gradient larger by this share would move.
MARGIN = 0.25
#: A block adds up to this many zeros or, if that is more, this share of its nonzero entries.
LEAST_GROWTH = 20
GROWTH = 0.6


@record("MeasurementSchedule")
class MeasurementSchedule:
    #: The objective per row when the diagonal was last measured.
    objective: float = 0.0
    #: The rounds since the last block and the last coarse gradient.
    since_block: int = 0
    since_coarse: int = 0
    #: The length of a compressed message.
    message_bytes: float = 0.0

    def after(self, seen: Observation, clients: int) -> MeasurementSchedule:
        task = seen.request.task
        length = seen.totals.message_bytes / clients
        return MeasurementSchedule(
            objective=seen.objective if task == Task.DIAGONAL else self.objective,
            since_block=0 if task == Task.BLOCK else self.since_block + (task == Task.GRADIENT),
            since_coarse=0 if task == Task.COARSE_GRADIENT else self.since_coarse + 1,
            message_bytes=length if task == Task.GRADIENT else self.message_bytes,
        )

    def task(
        self, shared: SharedState, objective: float, block: Tensor | None, waits: bool
    ) -> Task:
        """For a fit that wants this ``block``. It ``waits`` if c is too far behind to move z."""
        dim = shared.point.shape[1]
        is_partial = 2 * len(shared.preconditioner.index) < dim
        size = 0 if block is None else len(block)
        # A large error outside the present block misleads the choice of a new one's entries.
        is_misled = waits and is_partial and size < dim
        if size and not is_misled and self._is_due(_block_bytes(size), self.since_block):
            return Task.BLOCK
        if not (waits and self._is_due(dim, self.since_coarse)):
            return Task.GRADIENT
        is_outdated = is_partial and self.objective - objective > OUTDATING_FALL
        return Task.DIAGONAL if is_outdated else Task.COARSE_GRADIENT

    def _is_due(self, cost: int, waited: int) -> bool:
        """An easy fit ends before a large block is due, and a hard one gets it before long."""
        return cost <= FREE_BYTES or waited >= math.sqrt(cost / (self.message_bytes + ROUND_BYTES))


def _block_bytes(size: int) -> int:
    return size * (size + 9)


def is_small(dim: int) -> bool:
    """Whether a block of all entries is free."""
    return _block_bytes(dim) <= FREE_BYTES


def working_set(shared: SharedState) -> Tensor | None:
    """The entries where the penalty is smooth (nonzero, for L1), and the next to become so.

    It is all entries if that costs little more, and None if it would be empty or too large.
    """
    dim = shared.point.shape[1]
    index = torch.arange(dim)
    if not is_small(dim) and len(active := _active(shared)) < 0.8 * dim:
        index = active
    most = min(MOST_ENTRIES, math.isqrt(MOST_NUMBERS // shared.totals.clients))
    return index if 0 < len(index) <= most else None


def _active(shared: SharedState) -> Tensor:
    regulariser = shared.regulariser
    control = shared.control
    is_free = ~regulariser.on_kink(shared.point)
    moves = shared.proximal_step(torch.cat([control, (1 + MARGIN) * control])) - shared.point
    gains = regulariser.levelled(moves.square() * shared.preconditioner.diagonal)
    actual, near = gains.masked_fill(is_free, 0).split(1)
    # An entry that would move now ranks above any that nearly would.
    pressure = torch.where(actual > 0, actual + near.max(), near)
    room = min(max(LEAST_GROWTH, int(GROWTH * is_free.sum())), pressure.shape[1])
    chosen = is_free | ((pressure >= pressure.topk(room).values.min()) & (pressure > 0))
    return regulariser.levelled(chosen.double())[0].nonzero()[:, 0]

"""The request of a round, and the reply: four figures and one payload, or b"" after an overflow."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.fedcef import wire
from pyrofed.methods.fedcef.compressors import Compressor, Quantise, receive
from pyrofed.methods.fedcef.penalties import FAR
from pyrofed.methods.fedcef.regularisers import Laplace
from pyrofed.methods.fedcef.state import Totals
from pyrofed.methods.protocol import Party, Request, Server

#: `RoundTotals` as (1, 8), and then what the payload stands for.
Reply = tuple[Tensor, ...]

_FIGURES = struct.Struct("<dfff")
#: The whole reply of a client whose density cannot be computed where the priors put the start.
UNSOUND_START = b"\0"


class Task(IntEnum):
    """What a round asks of the clients, once they have moved to the new z."""

    #: The paper's round: local steps, and a compressed Δ_k.
    GRADIENT = 0
    GRADIENT_AND_SHARPNESS = 1
    #: The largest curvature under the preconditioner, from which the local step is chosen.
    SHARPNESS = 2
    #: The diagonal of the curvature.
    DIAGONAL = 3
    #: The paper's round, but with every entry of Δ_k in one byte, so that c catches up at once.
    COARSE_GRADIENT = 4
    #: The gradient and the whole curvature on a working set.
    BLOCK = 5


@record("StartingPoint")
class StartingPoint:
    """What a fit's first request adds, and that of each restart."""

    totals: Totals
    laplace: Laplace
    point: bytes
    #: Whether the priors alone chose the point, so that the data may be impossible there.
    is_from_priors: bool = False


@record("RoundRequest")
class RoundRequest(Request):
    task: Task
    seed: int
    #: The server step b. At zero, z stays where it is.
    step: float = 0
    #: The local step a, and the sharpness that it was chosen for.
    lr: float = 1
    sharpness: float = 1
    #: Whether only the entries of the block move.
    block_only: bool = False
    #: The positions that `Task.BLOCK` measures.
    working_set: bytes | None = None
    dim: int = 0
    bits: int = 64
    #: Δ outside the block, and the new z inside it.
    vector: bytes | None = None
    #: A new part of the preconditioner.
    diagonal: bytes | None = None
    block: bytes | None = None
    start: StartingPoint | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.bits == 32 else torch.float64

    @property
    def positions(self) -> Tensor:
        return wire.split_positions(self.working_set or b"", self.dim)[0]

    def read(self, vector: bytes) -> Tensor:
        return wire.unpack_vector(vector, self.dim, self.dtype).to(torch.get_default_device())[None]

    def compressor(self, usual: Compressor) -> Compressor:
        return Quantise(8) if self.task == Task.COARSE_GRADIENT else usual

    def answer(self, party: Party, state: Any) -> tuple[Any, list[bytes]]:
        return party.method.client_step(party.likelihood, state, self)

    def evaluations(self, server: Server) -> int:
        return server.method.evaluations(server, self)

    def reply_form(self, server: Server) -> Reply:
        return self._zeros()

    def _zeros(self) -> Reply:
        shapes: list[tuple[int, ...]] = [] if self.task == Task.SHARPNESS else [(self.dim,)]
        if self.task == Task.BLOCK:
            size = len(self.positions)
            shapes = [(size,), (size, size)]
        dtype = torch.float64 if self.task == Task.DIAGONAL else self.dtype
        payload = [torch.zeros(1, *shape, dtype=dtype, device="cpu") for shape in shapes]
        return torch.zeros(1, 8, dtype=torch.float64, device="cpu"), *payload

    def expand(self, method: Any, message: Any) -> Reply:
        """The reply that a client's message stands for."""
        wire.check(isinstance(message, bytes), "it is not a string of bytes")
        if message in (b"", UNSOUND_START):
            reply = self._zeros()
            reply[0][0, 0] = 1
            reply[0][0, -1] = message == UNSOUND_START
            return reply
        head, payload = wire.split(message, _FIGURES.size)
        loss, unsent, curvature, unpredicted = _FIGURES.unpack(head)
        is_sound = (
            math.isfinite(loss + unsent + curvature + unpredicted) and min(unsent, unpredicted) >= 0
        )
        wire.check(is_sound, "a figure is out of range")
        figures = [0, len(message), loss, unsent, unsent**2, curvature, unpredicted, 0]
        parts = (part[None] for part in self._read_payload(payload, method.uplink_compressor))
        return torch.tensor([figures], dtype=torch.float64, device="cpu"), *parts

    def _read_payload(self, payload: bytes, compressor: Compressor) -> list[Tensor]:
        if self.task == Task.SHARPNESS:
            wire.check(not payload, "it is too long")
            return []
        if self.task == Task.DIAGONAL:
            return [wire.unpack_magnitudes(payload, self.dim)]
        if self.task == Task.BLOCK:
            size = len(self.positions)
            head, rest = wire.split(payload, 8 * size)
            return [wire.unpack_floats(head, size, torch.float64), wire.unpack_triangle(rest, size)]
        return [receive(self.compressor(compressor), payload, self.dim, self.dtype)]


@record("RoundTotals")
class RoundTotals:
    """The sums of the clients' figures, which are weighted so that the sums are per row."""

    overflows: float
    message_bytes: float
    loss: float
    #: The length of what a client has not yet sent, and its square.
    unsent: float
    squared_unsent: float
    #: The squared sharpness or, under a line search, how the slope along the last move changed.
    curvature: float
    #: The square of the change in gradient on the block that its curvature did not predict.
    unpredicted: float
    #: The overflows that were the fault of the start, and not of a step.
    unsound_starts: float = 0

    @staticmethod
    def of(total: Reply) -> RoundTotals:
        return RoundTotals(*total[0][0].tolist())


def frame(figures: Tensor, payloads: Sequence[bytes | None]) -> list[bytes]:
    """From a row of four figures for each client, and its payload or None."""
    messages = []
    for (loss, *rest), payload in zip(figures.tolist(), payloads, strict=True):
        if payload is None or not math.isfinite(loss + sum(rest)):
            messages.append(b"")
        else:
            messages.append(_FIGURES.pack(loss, *(min(max(x, -FAR), FAR) for x in rest)) + payload)
    return messages

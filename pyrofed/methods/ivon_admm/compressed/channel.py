"""The changes in a vector, as one side sends them and the other reads them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.methods.fedcef import wire
from pyrofed.methods.fedcef.compressors import Compressor, receive
from pyrofed.methods.fedcef.error_feedback import catch_up
from pyrofed.methods.fedcef.preconditioner import Preconditioner
from pyrofed.methods.ivon_admm.compressed.factors import Factoring

#: The share of what was not sent that a sender carries into the next round. Training finds the
#: rest again if it still matters. With all of it, rounds as long as these overshoot.
CARRIED = 0.5
#: A change is cut off at this many of its units, or one outlier would set the levels for all.
MOST_UNITS = 4.0
#: The least unit in which a change is sent, so that its square is not lost in float32.
LEAST_UNIT = 1e-18


@dataclass(frozen=True)
class Channel:
    """Vectors are (1, dim). Both sides know a ``variance``, by which an entry's change is judged.

    A compressor that selects entries sees the changes in units of its root. One that rounds all
    entries alike needs them to be of one size, so their factored magnitudes are sent first.
    """

    compressor: Compressor
    factoring: Factoring

    def send(
        self, known: Tensor, wanted: Tensor, variance: Tensor, seed: int
    ) -> tuple[bytes | None, Tensor]:
        """The message, or None after an overflow, and what the receiver then knows."""
        units = b"" if self.compressor.selects else self.factoring.pack((wanted - known).abs())
        if units is None:
            return None, known
        metric = self._metric(units, variance)
        if units:
            most = MOST_UNITS * metric.diagonal.sqrt()
            wanted = wanted.clamp(known - most, known + most)
        (message,), known = catch_up(self.compressor, known, wanted, metric, [seed])
        return message and units + message, known

    def read(self, message: bytes, variance: Tensor, known: Tensor | None = None) -> Tensor:
        """What the receiver knows now. Without ``known``, that is the change alone."""
        units, rest = wire.split(message, 0 if self.compressor.selects else self.factoring.length)
        change = receive(self.compressor, rest, self.factoring.dim, variance.dtype)
        known = torch.zeros_like(variance) if known is None else known
        return self._metric(units, variance).add_whitened(known, change[None].to(variance))

    def _metric(self, units: bytes, variance: Tensor) -> Preconditioner:
        if units:
            variance = self.factoring.unpack(units, variance).clamp(min=LEAST_UNIT).square()
        return Preconditioner.of(variance)

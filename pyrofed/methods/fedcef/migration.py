"""Carrying on with a checkpoint or a study of release 0.1.0, which stored other states.

They are dropped as they are read. The fit starts again from the estimate stored beside them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyrofed.io.records import record, retire
from pyrofed.methods.fedcef.compressors import Compressor

_READY = b"ready"


@record
class Handover:
    """Stands in for a request that 0.1.0 left pending. Clients only acknowledge it."""

    def evaluations(self, dim: int) -> int:
        return 0

    def answer(self, likelihood: Any) -> list[bytes]:
        return [_READY] * len(likelihood)

    def reply_form(self) -> tuple[Tensor]:
        return (torch.zeros(1, 0, device="cpu"),)

    def expand(self, message: Any, compressor: Compressor) -> Any:
        # A site may inspect what it sent before. The coordinator refuses this text as a reply.
        return self.reply_form() if message == _READY else "unknown, since release 0.1.0 wrote it"


retire("Move", "Steps", stand_in=Handover())
retire("Descent", "Walk", "Position", "Tracker", "Common", "Own", stand_in=None)

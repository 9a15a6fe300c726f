"""Error feedback: a sender compresses what the receiver still lacks, so that nothing is lost."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pyrofed.methods.fedcef.compressors import Compressor, transmit
from pyrofed.methods.fedcef.preconditioner import Preconditioner


def catch_up(
    compressor: Compressor,
    known: Tensor,
    wanted: Tensor,
    metric: Preconditioner,
    seeds: Sequence[int],
    matters: Tensor | None = None,
) -> tuple[list[bytes | None], Tensor]:
    """For each row, the message C(M^-½ (wanted − known)), and what the receiver then knows.

    Entries for which ``matters`` is false are left out.
    """
    unsent = metric.whiten(wanted - known)
    messages, change = transmit(compressor, unsent if matters is None else unsent * matters, seeds)
    return messages, metric.add_whitened(known, change)

"""Carrying on with a checkpoint or a study of release 0.1.0, which stored other states.

They are dropped as they are read. The fit starts again from the estimate stored beside them.
"""

from __future__ import annotations

from typing import Any

from pyrofed.io.records import record, retire
from pyrofed.methods.protocol import Party, Request, Server

_READY = b"ready"


@record("Handover")
class Handover(Request):
    """Stands in for a request that 0.1.0 left pending. Clients only acknowledge it."""

    def answer(self, party: Party, state: Any) -> tuple[Any, list[bytes]]:
        return state, [_READY] * len(party)

    def expand(self, method: Any, message: Any) -> Any:
        # A study's site may inspect its old replies. The coordinator refuses this text as one.
        return () if message == _READY else "unknown, since release 0.1.0 wrote it"

    def reply_form(self, server: Server) -> tuple[()]:
        return ()

    def evaluations(self, server: Server) -> int:
        return 0


retire("Move", "Steps", stand_in=Handover())
retire("Descent", "Walk", "Position", "Tracker", "Common", "Own", stand_in=None)

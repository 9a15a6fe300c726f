"""The one round loop."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pyrofed.density.survey import Report
from pyrofed.federation.clients import Clients, Invitation, Request
from pyrofed.methods.base import Progress, Server, Stage
from pyrofed.records import encode

SET_UP, ROUND, CORRECTION = "set-up", "round", "correction"


@dataclass
class Federation:
    """Some clients, and the record of every exchange with them."""

    clients: Clients
    history: list[dict[str, Any]] = field(default_factory=list)
    _clock: float = field(default_factory=time.perf_counter)

    def set_up(self, invitation: Invitation) -> dict[str, Report]:
        reports = self.clients.set_up(invitation)
        self._log(SET_UP, invitation, sum(len(encode(report)) for report in reports.values()), {})
        return reports

    def count(self, name: str) -> int:
        return sum(row["stage"] == name for row in self.history)

    def run(
        self, name: str, stage: Stage, server: Server, progress: Progress
    ) -> Iterator[Progress]:
        """Exchange messages until the stage has no more to ask, yielding after each."""
        while progress.request is not None:
            number = len(self.history)
            builds_on = number - 1 if self.history[-1]["stage"] == name else None
            request = Request(
                number, builds_on, server.prior.specification.factors, progress.request
            )
            total = self.clients.exchange(stage, request)
            progress = stage.server_step(server, progress, total)
            # Each client's reply has the shapes of the sum.
            self._log(name, request, len(self.clients) * len(encode(total)), progress.figures)
            yield progress
            self._clock = time.perf_counter()

    def _log(self, stage: str, request: Any, bytes_up: int, figures: dict[str, float]) -> None:
        started, self._clock = self._clock, time.perf_counter()
        bytes_down = len(self.clients) * len(encode(request))
        row = {"stage": stage, "bytes_up": bytes_up, "bytes_down": bytes_down}
        self.history.append({**row, "seconds": self._clock - started, **figures})

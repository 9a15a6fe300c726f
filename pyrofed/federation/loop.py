"""The one round loop."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pyrofed.federation.clients import Clients, Request, SetUp
from pyrofed.io.records import encode
from pyrofed.methods.protocol import Progress, Server, Stage
from pyrofed.model.validation.client_setup import Report, kinds_of

SET_UP, ROUND, CHECK, CORRECTION = "set-up", "round", "check", "correction"


@dataclass
class Federation:
    """Some clients, and the record of every exchange with them."""

    clients: Clients
    history: list[dict[str, Any]] = field(default_factory=list)
    _clock: float = field(default_factory=time.perf_counter)

    def set_up(self, request: SetUp) -> dict[str, Report]:
        reports = self.clients.set_up(request)
        kinds, of_report = kinds_of(reports.values())
        # Reports of one kind differ only in the digits of their rows.
        lengths = [len(encode(kind)) - 1 for kind in kinds]
        digits = sum(len(str(report.rows)) for report in reports.values())
        bytes_up = digits + sum(lengths[kind] for kind in of_report)
        self._log(SET_UP, bytes_up, len(self.clients) * len(encode(request)), {})
        return reports

    def count(self, name: str) -> int:
        return sum(row["stage"] == name for row in self.history)

    def run(
        self, name: str, stage: Stage, server: Server, progress: Progress
    ) -> Iterator[Progress]:
        """Exchange messages until the stage has no more to ask, yielding after each."""
        while progress.request is not None:
            number = len(self.history)
            base, factors = number - 1 - progress.undo, server.prior.specification.factors
            # A check passes the rounds' states on, so that a fit can resume after it.
            stages = {name, self.history[base]["stage"]}
            builds_on = base if len(stages) == 1 or stages == {ROUND, CHECK} else None
            request = Request(number, builds_on, factors, progress.request)
            chosen = progress.participants
            received = self.clients.exchange(stage, server, request, chosen)
            progress = stage.server_step(server, progress, received.total)
            bytes_down = len(self.clients if chosen is None else chosen) * len(encode(request))
            self._log(name, received.length, bytes_down, progress.figures)
            yield progress
            self._clock = time.perf_counter()

    def _log(self, stage: str, bytes_up: int, bytes_down: int, figures: dict[str, float]) -> None:
        started, self._clock = self._clock, time.perf_counter()
        row = {"stage": stage, "bytes_up": bytes_up, "bytes_down": bytes_down}
        self.history.append({**row, "seconds": self._clock - started, **figures})

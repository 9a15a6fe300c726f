"""The one loop that drives every stage of a fit, and every question."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from pyrofed.federation.clients import Clients, Envelope, SetUp
from pyrofed.io.records import encode
from pyrofed.methods.protocol import Progress
from pyrofed.methods.stages import SET_UP, Figures, Stage
from pyrofed.model.validation.report import Report, kinds_of


@dataclass
class Loop:
    clients: Clients
    #: What models and the server's steps run in.
    scope: Callable[[], AbstractContextManager[None]]
    #: A fit's `Server`, once the set-up is done. A question needs none.
    server: Any = None
    #: The terms that the server counts in its prior.
    factors: tuple[str, ...] = ()
    #: The server's side, which the stages read and replace.
    state: Any = None
    history: list[dict[str, Any]] = field(default_factory=list)
    #: Called inside the scope, whenever the state has changed.
    save: Callable[[], None] = lambda: None
    _clock: float = field(default_factory=time.perf_counter)

    def set_up(self, request: SetUp) -> dict[str, Report]:
        reports = self.clients.set_up(request)
        kinds, of_report = kinds_of(reports.values())
        # Reports of one kind differ only in their count of rows, so only one is encoded.
        lengths = [len(encode(kind)) - 1 for kind in kinds]
        digits = sum(len(str(report.rows)) for report in reports.values())
        bytes_up = digits + sum(lengths[kind] for kind in of_report)
        self._log(SET_UP, bytes_up, len(self.clients) * len(encode(request)), {})
        return reports

    def run(
        self, stages: Iterable[Stage], after_exchange: Callable[[Stage], None] = lambda _: None
    ) -> None:
        """``after_exchange`` runs outside the scope, under the user's own defaults."""
        for stage in stages:
            with self.scope():
                self._reach(stage.begin(self.server, self.state))
            while self.exchange(stage):
                after_exchange(stage)
                self._clock = time.perf_counter()

    def exchange(self, stage: Stage) -> bool:
        """Make the stage's next exchange. False if it has no more to ask."""
        with self.scope():
            sent = stage.pending(self.server, self.state, self.history)
            if sent is None:
                return False
            envelope = self._envelope(stage, sent)
            chosen = sent.participants
            total = self.clients.exchange(envelope, chosen)
            state, figures = stage.receive(self.server, self.state, sent, total.value, self.history)
            bytes_down = len(self.clients if chosen is None else chosen) * len(encode(envelope))
            self._log(stage.name, total.length, bytes_down, figures)
            self._reach(state)
        return True

    def _envelope(self, stage: Stage, sent: Progress) -> Envelope:
        if sent.request.question is not None:  # it has no place among the fit's exchanges
            return Envelope(0, None, self.factors, sent.request)
        number = len(self.history)
        base = max(0, number - 1 - sent.undo)
        builds_on = base if self.history[base]["stage"] in stage.builds_on else None
        return Envelope(number, builds_on, self.factors, sent.request)

    def _reach(self, state: Any) -> None:
        if state is not self.state:
            self.state = state
            self.save()

    def _log(self, stage: str, bytes_up: int, bytes_down: int, figures: Figures) -> None:
        seconds = time.perf_counter() - self._clock
        self._clock += seconds
        row = {"stage": stage, "bytes_up": bytes_up, "bytes_down": bytes_down, "seconds": seconds}
        self.history.append(row | {name: figures[name] for name in figures if name not in row})

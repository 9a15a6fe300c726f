"""Telling a rank that is slow from one whose machine has vanished.

A process that dies closes its connections. A machine that loses its power or its network closes
nothing, so each rank has a thread that sends signs of life, whatever the rank is computing.
"""

from __future__ import annotations

import math
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

from pyrofed.errors import SettingsError

VARIABLE = "PYROFED_SILENCE_SECONDS"
SILENCE = 60.0
#: How long a rank waits for the others to make the same call: torch's own default.
ARRIVAL = timedelta(minutes=30)
#: And for the slowest of them, as long as that gives signs of life.
PATIENCE = timedelta(days=7)
#: No message has one of these tags. gloo picks a network interface by the tag.
UNUSED_TAGS = range(1, 9)


def allowed_silence() -> float:
    given = os.environ.get(VARIABLE)
    with suppress(ValueError):
        if 0 < (seconds := float(given or SILENCE)) < math.inf:
            return seconds
    raise SettingsError(f"{VARIABLE} must be a positive number, not {given!r}.")


def _box() -> list[torch.Tensor]:
    """Its type is fixed, since the default one changes whenever a rank runs the model."""
    return [torch.zeros(1, dtype=torch.uint8, device="cpu")]


class WatchedGroup:
    """A gloo group of all the ranks, whose waits fail once any rank has been silent too long."""

    def __init__(self, silence: float) -> None:
        self._silence = timedelta(seconds=silence)
        self._rank, self._count = distributed.get_rank(), distributed.get_world_size()
        # Beats have connections of their own, so that they never queue behind a long message.
        arrival = max(ARRIVAL, self._silence)
        self._beats: Any = distributed.new_group(backend="gloo", timeout=arrival)
        self.group: Any = distributed.new_group(backend="gloo", timeout=PATIENCE)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="pyrofed heartbeat", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._sever(self._beats)
        self._thread.join()
        for group in (self.group, self._beats):
            distributed.destroy_process_group(group)

    def _watch(self) -> None:
        """Beats go round a ring, so they stop everywhere when they stop anywhere."""
        seconds = self._silence.total_seconds()
        heard = time.monotonic()
        with suppress(RuntimeError):
            while not self._closing.wait(seconds / 20):
                self._beat()
                heard = time.monotonic()
        # A neighbour also stops when it has finished, and this rank is then about to.
        if not self._closing.wait(heard + seconds - time.monotonic()):
            self._sever(self.group)

    def _beat(self) -> None:
        sending = self._beats.send(_box(), (self._rank + 1) % self._count, 0)
        self._beats.recv(_box(), (self._rank - 1) % self._count, 0).wait(self._silence)
        sending.wait(self._silence)

    def _sever(self, group: Any) -> None:
        """gloo cannot cancel a wait. But when one times out, it fails all others in the group."""
        box = _box()
        for tag in UNUSED_TAGS:
            # A peer that has left refuses at once, without a timeout.
            for peer in set(range(self._count)) - {self._rank}:
                with suppress(RuntimeError):
                    group.recv(box, peer, tag).wait(timedelta(milliseconds=1))

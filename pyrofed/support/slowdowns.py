"""Notes that a faster way of computing was given up, which end up in a result's `evaluators`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pyrofed.support.logs import log


class Slowdowns:
    def __init__(self) -> None:
        self.notes: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Keep what `note_slowdown` is told in this thread."""
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    @property
    def suffix(self) -> str:
        """The notes, as they follow an evaluator's name."""
        return "".join(f"; {note}" for note in self.notes)


_collector: ContextVar[Slowdowns | None] = ContextVar("slowdowns", default=None)


def note_slowdown(instead: str, reason: str) -> None:
    """Say what is done instead, and why. Neither may quote data.

    Where there is no result to add it to, as at a study's site, it goes to the debug log.
    """
    note = f"{instead} ({reason})"
    collector = _collector.get()
    if collector is None:
        log.debug("Slower than usual: %s.", note)
    elif note not in collector.notes:
        collector.notes.append(note)

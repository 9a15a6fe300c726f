"""A site's memory of a study, so that it answers each request once and in order.

The state is written before a reply is sent. So a site that is killed can give the same reply again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import FileError, SiteError
from pyrofed.federation.checkpoint import first_change
from pyrofed.io.atomic import PRIVATE_FILE
from pyrofed.io.files import Format
from pyrofed.io.records import record
from pyrofed.study.protocol.checksums import SetUpReply
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.payloads import pack
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.protocol.sealing import Kind, Message
from pyrofed.study.site.compute import SiteComputation

SITE_STATE = Format("site state", version=2, mode=PRIVATE_FILE)


@record("Answered")
class Answered:
    serial: int
    #: The request's link and digest.
    link: str
    request: str
    answer: bytes

    @property
    def message(self) -> Message:
        return Message(Kind.ANSWER, self.serial, self.request, self.answer)


@record("SiteState")
class SiteState:
    terms: str
    #: Of the data and the model.
    identity: dict[str, str | Tensor]
    last: Answered
    #: The totals that the rules limit.
    exchanges: int
    evaluations: int
    #: The method's own state, by exchange.
    clients: dict[str, Any]


class Phase(Enum):
    NEW = auto()
    #: Only the set-up is answered. It may be answered again, as from a corrected file.
    REPORTED = auto()
    #: The study has built on the report, so the data must stay the same.
    FITTING = auto()
    #: The stored state is damaged, or belongs to another invitation.
    UNUSABLE = auto()


@dataclass(frozen=True)
class Saved:
    """What the site's state file held when a request came."""

    phase: Phase
    state: SiteState | None = None
    error: SiteError | None = None

    @property
    def serial(self) -> int:
        """The serial number of the last request that was answered."""
        return 0 if self.state is None else self.state.last.serial


class Responder:
    """Takes a site from one state to the next. ``build`` reads its data, on first need."""

    def __init__(
        self,
        path: Path,
        terms: Terms,
        rules: Rules,
        build: Callable[[], SiteComputation],
        device: torch.device | str | None,
        repeated_rows: bool = False,
    ) -> None:
        self._path = path
        self._terms = terms
        self._rules = rules
        self._build = build
        self._device = device
        self._sends_checksums = not repeated_rows

    def load(self) -> Saved:
        """An unusable state is left for `answer` to report, so that the coordinator hears of it."""
        try:
            state = self._read()
        except SiteError as error:
            return Saved(Phase.UNUSABLE, error=error)
        if state is None:
            return Saved(Phase.NEW)
        return Saved(Phase.REPORTED if state.exchanges == 1 else Phase.FITTING, state)

    def answer(self, saved: Saved, request: Message) -> bytes:
        """The answer's payload. After an error, the state is as it was."""
        if saved.error is not None:
            raise saved.error
        if saved.phase is not Phase.FITTING and not request.payload:
            state = self._set_up(request, self._sends_checksums)
        else:
            known = saved.state
            if known is not None and saved.phase is Phase.REPORTED:
                known = self._accepted_set_up(known, request)
            state = self._advanced(self._checked(known, request), request)
        SITE_STATE.write(self._path, state)
        return state.last.message.payload

    @cached_property
    def _computation(self) -> SiteComputation:
        return self._build()

    def _set_up(self, request: Message, with_checksums: bool) -> SiteState:
        if request.link != self._terms.digest:
            raise SiteError("The invitation differs from the coordinator's.", "other-terms")
        computation = self._computation
        self._rules.consent(computation.demand(self._terms.needs.exchanges, counting=True))
        checksums = computation.checksums(self._terms.study) if with_checksums else ()
        answer = SetUpReply(computation.report, checksums) if checksums else computation.report
        last = Answered(request.serial, request.link, request.digest, pack(answer))
        return SiteState(self._terms.digest, computation.identity, last, 1, 0, {})

    def _accepted_set_up(self, state: SiteState, request: Message) -> SiteState:
        """The coordinator may hold an earlier report than the last, with checksums or without."""
        set_up = Message(Kind.ASK, state.last.serial, self._terms.digest)
        for with_checksums in (True, False):
            if not _follows(request, state.last):
                state = self._set_up(set_up, with_checksums)
        return state

    def _checked(self, state: SiteState | None, request: Message) -> SiteState:
        """The state, if the request follows from it and the data and the rules still hold."""
        if state is None or not _follows(request, state.last):
            raise SiteError(
                f"The request does not follow from the state in {str(self._path.parent)!r}. That "
                "folder, or the coordinator's, was lost or put back from an older copy. Restore "
                "the latest one, or ask for a new study.",
                "state-changed",
            )
        computation = self._computation
        if name := first_change(computation.identity, state.identity):
            raise SiteError(
                f"Since this site began the study, {name} has changed. Give it the rows that it "
                "began with, in the same order, or ask for a new study.",
                "data-changed",
            )
        self._rules.consent(computation.demand(self._terms.needs.exchanges, counting=False))
        return state

    def _advanced(self, state: SiteState, message: Message) -> SiteState:
        if message.digest == state.last.request:
            return state
        computation = self._computation
        with computation.scope():
            request, points = computation.read(message.payload)
            totals = state.exchanges + 1, state.evaluations + points
            self._rules.allow(*totals)
            computation.clients.states = state.clients
            answer = pack(computation.answer(request))
        last = Answered(message.serial, message.link, message.digest, answer)
        return SiteState(state.terms, state.identity, last, *totals, computation.clients.states)

    def _read(self) -> SiteState | None:
        if not self._path.exists():
            return None
        try:
            with torch.device(self._device or "cpu"):
                state: SiteState = SITE_STATE.read(self._path)
        except FileError as error:
            raise SiteError(str(error), "state-changed") from error
        if state.terms != self._terms.digest:
            raise SiteError(f"{str(self._path)!r} belongs to another invitation.", "other-terms")
        return state


def _follows(request: Message, last: Answered) -> bool:
    """Whether the coordinator asks again, has taken the last answer, or has given up on it."""
    is_next = request.link in (last.message.digest, last.link) and request.serial > last.serial
    return is_next or request.digest == last.request

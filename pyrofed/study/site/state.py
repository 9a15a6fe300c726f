"""Answering each request exactly once, from a state that is committed before anything is sent."""

from __future__ import annotations

from collections.abc import Callable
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

SITE_STATE = Format("site state", version=1, mode=PRIVATE_FILE)


@record("Answered")
class Answered:
    serial: int
    #: The request's link and digest.
    link: str
    request: str
    answer: bytes

    @property
    def letter(self) -> Message:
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


class Responder:
    def __init__(
        self,
        path: Path,
        terms: Terms,
        rules: Rules,
        prepare: Callable[[], SiteComputation],
        device: torch.device | str | None,
        repeated_rows: bool = False,
    ) -> None:
        self._path, self._terms, self._rules = path, terms, rules
        self._prepare, self._device = prepare, device
        self._repeated_rows = repeated_rows

    @property
    def serial(self) -> int:
        """Of the last request answered. A damaged state is left for `answer` to report."""
        try:
            state = self._read()
        except SiteError:
            return 0
        return 0 if state is None else state.last.serial

    def answer(self, request: Message) -> bytes:
        """The answer's payload. After an error, the state is as it was."""
        state = self._read()
        if not request.payload and (state is None or state.exchanges == 1):
            # Only a report has left so far, so a site that began with the wrong file may mend that.
            state = self._opened(request, with_checksums=not self._repeated_rows)
        else:
            state = self._advanced(self._resumed(state, request), request)
        SITE_STATE.write(self._path, state)
        return state.last.letter.payload

    @cached_property
    def _respondent(self) -> SiteComputation:
        return self._prepare()

    def _opened(self, request: Message, with_checksums: bool) -> SiteState:
        if request.link != self._terms.digest:
            raise SiteError("The invitation differs from the coordinator's.", "other-terms")
        respondent = self._respondent
        self._rules.consent(respondent.demand(self._terms.needs.exchanges, counting=True))
        checksums = respondent.checksums(self._terms.study) if with_checksums else ()
        answer = SetUpReply(respondent.report, checksums) if checksums else respondent.report
        last = Answered(request.serial, request.link, request.digest, pack(answer))
        return SiteState(self._terms.digest, respondent.identity, last, 1, 0, {})

    def _resumed(self, state: SiteState | None, request: Message) -> SiteState:
        """The state, if the request follows from it and the data and the rules still hold."""
        # The coordinator may have taken an earlier report than the last, with checksums or without.
        for with_checksums in (True, False):
            if state is not None and state.exchanges == 1 and not _follows(request, state.last):
                opening = Message(Kind.ASK, state.last.serial, self._terms.digest)
                state = self._opened(opening, with_checksums)
        if state is None or not _follows(request, state.last):
            raise SiteError(
                f"The request does not follow from the state in {str(self._path.parent)!r}. That "
                "folder, or the coordinator's, was lost or put back from an older copy. Restore "
                "the latest one, or ask for a new study.",
                "state-changed",
            )
        respondent = self._respondent
        if name := first_change(respondent.identity, state.identity):
            raise SiteError(
                f"Since this site began the study, {name} has changed. Give it the rows that it "
                "began with, in the same order, or ask for a new study.",
                "data-changed",
            )
        self._rules.consent(respondent.demand(self._terms.needs.exchanges, counting=False))
        return state

    def _advanced(self, state: SiteState, letter: Message) -> SiteState:
        if letter.digest == state.last.request:
            return state
        respondent = self._respondent
        with respondent.scope():
            request, points = respondent.read(letter.payload)
            totals = state.exchanges + 1, state.evaluations + points
            self._rules.allow(*totals)
            respondent.clients.states = state.clients
            answer = pack(respondent.answer(request))
        last = Answered(letter.serial, letter.link, letter.digest, answer)
        return SiteState(state.terms, state.identity, last, *totals, respondent.clients.states)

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
    is_next = request.link in (last.letter.digest, last.link) and request.serial > last.serial
    return is_next or request.digest == last.request

"""A site's memory of a study, so that it answers each request once and in order.

The state is written before a reply is sent. So a site that is killed can give the same reply again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrofed.disclosure.census import Census
from pyrofed.errors import FileError, SiteError
from pyrofed.federation.checkpoint import first_change
from pyrofed.federation.clients import Envelope
from pyrofed.io.atomic import FilePath
from pyrofed.io.files import Format
from pyrofed.io.private import PRIVATE_FILE
from pyrofed.io.records import record
from pyrofed.model.validation.report import Report
from pyrofed.study.protocol.checksums import SetUpReply
from pyrofed.study.protocol.error_codes import FarPointsError
from pyrofed.study.protocol.invitation import Invitation, stem
from pyrofed.study.protocol.masks import MaskedRequest, NewSalt, PublicKey
from pyrofed.study.protocol.payloads import KEY_REQUEST, pack, unpack
from pyrofed.study.protocol.rules import Rules
from pyrofed.study.protocol.sealed_counts import CensusRequest, SealedCounts
from pyrofed.study.protocol.sealing import Kind, Message
from pyrofed.study.protocol.tallies import Tally
from pyrofed.study.site.cells import Counted, Safeguards
from pyrofed.study.site.compute import SiteComputation, read_request
from pyrofed.study.site.masking import Masker, MaskState
from pyrofed.study.site.origin import is_original, note_origin

SITE_STATE = Format("site state", version=2, mode=PRIVATE_FILE)
STATE_FILE = "state"
#: In a state that 0.1.0 wrote.
NO_KEY = MaskState("")
AT_SET_UP = Safeguards()


def usual_folder(path: FilePath, invitation: Invitation) -> Path:
    """Where a site keeps its state, unless it is told otherwise: beside the invitation's file."""
    return Path(path).with_name(f"{stem(invitation.terms.study, invitation.site.number)}.state")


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


@record("SiteState", added=["masks", "safeguards"])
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
    masks: MaskState = NO_KEY
    safeguards: Safeguards = AT_SET_UP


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
        invitation: Invitation,
        rules: Rules,
        build: Callable[[], SiteComputation],
        device: torch.device | str | None,
        repeated_rows: bool = False,
    ) -> None:
        self._path = path
        self._terms = invitation.terms
        self._masker = Masker(invitation.site.number, invitation.terms, rules)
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
        if state.masks is NO_KEY:
            safeguards = Safeguards(is_exempt=bool(state.clients))
            state = replace(state, masks=MaskState.new(), safeguards=safeguards)
        elif not is_original(self._path, self._device):
            state = replace(state, masks=state.masks.with_new_salt())
        is_built_on = state.exchanges > 1 or state.safeguards != AT_SET_UP
        return Saved(Phase.FITTING if is_built_on else Phase.REPORTED, state)

    def answer(self, saved: Saved, request: Message) -> bytes:
        """The answer's payload. After an error, the fit is as it was."""
        if saved.error is not None:
            raise saved.error
        known = saved.state
        if saved.phase is not Phase.FITTING and not request.payload:
            state = self._set_up(known, request, self._sends_checksums)
            if known is not None and self._keeps_old_report(known, state):
                state = known
        else:
            if known is not None and saved.phase is Phase.REPORTED:
                known = self._accepted_set_up(known, request)
            known = self._checked(known, request)
            try:
                state = self._advanced(known, request)
            except FarPointsError as error:
                safeguards = replace(known.safeguards, misfit=error.misfit)
                self._write(replace(known, safeguards=safeguards))
                raise
        self._write(state)
        return state.last.message.payload

    def _write(self, state: SiteState) -> None:
        SITE_STATE.write(self._path, state)
        note_origin(self._path, self._device)

    @cached_property
    def _computation(self) -> SiteComputation:
        return self._build()

    def _set_up(self, known: SiteState | None, request: Message, with_checksums: bool) -> SiteState:
        """The site keeps its key, since the coordinator may hold it already."""
        if request.link != self._terms.digest:
            raise SiteError("The invitation differs from the coordinator's.", "other-terms")
        computation = self._computation
        self._rules.consent(computation.demand(counting=True))
        checksums = computation.checksums() if with_checksums else ()
        masks = known.masks if known else MaskState.new()
        # A study that 0.1.0 began asks for the keys apart, since some reports may be in already.
        key = masks.key.public if self._terms.sites else None
        report = computation.sent_report
        answer = SetUpReply(report, checksums, key) if checksums or key else report
        last = Answered(request.serial, request.link, request.digest, pack(answer))
        return SiteState(self._terms.digest, computation.identity, last, 1, 0, {}, masks)

    def _keeps_old_report(self, known: SiteState, new: SiteState) -> bool:
        """The coordinator may hold a report as 0.1.0 worded it, which cannot be made again."""
        return (
            not self._terms.sites
            and first_change(new.identity, known.identity) is None
            and isinstance(unpack(known.last.answer), Report)
        )

    def _accepted_set_up(self, state: SiteState, request: Message) -> SiteState:
        """The coordinator may hold an earlier report than the last, with checksums or without."""
        set_up = Message(Kind.ASK, state.last.serial, self._terms.digest)
        for with_checksums in (True, False):
            if not _follows(request, state.last):
                state = self._set_up(state, set_up, with_checksums)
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
        demand = computation.demand(counting=False)
        # A later release may reckon more evaluations than the invitation. `allow` counts them.
        evaluations = min(demand.evaluations, self._terms.needs.evaluations)
        self._rules.consent(replace(demand, evaluations=evaluations))
        self._rules.allow_misfit(state.safeguards.misfit)
        return state

    def _advanced(self, state: SiteState, message: Message) -> SiteState:
        if message.digest == state.last.request:
            return state
        with self._computation.scope():
            state, answer = self._answered(state, message.payload)
            last = Answered(message.serial, message.link, message.digest, pack(answer))
        return replace(state, last=last)

    def _answered(self, state: SiteState, payload: bytes) -> tuple[SiteState, Any]:
        if payload == KEY_REQUEST:
            return state, PublicKey(state.masks.key.public)
        request = read_request(payload, self._masker.site)
        if isinstance(request, CensusRequest):
            return self._counted(state, request)
        masked = request if isinstance(request, MaskedRequest) else None
        envelope = masked.envelope_for(self._masker.site) if masked else request
        points = self._computation.evaluations(envelope)
        if masked is not None:
            self._masker.check(state.masks, masked)
            state = self._with_census(state, masked.census)
            if not state.masks.holds_reply_to(masked):
                state, _ = self._computed(state, envelope, masked, points)
            return state, self._masker.answer(state.masks, masked, payload)
        if not self._computation.is_masked(envelope):
            return self._computed(state, envelope, None, points)
        if not self._terms.sites:  # 0.1.0 left it behind, and the coordinator will ask again
            return state, PublicKey(state.masks.key.public)
        raise SiteError(
            "The coordinator asks for a reply without a mask, which the invitation does not say.",
            "unmasked-not-allowed",
        )

    def _counted(self, state: SiteState, request: CensusRequest) -> tuple[SiteState, Any]:
        """The census has no place among the exchanges that the rules limit: it gives no sum."""
        self._masker.check_keys(state.masks, request.keys)
        salt = state.masks.salt if state.safeguards.salt is None else state.safeguards.salt
        masks = replace(state.masks, keys=request.keys)
        safeguards = replace(state.safeguards, salt=salt)
        asked = request.questions
        if isinstance(asked, Tally):
            others = (old for old in safeguards.tallies if old.questions != asked)
            safeguards = replace(safeguards, tallies=(*others, request))
        else:
            safeguards = replace(safeguards, request=request)
        state = replace(state, masks=masks, safeguards=safeguards)
        if request.salts.get(self._masker.site, "") != salt:
            return state, NewSalt(salt)
        counts = self._computation.counts(asked, partial(self._opened, state))
        left_out = self._computation.sent_left_out if isinstance(counts, Census) else (0, 0)
        return state, self._masker.count_seal(masks, request).seal(counts, left_out)

    def _opened(self, state: SiteState, tally: Tally, answers: tuple[SealedCounts, ...]) -> Any:
        """The total of a tally that this site has answered."""
        for request in state.safeguards.tallies:
            if request.questions == tally:
                return self._masker.count_seal(state.masks, request).total(answers)
        raise SiteError("The coordinator asks a question without its tallies.", "other-counts")

    def _with_census(self, state: SiteState, answers: tuple[SealedCounts, ...]) -> SiteState:
        safeguards = state.safeguards
        if not answers or safeguards.request is None or safeguards.pooled is not None:
            return state
        seal = self._masker.count_seal(state.masks, safeguards.request)
        questions = safeguards.request.questions
        assert not isinstance(questions, Tally)
        pooled = Counted(questions, seal.total(answers))
        return replace(state, safeguards=replace(safeguards, pooled=pooled))

    def _computed(
        self, state: SiteState, envelope: Envelope, masked: MaskedRequest | None, points: int
    ) -> tuple[SiteState, Any]:
        """The state once a new reply is worked out, and that reply as an unmasked message."""
        computation = self._computation
        exchanges, evaluations = state.exchanges + 1, state.evaluations + points
        self._rules.allow(exchanges, evaluations)
        computation.clients.states = state.clients
        message, reply = computation.answer(
            envelope, masked, state.safeguards, partial(self._opened, state)
        )
        masks = state.masks.after(envelope)
        if masked is not None:
            # Sites that take part in turns have states of different lineage.
            lineage = "" if computation.exposure.subsets else state.masks.lineage(envelope)
            masks = masks.holding(masked, lineage, reply)
        state = replace(state, exchanges=exchanges, evaluations=evaluations, masks=masks)
        return replace(state, clients=computation.clients.states), message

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

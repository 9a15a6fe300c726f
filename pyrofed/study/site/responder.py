"""Taking a site from one state to the next, so that it answers each message once and in order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from pyrofed.errors import FileError, SiteError
from pyrofed.federation.checkpoint import first_change
from pyrofed.model.validation.report import Report
from pyrofed.study.protocol.bundles import Part, split
from pyrofed.study.protocol.differences import CensusQuestions
from pyrofed.study.protocol.error_codes import FarPointsError
from pyrofed.study.protocol.payloads import pack, require_shape, unpack
from pyrofed.study.protocol.sealing import Kind, Message
from pyrofed.study.site.cells import Counted
from pyrofed.study.site.comparing import Comparer
from pyrofed.study.site.compute import as_failure
from pyrofed.study.site.masking import MaskState
from pyrofed.study.site.models import SiteModels
from pyrofed.study.site.state import Answered, ModelState, SiteState, read_state, write_state
from pyrofed.study.site.turn import Turn


@dataclass(frozen=True)
class Saved:
    """What the site's state file held when a request came."""

    #: It is of the invitation's terms, or else of earlier ones that those amend.
    state: SiteState | None = None
    is_current: bool = False
    #: If the stored state is damaged, or belongs to another invitation.
    error: SiteError | None = None

    @property
    def current(self) -> SiteState | None:
        return self.state if self.is_current else None

    @property
    def serial(self) -> int:
        """The serial number of the last request that was answered."""
        return 0 if self.state is None else self.state.last.serial


class Responder:
    def __init__(self, path: Path, models: SiteModels) -> None:
        self._path = path
        self._models = models
        self._terms = models.terms
        self._rules = models.rules
        self._own_censuses: dict[int, Counted] = {}

    def load(self) -> Saved:
        """An unusable state is left for `answer` to report, so that the coordinator hears of it."""
        try:
            state = read_state(self._path, self._models.device)
        except FileError as error:
            return Saved(error=SiteError(str(error), "state-changed"))
        amended = [amendment.replaces for amendment in self._terms.amendments]
        if state is None or state.terms in amended:
            return Saved(state)
        if state.terms != self._terms.digest:
            problem = f"{str(self._path)!r} belongs to another invitation, or to a later one."
            return Saved(error=SiteError(problem, "other-terms"))
        return Saved(state, is_current=True)

    def answer(self, saved: Saved, request: Message) -> bytes:
        """The answer's payload. After an error, the fits are as they were."""
        if saved.error is not None:
            raise saved.error
        with as_failure():
            parts = split(request.payload)
        known = saved.current
        is_open = known is None or not known.is_built_on
        asks_set_up = not parts[0].payload
        follows = known is not None and _follows(request, known.last)
        if asks_set_up and request.link != self._terms.digest and not follows:
            raise SiteError(
                "The invitation differs from the coordinator's. If the study has been amended, "
                "read the new invitation, and run with that one to consent.",
                "other-terms",
            )
        if is_open and not request.payload:
            state = self._set_up(saved.state, request, self._models.sends_checksums)
            if known is not None and self._keeps_old_report(known, state):
                state = known
        else:
            if is_open and asks_set_up:  # with the census, after an amendment
                alone = Message(Kind.ASK, self._terms.set_up_serial, self._terms.digest)
                known = self._set_up(saved.state, alone, self._models.sends_checksums)
            elif is_open and known is not None:
                known = self._accepted_set_up(known, request)
            state = self._advanced(known, request, parts)
        write_state(self._path, self._models.device, state)
        return state.last.message.payload

    def _set_up(self, known: SiteState | None, request: Message, with_checksums: bool) -> SiteState:
        """The site keeps its key, since the coordinator may hold it already, and its salt."""
        models = self._models
        comparer = Comparer(models, known.cohorts if known else {})
        models.consent(comparer.check_history())
        masks = MaskState(known.masks.secret, known.masks.salt) if known else MaskState.new()
        payload = pack(models.set_up_reply(masks.key.public, with_checksums))
        return SiteState(
            self._terms.digest,
            Answered(request.serial, request.link, request.digest, payload),
            masks,
            tuple(ModelState(model.identity) for model in models),
            comparer.cohorts | {self._terms.digest: comparer.present},
        )

    def _keeps_old_report(self, known: SiteState, new: SiteState) -> bool:
        """The coordinator may hold a report as 0.1.0 worded it, which cannot be made again."""
        return (
            not self._terms.sites
            and first_change(new.models[0].identity, known.models[0].identity) is None
            and isinstance(unpack(known.last.answer), Report)
        )

    def _accepted_set_up(self, state: SiteState, request: Message) -> SiteState:
        """The coordinator may hold an earlier report than the last, with checksums or without."""
        set_up = Message(Kind.ASK, state.last.serial, self._terms.digest)
        for with_checksums in (True, False):
            if not _follows(request, state.last):
                state = self._set_up(state, set_up, with_checksums)
        return state

    def _advanced(self, state: SiteState | None, message: Message, parts: list[Part]) -> SiteState:
        places = sorted({place for part in parts for place in part.models})
        with as_failure():
            require_shape(places[-1] < len(self._models))
        if state is None or not _follows(message, state.last):
            raise self._out_of_step(state, parts[0])
        self._check(state, places)
        if message.digest == state.last.request:
            return state
        turn = Turn(state, self._models, self._own_censuses)
        try:
            payload = turn.reply(parts)
        except FarPointsError as error:
            marked = state.with_safeguards(places[0], misfit=error.misfit)
            write_state(self._path, self._models.device, marked)
            raise
        last = Answered(message.serial, message.link, message.digest, payload)
        return replace(turn.state, last=last)

    def _out_of_step(self, state: SiteState | None, part: Part) -> SiteError:
        with as_failure():
            asked = getattr(unpack(part.payload), "questions", None) if part.payload else None
        if isinstance(asked, CensusQuestions) and not (state and state.is_built_on):
            return SiteError(
                "The coordinator holds another answer to the set-up than this site's. Someone "
                "else may have been sent this invitation, or this site answered from another file "
                "or folder. Use that one again, or ask for a new invitation.",
                "other-set-up",
            )
        return SiteError(
            f"The request does not follow from the state in {str(self._path.parent)!r}. That "
            "folder, or the coordinator's, was lost or put back from an older copy. Restore the "
            "latest one, or ask the coordinator to drop this site and add it again.",
            "state-changed",
        )

    def _check(self, state: SiteState, places: list[int]) -> None:
        """That the data and the rules still hold for these models."""
        self._models.require_current()
        for place in places:
            model = self._models[place]
            if name := first_change(model.identity, state.models[place].identity):
                raise SiteError(
                    f"Since this site began the study, {name} has changed. Give it the rows that "
                    "it began with, in the same order, or ask for an amendment with --new-rows.",
                    "data-changed",
                )
            # A later release may reckon more evaluations than the invitation. `allow` counts them.
            demand = replace(model.demand(counting=False), evaluations=model.needs.evaluations)
            self._rules.consent([demand])
        self._rules.allow_misfit(max(model.safeguards.misfit for model in state.models))


def _follows(request: Message, last: Answered) -> bool:
    """Whether the coordinator asks again, has taken the last answer, or has given up on it."""
    is_next = request.link in (last.message.digest, last.link) and request.serial > last.serial
    return is_next or request.digest == last.request

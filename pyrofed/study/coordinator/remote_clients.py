"""A study's sites, as the round loop and the questions see them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pyrofed.disclosure.census import Questionnaire
from pyrofed.errors import require
from pyrofed.federation.clients import Envelope, SetUp
from pyrofed.federation.totals import Total, add_up
from pyrofed.io.records import encode, map_tensors, tensors_in
from pyrofed.methods.protocol import Server
from pyrofed.model.runs.scope import isolated, released
from pyrofed.model.validation.made_up import Form
from pyrofed.model.validation.report import Report
from pyrofed.results.table1.discretion import TableTally
from pyrofed.results.table1.question import TableRequest
from pyrofed.study.coordinator.exchanges import Exchanges, Outgoing
from pyrofed.study.coordinator.ledger import SET_UP_TITLE
from pyrofed.study.coordinator.set_up_replies import checked_key, checked_set_up_reply
from pyrofed.study.protocol.checksums import SetUpReply
from pyrofed.study.protocol.exposure import has_census, is_masked
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.masks import (
    MaskedReply,
    MaskedRequest,
    NewSalt,
    TreeForm,
    add_masked,
)
from pyrofed.study.protocol.payloads import (
    KEY_REQUEST,
    checked_reply,
    pack,
    refused_as_misshapen,
    require_shape,
    unpack,
)
from pyrofed.study.protocol.sealed_counts import (
    CensusRequest,
    SealedCounts,
    total_left_out,
    total_rows,
)
from pyrofed.study.protocol.sealing import sha256
from pyrofed.study.protocol.tallies import ExitTally, ReachTally, Tally
from pyrofed.support.limits import MAX_MESSAGE_BYTES
from pyrofed.survival.life_tables import CurveRequest

#: The longest answer whose form is not known beforehand: a report, or an answer to a question.
LONGEST_REPORT = 2**26
#: An unmasked reply of a known form may take this many bytes for each number, and this many more.
BYTES_PER_NUMBER, SLACK_BYTES = 16, 2**14
CENSUS_TITLE = "the census"
TALLY_TITLE = "a tally"


class RemoteClients:
    #: The coordinator sets this once the sites' reports agree.
    server: Server

    def __init__(self, exchanges: Exchanges, terms: Terms) -> None:
        self._exchanges = exchanges
        self._terms = terms
        self._sites = list(exchanges.names)
        #: By exchange: for each site, the last exchange up to it in which that site took part.
        self.states: dict[str, Any] = {}
        self._census: tuple[SealedCounts, ...] = ()

    def __len__(self) -> int:
        return len(self._sites)

    def identity(self) -> dict[str, str | Tensor]:
        return {"the study": self._terms.study}

    def set_up(self, request: SetUp | None = None) -> dict[str, Report]:
        """Sites take the request from their invitations."""
        reports = {name: answer.report for name, answer in self.set_up_replies.items()}
        if self._census:  # a fit needs only the total of the rows, so the first report has them all
            first = next(iter(reports))
            reports[first] = replace(reports[first], rows=total_rows(self._census))
        return reports

    @cached_property
    def set_up_replies(self) -> dict[str, SetUpReply]:
        read = partial(checked_set_up_reply, has_key=bool(self._terms.sites))
        answers = self._ask_all(SET_UP_TITLE, b"", read)
        return dict(zip(self._exchanges.names.values(), answers, strict=True))

    def exchange(self, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        if isinstance(envelope.body, CurveRequest):
            envelope = replace(envelope, body=self._with_tallies(envelope.body))
        if isinstance(envelope.body, TableRequest) and self._census:
            tally = self._sealed_counts(TALLY_TITLE, TableTally.for_table(envelope.body.shape))
            envelope = replace(envelope, body=replace(envelope.body, tally=tally))
        request = envelope.body
        before = envelope.base_state(self.states) or (None,) * len(self)
        taking_part = range(len(self)) if chosen is None else chosen
        members = {self._sites[position]: before[position] for position in taking_part}
        form = request.reply_form(self.server)
        payload = cache(lambda builds_on: pack(replace(envelope, builds_on=builds_on)))
        digest = cache(lambda builds_on: sha256(payload(builds_on)))

        def read(message: Any) -> Total:
            reply = checked_reply(request, self.server.method, form, message)
            return Total(reply, len(encode(message)))

        unmasked = Outgoing(
            title=request.title(envelope.number),
            asked={site: digest(builds_on) for site, builds_on in members.items()},
            payloads=lambda *_: {site: payload(builds_on) for site, builds_on in members.items()},
            most=_longest_reply(form),
            read=read,
            lasting=request.question is not None,
        )
        if is_masked(self._terms, self.server.method, request):
            total = self._masked_total(unmasked, envelope, members, form)
        else:
            total = add_up(self._ask(unmasked))
        after = tuple(envelope.number if i in taking_part else old for i, old in enumerate(before))
        self.states = envelope.states_after(self.states, after)
        return total

    def _masked_total(
        self, unmasked: Outgoing, envelope: Envelope, members: dict[int, int | None], form: Any
    ) -> Total:
        if not self._terms.sites and _was_answered_unmasked(self._exchanges, unmasked):
            return add_up(self._ask(unmasked))
        keys = self._keys
        arguments = _common_arguments(list(self.set_up().values()))

        def payloads(turn: int, salts: dict[int, str]) -> Mapping[int, bytes]:
            census = self._census_to_pass_on()
            request = MaskedRequest(turn, keys, members, salts, arguments, envelope, census)
            return dict.fromkeys(members, pack(request))

        due = None if form is None else TreeForm.of(form)
        read = partial(_checked_masked_reply, due)
        masked = replace(unmasked, payloads=payloads, most=_longest_masked_reply(due), read=read)
        total = add_masked(self._ask_until_salted(masked))
        if form is None:
            return total
        return replace(
            total, value=map_tensors(lambda t, like: t.to(like.device), total.value, form)
        )

    @cached_property
    def _keys(self) -> tuple[str, ...]:
        """The sites' public keys. A study that 0.1.0 began needs one more exchange for them."""
        if self._terms.sites:
            return tuple(str(reply.key) for reply in self.set_up_replies.values())
        title = "the request for keys"
        return tuple(self._ask_all(title, KEY_REQUEST, lambda answer: checked_key(answer.key)))

    def take_census(self) -> None:
        """Once the reports agree. It also gives the total of the rows, which they then lack."""
        if not has_census(self._terms, self.server.method):
            return
        questions = Questionnaire.of(list(self.set_up().values()), self.server.prior)
        self._census = self._sealed_counts(CENSUS_TITLE, questions)
        self.server = replace(self.server, rows=total_rows(self._census))

    def note_on_rows(self) -> str | None:
        """How many rows the sites have left out as incomplete, as far as the census tells."""
        least, most = total_left_out(self._census)
        if not most:
            return None
        if least == most:
            return f"Left out {least:,} of {least + self.server.rows:,} rows as incomplete."
        return (
            f"Left out {least:,} to {most:,} rows as incomplete. A site with fewer than its "
            "`min_cell` does not say how many."
        )

    def _with_tallies(self, request: CurveRequest) -> CurveRequest:
        require(
            bool(self._census),
            "`kaplan_meier` needs a study with a census: one that masks all replies among all its "
            "sites. They cannot otherwise tell which intervals have too few events.",
        )
        reach = self._sealed_counts(TALLY_TITLE, ReachTally(request.columns.time))
        exits = self._sealed_counts(TALLY_TITLE, ExitTally(request.columns, reach))
        return replace(request, tallies=(reach, exits))

    def _sealed_counts(
        self, title: str, questions: Questionnaire | Tally
    ) -> tuple[SealedCounts, ...]:
        def payloads(turn: int, salts: dict[int, str]) -> Mapping[int, bytes]:
            return dict.fromkeys(self._sites, pack(CensusRequest(self._keys, questions, salts)))

        asked = dict.fromkeys(self._sites, sha256(encode(questions)))
        outgoing = Outgoing(title, asked, payloads, LONGEST_REPORT, _checked_counts, True)
        return tuple(self._ask_until_salted(outgoing))

    def _census_to_pass_on(self) -> tuple[SealedCounts, ...]:
        """A site that has answered anything but tallies since the census has kept its total."""
        entries = self._exchanges.ledger.entries
        serials = {e.first for e in entries.exchanges if e.title in (CENSUS_TITLE, TALLY_TITLE)}
        return self._census if any(k.serial in serials for k in entries.links.values()) else ()

    def _ask_until_salted(self, outgoing: Outgoing) -> list[Any]:
        """A site whose state may be a copy gives a new salt first, and all are then asked again."""
        while True:
            answers = dict(zip(outgoing.asked, self._ask(outgoing), strict=True))
            salts = {s: answer.salt for s, answer in answers.items() if isinstance(answer, NewSalt)}
            if not salts:
                return list(answers.values())
            self._exchanges.ledger.begin(outgoing.title, outgoing.asked, outgoing.lasting, salts)

    def _ask_all(self, title: str, payload: bytes, read: Callable[[Any], Any]) -> Iterator[Any]:
        asked = dict.fromkeys(self._sites, sha256(payload))
        payloads = dict.fromkeys(self._sites, payload)
        return self._ask(Outgoing(title, asked, lambda *_: payloads, LONGEST_REPORT, read, True))

    def _ask(self, outgoing: Outgoing) -> Iterator[Any]:
        """Each answer as ``outgoing.read`` checks and gives it, once it is unpacked."""
        device = torch.get_default_device()

        def opened(payload: bytes) -> Any:
            with isolated(device=device), refused_as_misshapen():
                return outgoing.read(unpack(payload))

        with released():  # a wait can take days
            return self._exchanges.ask(replace(outgoing, read=opened))


def _was_answered_unmasked(exchanges: Exchanges, outgoing: Outgoing) -> bool:
    """Whether 0.1.0 collected all the answers, which then need not be asked for again."""
    exchange = exchanges.ledger.answered(outgoing.asked)
    if exchange is None:
        return False
    answer = unpack(exchanges.ledger.answer(exchange, next(iter(exchange.asked))))
    return not isinstance(answer, MaskedReply | NewSalt)


def _common_arguments(reports: list[Report]) -> tuple[str, ...]:
    """A column that only some sites have would be described by a total over only those."""
    shapes = [
        {key: form.shape for key, form in report.forms.items() if isinstance(form, Form)}
        for report in reports
    ]
    return tuple(key for key in shapes[0] if all(s.get(key) == shapes[0][key] for s in shapes))


def _is_new_salt(answer: Any) -> bool:
    return isinstance(answer, NewSalt) and type(answer.salt) is str


def _checked_counts(answer: Any) -> SealedCounts | NewSalt:
    if not _is_new_salt(answer):
        require_shape(isinstance(answer, SealedCounts) and type(answer.rows) is int)
        require_shape([type(count) for count in answer.left_out] == [int, int])
        require_shape(all(type(part) is bytes for part in (answer.counts, *answer.keys)))
    return answer


def _checked_masked_reply(due: TreeForm | None, answer: Any) -> MaskedReply | NewSalt:
    if _is_new_salt(answer):
        return answer
    require_shape(
        isinstance(answer, MaskedReply)
        and isinstance(answer.form, TreeForm)
        and answer.form == (due or answer.form)
        and type(answer.digits) is bytes
        and len(answer.digits) == answer.form.length
    )
    return answer


def _longest_masked_reply(form: TreeForm | None) -> int:
    if form is None:
        return LONGEST_REPORT
    longest = form.length + len(encode(form)) + SLACK_BYTES
    require(
        longest <= MAX_MESSAGE_BYTES,
        f"A masked reply would have {longest:,} bytes, and a message may have "
        f"{MAX_MESSAGE_BYTES:,}. Create the study with `masked=False`, to which each site consents "
        'with the rule unmasked = ["all"].',
    )
    return longest


def _longest_reply(form: Any) -> int:
    if form is None:
        return LONGEST_REPORT
    return BYTES_PER_NUMBER * sum(tensor.numel() for tensor in tensors_in(form)) + SLACK_BYTES

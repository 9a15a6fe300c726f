"""A study's sites, as the round loop and the questions about one model see them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.federation.clients import Envelope, SetUp
from pyrofed.federation.totals import Total, add_up
from pyrofed.io.records import encode, map_tensors, tensors_in
from pyrofed.methods.protocol import Request, Server
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.made_up import Form
from pyrofed.model.validation.report import Report
from pyrofed.plans.planned_fit import PlannedFit
from pyrofed.results.checks.requests import CountedRequest
from pyrofed.results.table1.discretion import TableTally
from pyrofed.results.table1.question import TableRequest
from pyrofed.results.table1.variables import ModelColumns
from pyrofed.study.coordinator.exchanges import Exchanges, Outgoing
from pyrofed.study.coordinator.ledger import Asked
from pyrofed.study.protocol.differences import CensusQuestions
from pyrofed.study.protocol.exposure import is_masked
from pyrofed.study.protocol.invitation import Terms
from pyrofed.study.protocol.masks import MaskedReply, MaskedRequest, TreeForm, add_masked
from pyrofed.study.protocol.payloads import (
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
from pyrofed.study.protocol.tallies import CheckTally, ExitTally, ReachTally, Tally
from pyrofed.support.limits import MAX_MESSAGE_BYTES
from pyrofed.survival.life_tables import CurveRequest

#: The longest answer whose form is not known beforehand: a report, or an answer to a question.
LONGEST_REPORT = 2**26
#: An unmasked reply of a known form may take this many bytes for each number, and this many more.
BYTES_PER_NUMBER, SLACK_BYTES = 16, 2**14


@dataclass(frozen=True)
class AgreedModel:
    """One of a study's models, once the sites' reports on it agree."""

    #: Among the study's.
    place: int
    fit: PlannedFit
    reports: dict[str, Report]
    server: Server
    #: Each site's answer to the census, if there is one.
    census: tuple[SealedCounts, ...] = ()

    def counted(self, census: tuple[SealedCounts, ...]) -> AgreedModel:
        """Sites report no rows then. A fit needs only their total, so the first report gets it."""
        rows = total_rows(census)
        name, first = next(iter(self.reports.items()))
        reports = self.reports | {name: replace(first, rows=rows)}
        return replace(self, reports=reports, server=replace(self.server, rows=rows), census=census)

    @property
    def left_out(self) -> tuple[int, int] | None:
        """The least and the most rows that the sites have left out as incomplete."""
        return total_left_out(self.census) if self.census else None


class RemoteClients:
    """``models`` are all that the requests concern. Only a comparison or a stack has several."""

    def __init__(
        self,
        exchanges: Exchanges,
        terms: Terms,
        keys: Callable[[], tuple[str, ...]],
        models: Sequence[AgreedModel],
    ) -> None:
        self._exchanges = exchanges
        self._terms = terms
        self._keys = keys
        self._models = models
        self._places = tuple(model.place for model in models)
        self._sites = list(exchanges.names)
        self.model = models[0]
        self.server = self.model.server
        #: By exchange: for each site, the last exchange up to it in which that site took part.
        self.states: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._sites)

    @property
    def columns(self) -> ModelColumns:
        """Those that the sites have consented to have described."""
        return ModelColumns.of(self.server.prior, self.model.fit.file.described)

    def identity(self) -> dict[str, str | Tensor]:
        return {"the study": self._terms.study}

    def set_up(self, request: SetUp) -> dict[str, Report]:
        """Sites have taken the request from their invitations."""
        return self.model.reports

    def exchange(self, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        envelope = replace(envelope, body=self._with_tallies(envelope.body, envelope.factors))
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

        entry = Asked(
            title=request.title(envelope.number),
            asked={site: digest(builds_on) for site, builds_on in members.items()},
            lasting=request.question is not None,
            models=self._places,
            is_sum=True,
        )
        unmasked = Outgoing(
            entry=entry,
            payloads=lambda *_: {site: payload(builds_on) for site, builds_on in members.items()},
            most=_longest_reply(form),
            read=read,
        )
        if is_masked(self._terms, self.server.method, request):
            total = self._masked_total(unmasked, envelope, members, form)
        else:
            total = add_up(ask(self._exchanges, unmasked))
        after = tuple(envelope.number if i in taking_part else old for i, old in enumerate(before))
        self.states = envelope.states_after(self.states, after)
        return total

    def _masked_total(
        self, unmasked: Outgoing, envelope: Envelope, members: dict[int, int | None], form: Any
    ) -> Total:
        if not self._terms.sites and _was_answered_unmasked(self._exchanges, unmasked):
            return add_up(ask(self._exchanges, unmasked))
        keys = self._keys()
        arguments = _common_arguments(list(self.model.reports.values()))

        def payloads(turn: int, salts: dict[int, str]) -> Mapping[int, bytes]:
            # A site that has sent a sum for a model has kept the total of its census.
            summed = self._exchanges.ledger.entries.summed
            census = {m.place: m.census for m in self._models if m.census and m.place not in summed}
            request = MaskedRequest(turn, keys, members, salts, arguments, envelope, census)
            return dict.fromkeys(members, pack(request))

        due = None if form is None else TreeForm.of(form)
        read = partial(_checked_masked_reply, due)
        masked = replace(unmasked, payloads=payloads, most=_longest_masked_reply(due), read=read)
        total = add_masked(list(ask(self._exchanges, masked)))
        if form is None:
            return total
        return replace(
            total, value=map_tensors(lambda t, like: t.to(like.device), total.value, form)
        )

    def _with_tallies(self, request: Request, factors: tuple[str, ...]) -> Any:
        """The request, with the counts by which the sites judge what they may send."""

        def tally(questions: Tally) -> tuple[SealedCounts, ...]:
            return sealed_counts(self._exchanges, "a tally", self._places, self._keys(), questions)

        if isinstance(request, CurveRequest):
            require(
                bool(self.model.census),
                "`kaplan_meier` needs a study with a census: one that masks all replies among all "
                "its sites. They cannot otherwise tell which intervals have too few events.",
            )
            reach = tally(ReachTally(request.columns.time))
            return replace(request, tallies=(reach, tally(ExitTally(request.columns, reach))))
        if isinstance(request, TableRequest) and self.model.census:
            return replace(request, tally=tally(TableTally.for_table(request.shape)))
        if isinstance(request, CountedRequest) and self.model.census:
            return request.with_tally(tally(CheckTally(factors, request)))
        return request


def sealed_counts(
    exchanges: Exchanges,
    title: str,
    models: tuple[int, ...],
    keys: tuple[str, ...],
    questions: CensusQuestions | Tally,
) -> tuple[SealedCounts, ...]:
    def payloads(turn: int, salts: dict[int, str]) -> Mapping[int, bytes]:
        return dict.fromkeys(exchanges.names, pack(CensusRequest(turn, keys, salts, questions)))

    asked = dict.fromkeys(exchanges.names, sha256(encode(questions)))
    entry = Asked(title=title, asked=asked, lasting=True, models=models)
    return tuple(ask(exchanges, Outgoing(entry, payloads, LONGEST_REPORT, _checked_counts)))


def ask(exchanges: Exchanges, outgoing: Outgoing) -> Iterator[Any]:
    """Each answer as ``outgoing.read`` checks and gives it, once it is unpacked."""
    device = torch.get_default_device()

    def opened(payload: bytes) -> Any:
        with isolated(device=device), refused_as_misshapen():
            return outgoing.read(unpack(payload))

    return exchanges.ask(replace(outgoing, read=opened))


def _was_answered_unmasked(exchanges: Exchanges, outgoing: Outgoing) -> bool:
    """Whether 0.1.0 collected all the answers, which then need not be asked for again."""
    entry = exchanges.ledger.answered(outgoing.entry)
    if entry is None:
        return False
    answer = unpack(exchanges.ledger.answer(entry, next(iter(entry.asked))))
    return not isinstance(answer, MaskedReply)


def _common_arguments(reports: list[Report]) -> tuple[str, ...]:
    """A column that only some sites have would be described by a total over only those."""
    shapes = [
        {key: form.shape for key, form in report.forms.items() if isinstance(form, Form)}
        for report in reports
    ]
    return tuple(key for key in shapes[0] if all(s.get(key) == shapes[0][key] for s in shapes))


def _checked_counts(answer: Any) -> SealedCounts:
    require_shape(isinstance(answer, SealedCounts) and type(answer.rows) is int)
    require_shape([type(count) for count in answer.left_out] == [int, int])
    require_shape(all(type(part) is bytes for part in (answer.counts, *answer.keys)))
    return answer


def _checked_masked_reply(due: TreeForm | None, answer: Any) -> MaskedReply:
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

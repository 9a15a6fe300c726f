"""A study's sites, as the round loop and the questions see them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pyrofed.federation.clients import Envelope, SetUp
from pyrofed.federation.totals import Total, add_up
from pyrofed.io.records import T, encode, tensors_in
from pyrofed.methods.protocol import Server
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program
from pyrofed.model.runs.scope import isolated, released
from pyrofed.model.validation.made_up import Form
from pyrofed.model.validation.report import Report
from pyrofed.study.coordinator.exchanges import Exchanges, Outgoing
from pyrofed.study.coordinator.ledger import SET_UP_TITLE
from pyrofed.study.protocol.checksums import SetUpReply
from pyrofed.study.protocol.payloads import (
    checked_reply,
    pack,
    refused_as_misshapen,
    require_shape,
    unpack,
)
from pyrofed.support.limits import MAX_MESSAGE_BYTES

#: The longest answer whose form is not known beforehand: a report, or an answer to a question.
LONGEST_REPORT = 2**26
#: What a report may make the server allocate.
MOST_NUMBERS = MAX_MESSAGE_BYTES // 8
#: A reply of a known form may take this many bytes for each number, and this many more.
BYTES_PER_NUMBER, SLACK_BYTES = 16, 2**14


class RemoteClients:
    #: The coordinator sets this once the sites' reports agree.
    server: Server

    def __init__(self, exchanges: Exchanges, study: str) -> None:
        self._exchanges = exchanges
        self._study = study
        self._sites = list(exchanges.names)
        #: By exchange: for each site, the last exchange up to it in which that site took part.
        self.states: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._sites)

    def identity(self) -> dict[str, str | Tensor]:
        return {"the study": self._study}

    def set_up(self, request: SetUp | None = None) -> dict[str, Report]:
        """Sites take the request from their invitations."""
        return {name: answer.report for name, answer in self.set_up_replies().items()}

    def set_up_replies(self) -> dict[str, SetUpReply]:
        payloads = dict.fromkeys(self._sites, b"")
        answers = self._ask(SET_UP_TITLE, payloads, _set_up_reply, LONGEST_REPORT, lasting=True)
        return dict(zip(self._exchanges.names.values(), answers, strict=True))

    def exchange(self, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        request = envelope.body
        method = self.server.method
        before = envelope.base_state(self.states) or (None,) * len(self)
        taking_part = range(len(self)) if chosen is None else chosen
        payload = cache(lambda builds_on: pack(replace(envelope, builds_on=builds_on)))
        payloads = {self._sites[position]: payload(before[position]) for position in taking_part}
        form = request.reply_form(self.server)

        def read(message: Any) -> Total:
            return Total(checked_reply(request, method, form, message), len(encode(message)))

        title = request.title(envelope.number)
        lasting = request.question is not None
        total = add_up(self._ask(title, payloads, read, _longest_reply(form), lasting))
        after = tuple(envelope.number if i in taking_part else old for i, old in enumerate(before))
        self.states = envelope.states_after(self.states, after)
        return total

    def _ask(
        self,
        title: str,
        payloads: Mapping[int, bytes],
        read: Callable[[Any], T],
        most: int,
        lasting: bool,
    ) -> Iterator[T]:
        """Each answer as ``read`` checks and gives it."""
        device = torch.get_default_device()

        def opened(payload: bytes) -> T:
            with isolated(device=device), refused_as_misshapen():
                return read(unpack(payload))

        with released():  # a wait can take days
            return self._exchanges.ask(Outgoing(title, payloads, most, opened, lasting))


def _longest_reply(form: Any) -> int:
    if form is None:
        return LONGEST_REPORT
    return BYTES_PER_NUMBER * sum(tensor.numel() for tensor in tensors_in(form)) + SLACK_BYTES


def _set_up_reply(answer: Any) -> SetUpReply:
    if not isinstance(answer, SetUpReply):
        answer = SetUpReply(answer, ())
    require_shape(type(answer.checksums) is tuple and all(type(c) is str for c in answer.checksums))
    return SetUpReply(_report(answer.report), answer.checksums)


def _report(report: Any) -> Report:
    kinds = {"rows": int, "program": Program, "shared": Layout, "evaluator": str, "matched": tuple}
    require_shape(
        isinstance(report, Report)
        and all(isinstance(getattr(report, name), kind) for name, kind in kinds.items())
        and report.rows > 0
        and 0 < report.shared.dim <= MOST_NUMBERS
        and all(isinstance(report.prior[site], Tensor) for site in report.shared.shapes)
        and all(isinstance(values, Tensor | None) for values in report.factors.values())
        and _made_up_numbers(report.forms) <= MOST_NUMBERS
    )
    return report


def _made_up_numbers(form: Any) -> int:
    """What the server would allocate for arguments of these forms."""
    if isinstance(form, Form):
        require_shape(all(type(name) is str for name in form.columns))
        require_shape(not form.columns or form.shape[1:] == (len(form.columns),))
        return math.prod(abs(size or 1) for size in form.shape)
    return sum(map(_made_up_numbers, form.values() if isinstance(form, dict) else tuple(form)))

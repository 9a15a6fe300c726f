"""A study's sites, as the round loop and the questions see them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pyrofed.federation.clients import Received, Request, SetUp
from pyrofed.io.records import encode, same_form, sum_trees, tensors_in
from pyrofed.methods.correction.importance import Correction
from pyrofed.methods.protocol import Compressing, Server, Stage
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program
from pyrofed.model.runs.scope import isolated, released
from pyrofed.model.validation.client_setup import Report
from pyrofed.model.validation.made_up import Form
from pyrofed.results.questions import Question
from pyrofed.study.coordinator.exchanges import Exchanges, Inquiry
from pyrofed.study.coordinator.ledger import OPENING_TITLE
from pyrofed.study.protocol.checksums import Introduction
from pyrofed.study.protocol.payloads import pack, refused_as_misshapen, require_shape, unpack
from pyrofed.support.limits import MAX_MESSAGE_BYTES

#: The longest answer whose form is not known beforehand: a report, or an answer to a question.
LONGEST_REPORT = 2**26
#: What a report may make the server allocate.
MOST_NUMBERS = MAX_MESSAGE_BYTES // 8
#: A reply of a known form may take this many bytes for each number, and so many more.
BYTES_PER_NUMBER, SLACK_BYTES = 16, 2**14


class RemoteClients:
    def __init__(self, correspondence: Exchanges, study: str) -> None:
        self._correspondence, self._study = correspondence, study
        self._sites = list(correspondence.names)
        #: By exchange: for each site, the last exchange up to it in which that site took part.
        self.states: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._sites)

    def identity(self) -> dict[str, str | Tensor]:
        return {"the study": self._study}

    def set_up(self, request: SetUp | None = None) -> dict[str, Report]:
        """Sites take the request from their invitations."""
        return {name: answer.report for name, answer in self.introductions().items()}

    def introductions(self) -> dict[str, Introduction]:
        answers = self._ask(OPENING_TITLE, dict.fromkeys(self._sites, b""), _introduction)
        names = self._correspondence.names.values()
        return {name: answer for name, (answer, _) in zip(names, answers, strict=True)}

    def exchange(
        self, stage: Stage, server: Server, request: Request, chosen: Sequence[int] | None
    ) -> Received:
        base = str(request.builds_on)
        before = (None,) * len(self) if request.builds_on is None else self.states[base]
        taking_part = range(len(self)) if chosen is None else chosen
        payload = cache(lambda builds_on: pack(replace(request, builds_on=builds_on)))
        payloads = {self._sites[position]: payload(before[position]) for position in taking_part}
        form = stage.reply_form(server, request.body)
        numbers = sum(tensor.numel() for tensor in tensors_in(form))
        title = f"exchange {request.number}"
        title += " (the correction)" if isinstance(stage, Correction) else ""
        read, lengths = partial(_reply, stage, request.body, form), []

        def replies() -> Iterator[Any]:
            most = BYTES_PER_NUMBER * numbers + SLACK_BYTES
            for reply, length in self._ask(title, payloads, read, most, lasting=False):
                lengths.append(length)
                yield reply

        total = sum_trees(replies())
        after = tuple(request.number if i in taking_part else old for i, old in enumerate(before))
        self.states = {base: before, str(request.number): after}
        return Received(total, sum(lengths))

    def ask(self, question: Question, factors: tuple[str, ...]) -> list[Any]:
        def read(answer: Any) -> Any:
            require_shape(question.is_answer(answer))
            return answer

        payloads = dict.fromkeys(self._sites, pack(Request(0, None, factors, question)))
        return [answer for answer, _ in self._ask(f"`{question.name}`", payloads, read)]

    def _ask(
        self,
        title: str,
        payloads: Mapping[int, bytes],
        read: Callable[[Any], Any],
        most: int = LONGEST_REPORT,
        lasting: bool = True,
    ) -> Iterator[tuple[Any, int]]:
        """Each answer as ``read`` checks and gives it, with its encoded length."""

        device = torch.get_default_device()

        def opened(payload: bytes) -> tuple[Any, int]:
            with isolated(device=device), refused_as_misshapen():
                answer = unpack(payload)
                return read(answer), len(encode(answer))

        inquiry = Inquiry(title, payloads, most, opened, lasting)
        with released():  # a wait can take days
            answers = self._correspondence.ask(inquiry)
        return map(opened, answers)


def _reply(stage: Stage, request: Any, form: Any, message: Any) -> Any:
    reply = stage.expand(request, message) if isinstance(stage, Compressing) else message
    require_shape(same_form(reply, form))
    return reply


def _introduction(answer: Any) -> Introduction:
    if not isinstance(answer, Introduction):
        answer = Introduction(answer, ())
    require_shape(type(answer.checksums) is tuple and all(type(c) is str for c in answer.checksums))
    return Introduction(_report(answer.report), answer.checksums)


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

"""What a site computes for a request, with its own model, data and rules."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pyrofed.errors import MessageError, SiteError
from pyrofed.federation.clients import Request
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.io.records import same_form
from pyrofed.methods.correction.importance import Draws
from pyrofed.methods.protocol import Compressing, Server
from pyrofed.model.inputs.data import Model, bind_clients
from pyrofed.model.priors.prior import Prior, agree_on_prior
from pyrofed.model.runs.scope import isolated
from pyrofed.model.validation.active_rows import count_active
from pyrofed.model.validation.made_up import rows_of
from pyrofed.results.columns import Columns
from pyrofed.results.questions import AskLoo, Question
from pyrofed.study.protocol import evaluations
from pyrofed.study.protocol.checksums import checksums
from pyrofed.study.protocol.payloads import refused_as_misshapen, require_shape, unpack
from pyrofed.study.protocol.rules import Demand, Rules
from pyrofed.training.minibatch.minibatches import Minibatches


class SiteComputation:
    def __init__(
        self,
        model: Model,
        name: str,
        data: Any,
        plan: Plan,
        rules: Rules,
        device: torch.device | str | None,
    ) -> None:
        self._plan, self._rules = plan, rules
        #: What `read` and `answer` must run in.
        self.scope = partial(isolated, plan.seed, device)
        with self.scope():
            bound = bind_clients(model, {name: data}, plan.constants)
            self._bound, self.clients = bound[name], InProcess(bound)
            report = self.clients.set_up(plan.set_up)[name]
            self.identity = self.clients.identity()
            prior = agree_on_prior(
                model, plan.constants, {name: report}, report.matched, plan.coupled_rows
            )
        self._server = Server(prior, 1, report.rows, report.integrates, plan.seed)
        # An observed site that made-up arguments do not give may be named after a row.
        public = {n: v for n, v in report.factors.items() if v is not None or n in prior.sites}
        self.report = replace(report, factors=public)

    def checksums(self, study: str) -> tuple[str, ...]:
        return checksums(study, list(self._by_row().values()))

    def read(self, payload: bytes) -> tuple[Request, int]:
        """A checked request, and the number of points at which it has the likelihood evaluated."""
        with _as_failure(), refused_as_misshapen():
            request = unpack(payload, overflows=False)
            require_shape(isinstance(request, Request) and type(request.number) is int)
            # Leaving out any other term would single out the rows that remain.
            require_shape(all(self.report.factors[name] is not None for name in request.factors))
            return request, evaluations.of_request(self._plan, self._server, request.body)

    def demand(self, exchanges: int, counting: bool) -> Demand:
        """What the study asks of this site. ``counting`` the rows that take part has a cost."""
        report, batching = self.report, self._plan.set_up.batching
        with self.scope():
            rows = count_active(self._bound, report) if counting else report.rows
        batches = 1
        if batching is not None and isinstance(self.clients.likelihood, Minibatches):
            batches = math.ceil(report.rows / batching.size)
        needed = evaluations.of_study(self._plan, report.shared.dim, exchanges)
        return Demand(rows, rows // batches, report.shared.dim, exchanges, needed)

    def answer(self, request: Request) -> Any:
        body = request.body
        if isinstance(body, Question):
            return self._answer_question(body, request.factors)
        if request.builds_on is not None and str(request.builds_on) not in self.clients.states:
            raise SiteError("The request builds on a round that this site lacks.", "state-changed")
        stage = self._plan.correction if isinstance(body, Draws) else self._plan.method
        assert stage is not None
        with _as_failure(), refused_as_misshapen():
            form = stage.reply_form(self._server, body)
        reply = self.clients.step(stage, request)
        if isinstance(stage, Compressing):
            return reply[0]
        # So that no request, however it is shaped, draws out more than the method documents.
        with _as_failure():
            require_shape(same_form(reply, form))
        return reply

    def _answer_question(self, question: Question, factors: tuple[str, ...]) -> Any:
        self._rules.allow_question(question.name)
        if isinstance(question, AskLoo):
            own = self._server.prior
            prior = Prior(own.model, replace(own.specification, factors=factors))
            return question.answer(prior, self._bound)
        # Down any other axis, a sum could be that of one row.
        return question.answer(Columns(self._bound.owner, self._by_row(), self._rules.min_rows))

    def _by_row(self) -> dict[str, Any]:
        rows = rows_of(self._bound, self.report.forms)
        return {key: self._bound.arguments[key] for key in rows.arguments}


@contextmanager
def _as_failure() -> Iterator[None]:
    """The seal was whole, so the coordinator sent this and must hear that it was refused."""
    try:
        yield
    except MessageError as error:
        code = f"{error.reason.replace(' ', '-')}-request"
        raise SiteError(str(error.about("a request")), code) from error

"""Each client's pull on the answer: one Newton step on the pooled objective without its terms."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from pyrofed.federation.questions import Question
from pyrofed.gaussians.families import Gaussian, Natural
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.bayes_admm.rounds import INTEGRAL_TOLERANCE
from pyrofed.methods.protocol import (
    Party,
    Progress,
    Request,
    Server,
    over_clients,
    require_due,
    require_one_iterate,
)
from pyrofed.model.inputs.clients import Client
from pyrofed.results.context import Context
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.posterior_questions import context_at
from pyrofed.solvers.expectation import expect
from pyrofed.solvers.variational import noise_for

FIGURES = ("rows", "information", "shift", "site")


@record("AskInfluence")
class InfluenceRequest(Request):
    """A reply has a row of `FIGURES` for each of ``clients``, and each fills only its own."""

    #: With a leading axis of one.
    q: Gaussian
    temperature: float
    clients: tuple[str, ...]
    #: The pooled objective's natural gradient. If None, the reply is the client's term in that.
    whole: Natural | None

    question: ClassVar[str] = "influence"

    def answer(self, party: Party, state: None) -> tuple[None, list[Any]]:
        q = self.q
        context = context_at(party, q.loc, party.factors)
        likelihood = context.likelihood(list(party.clients.values()))
        loss = likelihood.losses(INTEGRAL_TOLERANCE / len(self.clients))
        expected = expect(loss, q, noise_for(q, 0)) * (1 / self.temperature)
        own = expected.natural(q)
        if self.whole is None:
            return None, [over_clients(own)]
        without = type(q).from_natural(self.whole - own)
        # If the others and the prior leave some direction undetermined, the shift is unbounded.
        moves = (q.loc - without.loc) / q.scale
        moves = moves.masked_fill(without.scale > 1e6 * q.scale, torch.inf)
        shift, where = moves.abs().nan_to_num(torch.inf, torch.inf).max(1)
        rows = torch.tensor([report.rows for report in likelihood.reports])
        information = q.trace(q.whiten(expected.curvature)) / q.dim
        table = self._empty()
        places = [self.clients.index(name) for name in party.clients]
        table[places] = torch.stack([rows, information, shift, where], 1)
        return None, [table]

    def _empty(self) -> Tensor:
        return torch.zeros(len(self.clients), len(FIGURES), dtype=torch.float64)

    def reply_form(self, server: Server) -> Any:
        return self.q.natural if self.whole is None else self._empty()

    def evaluations(self, server: Server) -> int:
        require_one_iterate(self, server.dim)
        require_due(self.q.dim == server.dim)
        return len(noise_for(self.q, 0))


class Influence(Question):
    """Its outcome is the table."""

    def __init__(self, context: Context, fitted: FitRecord, clients: tuple[str, ...]) -> None:
        self._context = context
        q = map_tensors(lambda tensor: tensor[None], fitted.gaussian)
        # A total from the same draws cancels exactly where only one client has information.
        whole = None if set(clients) == fitted.evaluators.keys() else q.natural
        self._first = InfluenceRequest(q, fitted.temperature, clients, whole)
        self.about = (context.prior,)
        self.device = q.loc.device

    def first_request(self) -> InfluenceRequest:
        return self._first

    def party(self, clients: dict[str, Client]) -> Party:
        return Party(self._context.bind_clients(clients), prior=self._context.prior)

    def server_step(self, sent: Progress, total: Any) -> Progress:
        request: InfluenceRequest = sent.request
        prior = self._context.prior
        if request.whole is None:
            q = request.q
            whole = total + expect(prior, q, noise_for(q, 0)).natural(q)
            return Progress(replace(request, whole=whole), None, None, {})
        table = pd.DataFrame(total.cpu().numpy(), pd.Index(request.clients, name="client"), FIGURES)
        table["site"] = [
            prior.shared.site_at(int(place)) if shift.isfinite() else None
            for shift, place in total[:, 2:]
        ]
        return Progress(None, table.astype({"rows": int}), None, {})

"""Clients whose data is in this process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch

from pyrofed.federation.clients import Envelope, SetUp
from pyrofed.federation.identity import Identity, identify
from pyrofed.federation.totals import Total
from pyrofed.io.records import map_tensors
from pyrofed.methods.protocol import Party, Request
from pyrofed.model.marginal.dense_codes import with_dense_codes
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.validation.checked_clients import check_clients
from pyrofed.model.validation.report import Report
from pyrofed.training.minibatch.minibatches import Minibatches, in_minibatches


class InProcess:
    """They take each step together, as one batch."""

    def __init__(self, party: Party) -> None:
        self.party = party
        #: By exchange: the last accepted state and the candidate.
        self.states: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.party)

    def set_up(self, request: SetUp) -> dict[str, Report]:
        clients = self.party.clients
        program = request.program
        batching = request.batching
        bounds = list(clients.values())
        if batching is not None and in_minibatches(bounds[0], program, batching):
            self.party.likelihood = Minibatches(clients, program, batching)
        else:
            self.party.clients = {name: bound.whole() for name, bound in clients.items()}
            bounds = with_dense_codes(list(self.party.clients.values()), program)
            checked = check_clients(bounds, program, request.coupled_rows)
            self.party.likelihood = Likelihood(checked, tuple(clients))
        return dict(zip(clients, self.party.likelihood.reports, strict=True))

    def exchange(self, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        messages = self.answer(envelope, chosen)
        count = len(self if chosen is None else chosen)
        return Total.of(envelope.body, self.party.method, messages, count)

    def answer(self, envelope: Envelope, chosen: Sequence[int] | None = None) -> list[Any]:
        self.party.factors = envelope.factors
        if self.party.likelihood is not None:
            self.party.likelihood.skip(envelope.factors)
        accepted = envelope.base_state(self.states)
        if chosen is None:
            state, messages = envelope.body.answer(self.party, accepted)
        else:
            state, messages = self._answer_for_some(envelope.body, accepted, chosen)
        self.states = envelope.states_after(self.states, state)
        return messages

    def _answer_for_some(
        self, request: Request, accepted: Any, chosen: Sequence[int]
    ) -> tuple[Any, list[Any]]:
        """All clients' states, of which only the chosen have moved, and those clients' reply."""
        index = torch.tensor(chosen)
        some = replace(self.party, likelihood=self.party.likelihood.only(chosen))
        moved, messages = request.answer(some, map_tensors(itemgetter(index), accepted))
        if accepted is None:
            accepted = map_tensors(lambda t: t.new_zeros(len(self), *t.shape[1:]), moved)
        state = map_tensors(lambda old, new: old.index_copy(0, index, new), accepted, moved)
        return state, messages

    def identity(self) -> Identity:
        likelihood = self.party.likelihood
        sampled = isinstance(likelihood, Minibatches)
        return identify(dict(self.party.clients), likelihood.reports, sampled)

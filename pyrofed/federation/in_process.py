"""Clients whose data is in this process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from pyrofed.federation.clients import Received, Request, SetUp
from pyrofed.federation.identity import Identity, identify
from pyrofed.io.records import encode, map_tensors, sum_trees
from pyrofed.methods.protocol import Compressing, Server, Stage
from pyrofed.model.inputs.data import Bound
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.validation.checked_clients import survey
from pyrofed.model.validation.client_setup import Report
from pyrofed.training.minibatch.minibatches import Minibatches, in_minibatches


class InProcess:
    """They take each step together, as one batch."""

    def __init__(self, clients: Mapping[str, Bound]) -> None:
        self.clients = clients
        #: By exchange: the last accepted state and the candidate.
        self.states: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.clients)

    def set_up(self, request: SetUp) -> dict[str, Report]:
        program, batching = request.program, request.batching
        bounds = list(self.clients.values())
        self.likelihood: Likelihood | Minibatches = (
            Likelihood(survey(bounds, program, request.coupled_rows), tuple(self.clients))
            if batching is None or not in_minibatches(bounds[0], program, batching)
            else Minibatches(self.clients, program, batching)
        )
        return dict(zip(self.clients, self.likelihood.reports, strict=True))

    def exchange(
        self, stage: Stage, server: Server | None, request: Request, chosen: Sequence[int] | None
    ) -> Received:
        replies = self.step(stage, request, chosen)
        if isinstance(stage, Compressing):
            total = sum_trees(stage.expand(request.body, message) for message in replies)
            return Received(total, sum(len(encode(message)) for message in replies))
        total = map_tensors(lambda reply: reply.sum(0, keepdim=True), replies)
        # Each client's reply has the shapes of the sum.
        return Received(total, len(self if chosen is None else chosen) * len(encode(total)))

    def step(self, stage: Stage, request: Request, chosen: Sequence[int] | None = None) -> Any:
        """The replies, as the stage's client step gives them."""
        self.likelihood.skip(request.factors)
        base = str(request.builds_on)
        accepted = None if request.builds_on is None else self.states[base]
        if chosen is None:
            state, replies = stage.client_step(self.likelihood, accepted, request.body)
        else:
            state, replies = self._step_of_some(stage, accepted, request.body, chosen)
        self.states = {base: accepted, str(request.number): state}
        return replies

    def _step_of_some(
        self, stage: Stage, accepted: Any, body: Any, chosen: Sequence[int]
    ) -> tuple[Any, Any]:
        """All clients' states, of which only the chosen have moved, and those clients' replies."""
        assert isinstance(self.likelihood, Minibatches)
        index = torch.tensor(chosen)
        own = map_tensors(itemgetter(index), accepted)
        moved, replies = stage.client_step(self.likelihood.only(chosen), own, body)
        if accepted is None:
            accepted = map_tensors(lambda t: t.new_zeros(len(self), *t.shape[1:]), moved)
        return map_tensors(lambda old, new: old.index_copy(0, index, new), accepted, moved), replies

    def identity(self) -> Identity:
        sampled = isinstance(self.likelihood, Minibatches)
        return identify(dict(self.clients), self.likelihood.reports, sampled)

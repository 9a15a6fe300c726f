"""Asking clients something beside a fit, in one process, on ranks or in a study."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from pyrofed.federation.clients import Clients
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.loop import Loop
from pyrofed.federation.ranks import Ranks
from pyrofed.federation.spread import Share, Spread
from pyrofed.methods.protocol import Party, Progress, Request, Server
from pyrofed.methods.stages import Figures, History, Stage
from pyrofed.model.inputs.clients import Client
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.inputs.roster import Roster
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.scope import isolated


class Question(Stage, ABC):
    """A stage whose state is one `Progress`. The last outcome is the answer."""

    name = "question"
    #: The prior of each result that it is about.
    about: tuple[Prior, ...] = ()
    seed: int = 0
    device: torch.device | None = None

    @abstractmethod
    def first_request(self) -> Request: ...

    def party(self, clients: dict[str, Client]) -> Party:
        """These clients, ready to answer. A question that only a study is asked needs none."""
        raise NotImplementedError

    def server_step(self, sent: Progress, total: Any) -> Progress:
        return Progress(None, total, None, {})

    def begin(self, server: Server, state: None) -> Progress:
        return Progress(self.first_request(), None, None, {})

    def pending(self, server: Server, state: Progress, history: History) -> Progress | None:
        return None if state.request is None else state

    def receive(
        self, server: Server, state: Progress, sent: Progress, total: Any, history: History
    ) -> tuple[Progress, Figures]:
        return self.server_step(sent, total), {}


def ask(question: Question, clients: Any, distributed: bool) -> Any:
    """``clients`` are as for `fit`. If ``distributed``, every rank of a job makes this call."""
    scope = partial(isolated, question.seed, question.device)
    if isinstance(clients, Remote):
        with clients.reach(*question.about) as sites:
            return _answer(question, sites, scope)
    ranks = Ranks.launched() if distributed else None
    with ranks.together() if ranks else nullcontext():
        roster = Roster(clients)

        def reach(names: list[str]) -> Clients:
            return InProcess(question.party({name: roster.loaded(name) for name in names}))

        with scope():
            share = ranks and Share(ranks, list(roster.clients), reach, type(question).__name__)
            if share and not share.ranks.leads:
                return share.ranks.serve(share)
            reached = Spread(share, roster.weights()) if share else reach(list(roster.clients))
        answer = _answer(question, reached, scope)
        if ranks:
            ranks.end(answer)
    return answer


def _answer(question: Question, clients: Clients, scope: Callable[[], Any]) -> Any:
    factors = question.about[0].specification.factors if question.about else ()
    loop = Loop(clients, scope, factors=factors)
    loop.run([question])
    return loop.state.outcome

"""Clients that are spread over the ranks of a torch.distributed job.

Only the leading rank runs the server, so that ranks on unlike hardware cannot drift apart.
"""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pyrofed.errors import require
from pyrofed.federation import identity, parts
from pyrofed.federation.clients import Received, Request, SetUp
from pyrofed.federation.groups import Groups
from pyrofed.federation.ranks import Ranks
from pyrofed.io.records import flatten, unflatten
from pyrofed.methods.protocol import Method, Server, Stage
from pyrofed.model.inputs.data import Bound
from pyrofed.model.validation.client_setup import Report, kinds_of

#: A tensor's shape, and the name of its type.
Form = tuple[tuple[int, ...], str]


def balance(weights: Sequence[float], ranks: int) -> list[list[int]]:
    """Each rank's positions. The heaviest client that is left goes to the lightest rank."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for position in sorted(range(len(weights)), key=lambda i: -weights[i]):
        load, rank = loads[0]
        shares[rank].append(position)
        heapq.heapreplace(loads, (load + weights[position], rank))
    return [sorted(share) for share in shares]


class Share:
    """One rank's clients, and its answers to the leader. It may have none."""

    def __init__(
        self,
        ranks: Ranks,
        clients: Mapping[str, Callable[[], Bound]],
        method: Method,
        settings: Any,
    ) -> None:
        self.ranks, self.clients, self.method = ranks, clients, method
        #: What must be the same on every rank.
        self.call = {
            "`clients`": repr(list(clients)),
            "settings": re.sub(r" at 0x\w+", "", repr((method, settings))),
        }

    def __call__(self, question: str, *arguments: Any) -> Any:
        return getattr(self, question)(*arguments)

    def set_up(self, call: dict[str, str], shares: list[list[int]], request: SetUp) -> Any:
        for name, value in call.items():
            require(
                value == self.call[name],
                f"Ranks 0 and {self.ranks.rank} call `fit` with different {name}. Every rank names "
                "all the clients, in one order; give each as a function, so that only one rank "
                "loads it. For a separate fit on each rank, pass `distributed=False`.",
            )
        self.positions, names = shares[self.ranks.rank], list(self.clients)
        self.own = Groups({names[i]: self.clients[names[i]] for i in self.positions}, self.method)
        reports = list(self.own.set_up(request).values()) if self.positions else []
        return *kinds_of(reports), [report.rows for report in reports]

    def step(self, stage: Stage | None, request: Request, chosen: Sequence[int] | None) -> Any:
        """The length of this rank's replies, and the outline and forms of their sum."""
        own = parts.within(self.positions, chosen)
        received = self.own.exchange(stage or self.method, None, request, own)
        outline, self.tensors = flatten(received.total)
        forms = [(tuple(t.shape), str(t.dtype).split(".")[1]) for t in self.tensors.values()]
        return received.length, outline, forms

    def add_up(self, forms: Sequence[Form]) -> None:
        keys = list(map(str, range(len(forms))))
        own = (
            (self.tensors[key] if self.tensors else torch.zeros(shape)).to(getattr(torch, dtype))
            for key, (shape, dtype) in zip(keys, forms, strict=True)
        )
        self.tensors = dict(zip(keys, self.ranks.add_up(own), strict=True))

    def states(self) -> dict[str, Any] | None:
        return self.own.states if self.positions else None

    def restore(self, states: dict[str, Any]) -> None:
        self.own.states = parts.cut(states, self.positions)

    def identity(self) -> identity.Identity | None:
        return self.own.identity() if self.positions else None


class Spread:
    """All the clients, as the leading rank reaches them."""

    def __init__(self, share: Share, weights: Sequence[float]) -> None:
        self.share, self.ranks, self.names = share, share.ranks, list(share.clients)
        self.shares = balance(weights, self.ranks.count)

    def __len__(self) -> int:
        return len(self.names)

    def _ask(self, question: str, *arguments: Any) -> list[parts.Part]:
        answers = self.ranks.ask(self.share, question, *arguments)
        return [pair for pair in zip(self.shares, answers, strict=True) if pair[0]]

    def set_up(self, request: SetUp) -> dict[str, Report]:
        reports = {}
        for positions, answer in self._ask("set_up", self.share.call, self.shares, request):
            kinds, *columns = answer
            for position, kind, rows in zip(positions, *columns, strict=True):
                reports[position] = replace(kinds[kind], rows=rows)
        return {name: reports[position] for position, name in enumerate(self.names)}

    def exchange(
        self, stage: Stage, server: Server, request: Request, chosen: Sequence[int] | None
    ) -> Received:
        if self.ranks.interrupted:
            raise KeyboardInterrupt
        # Every rank has the method already, and it may hold the user's own objects.
        other = None if stage is self.share.method else stage
        answers = [answer for _, answer in self._ask("step", other, request, chosen)]
        # Clients whose data is float32 may reply in it. "float64" sorts after that.
        _, outline, forms = max(answers, key=lambda answer: answer[2])
        self._ask("add_up", forms)
        return Received(unflatten(outline, self.share.tensors), sum(a[0] for a in answers))

    @property
    def states(self) -> dict[str, Any]:
        return parts.join_states(self._ask("states"), len(self))

    @states.setter
    def states(self, states: dict[str, Any]) -> None:
        self._ask("restore", states)

    def identity(self) -> identity.Identity:
        return identity.combine(self.names, self._ask("identity"))

"""Clients that are spread over the ranks of a torch.distributed job.

Only the leading rank runs the server, so that ranks on unlike hardware cannot drift apart.
"""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pyrofed.errors import require
from pyrofed.federation import identity, parts
from pyrofed.federation.clients import Clients, Envelope, SetUp
from pyrofed.federation.ranks import Ranks
from pyrofed.federation.totals import Total, add_up
from pyrofed.model.validation.report import Report, kinds_of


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
    """One rank's clients, and its answers to the leader. It may have none.

    ``reach`` gives the clients of some names, and ``settings`` must be the same on every rank.
    """

    def __init__(
        self, ranks: Ranks, names: list[str], reach: Callable[[list[str]], Clients], settings: Any
    ) -> None:
        self.ranks = ranks
        self.names = names
        self._reach = reach
        self.call = {"`clients`": repr(names), "settings": re.sub(r" at 0x\w+", "", repr(settings))}

    def __call__(self, task: str, *arguments: Any) -> Any:
        return None if task != "assign" and not self.positions else getattr(self, task)(*arguments)

    def assign(self, call: dict[str, str], shares: list[list[int]]) -> None:
        for name, value in call.items():
            require(
                value == self.call[name],
                f"Ranks 0 and {self.ranks.rank} make the call with different {name}. Every rank "
                "names all the clients, in one order; give each as a function, so that only one "
                "rank loads it. For a separate call on each rank, pass `distributed=False`.",
            )
        self.positions = shares[self.ranks.rank]
        if self.positions:
            self.own = self._reach([self.names[position] for position in self.positions])

    def set_up(self, request: SetUp) -> Any:
        reports = list(self.own.set_up(request).values())
        return *kinds_of(reports), [report.rows for report in reports]

    def exchange(self, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        return self.own.exchange(envelope, parts.within(self.positions, chosen))

    def states(self) -> dict[str, Any]:
        return self.own.states

    def restore(self, states: dict[str, Any]) -> None:
        self.own.states = parts.cut(states, self.positions)

    def identity(self) -> identity.Identity:
        return self.own.identity()


class Spread:
    """All the clients, as the leading rank reaches them."""

    def __init__(self, share: Share, weights: Sequence[float]) -> None:
        self.share = share
        self.ranks = share.ranks
        self.names = share.names
        self.shares = balance(weights, self.ranks.count)
        list(self._ask("assign", share.call, self.shares))

    def __len__(self) -> int:
        return len(self.names)

    def _ask(self, task: str, *arguments: Any) -> Iterator[parts.Part]:
        answers = self.ranks.ask(self.share, task, *arguments)
        return (pair for pair in zip(self.shares, answers, strict=True) if pair[0])

    def set_up(self, request: SetUp) -> dict[str, Report]:
        reports = {}
        for positions, (kinds, *columns) in self._ask("set_up", request):
            for position, kind, rows in zip(positions, *columns, strict=True):
                reports[position] = replace(kinds[kind], rows=rows)
        return {name: reports[position] for position, name in enumerate(self.names)}

    def exchange(self, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        if self.ranks.interrupted:
            raise KeyboardInterrupt
        return add_up(total for _, total in self._ask("exchange", envelope, chosen))

    @property
    def states(self) -> dict[str, Any]:
        return parts.join_states(list(self._ask("states")), len(self))

    @states.setter
    def states(self, states: dict[str, Any]) -> None:
        list(self._ask("restore", states))

    def identity(self) -> identity.Identity:
        return identity.combine(self.names, list(self._ask("identity")))

"""Any number of clients in this process, a group at a time.

A group's replies are added to the total before the next group starts. Groups stay in memory while
there is room. The others load their data again for each exchange, and keep their state in a file.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from pyrofed.errors import DataError, PyrofedWarning, warn
from pyrofed.federation import identity, memory, parts
from pyrofed.federation.clients import Envelope, SetUp
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.totals import Total, add_up
from pyrofed.methods.protocol import Party
from pyrofed.methods.stages import Method
from pyrofed.model.inputs.data import Bound
from pyrofed.model.validation.report import Report
from pyrofed.model.validation.size import count_shared, with_few_rows
from pyrofed.training.minibatch.minibatches import in_minibatches

#: Of the room that the server leaves, the group at work may take this. The others wait in the rest.
WORKING_SHARE = 0.25
#: They fill only this share of that, since the allocator holds on to some of what is freed.
FILLED_SHARE = 0.75
#: On a CPU, a group that needs more working memory than this is no faster.
CPU_WORKING_BYTES = 2**27
#: Nor is one whose rows overflow the processor's cache, if a step goes over them many times.
CACHE_BYTES = 2**24
#: A client's tensors are held as they are, and again in the batches that evaluate them.
DATA_COPIES = 2


@dataclass(eq=False)
class _Group:
    positions: range
    data_bytes: int
    #: None while the data is out of memory.
    loaded: InProcess | None
    #: None while they are in the temporary file.
    states: dict[str, Any] | None = field(default_factory=dict)
    #: What it holds between its turns.
    kept_bytes: int = 0
    #: Of the data, once that has been dropped.
    hashes: dict[str, str] | None = None


class Groups:
    def __init__(self, clients: Mapping[str, Callable[[], Bound]], method: Method) -> None:
        self.clients = clients
        self.names = list(clients)
        self.method = method
        self._room = memory.room()
        #: For the groups that wait for their turn. It is known once a client has been loaded.
        self._waiting_room = 0.0
        self._kept_bytes = 0
        self._groups: list[_Group] = []

    def __len__(self) -> int:
        return len(self.clients)

    def set_up(self, request: SetUp) -> dict[str, Report]:
        self._request = request
        reports: dict[str, Report] = {}
        for clients, data_bytes in self._divide():
            group = _Group(range(len(reports), len(reports) + len(clients)), data_bytes, None)
            group.loaded = InProcess(Party(clients, self.method))
            reports |= group.loaded.set_up(request)
            self._groups.append(group)
            self._put_away(group)
        return reports

    def _divide(self) -> Iterator[tuple[dict[str, Bound], int]]:
        """Load clients in order, and close a group when the next would overfill it."""
        group: dict[str, Bound] = {}
        data = 0
        estimate = self.method.memory
        on_cpu = torch.get_default_device().type == "cpu"
        for position, (name, load) in enumerate(self.clients.items()):
            bound = load()
            own = int(DATA_COPIES * estimate.data_copies * memory.bytes_in(bound.arguments))
            if position == 0:
                dim = self._dim(bound)
                state, working = estimate.client_bytes(dim)
                most = self._share_room(estimate.server_bytes(dim), own + state + working)
                most_data = self._most_data(bound) if on_cpu else math.inf
            count = len(group) + 1
            full = data + own + count * (state + working) > most or data + own > most_data
            if group and (full or (on_cpu and count * working > CPU_WORKING_BYTES)):
                yield group, data
                group = {}
                data = 0
            group[name], data = bound, data + own
        yield group, data

    def _share_room(self, server: int, client: int) -> float:
        """The bytes of the group at work. It and the server come before the groups that wait."""
        if server + client > self._room:
            warn(
                f"This fit may need {(server + client) / 2**30:.2g} GB, even with one client at a "
                f"time, and is allowed {self._room / 2**30:.2g} GB. Raise {memory.VARIABLE} if "
                "there is room. Otherwise use fewer shared values, or split a large client's rows.",
                PyrofedWarning,
            )
        at_work = max(WORKING_SHARE * (self._room - server), client)
        self._waiting_room = FILLED_SHARE * (self._room - server - at_work)
        return at_work

    def _most_data(self, bound: Bound) -> float:
        request = self._request
        rereads = self.method.memory.rereads_rows
        if not rereads or in_minibatches(bound, request.program, request.batching):
            return math.inf
        return DATA_COPIES * CACHE_BYTES

    def _dim(self, bound: Bound) -> int:
        sample = bound if self._request.batching is None else with_few_rows(bound)
        dim = count_shared(sample, self._request.program, self.method.memory.limit.most)
        self.method.memory.limit.check(dim)
        return dim

    def exchange(self, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        return add_up(self._total(group, envelope, chosen) for group in self._groups)

    def _total(self, group: _Group, envelope: Envelope, chosen: Sequence[int] | None) -> Total:
        own = parts.within(group.positions, chosen)
        if own == []:
            states = self._states_of(group)
            group.states = envelope.states_after(states, envelope.base_state(states))
            self._put_away(group)
            return Total()
        with self._turn(group) as clients:
            return clients.exchange(envelope, own)

    @property
    def states(self) -> dict[str, Any]:
        if len(self._groups) == 1:
            return self._states_of(self._groups[0])
        by_group = [(group.positions, self._states_of(group)) for group in self._groups]
        return parts.join_states(by_group, len(self))

    @states.setter
    def states(self, states: dict[str, Any]) -> None:
        for group in self._groups:
            group.states = parts.cut(states, group.positions)
            self._put_away(group)

    def identity(self) -> identity.Identity:
        by_group = []
        for group in self._groups:
            with self._turn(group) as clients:
                by_group.append((group.positions, clients.identity()))
        return identity.combine(self.names, by_group)

    @cached_property
    def _spill_file(self) -> memory.SpillFile:
        return memory.SpillFile()

    def _states_of(self, group: _Group) -> dict[str, Any]:
        return self._spill_file.get(group.positions.start) if group.states is None else group.states

    @contextmanager
    def _turn(self, group: _Group) -> Iterator[InProcess]:
        clients = group.loaded = group.loaded or self._reload(group)
        clients.states = self._states_of(group)
        yield clients
        group.states = clients.states
        clients.states = {}
        self._put_away(group)

    def _reload(self, group: _Group) -> InProcess:
        clients = {self.names[i]: self.clients[self.names[i]]() for i in group.positions}
        if changed := identity.hashes(clients.values()).items() - (group.hashes or {}).items():
            raise DataError(
                f"Loaded again, {min(changed)[0]} is not what it was. Clients that do not all fit "
                "in memory are loaded for each exchange, and must give the same rows each time."
            )
        loaded = InProcess(Party(clients, self.method))
        loaded.set_up(self._request)
        return loaded

    def _put_away(self, group: _Group) -> None:
        """After a group's turn, drop its data and write its state to disk unless there is room.

        A group that holds all the clients stays in memory, since it must fit there for its turn.
        """
        if len(group.positions) == len(self):
            return
        others = self._kept_bytes - group.kept_bytes
        free = self._waiting_room - others
        if group.loaded is not None and group.data_bytes > free:
            group.hashes = group.hashes or identity.hashes(group.loaded.party.clients.values())
            group.loaded = None
        kept = group.data_bytes if group.loaded else 0
        state = memory.bytes_in(group.states)
        if state and kept + state > free:
            self._spill_file.put(group.positions.start, group.states)
            group.states = None
            state = 0
        group.kept_bytes = kept + state
        self._kept_bytes = others + kept + state

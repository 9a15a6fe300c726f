"""Which of a model's arguments hold rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.sites import Role

#: True while a model's rows are counted for a census, or its convexity is tested. A likelihood that
#: couples them, as Cox's does, then gives terms with the same design in which each stands alone.
ROWS_APART = ContextVar("rows_apart", default=False)


@contextmanager
def rows_apart() -> Iterator[None]:
    token = ROWS_APART.set(True)
    try:
        yield
    finally:
        ROWS_APART.reset(token)


@dataclass(frozen=True)
class Rows:
    #: Tensor arguments whose first axis runs over rows.
    arguments: tuple[str, ...] = ()
    #: Integer arguments that equal the number of rows.
    counts: tuple[str, ...] = ()
    #: Site → the axis of its terms that runs over rows. None if rows cannot be padded or split.
    axes: dict[str, int] | None = None

    def count(self, bound: Bound) -> int:
        return len(bound.arguments[self.arguments[0]]) if self.arguments else 1

    def take(self, bound: Bound, index: Tensor | slice) -> Bound:
        """The client with only these rows. A slice must lie within them, and copies nothing."""
        taken = {key: bound.arguments[key][index] for key in self.arguments}
        count = index.stop - index.start if isinstance(index, slice) else len(index)
        return bound.given({**taken, **dict.fromkeys(self.counts, count)})

    def join(self, clients: Sequence[Bound]) -> Bound:
        """One client that holds all these clients' rows."""
        if len(clients) == 1:
            return clients[0]
        joined = {key: torch.cat([c.arguments[key] for c in clients]) for key in self.arguments}
        return clients[0].given(joined | dict.fromkeys(self.counts, sum(map(self.count, clients))))

    def pools(self, clients: Sequence[Bound], most: int) -> Iterator[range]:
        """Consecutive clients with at most ``most`` rows in all. A larger client is alone."""
        first = 0
        size = 0
        for position, bound in enumerate(clients):
            size += self.count(bound)
            if size > most and position > first:
                yield range(first, position)
                first = position
                size = self.count(bound)
        yield range(first, len(clients))


def guess_rows(clients: Sequence[Bound], sites: Sites) -> Rows:
    """Guess the arguments that hold rows: a set of them that are equally long within each client.

    If there are several such sets, the one as long as the outcomes is preferred, and then one whose
    length differs between clients. ``sites`` is a run on the first client.
    """
    by_lengths = defaultdict(list)
    for key, tensor in clients[0].tensors.items():
        if tensor.dim():
            by_lengths[tuple(len(bound.arguments[key]) for bound in clients)].append(key)
    if not by_lengths:
        return Rows()
    shapes = [site.value.shape for site in with_role(sites, Role.OBSERVED).values()]

    def plausibility(lengths: tuple[int, ...]) -> tuple[int, ...]:
        leading = any(shape[:1] == lengths[:1] for shape in shapes)
        return leading, any(lengths[0] in s for s in shapes), len(set(lengths)) > 1, lengths[0]

    lengths = max(by_lengths, key=plausibility)
    if 0 in lengths and any(other != lengths and len(set(other)) > 1 for other in by_lengths):
        return Rows()  # a client lacks this kind of row, but there is another kind
    counts = [
        key
        for key, value in clients[0].arguments.items()
        if type(value) is int and tuple(bound.arguments[key] for bound in clients) == lengths
    ]
    return Rows(tuple(by_lengths[lengths]), tuple(counts))


def rows_by_length(bound: Bound) -> Rows:
    """A guess that needs no run of the model: the commonest length is the number of rows."""
    lengths = {key: len(tensor) for key, tensor in bound.tensors.items() if tensor.dim()}
    votes = Counter(lengths.values())
    count = max(votes, key=lambda length: (votes[length], length), default=None)
    counts = [k for k, value in bound.arguments.items() if type(value) is int and value == count]
    return Rows(tuple(key for key in lengths if lengths[key] == count), tuple(counts))


def differ_only_in_rows(clients: Sequence[Bound], rows: Rows) -> bool:
    first = clients[0].arguments
    others = [key for key in first if key not in (*rows.arguments, *rows.counts)]

    def is_same(one: object, other: object) -> bool:
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            return one.equal(other)
        return one is other or (isinstance(one, int | str) and one == other)

    return all(is_same(bound.arguments[key], first[key]) for bound in clients for key in others)

"""The rows of clients that share a model, from which minibatches are taken."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.rows import Rows
from pyrofed.training.graphs.frozen import Split


@dataclass(frozen=True, eq=False)
class RowTable:
    """Tensor arguments, joined so that one graph serves all the clients."""

    #: The rows of one client after another's or, for an argument without rows, a stack.
    columns: dict[str, Tensor]
    #: The client of each row.
    owners: Tensor
    rows: Rows

    @classmethod
    def join(cls, clients: Sequence[Bound], rows: Rows, dtype: torch.dtype) -> RowTable:
        def column(key: str) -> Tensor:
            parts = [in_type(bound.arguments[key], dtype) for bound in clients]
            return torch.cat(parts) if key in rows.arguments else torch.stack(parts)

        owners = owners_of([rows.count(bound) for bound in clients])
        return cls({key: column(key) for key in clients[0].tensors}, owners, rows)

    def take(self, index: Tensor) -> list[Tensor]:
        """Each argument for some rows of one client."""
        return [
            column.index_select(0, index)
            if key in self.rows.arguments
            else column.index_select(0, self.owners[index[:1]])[0]
            for key, column in self.columns.items()
        ]

    @torch.no_grad()
    def with_features(self, split: Split, width: int) -> FeatureTable:
        """With what a graph's frozen part makes of each row."""
        columns: list[Tensor] = []
        for index in self.minibatches(width):
            features = split.frozen(*self.take(index))
            columns = columns or [
                f.new_empty(len(self.owners), f.numel() // width) for f in features
            ]
            for column, feature in zip(columns, features, strict=True):
                column[index] = feature.reshape(width, -1)
        shapes = [feature.shape[1:] for feature in features]
        return FeatureTable(self.columns, self.owners, self.rows, columns, shapes)

    def minibatches(self, width: int) -> Iterator[Tensor]:
        """Of each client in turn, with the last filled up by repeats."""
        for own in torch.arange(len(self.owners)).split(self.owners.bincount().tolist()):
            for index in own.split(width):
                yield index[torch.arange(width) % len(index)]


@dataclass(frozen=True, eq=False)
class FeatureTable(RowTable):
    """Its minibatches end in their features."""

    #: Each is (rows, numbers).
    features: list[Tensor]
    #: Of a minibatch's features, after their first axis.
    shapes: list[torch.Size]

    def take(self, index: Tensor) -> list[Tensor]:
        features = zip(self.features, self.shapes, strict=True)
        return [*super().take(index), *(f.index_select(0, index).view(-1, *s) for f, s in features)]


@dataclass(frozen=True, eq=False)
class LoadedTable(RowTable):
    """It has no columns: a minibatch is loaded when it is taken, and has its own shapes."""

    clients: Sequence[Bound]
    #: Each client's first row.
    firsts: list[int]

    @classmethod
    def of(cls, clients: Sequence[Bound], rows: Rows) -> LoadedTable:
        counts = [len(bound.source or ()) for bound in clients]
        return cls({}, owners_of(counts), rows, clients, list(accumulate(counts, initial=0)))

    def take(self, index: Tensor) -> list[Tensor]:
        owner = int(self.owners[index[0]])
        loaded = self.clients[owner].loaded(index.cpu().numpy() - self.firsts[owner])
        return list(loaded.tensors.values())


def table_of(clients: Sequence[Bound], rows: Rows, dtype: torch.dtype) -> RowTable:
    is_loaded = clients[0].source is not None
    return LoadedTable.of(clients, rows) if is_loaded else RowTable.join(clients, rows, dtype)


def owners_of(counts: Sequence[int]) -> Tensor:
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))


def in_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor

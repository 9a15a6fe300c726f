"""Trees with a leading axis over clients, cut into parts and joined again."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from pyrofed.io.records import map_tensors

#: Some clients' positions among all, and a tree over those clients.
Part = tuple[Sequence[int], Any]


def within(positions: Sequence[int], chosen: Sequence[int] | None) -> list[int] | None:
    """The chosen clients of a part, by their positions in it."""
    if chosen is None:
        return None
    wanted = set(chosen)
    return [place for place, position in enumerate(positions) if position in wanted]


def cut(tree: Any, positions: Sequence[int]) -> Any:
    return map_tensors(itemgetter(torch.tensor(positions, dtype=torch.long)), tree)


def join(parts: Sequence[Part], count: int) -> Any:
    """Clients that no part has a tree for get zeros. If there is no tree at all, this is None."""
    whole = None
    for positions, tree in parts:
        if tree is not None:
            if whole is None:
                whole = map_tensors(lambda t: t.new_zeros(count, *t.shape[1:]), tree)
            index = torch.tensor(positions)
            map_tensors(
                lambda all_, own, i=index: all_.index_copy_(0, i, own.to(all_)), whole, tree
            )
    return whole


def join_states(parts: Sequence[Part], count: int) -> dict[str, Any]:
    """Each part's states are by exchange, and all parts keep the same exchanges."""
    return {key: join([(p, states[key]) for p, states in parts], count) for key in parts[0][1]}

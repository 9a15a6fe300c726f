"""Ways to deal one data set out to simulated clients. Each gives every client's row numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import require, require_count, require_positive


def iid(rows: int, clients: int, seed: int = 0) -> list[Tensor]:
    """Equal shares of the rows, at random."""
    require_count("rows", rows)
    _require_enough(rows, clients)
    return _as_tensors(np.array_split(np.random.default_rng(seed).permutation(rows), clients))


def dirichlet(
    labels: Any,
    clients: int,
    concentration: float = 0.5,
    size_concentration: float | None = None,
    seed: int = 0,
) -> list[Tensor]:
    """Label skew: each client's mix of classes is drawn from a symmetric Dirichlet.

    Every row goes to one client, and every client gets at least one.

    Args:
        labels: The class of each row.
        clients: The number of clients.
        concentration: Smaller values give each client fewer classes.
        size_concentration: The same for the clients' sizes. None makes them about equal.
        seed: The same seed gives the same partition.
    """
    classes = _classes(labels)
    rng = np.random.default_rng(seed)
    _require_enough(len(classes), clients)
    require_positive("concentration", concentration)
    wanted = rng.dirichlet(np.full(classes.max() + 1, concentration), clients)
    if size_concentration is not None:
        require_positive("size_concentration", size_concentration)
        wanted *= rng.dirichlet(np.full(clients, size_concentration))[:, None]
    owners = np.empty(len(classes), dtype=int)
    # The tiny share lets a class that nobody wants go to everybody.
    for label, shares in enumerate(wanted.T + 1e-300):
        rows = rng.permutation(np.flatnonzero(classes == label))
        owners[rows] = np.searchsorted(
            shares.cumsum() / shares.sum(), (np.arange(len(rows)) + 0.5) / len(rows)
        )
    # A client that got no rows takes one from the largest.
    for empty in np.setdiff1d(np.arange(clients), owners):
        owners[np.argmax(owners == np.bincount(owners).argmax())] = empty
    return by_owner(owners)


def shards(labels: Any, clients: int, per_client: int = 2, seed: int = 0) -> list[Tensor]:
    """Sort the rows by class, cut them into equal shards, and deal each client ``per_client``."""
    classes = _classes(labels)
    rng = np.random.default_rng(seed)
    require_count("per_client", per_client)
    _require_enough(len(classes) // per_client, clients)
    pieces = np.array_split(np.lexsort((rng.random(len(classes)), classes)), clients * per_client)
    dealt = rng.permutation(len(pieces)).reshape(clients, per_client)
    return _as_tensors([np.concatenate([pieces[piece] for piece in own]) for own in dealt])


def by_owner(owners: Any) -> list[Tensor]:
    """From the number of each row's client. Rows with a negative number go to nobody."""
    owners = np.asarray(owners)
    require(
        owners.ndim == 1 and owners.dtype.kind in "iu",
        "`owners` must hold one integer for each row.",
    )
    return _as_tensors([np.flatnonzero(owners == k) for k in np.unique(owners[owners >= 0])])


def _classes(labels: Any) -> np.ndarray:
    labels = np.asarray(labels)
    require(labels.ndim == 1, f"`labels` must hold one class for each row, not {labels.shape}.")
    return np.unique(labels, return_inverse=True)[1]


def _require_enough(most: int, clients: int) -> None:
    require_count("clients", clients)
    require(clients <= most, f"The rows are enough for {most} clients, not for {clients}.")


def _as_tensors(parts: list[np.ndarray]) -> list[Tensor]:
    return [torch.from_numpy(np.sort(part)) for part in parts]

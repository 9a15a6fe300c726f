"""A fit's clients before any of their data is loaded or copied."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any

import torch

from pyrofed.gaussians.global_seeds import seeded
from pyrofed.gaussians.noise import derive_seed
from pyrofed.model.inputs.clients import Binder, Client, listed_clients
from pyrofed.model.inputs.data import Arguments, Bound, Model
from pyrofed.model.runs.scope import GLOBAL_STATE

#: A client costs about as much as this many rows more than it has.
OVERHEAD_ROWS = 20


class Roster:
    """Create it outside `isolated`: functions that load data get the defaults in force then."""

    def __init__(self, clients: Any) -> None:
        self.clients = listed_clients(clients)
        with GLOBAL_STATE:
            self._dtype = torch.get_default_dtype()
            self._device = torch.get_default_device()

    @property
    def own_models(self) -> list[Model]:
        return list(
            {id(c.model): c.model for c in self.clients.values() if callable(c.model)}.values()
        )

    def loaders(self, model: Model, constants: Arguments) -> dict[str, Callable[[], Bound]]:
        binder = Binder(model, constants, on_demand=True)
        return {name: partial(self._bind, name, binder) for name in self.clients}

    def weights(self) -> list[float]:
        """Each client's cost. One whose rows are unknown is taken to be average."""
        rows = [client.rows or _rows(client.data) for client in self.clients.values()]
        average = fmean([count for count in rows if count] or [0])
        return [(count or average) + OVERHEAD_ROWS for count in rows]

    def _bind(self, name: str, binder: Binder) -> Bound:
        return binder.bind(name, self.loaded(name))

    def loaded(self, name: str) -> Client:
        if not callable(self.clients[name].data):
            return self.clients[name]
        with ExitStack() as stack:
            # Random rows must not depend on which clients this process loaded before.
            stack.enter_context(seeded(derive_seed("load", name), self._device))
            if self._device != torch.get_default_device():
                stack.enter_context(self._device)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            return self.clients[name].loaded(f"client {name!r}")


def _rows(data: Any) -> int:
    if isinstance(data, Mapping | tuple):
        return max(map(_rows, data.values() if isinstance(data, Mapping) else data), default=0)
    return len(data) if isinstance(data, list) else (getattr(data, "shape", None) or [0])[0]

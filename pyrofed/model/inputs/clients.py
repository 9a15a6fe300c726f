"""A fit's clients by name, from the forms that users give, each bound to its model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.errors import DataError, PyrofedError, require, require_count
from pyrofed.model.inputs.columns import (
    require_same_columns,
)
from pyrofed.model.inputs.data import Arguments, Bound, Order, bind, without_data
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.inputs.signature import Model, layers
from pyrofed.model.inputs.sources import row_source

#: The rows in a sample. That is a prime, so that their axis is not mistaken for one of a layer.
SAMPLED_ROWS = 23


@dataclass(frozen=True)
class Client:
    """One client's data and, optionally, its own model over the same shared sites.

    Args:
        data: The data, or a function without arguments that loads it.
        model: The client's own model.
        rows: Roughly how many rows that function loads. It only helps to balance ranks.
    """

    data: Any
    model: Model | None = None
    rows: int | None = None

    def __post_init__(self) -> None:
        if self.rows is not None:
            require_count("rows", self.rows)

    def loaded(self, owner: str) -> Client:
        if not callable(self.data):
            return self
        try:
            return replace(self, data=self.data())
        except PyrofedError:
            raise
        except Exception as error:  # its message may quote data, so is only chained
            raise DataError(
                f"Loading the data of {owner} raised {type(error).__name__}; see above."
            ) from error


def named_clients(clients: Any) -> dict[str, Client]:
    """`listed_clients`, with all their data loaded."""
    return {name: c.loaded(f"client {name!r}") for name, c in listed_clients(clients).items()}


def listed_clients(clients: Any) -> dict[str, Client]:
    """Clients by name, from a mapping, a sequence or a pandas ``groupby``."""
    if isinstance(clients, pd.api.typing.DataFrameGroupBy):
        clients = _groups(clients)
    if isinstance(clients, Sequence) and not isinstance(clients, str):
        clients = dict(enumerate(clients))
    require(
        not isinstance(clients, Remote),
        "This would need a figure for each row, and a study's sites send only sums. Leave the "
        "study out, or make this call at a site, on its own rows.",
    )
    require(
        isinstance(clients, Mapping),
        "`clients` must be a mapping from name to data, or a sequence, not a "
        f"{type(clients).__name__}. To split one table, pass `table.groupby(column)`.",
    )
    named = {str(k): v if isinstance(v, Client) else Client(v) for k, v in clients.items()}
    require(len(named) > 0, "`clients` is empty.")
    require(len(named) == len(clients), "Two clients have names that read the same as text.")
    return named


def _groups(grouped: Any) -> dict[Any, pd.DataFrame]:
    tables = {k[0] if isinstance(k, tuple) and len(k) == 1 else k: t for k, t in grouped}
    if sum(map(len, tables.values())) < len(grouped.obj):
        raise DataError(
            "Some rows have no value in the column that names their client, and `groupby` would "
            "leave them out. Fill it in, or drop those rows."
        )
    return tables


def bind_clients(model: Model, clients: Any, constants: Arguments) -> dict[str, Bound]:
    binder = Binder(model, constants)
    return {name: binder.bind(name, client) for name, client in named_clients(clients).items()}


class Binder:
    """Binds a fit's clients. Those with one model function all follow the first one's `Order`."""

    def __init__(self, model: Model, constants: Arguments, on_demand: bool = False) -> None:
        """With ``on_demand``, only a sample of a dataset or of a sparse matrix is loaded."""
        self._on_demand = on_demand
        self._common = without_data(model, constants)
        self._constants = constants
        self._orders: dict[int, Order] = {}
        #: The first client that named the columns of each function's argument.
        self._holders: dict[tuple[int, str], str] = {}

    def bind(self, name: str, client: Client) -> Bound:
        model = self._common.model if client.model is None else client.model
        require(callable(model), f"The model of client {name!r} is not callable.")
        function = id(layers(model)[-1])
        order = self._orders.get(function, Order())
        bound = self._bound(f"client {name!r}", model, client.data, order)
        for key, names in bound.columns.items():
            holder = self._holders.setdefault((function, key), bound.owner)
            require_same_columns({key: names}, bound.owner, order.columns, holder)
        self._orders[function] = Order(
            order.arguments or list(bound.arguments), order.columns | bound.columns
        )
        return bound if model is self._common.model else replace(bound, common=self._common)

    def _bound(self, owner: str, model: Model, data: Any, order: Order) -> Bound:
        source = row_source(data, owner)
        if source is None or not self._on_demand:
            data = data if source is None else source.for_fit()
            return bind(owner, model, data, self._constants, order)
        count = min(len(source), SAMPLED_ROWS)
        sample = source.take(np.arange(count) * len(source) // count)
        return replace(bind(owner, model, sample, self._constants, order), source=source)

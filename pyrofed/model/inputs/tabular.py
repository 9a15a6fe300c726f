"""The base class of a formula, by which lower layers know a model that reads tables itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyrofed.model.inputs.signature import layers


@dataclass(frozen=True, eq=False)
class Beside:
    """A client's rows, whose groups are to be numbered together with those of its other rows."""

    rows: Any
    other: Any


class TabularModel(ABC):
    """A model that makes its own arguments from a table, and names what it reports."""

    #: Its local sites.
    local: tuple[str, ...]
    #: Whether a row's likelihood is meant to depend on the client's other rows.
    coupled_rows: bool
    #: The site of its outcome.
    outcome: str
    #: The observed sites that model a covariate. They are fitted, but not predicted or scored.
    covariate_sites: tuple[str, ...]
    #: An argument that is a matrix → the names of its columns.
    column_names: dict[str, tuple[str, ...]]
    #: What `report` gives → an axis of it → the labels along that axis.
    labels: dict[str, dict[int, tuple[str, ...]]]
    #: What a reader of its results must know.
    notes: tuple[str, ...]

    @abstractmethod
    def __call__(self, **arguments: Any) -> None: ...

    @abstractmethod
    def arguments(self, table: Any, owner: str = ..., new: bool = ...) -> dict[str, Any]:
        """From a copy of one client's rows. ``new`` rows are to be predicted, without outcomes."""

    @abstractmethod
    def report(self, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What a user reads in place of the shared sites. Both have a leading axis of draws."""

    @abstractmethod
    def report_local(self, local: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same for one client's local sites."""


def tabular(model: Any) -> TabularModel | None:
    """The formula inside a model's handlers, if it is one."""
    inner = layers(model)[-1]
    return inner if isinstance(inner, TabularModel) else None

"""The base class of a study, by which lower layers know that its rows are elsewhere."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any


class Remote(ABC):
    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """Those of its sites."""

    @abstractmethod
    def reach(self, *about: Any) -> AbstractContextManager[Any]:
        """Its `Clients`. ``about`` is the prior of each result that they will be asked about."""

"""The base class of a study, by which lower layers know that its rows are elsewhere."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any


class Remote(ABC):
    @abstractmethod
    def reach(self, about: Any = None) -> AbstractContextManager[Any]:
        """Its `Clients`. ``about`` is the prior of the result that they will be asked about."""

"""Clients whose rows are not at hand."""

from abc import ABC, abstractmethod
from typing import Any


class Remote(ABC):
    @abstractmethod
    def ask(self, question: Any, about: Any = None) -> list[Any]:
        """Each client's answer. ``about`` is the prior of the result that the question concerns."""

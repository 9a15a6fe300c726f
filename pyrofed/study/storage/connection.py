"""A storage that is connected on use, and again after each failure."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TypeVar

from pyrofed.errors import PyrofedError, StudyError
from pyrofed.study.storage.addresses import open_storage
from pyrofed.study.storage.base import Storage

Result = TypeVar("Result")


class Unreachable(StudyError):
    """The exchange folder cannot be read or written, which may pass."""


class Connection:
    def __init__(self, exchange: str, patience: float) -> None:
        self._exchange = exchange
        self._patience = patience
        self._storage: Storage | None = None

    def run(self, work: Callable[[Storage], Result]) -> Result:
        if self._storage is not None:
            try:
                return self._attempt(work)
            except StudyError:
                pass  # a firewall may have dropped it, or its credentials have been renewed
        return self._attempt(work)

    def _attempt(self, work: Callable[[Storage], Result]) -> Result:
        try:
            if self._storage is None:
                self._storage = open_storage(self._exchange, self._patience)
                self._close = weakref.finalize(self, self._storage.close)
            return work(self._storage)
        except BaseException as error:
            if self._storage is not None:
                self._storage = None
                self._close()
            if isinstance(error, PyrofedError) or not isinstance(error, Exception):
                raise
            # Each kind of storage has errors of its own.
            raise Unreachable(f"Cannot use the exchange folder: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__

"""The memory of a client at work, as the bytes of the tensors that it has made and still holds."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from pyrofed.federation.in_process import InProcess
from pyrofed.federation.memory import bytes_in
from pyrofed.support.internals import DispatchMode, leaves


class ClientMemory(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.held: dict[int, int] = {}
        self.total = 0
        #: The most that was held during each exchange, with its request.
        self.peaks: list[int] = []
        self._peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if (key := storage.data_ptr()) not in given and key not in self.held:
                self.held[key] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._release, key)
        self._peak = max(self._peak, self.total)
        return result

    def _release(self, key: int) -> None:
        self.total -= self.held.pop(key)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The clients' side of a fit, and not the server's."""

        def watched(step: Callable[..., Any]) -> Callable[..., Any]:
            def call(clients: InProcess, request: Any, *rest: Any) -> Any:
                self._peak = self.total
                with self:
                    reply = step(clients, request, *rest)
                self.peaks.append(self._peak + bytes_in(request))
                return reply

            return call

        steps = {name: watched(getattr(InProcess, name)) for name in ("set_up", "answer")}
        with patch.multiple(InProcess, **steps):  # type: ignore[call-overload]
            yield


def _storages(tree: Any) -> list[Any]:
    tensors = (leaf for leaf in leaves(tree) if type(leaf) is Tensor)
    return [tensor.untyped_storage() for tensor in tensors]

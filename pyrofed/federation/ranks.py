"""The processes of a torch.distributed job, as one leader that asks and others that answer.

A rank that fails answers with its failure. The leader then ends the others, each with that cause.
"""

from __future__ import annotations

import atexit
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
import torch.distributed as distributed

from pyrofed import errors
from pyrofed.errors import PyrofedError, RankError
from pyrofed.federation.heartbeat import VARIABLE, WatchedGroup, allowed_silence
from pyrofed.io.records import decode, encode, record

END = "end"


@record("RankFailure")
class RankFailure:
    rank: int
    #: The name of the error's class.
    kind: str
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException, rank: int) -> RankFailure:
        message = str(error)
        cause = error.__cause__
        if cause is not None:
            message += f" It was caused by {type(cause).__name__}: {cause}"
        # A subclass that only pyrofed's own code knows goes as the public class above it.
        public = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        name = next(public, type(error)).__name__
        return cls(rank, name, message, "".join(traceback.format_exception(error)))

    def error(self) -> PyrofedError:
        """Our own errors keep their class, so that one `except` serves every rank."""
        kind: Any = getattr(errors, self.kind, object)
        kind = kind if issubclass(kind, PyrofedError) else RankError
        error = kind(f"Rank {self.rank} failed with {self.kind}: {self.message}")
        error.add_note(f"On rank {self.rank}:\n{self.traceback}")
        return error


class Ranks:
    #: Whether a fit is using the ranks. Another, started by its callback, stays in its process.
    busy = False

    def __init__(self) -> None:
        self.rank = distributed.get_rank()
        self.count = distributed.get_world_size()
        #: Whether any rank has had a Ctrl-C, as far as this one knows.
        self.interrupted = False
        self._error: BaseException | None = None
        self._failure: RankFailure | None = None
        self._ended = False
        #: The ranks whose answers the leader has yet to take.
        self._others: Iterator[int] = iter(())

    @classmethod
    def launched(cls) -> Ranks | None:
        """None unless this process is one of several in a job."""
        if cls.busy or not distributed.is_available():
            return None
        if not distributed.is_initialized():
            if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
                return None
            distributed.init_process_group("gloo")
            atexit.register(_leave)
        return cls() if distributed.get_world_size() > 1 else None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def device(self, asked: torch.device | str | None) -> torch.device | str | None:
        """The ranks of a machine take its GPUs in turn, unless the user has named a device."""
        if asked not in (None, "cuda", torch.device("cuda")) or not torch.cuda.is_available():
            return asked
        index = int(os.environ.get("LOCAL_RANK", self.rank))
        return torch.device("cuda", index % torch.cuda.device_count())

    @contextmanager
    def together(self) -> Iterator[None]:
        """Whatever is raised inside, on any rank, ends them all."""
        silence = allowed_silence()
        with self._connected():
            watched = WatchedGroup(silence)
        self._group = watched.group
        Ranks.busy = True
        try:
            with self._deferring_interrupts():
                yield
        except BaseException as error:
            with suppress(BaseException):  # this rank's own error is the one to report
                self._abort(error)
            raise
        finally:
            Ranks.busy = False
            watched.close()

    def _abort(self, error: BaseException) -> None:
        def fail(*_: Any) -> None:
            raise error

        if not self._ended and self.leads:
            self.end(self._failure or RankFailure.of(error, self.rank))
        elif not self._ended:
            self.serve(fail)

    def ask(self, answer: Callable[..., Any], name: str, *arguments: Any) -> Iterator[Any]:
        """On the leader: each rank's ``answer(name, *arguments)`` in turn, its own first.

        They are received one at a time, so that a sum of them needs the memory of only one.
        """
        self._broadcast((name, arguments))
        self._others = iter(range(1, self.count))
        answers = chain([self._attempt(answer, name, arguments)], map(self._receive, self._others))
        for given in answers:
            if isinstance(given, RankFailure):
                self._failure = given
                raise self._error or given.error()
            yield given

    def serve(self, answer: Callable[..., Any]) -> Any:
        """On the others: answer until the leader ends, and return what it ends with."""
        while (question := self._broadcast(None))[0] != END:
            self._send(self._attempt(answer, *question))
        self._ended = True
        if isinstance(ending := question[1], RankFailure):
            raise self._error or ending.error()
        return ending

    def end(self, ending: Any) -> None:
        if not self._ended:  # a second Ctrl-C may have left the ranks out of step
            for rank in self._others:  # after a failure, some still wait to hand theirs over
                self._receive(rank)
            self._broadcast((END, ending))
        self._ended = True

    def _attempt(self, answer: Callable[..., Any], name: str, arguments: Sequence[Any]) -> Any:
        try:
            return answer(name, *arguments)
        except BaseException as error:
            if self._ended:
                raise
            self._error = error
            return RankFailure.of(error, self.rank)

    def _send(self, answer: Any) -> None:
        message = encode(answer)
        with self._connected():
            distributed.send_object_list([message, self.interrupted], 0, self._group)

    def _receive(self, rank: int) -> Any:
        box: list[Any] = [None, None]
        with self._connected():
            distributed.recv_object_list(box, rank, self._group)
        message, interrupted = box
        self.interrupted |= interrupted
        return decode(message)

    def _broadcast(self, tree: Any) -> Any:
        box = [encode(tree) if self.leads else b""]
        with self._connected():
            distributed.broadcast_object_list(box, 0, self._group)
        return tree if self.leads else decode(box[0])

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            with torch.device("cpu"):
                yield
        except BaseException as error:
            self._ended = True  # the ranks are out of step, and nothing more can be said
            if not isinstance(error, RuntimeError):
                raise
            raise RankError(
                f"Rank {self.rank} lost its connection to another, which was killed, ran out of "
                f"memory, or was silent for longer than {VARIABLE} allows. With `checkpoint=`, "
                "the same call resumes."
            ) from error

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """A first Ctrl-C waits for the end of the exchange, when all ranks are in step."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def note(*_: Any) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, usual)

        usual = signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()

"""Taking the cost of Python and of kernel launches out of a step on a GPU."""

from __future__ import annotations

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pyrofed.support import internals
from pyrofed.support.slowdowns import note_slowdown

Function = Callable[..., Any]
#: Every optimiser, type and setting has its own kernel, and torch would stop compiling at eight.
MOST_KERNELS = 256


def captures(tensor: Tensor) -> bool:
    """Whether steps on this tensor's device are fused and replayed as graphs."""
    return tensor.is_cuda


class Fused:
    """Elementwise work as one compiled kernel or, where nothing can compile it, as it is."""

    def __init__(self, function: Function) -> None:
        self._plain = function
        self._compiled: Function | None = torch.compile(function, dynamic=True)

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is not None:
            try:
                with internals.compiler_settings(MOST_KERNELS):
                    return self._compiled(*arguments)
            except internals.compiler_error():
                self._compiled = None
        note_slowdown("the optimiser's steps are not fused", "`torch.compile` failed")
        return self._plain(*arguments)


fused = cache(Fused)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor | None

    def __call__(self, *inputs: Tensor) -> Tensor | None:
        for held, tensor in zip(self.inputs, inputs, strict=True):
            held.copy_(tensor)
        self.graph.replay()
        return None if self.output is None else self.output.clone()


class Replays:
    """Functions that are replayed as CUDA graphs, in memory that they share.

    A function's first call lets libraries choose their kernels, and its second shows whether it
    waits for the GPU, which no graph can. Later calls are replays.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device)
        self._memory = torch.cuda.graph_pool_handle()
        self._calls: Counter[Hashable] = Counter()
        self._ready: dict[Hashable, Function] = {}

    def call(self, key: Hashable, function: Function, *inputs: Tensor) -> Any:
        """``key`` stands for the function, the buffers that it changes, and its inputs' shapes."""
        if key in self._ready:
            return self._ready[key](*inputs)
        self._calls[key] += 1
        inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
        with _on(self._stream):
            if self._calls[key] == 1:
                return function(*inputs)
            output, waits = _run_detecting_waits(function, inputs)
            if waits:
                note_slowdown("steps are not replayed as CUDA graphs", "a step waits for the GPU")
            self._ready[key] = function if waits else self._capture(function, inputs)
        return output

    def _capture(self, function: Function, inputs: Sequence[Tensor]) -> _Captured:
        """This records the work without doing it."""
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing an earlier fit's graph would spoil the capture
        graph.capture_begin(self._memory, capture_error_mode="thread_local")
        try:
            return _Captured(graph, list(inputs), function(*inputs))
        finally:
            if collecting:
                gc.enable()
            graph.capture_end()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    main = torch.cuda.current_stream(stream.device)
    stream.wait_stream(main)
    with torch.cuda.stream(stream):
        yield
    main.wait_stream(stream)


def _run_detecting_waits(function: Function, inputs: Sequence[Tensor]) -> tuple[Any, bool]:
    """The function's output, and whether it waited for the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            output = function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return output, any("called a synchronizing" in str(warning.message) for warning in caught)

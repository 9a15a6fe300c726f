"""Taking the cost of Python and of kernel launches out of a step on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., None]


class Fused:
    """An in-place update as one compiled kernel or, where nothing can compile it, as it is."""

    def __init__(self, update: Step) -> None:
        self._plain = update
        self._update: Step = torch.compile(update, dynamic=True)

    def __call__(self, *arguments: Any) -> None:
        try:
            self._update(*arguments)
        except torch._dynamo.exc.TorchDynamoException:  # raised before anything has run
            self._update = self._plain
            self._update(*arguments)


class Replayed:
    """A step that changes fixed buffers in place, replayed as a CUDA graph from its second call."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> None:
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            self._warm_up()
            return
        for held, tensor in zip(self._inputs, inputs, strict=True):
            held.copy_(tensor)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):  # which records the step without running it
                self._step(*self._inputs)
        self._graph.replay()

    def _warm_up(self) -> None:
        """Libraries must choose their kernels before a capture, and on a stream of their own."""
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            self._step(*self._inputs)
        main.wait_stream(side)

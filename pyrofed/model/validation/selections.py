"""Running a model on another selection of a client's rows, wherever those rows are held."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributions.transforms import Transform
from torch.overrides import TorchFunctionMode

from pyrofed.io.records import map_tensors, tensors_in
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.handlers import Message
from pyrofed.model.runs.program import Chooser, Program, Sites
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import Role


@dataclass(frozen=True, eq=False)
class ByArgument:
    """Rows along the first axis of known arguments."""

    bound: Bound
    rows: Rows

    @property
    def count(self) -> int:
        return self.rows.count(self.bound)

    @contextmanager
    def run(self, program: Program, index: Tensor, point: Chooser) -> Iterator[Sites]:
        yield program.run(self.rows.take(self.bound, index), point)


@dataclass(frozen=True, eq=False)
class ByLength:
    """Rows along any axis of this length, in any tensor that the model reads.

    That reaches lists, objects, closures and the outcomes of `poutine.condition`.
    """

    bound: Bound
    count: int

    @contextmanager
    def run(self, program: Program, index: Tensor, point: Chooser) -> Iterator[Sites]:
        arguments = self.bound.arguments
        counts = [key for key in arguments if type(arguments[key]) is int]
        resized = {key: len(index) for key in counts if arguments[key] == self.count}
        mode = _SelectOnUse(self.count, index)
        mode.leave_alone(self.bound.constants)

        def choose(message: Message, role: Role, transform: Transform) -> Tensor | None:
            mode.is_paused = True
            try:
                return mode.leave_alone(point(message, role, transform))
            finally:
                mode.is_paused = False

        with mode:
            yield program.run(self.bound.given(resized), choose)


#: Each one's `run` is a context that gives the sites of a run on some rows. Score them inside it.
Selection = ByArgument | ByLength


class _SelectOnUse(TorchFunctionMode):
    """Hands each operation the selected rows of any tensor that came from outside the run."""

    def __init__(self, count: int, index: Tensor) -> None:
        super().__init__()
        self.count = count
        self.index = index
        self.is_paused = False
        #: By `id`: each tensor seen, held so that its `id` is not reused, and its replacement.
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}

    def leave_alone(self, tree: Any) -> Any:
        for tensor in tensors_in(tuple(tree) if isinstance(tree, tuple) else tree):
            self._seen.setdefault(id(tensor), (tensor, tensor))
        return tree

    def _selected(self, tensor: Tensor) -> Tensor:
        if self.count not in tensor.shape or tensor.requires_grad:
            return tensor
        if id(tensor) not in self._seen:
            selected = tensor.index_select(tensor.shape.index(self.count), self.index)
            self._seen[id(tensor)] = tensor, self.leave_alone(selected)
        return self._seen[id(tensor)][1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.is_paused:
            args, kwargs = map_tensors(self._selected, (tuple(args), kwargs))
        return self.leave_alone(func(*args, **(kwargs or {})))

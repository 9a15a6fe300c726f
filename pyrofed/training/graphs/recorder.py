"""One run of a function, recorded as a graph of tensor operations.

torch's `make_fx` does this too, but importing it takes longer than a small fit does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Container, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tag, Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from pyrofed.model.runs.fastest import Obstacle
from pyrofed.support.internals import DispatchMode, leaves, storage_id

aten = torch.ops.aten

#: A node takes about as much memory as this many numbers.
NODE_NUMBERS = 1000
#: Ways to read a tensor that the dispatcher does not see.
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr"}


class ReadsValues(Obstacle):
    """What the function does depends on its inputs' values, so no one graph stands for it."""

    def __init__(self) -> None:
        super().__init__("it reads a tensor's values, as `.item()`, `if` and NumPy do")


class _Origin(IntEnum):
    """What a tensor comes from. A result has the greatest of its arguments'."""

    CONSTANT = 0
    #: Only inputs that an `if` may test.
    TESTABLE = 1
    INPUT = 2


def record_run(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    most_numbers: float = math.inf,
    branches_on: Container[int] | None = None,
) -> GraphModule:
    """Each node's ``meta["val"]`` has the shape, type and device of its result.

    All results stay in memory meanwhile, so it gives up once they have ``most_numbers``.

    With ``branches_on``, an `if` may test what comes from the inputs at those places. The graph
    then has one more output: a list of conditions, all true where the same branches are taken.
    """
    inputs = [tensor.detach() for tensor in inputs]  # distinct objects, even if one comes twice
    recorder = _Recorder(inputs, most_numbers, branches_on or ())
    with _Guard(recorder), recorder:
        outputs = function(*inputs)
    if branches_on is not None:
        outputs = *outputs, recorder.conditions
    recorder.graph.output(recorder.arguments(outputs))
    return GraphModule(recorder.constants, recorder.graph)


class _Recorder(DispatchMode):
    def __init__(
        self, inputs: Sequence[Tensor], most_numbers: float, branches_on: Container[int]
    ) -> None:
        super().__init__()
        self.room = most_numbers
        self.graph = Graph()
        self.constants = torch.nn.Module()
        #: By id. Holding each tensor keeps its id from being used again.
        self.nodes: dict[int, tuple[Tensor, Node]] = {}
        #: By storage.
        self.origins: dict[int, _Origin] = {}
        self.conditions: list[Tensor] = []
        for number, tensor in enumerate(inputs):
            origin = _Origin.TESTABLE if number in branches_on else _Origin.INPUT
            self._note(tensor, self.graph.placeholder(f"input_{number}"), origin)

    def origin(self, tree: Any) -> _Origin:
        storages = (storage_id(leaf) for leaf in leaves(tree) if isinstance(leaf, Tensor))
        return max(
            (self.origins.get(s, _Origin.CONSTANT) for s in storages), default=_Origin.CONSTANT
        )

    def varies(self, tree: Any) -> bool:
        return self.origin(tree) > _Origin.CONSTANT

    def arguments(self, tree: Any) -> Any:
        return map_aggregate(tree, lambda x: self._node(x) if isinstance(x, Tensor) else x)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        origin = self.origin((args, kwargs))
        if origin is _Origin.TESTABLE and _is_truth_test(func, args):
            taken = func(*args)
            condition = self.__torch_dispatch__(aten.eq.Scalar, types, (args[0], taken))
            self.conditions.append(condition)
            return taken
        if self.varies(_read_by(func, args)):
            raise ReadsValues
        recorded: Any
        if func is aten.lift_fresh.default:  # a new constant, which the function may write to
            target = aten.clone.default
            recorded = ((self._node(args[0].clone()),), {})
        else:
            target = func
            recorded = self.arguments((args, kwargs))
        result = func(*args, **kwargs)
        if not isinstance(result, bool | int | float):
            self._note(result, self.graph.call_function(target, *recorded), origin)
        return result

    def _node(self, tensor: Tensor) -> Node:
        if id(tensor) not in self.nodes:
            if self.varies(tensor):  # a view of an input, made without the dispatcher
                raise ReadsValues
            name = f"constant_{len(self.nodes)}"
            self.constants.register_buffer(name, tensor.detach())
            self._note(tensor, self.graph.get_attr(name), _Origin.CONSTANT)
        return self.nodes[id(tensor)][1]

    def _note(self, result: Any, node: Node, origin: _Origin) -> None:
        node.meta["val"] = map_aggregate(result, _form)
        if isinstance(result, Tensor):
            self.room -= NODE_NUMBERS + result.numel()
            if self.room < 0:
                raise Obstacle("one run of it is too large to record")
            self.nodes[id(result)] = result, node
            self.origins[storage_id(result)] = max(origin, self.origin(result))
        elif isinstance(result, list | tuple):
            for index, part in enumerate(result):
                self._note(part, self.graph.call_function(operator.getitem, (node, index)), origin)


class _Guard(TorchFunctionMode):
    """Catches the ways of reading an input's values that `_Recorder` cannot see."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        # Both copy the numbers out of a list of tensors.
        listed = name in ("tensor", "as_tensor") and args and isinstance(args[0], list | tuple)
        if (name in _EXPORTS or listed) and self.recorder.varies(args[0]):
            raise ReadsValues
        return func(*args, **(kwargs or {}))


def _is_truth_test(func: Any, args: Any) -> bool:
    return Tag.data_dependent_output in func.tags and len(args) == 1 and args[0].dtype == torch.bool


def _read_by(func: Any, args: Any) -> list[Any]:
    """The arguments whose values become a Python number, or decide the result's shape."""
    if func is aten.index.Tensor:
        return [index for index in args[1] if index is not None and index.dtype == torch.bool]
    reads = Tag.data_dependent_output in func.tags or Tag.dynamic_output_shape in func.tags
    return leaves(args) if reads else []


def _form(value: Any) -> Any:
    """A tensor of the same shape, type and device that takes no memory."""
    return value.new_empty(()).expand(value.shape) if isinstance(value, Tensor) else value

"""The passes of a large network in a prediction: each is made once, and in float32.

A score runs the model several times on each draw, in float64. For all but small networks that
would cost many times the passes themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyrofed.model.runs.scope import default_dtype
from pyrofed.support import internals
from pyrofed.support.slowdowns import note_slowdown

#: Weights times rows. Below this, running many draws at once in float64 is faster.
LARGE_PASS = 2**24
#: The most numbers of output that are kept, and the most inputs that they are kept for.
KEPT_NUMBERS = 2**24
KEPT_INPUTS = 2

#: A network at one draw: (the type for its weights, args, kwargs) → its output.
Call = Callable[[torch.dtype, Any, Any], Any]
#: What a network's calls go through, while a prediction runs the model.
PASSES: ContextVar[Passes | None] = ContextVar("passes", default=None)


@dataclass(eq=False)
class Passes:
    """A network's outputs on one client's data, by its weights and its inputs."""

    inputs: list[Any] = field(default_factory=list)
    outputs: dict[Hashable, Any] = field(default_factory=dict)
    kept_numbers: int = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = PASSES.set(self)
        try:
            yield
        finally:
            PASSES.reset(token)

    def output(self, network: Any, call: Call, weights: list[Tensor], *inputs: Any) -> Any:
        if any(tensor.requires_grad for tensor in _tensors(inputs)):
            return call(torch.float64, *inputs)  # a trial, which follows a latent through it
        place = self._place(inputs)
        # Draws that differ at all differ in some site's sum or first value.
        digest = torch.stack([part for w in weights for part in (w.sum(), w.flatten()[0])])
        key = network, place, tuple(digest.tolist())
        output = self.outputs.get(key)
        if output is None:
            output = self._narrow_pass(call, inputs)
            size = sum(tensor.numel() for tensor in _tensors(output))
            if place is not None and self.kept_numbers + size <= KEPT_NUMBERS:
                self.outputs[key] = output
                self.kept_numbers += size
        # The sum is a copy, and shows a trial that the output depends on the weights.
        zero = 0 * digest[1]
        return _map_floats(lambda tensor: tensor.double() + zero, output)

    def _place(self, inputs: Any) -> int | None:
        """Among the inputs that are kept, which these join if there is room."""
        for place, kept in enumerate(self.inputs):
            if _are_equal(kept, inputs):
                return place
        if len(self.inputs) == KEPT_INPUTS:
            return None
        self.inputs.append(inputs)
        return len(self.inputs) - 1

    def _narrow_pass(self, call: Call, inputs: Any) -> Any:
        try:
            with internals.without_function_modes(), torch.no_grad(), default_dtype(torch.float32):
                return call(torch.float32, *_map_floats(Tensor.float, inputs))
        except RuntimeError:  # the module may hold float64 tensors of its own
            note_slowdown("the network was run in float64", "a run in float32 failed")
            return call(torch.float64, *inputs)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves(tree) if isinstance(leaf, Tensor)]


def _map_floats(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    def of_leaf(leaf: Any) -> Any:
        return function(leaf) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    return internals.map_leaves(of_leaf, tree)


def _are_equal(one: Any, other: Any) -> bool:
    def is_same(a: Any, b: Any) -> bool:
        are_dense = all(isinstance(t, Tensor) and not t.is_sparse for t in (a, b))
        return a is b or (a.equal(b) if are_dense else isinstance(a, int | float | str) and a == b)

    firsts, seconds = internals.leaves(one), internals.leaves(other)
    return len(firsts) == len(seconds) and all(map(is_same, firsts, seconds))


def are_large(networks: Mapping[str, Any], rows: int) -> bool:
    """``networks`` are those of the sites that `bayesian` made."""
    weights = (w for network in set(networks.values()) for w in network.module.parameters())
    return sum(weight.numel() for weight in weights) * rows >= LARGE_PASS

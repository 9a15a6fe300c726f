"""The passes of a large network in a prediction: each is made once, and in float32.

A score runs the model several times on each draw, in float64. For all but small networks that
would cost many times the passes themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrofed.support import internals
from pyrofed.support.dtypes import default_dtype
from pyrofed.support.slowdowns import note_slowdown

#: Weights times rows. Below this, running many draws at once in float64 is faster.
LARGE_PASS = 2**24
#: The most numbers of output that are kept, and the most inputs that they are kept for.
KEPT_NUMBERS = 2**24
KEPT_INPUTS = 2

#: Weights times the rows of one chunk, which then stays near the processor's cache.
CHUNK_PASS = 2**29
LEAST_CHUNK = 32

#: A network at one draw: the type for its weights → the function that it then computes.
Drawn = Callable[[torch.dtype], Callable[..., Any]]
#: What a network's calls go through, while a prediction runs the model.
PASSES: ContextVar[Passes | None] = ContextVar("passes", default=None)


@dataclass(eq=False)
class Passes:
    """A network's outputs on one client's data, by its weights and its inputs."""

    rows: int
    #: The most rows that a network takes at once. Only independent rows can be divided.
    chunk: int
    inputs: list[Any] = field(default_factory=list)
    outputs: dict[Hashable, Any] = field(default_factory=dict)
    kept_numbers: int = 0

    @classmethod
    def if_large(cls, networks: Iterable[Any], rows: int, coupled_rows: bool) -> Passes | None:
        weights = sum(w.numel() for network in networks for w in network.module.parameters())
        if weights * rows < LARGE_PASS:
            return None
        return cls(rows, rows if coupled_rows else max(LEAST_CHUNK, CHUNK_PASS // weights))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = PASSES.set(self)
        try:
            yield
        finally:
            PASSES.reset(token)

    def output(self, network: Any, drawn: Drawn, weights: list[Tensor], *inputs: Any) -> Any:
        if any(tensor.requires_grad for tensor in _tensors(inputs)):
            return _call(drawn(torch.float64), inputs)  # a trial, which follows a latent
        place = self._place(inputs)
        # Draws that differ at all differ in some site's sum or first value.
        digest = torch.stack([part for w in weights for part in (w.sum(), w.flatten()[0])])
        key = network, place, tuple(digest.tolist())
        output = self.outputs.get(key)
        if output is None:
            try:
                output = self._narrow_pass(drawn, inputs)
            except RuntimeError:  # the module may hold float64 tensors, or sites, of its own
                note_slowdown("the network was run in float64", "it cannot run alone in float32")
                return _call(drawn(torch.float64), inputs)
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

    def _narrow_pass(self, drawn: Drawn, inputs: Any) -> Any:
        narrow = default_dtype(torch.float32)
        with internals.without_function_modes(), torch.no_grad(), narrow, _NoSites():
            output = self._in_chunks(drawn(torch.float32), inputs)
        if not _tensors(output):
            raise RuntimeError("An output such as a distribution cannot be widened.")
        return output

    def _in_chunks(self, network: Callable[..., Any], inputs: Any) -> Any:
        def of_rows(rows: slice | None) -> Any:
            some = inputs if rows is None else _map(itemgetter(rows), inputs)
            return _call(network, _map_floats(Tensor.float, some))

        if self.rows < 2 * self.chunk or not _lead_with(self.rows, inputs):
            return of_rows(None)
        parts = [of_rows(slice(self.chunk))]
        outputs = _tensors(parts[0])
        if _hides_tensors(parts[0]) or any(t.shape[:1] != (self.chunk,) for t in outputs):
            return of_rows(None)
        # The last chunk takes the rows left over, since a network may squeeze a lone one.
        edges = [*range(self.chunk, self.rows - self.chunk + 1, self.chunk), self.rows]
        parts += [of_rows(slice(*pair)) for pair in pairwise(edges)]
        joined = map(torch.cat, zip(*map(_tensors, parts), strict=True))
        return _map(lambda _: next(joined), parts[0])


class _NoSites(Messenger):
    """A pass that is divided or skipped would repeat or lose a Pyro statement."""

    def _pyro_sample(self, msg: Any) -> None:
        raise RuntimeError


def _call(network: Callable[..., Any], inputs: Any) -> Any:
    args, kwargs = inputs
    return network(*args, **kwargs)


def _lead_with(rows: int, inputs: Any) -> bool:
    """Whether the first axis of each input, and no other, can be that of the rows."""
    tensors = _tensors(inputs)
    shapes = (t.shape for t in tensors)
    are_rows = all(shape[:1] == (rows,) and rows not in shape[1:] for shape in shapes)
    are_dense = not any(t.is_sparse for t in tensors)
    return bool(tensors) and are_rows and are_dense and not _hides_tensors(inputs)


def _hides_tensors(tree: Any) -> bool:
    """Whether it has an object, such as a distribution, that cannot be divided or joined."""
    return not all(isinstance(x, Tensor | int | float | str | None) for x in internals.leaves(tree))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves(tree) if isinstance(leaf, Tensor)]


def _map(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return internals.map_leaves(lambda x: function(x) if isinstance(x, Tensor) else x, tree)


def _map_floats(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _map(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, tree)


def _are_equal(one: Any, other: Any) -> bool:
    def is_same(a: Any, b: Any) -> bool:
        are_dense = all(isinstance(t, Tensor) and not t.is_sparse for t in (a, b))
        return a is b or (a.equal(b) if are_dense else isinstance(a, int | float | str) and a == b)

    firsts, seconds = internals.leaves(one), internals.leaves(other)
    return len(firsts) == len(seconds) and all(map(is_same, firsts, seconds))

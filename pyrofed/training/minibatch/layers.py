"""The linear layers of a model, as one run of it shows them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrofed.io.records import record
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import Program, Sites, at, at_centre

_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "mv"}
_SUMS = {"add", "__add__", "__radd__"}


@record("Layer")
class Layer:
    """The sites of a linear map."""

    weight: str
    bias: str | None
    #: The weight's axis of inputs: 1 in torch's layers, and 0 in ``x @ w``.
    axis: int

    def inputs(self, shape: tuple[int, ...]) -> int:
        return shape[self.axis]

    def outputs(self, shape: tuple[int, ...]) -> int:
        return shape[1 - self.axis] if len(shape) > 1 else 1


@dataclass(frozen=True, eq=False)
class LayerCall:
    layer: Layer
    input: Tensor
    output: Tensor
    is_convolution: bool

    def columns(self, tensor: Tensor, count: int) -> Tensor:
        """An input or an output as (values, count), with a column for each feature."""
        return (tensor.movedim(1, -1) if self.is_convolution else tensor).reshape(-1, count)


def run_with_layers(
    program: Program, bound: Bound, values: Mapping[str, Tensor]
) -> tuple[Sites, dict[str, LayerCall]]:
    """A run, as far as it goes, and the first call of each layer by its weight, in order."""
    with _LayerFinder(values) as finder, torch.enable_grad():
        sites = program.unsummed.run(bound, at(values, at_centre), partial=True)
    return sites, finder.calls


class _LayerFinder(TorchFunctionMode):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(value): name for name, value in values.items()}
        self.calls: dict[str, LayerCall] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _SUMS and len(args) == 2:
            self._note_bias(args[0], args[1], result)
            self._note_bias(args[1], args[0], result)
        elif name in ("linear", *_CONVOLUTIONS, *_PRODUCTS) and len(args) > 1:
            self._note_layer(name, result, *args[:3])
        return result

    def _note_layer(
        self, operation: str, output: Tensor, input: Tensor, weight: Tensor, bias: Any = None
    ) -> None:
        site = self.names.get(id(weight))
        is_convolution = operation in _CONVOLUTIONS
        # A grouped convolution has no one column of weights for each input.
        fits = input.shape[1] == weight.shape[1] if is_convolution else weight.dim() <= 2
        if site is not None and site not in self.calls and fits:
            axis = int(operation not in _PRODUCTS and weight.dim() > 1)
            layer = Layer(site, self.names.get(id(bias)), axis)
            self.calls[site] = LayerCall(layer, input, output, is_convolution)

    def _note_bias(self, term: Any, bias: Any, result: Tensor) -> None:
        """As in ``x @ w + b``."""
        site = self.names.get(id(bias))
        for weight, call in self.calls.items() if site else ():
            is_due = call.output is term and call.layer.bias is None and not call.is_convolution
            outputs = term.shape[-1] if is_due and term.dim() == call.input.dim() else 1
            if is_due and bias.dim() <= 1 and bias.numel() == outputs:
                self.calls[weight] = replace(
                    call, layer=replace(call.layer, bias=site), output=result
                )

"""Standard units: coordinates in which a model trains as it would on standardised data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.io.records import record, tensors_in
from pyrofed.model.runs.layout import Layout
from pyrofed.training.minibatch.layers import Layer


@record("Units")
class Units:
    """A site's value is shift + scale · φ. A centred layer's bias then loses weight · centre.

    The tensors broadcast against their sites. Sites that are not named stay as they are.
    """

    scales: dict[str, Tensor]
    shifts: dict[str, Tensor]
    #: Layers with a bias, and the means of their inputs.
    centres: tuple[tuple[Layer, Tensor], ...]

    @property
    def key(self) -> Hashable:
        return tuple(tensor.cpu().numpy().tobytes() for tensor in tensors_in(self))

    def values(self, standard: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's unconstrained values."""
        values = dict(standard)
        for name, scale in self.scales.items():
            values[name] = values[name] * scale
        for name, shift in self.shifts.items():
            values[name] = values[name] + shift
        for layer, centre in self.centres:
            assert layer.bias is not None
            bias = values[layer.bias]
            values[layer.bias] = bias - _by_output(layer, values[layer.weight] * centre, bias)
        return values

    def point(self, shared: Layout, standard: Tensor) -> Tensor:
        """`values` for a flat vector."""
        return shared.pack(self.values(shared.unpack(standard)))

    def gaussian(self, shared: Layout, q: DiagonalGaussian) -> DiagonalGaussian:
        """The nearest diagonal Gaussian over the model's values: it keeps each one's precision."""
        precisions = shared.unpack(q.precision[0])
        for name, scale in self.scales.items():
            precisions[name] = precisions[name] / scale**2
        for layer, centre in self.centres:
            assert layer.bias is not None
            weight = precisions[layer.weight]
            of_bias = along(precisions[layer.bias], 1 - layer.axis, weight.dim())
            precisions[layer.weight] = weight + of_bias * centre**2
        return DiagonalGaussian(self.point(shared, q.loc[0])[None], shared.pack(precisions)[None])


def along(vector: Tensor, axis: int, dims: int) -> Tensor:
    """Shaped to run along an axis of a weight. A weight of one axis has a single output."""
    return vector.reshape([-1 if dim == axis else 1 for dim in range(dims)])


def _by_output(layer: Layer, weights: Tensor, bias: Tensor) -> Tensor:
    others = [dim for dim in range(weights.dim()) if dim != 1 - layer.axis]
    return torch.sum(weights, others).reshape(bias.shape)

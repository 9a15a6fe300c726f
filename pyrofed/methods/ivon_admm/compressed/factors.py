"""Positive vectors in few bytes: each matrix by the means of its rows and of its columns.

A weight's gradient is its input times its output's gradient, so a layer's precisions are nearly
such a product, and so are the sizes of its changes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.fedcef import wire
from pyrofed.model.runs.layout import Layout


@record("Factoring")
class Factoring:
    #: For each site, its rows and columns. Or else its size, if it is sent whole.
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, shared: Layout) -> Factoring:
        """A site with more than two axes is flattened after the first."""
        return cls(
            tuple(
                (shape[0], size // shape[0]) if shape and 1 < shape[0] < size else (size,)
                for shape, size in zip(shared.shapes.values(), shared.sizes, strict=True)
            )
        )

    @property
    def dim(self) -> int:
        return sum(self._sizes)

    @property
    def length(self) -> int:
        """Of a message, in bytes."""
        return 2 * sum(map(sum, self.shapes))

    @property
    def whole(self) -> Factoring:
        return Factoring(((self.dim,),))

    @property
    def _sizes(self) -> list[int]:
        return [torch.Size(shape).numel() for shape in self.shapes]

    def pack(self, vector: Tensor) -> bytes | None:
        """From (1, dim). None if it is not finite."""
        parts = []
        for shape, site in zip(self.shapes, vector[0].split(self._sizes), strict=True):
            if len(shape) == 1:
                parts.append(site)
            else:
                rows, columns = site.view(shape).mean(1), site.view(shape).mean(0)
                parts += [rows, (columns / columns.mean()).nan_to_num(0)]
        values = torch.cat(parts).bfloat16()
        return wire.pack_halves(values) if values.isfinite().all() else None

    def unpack(self, message: bytes, like: Tensor) -> Tensor:
        """As (1, dim), in the type and on the device of ``like``."""
        values = wire.unpack_halves(message, self.length // 2).to(like)
        sites = zip(values.split(list(map(sum, self.shapes))), self.shapes, strict=True)
        parts = (site if len(own) == 1 else torch.outer(*site.split(own)) for site, own in sites)
        return torch.cat([part.flatten() for part in parts])[None]

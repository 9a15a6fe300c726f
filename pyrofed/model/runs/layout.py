"""Where each latent site lies in a flat unconstrained vector."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from pyrofed.io.records import record


@record("Layout")
class Layout:
    """Unconstrained shapes by site, in the order in which the vector holds them."""

    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, values: Mapping[str, Tensor]) -> Layout:
        return cls({name: tuple(value.shape) for name, value in values.items()})

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def dim(self) -> int:
        return sum(self.sizes)

    def pack(self, values: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([torch.zeros(0), *(values[name].reshape(-1) for name in self.shapes)])

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        """Site → (..., *shape), from (..., dim)."""
        parts = flat.split(self.sizes, -1) if self.shapes else ()
        return {
            name: part.reshape((*flat.shape[:-1], *shape))
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def site_at(self, index: int) -> str:
        ends = torch.tensor(self.sizes).cumsum(0)
        return list(self.shapes)[int((ends <= index).sum())]

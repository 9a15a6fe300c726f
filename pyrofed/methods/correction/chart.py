"""Coordinates in which the likelihood is simple: a model's effects, and its other shared values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import scipy  # its `linalg` loads on first use
import torch
from torch import Tensor

from pyrofed.methods.correction.effects import Effect
from pyrofed.methods.correction.model_graph import Point
from pyrofed.methods.correction.multipliers import Warp, bounded
from pyrofed.methods.correction.structure import structure_of
from pyrofed.model.priors.prior import Prior

#: A row of a Jacobian, of length one, adds nothing to the others if less than this is new.
DEPENDENT = 1e-10


@dataclass(frozen=True, eq=False)
class _Part:
    """An effect's independent values, which are linear in its raw site at the reference."""

    effect: Effect
    rows: Tensor
    #: (rows, raw values): the move of the raw site that changes each of them by one.
    directions: Tensor

    @classmethod
    def of(cls, effect: Effect, reference: Point) -> _Part:
        jacobian = effect.jacobian(reference)
        lengths = jacobian.norm(dim=1).clamp(min=1e-300)
        unit = jacobian / lengths[:, None]
        triangle, order = scipy.linalg.qr(unit.T.cpu().numpy(), mode="r", pivoting=True)
        rank = int((abs(triangle.diagonal()) > DEPENDENT).sum())
        rows = torch.tensor(sorted(order[:rank]), dtype=torch.long)
        directions = (torch.linalg.pinv(unit[rows], rtol=0.0) / lengths[rows]).T
        return cls(effect, rows, directions)

    def values(self, point: Point, reference: Point) -> Tensor:
        values = self.effect.values(point, reference)
        return values if len(values) == len(self.rows) else values[self.rows]


class Chart:
    """θ has the same likelihood as ``origin + coordinates(θ) @ directions``.

    That point has every absorbed site at its reference value. So clients can take gradients along
    the effects without knowing what those are.
    """

    def __init__(self, prior: Prior, reference: Tensor) -> None:
        self._structure = structure = structure_of(prior)
        self.layout = prior.shared
        self.reference = reference
        self.point = self.layout.unpack(reference)
        self._parts = {effect.raw: _Part.of(effect, self.point) for effect in structure.effects}
        kept = (name for name in self.layout.shapes if name not in structure.absorbed)
        #: Each site that is not absorbed → its coordinates at the reference.
        self._blocks = {name: self._block(name, self.point) for name in kept}
        #: Site → its multiplier, where their values go together one by one.
        self._multiplied = {
            name: by
            for by, names in structure.multipliers.items()
            for name in names
            if name not in structure.multipliers
            and len(self._blocks[by]) in (1, len(self._blocks[name]))
        }

    @cached_property
    def directions(self) -> Tensor:
        """(coordinates, shared dim)."""
        blocks = []
        for name, size in zip(self.layout.shapes, self.layout.sizes, strict=True):
            own = self._parts[name].directions if name in self._parts else torch.eye(size)
            blocks.append(own if name in self._blocks else own[:0])
        return torch.block_diag(*blocks)

    @property
    def origin(self) -> Tensor:
        return self.reference - self.coordinates(self.point) @ self.directions

    @property
    def rates(self) -> Tensor:
        """For each coordinate, the rate at which it scales the whole loss. See `NoiseScale`."""
        rates = {name: torch.zeros_like(block) for name, block in self._blocks.items()}
        noise = self._structure.noise
        if noise is not None and noise.site in rates:
            rates[noise.site] += noise.rate(self.point[noise.site])
        return torch.cat(list(rates.values()))

    def warp_over(self, y: Tensor) -> Warp | None:
        """None if the model has no multiplier."""
        multiplier = torch.arange(y.shape[1])
        positions = self._by_block(multiplier.clone())
        is_log = torch.zeros_like(multiplier, dtype=torch.bool)
        for name in self._structure.multipliers:
            is_log[positions[name]] = True
        for name, by in self._multiplied.items():
            multiplier[positions[name]] = positions[by]
        return Warp.over(y, is_log, multiplier) if is_log.any() else None

    def coordinates(self, point: Point) -> Tensor:
        return torch.cat([self._block(name, point) for name in self._blocks])

    def of_draws(self, theta: Tensor) -> Tensor:
        return torch.vmap(lambda one: self.coordinates(self.layout.unpack(one)))(theta)

    def is_scaled(self, name: str) -> bool:
        """Whether other sites change how a site meets the data."""
        return name in self._parts or name in self._multiplied

    def seen(self, name: str, point: Point, warp: Warp | None) -> Tensor:
        """What the data see of a site that `is_scaled`: a vector as long as the site."""
        block = self._block(name, point)
        if warp is not None and name in self._multiplied:
            pivot, ceiling = (self._by_block(part)[name] for part in (warp.pivot, warp.ceiling))
            block = (block - pivot) * bounded(self._block(self._multiplied[name], point), ceiling)
        # In the raw site's own terms, one scale for the whole effect mixes none of its values.
        return block @ self._parts[name].directions if name in self._parts else block

    def _by_block(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([len(block) for block in self._blocks.values()])
        return dict(zip(self._blocks, parts, strict=True))

    def _block(self, name: str, point: Point) -> Tensor:
        if name in self._parts:
            return self._parts[name].values(point, self.point)
        return point[name].reshape(-1)

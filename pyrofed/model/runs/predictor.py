"""A model's linear predictor: one number for each row, through which most shared values enter.

It is found by watching a run, so it may be written in any way: as a matrix product, a sum of terms,
or an index into some effects. The shared sites that also reach the terms by another route, such as
a scale or cutpoints, are *direct*.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrofed.gaussians.noise import normals
from pyrofed.model.runs.batch import Batch, gradient
from pyrofed.model.runs.fastest import equal_to_rounding
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import total

#: How far the shared values move, to either side, to show that a result is affine in them.
TRIAL = 0.1
_PRODUCTS = (torch.matmul, torch.mv, Tensor.matmul, Tensor.__matmul__, Tensor.mv)


class Place(NamedTuple):
    """A call in a run: the function, and how often it has given a number for each row before."""

    function: Callable[..., Any]
    earlier: int


class Watcher(TorchFunctionMode):
    """Passes each result that has a number for each row through ``visit``."""

    def __init__(self, rows: int, visit: Callable[[Place, Tensor], Tensor]) -> None:
        super().__init__()
        self.shapes = ((rows,), (rows, 1))
        self.visit = visit
        self.calls: Counter[Callable[..., Any]] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _PRODUCTS and not kwargs and [arg.dim() for arg in args] == [2, 1]:
            result = args[1] @ args[0].T  # over draws this is twice as fast, and keeps rows last
        else:
            result = func(*args, **(kwargs or {}))
        if (
            isinstance(result, Tensor)
            and result.shape in self.shapes
            and result.is_floating_point()
        ):
            self.calls[func] += 1
            return self.visit(Place(func, self.calls[func] - 1), result)
        return result


class _Reached(BaseException):
    """Ends a run at the predictor. A model's own `except` cannot catch it."""


@dataclass(frozen=True)
class Predictor:
    place: Place
    #: (dim,): which shared values are direct.
    direct: Tensor

    def values(self, batch: Batch, rows: int, theta: Tensor) -> Tensor:
        """(members, draws, rows), at ``theta`` (members or 1, draws, dim)."""
        with torch.no_grad():
            return _UpToPredictor.of(batch, place=self.place, rows=rows)(theta, elementwise=True)

    def shifted(self, batch: Batch, theta: Tensor, shifts: Tensor) -> Tensor:
        """Log densities (members, draws), with ``shifts`` (members, draws, rows) added to it."""
        moved = _Shifted.of(batch, place=self.place, rows=shifts.shape[-1])
        return moved(theta, shifts[:, :, None])[..., 0]


@dataclass(frozen=True, eq=False, kw_only=True)
class _AtPlace(Batch):
    place: Place
    rows: int

    @classmethod
    def of(cls, batch: Batch, **own: Any) -> Self:
        return cls(**{f.name: getattr(batch, f.name) for f in fields(Batch)} | own)


class _UpToPredictor(_AtPlace):
    """Its one term is the predictor."""

    def terms(
        self, theta: Tensor, z: Tensor, data: dict[str, Tensor], real: Tensor | None
    ) -> dict[str, Tensor]:
        def stop(place: Place, result: Tensor) -> Tensor:
            if place == self.place:
                raise _Reached(result)
            return result

        try:
            with Watcher(self.rows, stop):
                super().terms(theta, z, data, real)
        except _Reached as reached:
            return {"predictor": reached.args[0]}
        return {"predictor": torch.zeros(self.rows)}


class AfterTotal(_AtPlace):
    """Its terms are the total of the batch's own, and then the predictor."""

    def terms(
        self, theta: Tensor, z: Tensor, data: dict[str, Tensor], real: Tensor | None
    ) -> dict[str, Tensor]:
        found = {}

        def keep(place: Place, result: Tensor) -> Tensor:
            if place == self.place:
                found["predictor"] = result.clone()  # the model may go on to write into it
            return result

        with Watcher(self.rows, keep):
            terms = super().terms(theta, z, data, real)
        return {"total": total(terms.values()), **found}


class _Shifted(_AtPlace):
    """It takes the predictor's shifts in place of local values."""

    def terms(
        self, theta: Tensor, z: Tensor, data: dict[str, Tensor], real: Tensor | None
    ) -> dict[str, Tensor]:
        def shift(place: Place, result: Tensor) -> Tensor:
            return result + z.view(result.shape) if place == self.place else result

        with Watcher(self.rows, shift):
            return super().terms(theta, z[:0], data, real)


def find_predictor(
    batch: Batch, rows: int, theta: Tensor, affine_in: Tensor | bool = True
) -> Predictor | None:
    """The one that leaves the fewest direct values, judged on the batch's first member."""
    step = TRIAL * normals(theta.shape, seed=0) * affine_in
    behind, middle, ahead = (_results(batch, rows, theta + side * step) for side in (-1, 0, 1))
    affine = [
        place
        for place, values in middle.items()
        if not values.equal(ahead[place])
        and equal_to_rounding((behind[place] + ahead[place]) / 2, values)
    ]
    candidates = [Predictor(place, _direct(batch, rows, theta, place)) for place in affine]
    best = min(candidates, key=lambda found: int(found.direct.sum()), default=None)
    return best if best and _has_separate_rows(best, batch, rows, theta) else None


def _results(batch: Batch, rows: int, theta: Tensor) -> dict[Place, Tensor]:
    found = {}

    def keep(place: Place, result: Tensor) -> Tensor:
        found[place] = result.flatten().clone()  # the model may go on to write into it
        return result

    with torch.no_grad(), Watcher(rows, keep):
        batch.terms(theta, theta[:0], {}, None)
    return found


def _direct(batch: Batch, rows: int, theta: Tensor, place: Place) -> Tensor:
    """Whole sites, by the paths of their gradients, so that the rows' values play no part."""
    leaves = {n: v.clone().requires_grad_() for n, v in batch.shared.unpack(theta).items()}
    alone = replace(batch, shared=Layout({}), fixed=leaves)
    with torch.enable_grad(), Watcher(rows, lambda at, x: x.detach() if at == place else x):
        density = total(alone.terms(theta[:0], theta[:0], {}, None).values())
    slopes: Any = [None] * len(leaves)
    if density.requires_grad:
        slopes = torch.autograd.grad(density, list(leaves.values()), allow_unused=True)
    is_direct = torch.tensor([slope is not None for slope in slopes])
    return is_direct.repeat_interleave(torch.tensor(batch.shared.sizes))


def _has_separate_rows(predictor: Predictor, batch: Batch, rows: int, theta: Tensor) -> bool:
    """Whether moving some rows' predictors leaves the slopes in the others' as they were."""
    moves = TRIAL * normals((rows,), seed=1).relu()
    shifts = torch.stack([moves, 0 * moves]).repeat(len(batch), 1, 1).requires_grad_()
    with torch.enable_grad():
        slopes = gradient(predictor.shifted(batch, theta.expand(1, 2, -1), shifts), shifts)
    return equal_to_rounding(*slopes[..., moves == 0].unbind(1))

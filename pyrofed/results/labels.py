"""Which coefficient belongs to which named column, found by running the model on made-up rows.

Where all coefficients are nearly zero, a change to one column hardly moves the predictions. So
it changes the gradient of that column's own coefficients, and of no others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.distributions.transforms import Transform

from pyrofed.gaussians.noise import uniforms
from pyrofed.io.records import map_tensors
from pyrofed.model.inputs.columns import parts_of
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.batch import gradient
from pyrofed.model.runs.handlers import Message
from pyrofed.model.runs.program import Sites, at, at_centre, free_values, total, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation import made_up

#: Site → axis of its value → a label for each position. One without a name keeps its number.
Labels = dict[str, dict[int, tuple[str, ...]]]
Values = dict[str, Tensor]

#: The size of coefficients that are nearly zero, even against a column in raw units.
NEARLY_ZERO = 1e-12
#: A value has changed if it moved by this share. A moved column's gradient does by far more.
CHANGE = 1e-4
#: A move of a whole unit changes a gradient by more than this, if it changes it at all.
ROUNDING = 1e-9
#: Marks an entry that belongs to no single column.
NONE = -1


def coefficient_labels(prior: Prior) -> Labels:
    """The labels of every latent or deterministic site that follows a DataFrame's columns."""
    if prior.formula is not None:
        return prior.formula.labels
    labels: Labels = {}
    forms = prior.specification.forms
    for key, names in made_up.columns_of(forms).items():
        for bound in made_up.variants(prior.made_up, forms):
            for site, columns in _Experiment(prior, bound, key, len(names)).columns().items():
                for axis, own in _along_axes(columns, names).items():
                    labels.setdefault(site, {}).setdefault(axis, own)
    return labels


class _Experiment:
    """The model on one set of made-up arguments, of which ``key`` has ``width`` columns."""

    def __init__(self, prior: Prior, bound: Bound, key: str, width: int) -> None:
        self._program = prior.program
        self._bound = bound
        self._key = key
        self._width = width
        sites = self._program.run(bound, _nearly_zero, partial=True)
        self._point = free_values(sites, Role.SHARED, Role.LOCAL)

    def columns(self) -> Values:
        """Site → the column of each entry of its value, or `NONE`."""
        try:
            direct = _sole_causes(self._likelihood_gradients, self._width)
            parents = _sole_causes(partial(self._prior_gradients, direct), self._width, ROUNDING)
        except (RuntimeError, IndexError, ValueError):  # these made-up outcomes cannot be scored
            return {}
        # A site that meets no column itself may be the mean or the scale of one that does.
        latent = {n: parents[n] if (own == NONE).all() else own for n, own in direct.items()}
        return _sole_causes(partial(self._values, latent), self._width)

    def _run(self, bound: Bound, point: Values) -> Sites:
        return self._program.run(bound, at(point, at_centre), partial=True)

    def _likelihood_gradients(self, chosen: Tensor) -> Values:
        """With the chosen columns changed."""
        arguments = {
            key: _changed(key, value, self._key, chosen)
            for key, value in self._bound.arguments.items()
        }
        bound = replace(self._bound, arguments=arguments)
        return self._gradients(bound, self._point, Role.OBSERVED)

    def _prior_gradients(self, columns: Values, chosen: Tensor) -> Values:
        """With the chosen columns' coefficients changed."""
        return self._gradients(self._bound, self._moved(columns, chosen), Role.SHARED, Role.LOCAL)

    def _gradients(self, bound: Bound, point: Values, *roles: Role) -> Values:
        point = {name: value.clone().requires_grad_() for name, value in point.items()}
        sites = with_role(self._run(bound, point), *roles)
        density = total(site.log_density() for site in sites.values())
        return {name: gradient(density, value, keep=True) for name, value in point.items()}

    @torch.no_grad()
    def _values(self, columns: Values, chosen: Tensor) -> Values:
        """Of all sites but the outcomes, with the chosen columns' coefficients changed."""
        sites = self._run(self._bound, self._moved(columns, chosen))
        kept = with_role(sites, Role.SHARED, Role.LOCAL, Role.DERIVED)
        return {name: site.value.double() for name, site in kept.items()}

    def _moved(self, columns: Values, chosen: Tensor) -> Values:
        return {
            name: value + (chosen[columns[name]] & (columns[name] != NONE))
            for name, value in self._point.items()
        }


def _nearly_zero(message: Message, role: Role, transform: Transform) -> Tensor:
    centre = at_centre(message, role, transform)
    if role is Role.SUMMED:
        return centre
    return NEARLY_ZERO * (1 + uniforms(tuple(centre.shape), seed=0))


def _changed(key: str, value: object, target: str, chosen: Tensor) -> object:
    """An argument, with the chosen columns of the matrix at ``target`` given other values."""
    if key == target:
        return map_tensors(lambda x: x ^ chosen if x.dtype == torch.bool else x + chosen, value)
    items = [_changed(place, item, target, chosen) for place, item in parts_of(key, value)]
    if isinstance(value, dict):
        return dict(zip(value, items, strict=True))
    return tuple(items) if isinstance(value, tuple) else value


def _sole_causes(measure: Callable[[Tensor], Values], count: int, slack: float = 0.0) -> Values:
    """For each entry that just one of ``count`` causes changes, that cause. Otherwise `NONE`.

    ``measure`` takes a mask over the causes. Two masks settle each binary digit of the answer.
    """
    usual = measure(torch.zeros(count, dtype=torch.bool))

    def changes(chosen: Tensor) -> Values:
        now = measure(chosen)
        return {
            name: ~torch.isclose(now.get(name, value), value, CHANGE, slack, equal_nan=True)
            for name, value in usual.items()
        }

    causes = {name: torch.zeros(value.shape, dtype=torch.long) for name, value in usual.items()}
    is_sole = {name: torch.ones(value.shape, dtype=torch.bool) for name, value in usual.items()}
    for digit in range(max(1, math.ceil(math.log2(count)))):
        ones = torch.arange(count) >> digit & 1 == 1
        by_ones = changes(ones)
        by_zeros = changes(~ones)
        for name in usual:
            causes[name] += by_ones[name].long() << digit
            is_sole[name] &= by_ones[name] != by_zeros[name]
    return {name: torch.where(is_sole[name] & (c < count), c, NONE) for name, c in causes.items()}


def _along_axes(columns: Tensor, names: Sequence[str]) -> Mapping[int, tuple[str, ...]]:
    """The labels of the axis along which a site's entries run over the columns, if one does."""
    for axis in reversed(range(columns.dim() if columns.numel() else 0)):
        slices = columns.movedim(axis, 0).reshape(columns.shape[axis], -1)
        owners = slices.amax(1)
        if (owners == NONE).all() or not ((slices == owners[:, None]) | (slices == NONE)).all():
            continue
        labels = tuple(str(i) if c == NONE else names[c] for i, c in enumerate(owners.tolist()))
        if len(set(labels)) == len(labels):
            return {axis: labels}
    return {}

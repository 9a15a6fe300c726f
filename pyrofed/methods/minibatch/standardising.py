"""From a survey to standard units, for data that is far from a mean of 0 and a spread of 1.

A step changes a layer's output by about one, so it would take thousands of rounds to reach a price
in dollars, or to undo what a year does to a hidden unit. An untrained network starts as it would
on standardised data. A trained one keeps its weights, and only its steps change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyrofed.methods.minibatch.survey import Inputs, Moments, Survey, SurveyReply, made_up_layers
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.batch import gradient
from pyrofed.model.runs.initial import may_be_rescaled
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import at, at_centre
from pyrofed.training.minibatch.layers import Layer
from pyrofed.training.minibatch.units import Units, along

#: Data trains well as it is if its size is below the first, and its sd above the others.
LARGE, SMALL_INPUT, SMALL_OUTCOME = 8.0, 0.02, 0.125
#: A column that leaves its background fewer times than this does not show its own size.
FEW_VALUES = 10
#: A site of more values than this is no noise scale.
NOISE_VALUES = 64
NEWTON_STEPS = 20

NOTE = (
    "Standardised: the data is far from a mean of 0 and a spread of 1. A default `prior_scale` "
    "applies to the weights that the network would have on standardised data."
)


def standard_units(
    prior: Prior, survey: Survey, reply: SurveyReply, start: Tensor
) -> tuple[Units, Tensor] | None:
    """The units and the start in them, (1, dim). None if the data needs none."""
    draft = _Draft(prior, prior.shared.unpack(start[0]))
    for layer, inputs in zip(survey.first, reply.inputs, strict=True):
        if _is_off_scale(inputs):
            draft.standardise_inputs(layer, inputs)
    if survey.last is not None and survey.outcome is not None and reply.outputs is not None:
        outputs, targets = reply.outputs
        is_small = (targets.sd > 0) & (targets.sd < SMALL_OUTCOME)
        if (targets.size > LARGE).any() or is_small.any():
            draft.standardise_outputs(survey.last, outputs, targets)
            draft.match_noise(survey.last, survey.outcome, targets)
    return (draft.units, prior.shared.pack(draft.start)[None]) if draft.scales else None


def _is_dense(inputs: Moments) -> Tensor:
    """A column that is mostly zero, as a dummy or a corner pixel is, must not be centred."""
    return (2 * inputs.nonzero > inputs.count)[0] & (inputs.sd > 0)


def _departures(inputs: Inputs) -> Tensor:
    """How many of each column's values are not its background, which most rows have.

    The background of a normalised image is not zero. Its corners have a tiny sd, but are in the
    same units as its centre, and scaling them up would let any noise there drown the picture.
    """
    moments = inputs.moments
    count = moments.count[0]
    others = count - inputs.repeats[0]
    # Without any others, it varies only between clients.
    has_background = (others > 0) & (2 * others < count)
    return others.where(has_background, count).where(_is_dense(moments), moments.nonzero[0])


def _is_off_scale(inputs: Inputs) -> bool:
    moments = inputs.moments
    is_narrow = moments.sd < (moments.mean.abs() / LARGE).clamp(min=SMALL_INPUT)
    varies = _is_dense(moments) & (_departures(inputs) == moments.count[0])
    return bool((moments.size > LARGE).any() or (is_narrow & varies).any())


@dataclass
class _Draft:
    prior: Prior
    #: In standard units.
    start: dict[str, Tensor]
    scales: dict[str, Tensor] = field(default_factory=dict)
    shifts: dict[str, Tensor] = field(default_factory=dict)
    centres: list[tuple[Layer, Tensor]] = field(default_factory=list)

    @property
    def units(self) -> Units:
        return Units(dict(self.scales), dict(self.shifts), tuple(self.centres))

    def standardise_inputs(self, layer: Layer, inputs: Inputs) -> None:
        dims = self.start[layer.weight].dim()
        moments, departures = inputs.moments, _departures(inputs)
        is_dense = _is_dense(moments)
        size = moments.size.where(is_dense, moments.size.clamp(min=1))
        least = size.median()
        is_known = (departures >= FEW_VALUES) | (is_dense & (departures == moments.count[0]))
        if layer.bias is not None:
            size = (moments.sd * (moments.count[0] / departures).sqrt()).where(is_dense, size)
            self.centres.append((layer, along(moments.mean * is_dense, layer.axis, dims)))
        size = size.where(is_known, size.clamp(min=least))
        self.scales[layer.weight] = along(1 / size, layer.axis, dims)

    def standardise_outputs(self, layer: Layer, outputs: Moments, targets: Moments) -> None:
        spread = targets.size if layer.bias is None else targets.sd
        spread = spread.where(spread > 0, 1)
        own = dict(self.start)
        self._scale_outputs(layer, spread)
        if may_be_rescaled(self.prior.sites):
            if layer.bias is not None:
                self.shifts[layer.bias] = targets.mean.view_as(own[layer.bias])
            return
        # The weights stay as they are, and the priors' centres too. The bias moves to the mean.
        centre = self.prior.shared.unpack(self.prior.centre)
        weight, scale = layer.weight, self.scales[layer.weight]
        self.shifts[weight] = centre[weight] * (1 - scale)
        self.start[weight] = (own[weight] - self.shifts[weight]) / scale
        if (bias := layer.bias) is not None:
            moved = own[bias] + (targets.mean - outputs.mean).view_as(own[bias])
            self.shifts[bias] = moved - self.scales[bias] * centre[bias]
            self.start[bias] = centre[bias]

    def _scale_outputs(self, layer: Layer, factors: Tensor) -> None:
        dims = self.start[layer.weight].dim()
        earlier = self.scales.get(layer.weight, 1)
        self.scales[layer.weight] = earlier * along(factors, 1 - layer.axis, dims)
        if layer.bias is not None:
            earlier = self.scales.get(layer.bias, 1)
            self.scales[layer.bias] = earlier * factors.view_as(self.start[layer.bias])

    def match_noise(self, layer: Layer, outcome: str, targets: Moments) -> None:
        """Start the outcome's scale at its sd, by the sites that only the scale depends on."""
        if layer.bias is None:
            return
        prior = self.prior
        values = self.units.values(self.start)

        def outcome_at(changes: dict[str, Tensor]) -> Any:
            moved = values | {name: values[name] + change for name, change in changes.items()}
            run = prior.program.run(prior.made_up, at(moved, at_centre), partial=True)
            return run[outcome].unwrapped()[0]

        step = self.scales[layer.bias] * (targets.count[0] > 0).view_as(values[layer.bias])
        spread = (outcome_at({layer.bias: step}).loc - outcome_at({}).loc).abs()
        free = Layout.of({name: values[name] for name in self._noise_sites(layer)})
        zeros = torch.zeros(free.dim, requires_grad=True)
        is_free = gradient(outcome_at(free.unpack(zeros)).loc, zeros) == 0

        def excess(change: Tensor) -> Tensor:
            ratio = outcome_at(free.unpack(change * is_free)).scale / spread
            return ratio.log().reshape(len(ratio), -1)[0]  # of one row

        if solution := _solved(excess, zeros.detach()):
            change, slopes = map(free.unpack, solution)
            for name in free.shapes:
                self.shifts[name] = self.shifts.get(name, 0) + change[name]
                # Under a softplus, a unit step would barely change a large scale.
                factors = (1 / slopes[name]).nan_to_num(posinf=1).clamp(min=1)
                if name == layer.bias and may_be_rescaled(prior.sites):
                    self._scale_outputs(
                        layer, (factors.flatten() / 16).clamp(min=1)
                    )  # stay positive
                elif name != layer.bias:
                    self.scales[name] = factors
                    self.shifts[name] = self.shifts[name] + self.start[name] * (1 - factors)

    def _noise_sites(self, last: Layer) -> list[str]:
        layers = [call.layer for call in made_up_layers(self.prior)[1].values()]
        hidden = {name for layer in layers for name in (layer.weight, layer.bias)} - {last.bias}
        small = (name for name, value in self.start.items() if value.numel() <= NOISE_VALUES)
        return [name for name in small if name not in hidden]


def _solved(excess: Any, point: Tensor) -> tuple[Tensor, Tensor] | None:
    """The least squares by Newton's method, and the steepest slope there along each axis."""
    for _ in range(NEWTON_STEPS if len(point) else 0):
        value = excess(point)
        slopes = torch.autograd.functional.jacobian(excess, point)
        if not (value.isfinite().all() and slopes.isfinite().all() and slopes.any()):
            break
        step = torch.linalg.pinv(slopes) @ value
        if (slopes @ step).abs().max() < 0.1:
            return point, slopes.abs().amax(0)
        point = point - step
    return None

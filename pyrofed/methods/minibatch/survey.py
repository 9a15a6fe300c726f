"""The scales of a network's inputs and outcomes, which clients send with their first round."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch import distributions as dist

from pyrofed.io.records import record, sum_trees
from pyrofed.model.forward.observations import seen
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.initial import may_be_rescaled
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.training.minibatch.layers import Layer, LayerCall, run_with_layers
from pyrofed.training.minibatch.minibatches import Holding

#: Outcomes whose ``loc`` and ``scale`` are in the outcome's own units, or in those of its log.
LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.LogNormal)


@record("Moments")
class Moments:
    """Sums over the values of each column, as (1, columns)."""

    count: Tensor
    nonzero: Tensor
    first: Tensor
    second: Tensor

    @classmethod
    def of(cls, values: Tensor, counted: Tensor | None = None) -> Moments:
        counted = values.isfinite() if counted is None else counted & values.isfinite()
        values = values.detach().where(counted, 0)
        parts = counted, values != 0, values, values**2
        return cls(*(part.sum(0, keepdim=True).double() for part in parts))

    @property
    def mean(self) -> Tensor:
        return (self.first / self.count.clamp(min=1))[0]

    @property
    def sd(self) -> Tensor:
        squares = (self.second / self.count.clamp(min=1))[0]
        variance = squares - self.mean**2
        return variance.where(variance > 1e-12 * squares, 0).sqrt()  # less is only rounding

    @property
    def size(self) -> Tensor:
        """The root mean square of the values that are not zero."""
        return (self.second / self.nonzero.clamp(min=1))[0].sqrt()


@record("Inputs")
class Inputs:
    """What a layer reads."""

    moments: Moments
    #: (1, columns): the values that equal the commonest in their minibatch, if any value repeats.
    repeats: Tensor

    @classmethod
    def of(cls, values: Tensor) -> Inputs:
        values = values.detach()
        commonest = values.mode(0).values if len(values) else 0
        repeats = (values == commonest).sum(0, keepdim=True).double()
        return cls(Moments.of(values), repeats.where(repeats > 1, 0))


@record("SurveyReply")
class SurveyReply:
    inputs: tuple[Inputs, ...]
    #: Of the last layer's outputs, and of those at which it would hit the outcomes exactly.
    outputs: tuple[Moments, Moments] | None


@record("Survey")
class Survey:
    """The layers that the server asks about."""

    #: Untrained layers whose inputs depend on the data alone.
    first: tuple[Layer, ...]
    #: The layer that gives the location of the outcome ``outcome``, if one does.
    last: Layer | None
    outcome: str | None

    @classmethod
    def of(cls, prior: Prior) -> Survey | None:
        """None if there is nothing to ask."""
        sites, calls = made_up_layers(prior)
        first = tuple(call.layer for call in calls.values() if not call.input.requires_grad)
        first = first if may_be_rescaled(prior.sites) else ()
        for call in reversed(calls.values()):
            for name, site in with_role(sites, Role.OBSERVED).items():
                if name not in prior.not_outcomes and _is_location(site, call):
                    return cls(first, call.layer, name)
        return cls(first, None, None) if first else None

    def answer(self, holdings: list[Holding], point: Tensor) -> SurveyReply:
        """The sum over some clients' monitored rows."""
        return sum_trees(reply for h in holdings for reply in self._of_client(h, point.double()))

    def reply_form(self, shared: Layout) -> SurveyReply:
        return self._measured(shared, {}, {})

    def _of_client(self, holding: Holding, point: Tensor) -> Iterator[SurveyReply]:
        loss = holding.gradients.loss
        values = loss.shared.unpack(point)
        if self.last is not None:
            values[self.last.weight] = values[self.last.weight].clone().requires_grad_()
        for batch in holding.monitored_batches():
            yield self._measured(loss.shared, *run_with_layers(loss.program, batch, values))

    def _measured(
        self, shared: Layout, sites: Sites, calls: Mapping[str, LayerCall]
    ) -> SurveyReply:
        """A client's own model may lack a layer, whose sums are then zero."""
        inputs = []
        for layer in self.first:
            count = layer.inputs(shared.shapes[layer.weight])
            call = calls.get(layer.weight)
            columns = call.columns(call.input, count) if call else torch.zeros(0, count)
            inputs.append(Inputs.of(columns))
        if self.last is None:
            return SurveyReply(tuple(inputs), None)
        count = self.last.outputs(shared.shapes[self.last.weight])
        call = calls.get(self.last.weight)
        if call is None or self.outcome not in sites:
            nothing = Moments.of(torch.zeros(0, count))
            return SurveyReply(tuple(inputs), (nothing, nothing))
        outputs = call.columns(call.output, count)
        misses = call.columns(_misses(sites[self.outcome], call.output), count)
        moments = Moments.of(outputs, misses.isfinite()), Moments.of(outputs + misses)
        return SurveyReply(tuple(inputs), moments)


def made_up_layers(prior: Prior) -> tuple[Sites, dict[str, LayerCall]]:
    """A run on made-up arguments, in which all that depends on a site tracks its gradient."""
    values = {
        name: v.detach().requires_grad_() for name, v in prior.shared.unpack(prior.centre).items()
    }
    return run_with_layers(prior.program, prior.made_up, values)


def _is_location(site: ModelSite, call: LayerCall) -> bool:
    """Whether the outcome's location is a multiple of the layer's output, plus anything."""
    fn = site.unwrapped()[0]
    if not (isinstance(fn, LOCATION_SCALE) and fn.loc.requires_grad):
        return False
    (slope,) = torch.autograd.grad(fn.loc.sum(), call.output, create_graph=True, allow_unused=True)
    return slope is not None and not slope.requires_grad


def _misses(site: ModelSite, output: Tensor) -> Tensor:
    """How far each output is from hitting its outcome. It is NaN for one that has none."""
    fn: Any = site.unwrapped()[0]
    outcome = site.value.double()
    outcome = outcome.log() if isinstance(fn, dist.LogNormal) else outcome
    loc, outcome, counted = torch.broadcast_tensors(fn.loc, outcome, seen(site))

    def pulled_back(weights: Tensor) -> Tensor:
        return torch.autograd.grad(loc, output, weights.where(counted, 0), retain_graph=True)[0]

    return pulled_back(outcome - loc.detach()) / pulled_back(torch.ones_like(loc)) ** 2

"""Finding a posterior that a flat prior leaves improper, as when a covariate separates outcomes.

Its Gaussian drifts out along a plateau of the loss, ever more slowly, and can pass for converged.
So rounds also take the loss at a few points along the drift. That costs no exchange.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.density.integrals.likelihood import Likelihood
from pyrofed.density.priors.prior import Prior
from pyrofed.gaussians.families import Gaussian
from pyrofed.methods.base import Progress, Server, Stage
from pyrofed.methods.drift import Drift, flat_values, runaway
from pyrofed.methods.rounds import Round
from pyrofed.records import record

#: The points, in strides from the mean. A stride is at least so many standard deviations.
STRIDES = (0.0, 1.0, 3.0, -3.0)
LEAST_STRIDE = 10.0
#: In nats: the loss stays within LEVEL ahead, and rises by WALL behind. No parabola does both.
LEVEL, WALL = 1.0, 100.0
#: A plateau may have a far end, so a fit that can go on is given this many rounds to find it.
PATIENCE = 100


@record
class Drifting:
    #: The method's own.
    memory: Any
    drift: Drift


@dataclass(frozen=True)
class WatchingForPlateau:
    method: Stage

    def client_step(self, likelihood: Likelihood, state: Any, request: Any) -> tuple[Any, Any]:
        state, reply = self.method.client_step(likelihood, state, request)
        if _looks_ahead(request):
            reply = replace(reply, losses_ahead=likelihood.losses().values(_points(request)))
        return state, reply

    def reply_form(self, server: Server, request: Any) -> Any:
        form = self.method.reply_form(server, request)
        if _looks_ahead(request):
            return replace(form, losses_ahead=torch.zeros(1, len(STRIDES)))
        return form

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        prior, sent, memory = server.prior, progress.request, progress.memory
        if not flat_values(prior).any():
            return self.method.server_step(server, progress, total)
        memory = memory if isinstance(memory, Drifting) else Drifting(memory, Drift())
        step = self.method.server_step(server, replace(progress, memory=memory.memory), total)
        q, request = step.outcome.gaussian, step.request
        drift = memory.drift.after(q.loc)
        is_level = _looks_ahead(sent) and _is_plateau(prior, sent, total.losses_ahead)
        if is_level and (request is None or drift.rounds >= PATIENCE):
            failure = runaway(prior, sent.extras.stride / q.scale)
            outcome = replace(step.outcome, converged=False, failure=failure)
            return replace(step, request=None, outcome=outcome)
        if isinstance(request, Round) and len(drift.marks) == 3:
            stride = sent.extras.stride if is_level else LEAST_STRIDE * (q.loc - drift.marks[-2])
            request = request.given(stride=_long_enough(stride * flat_values(prior), q))
        return replace(step, request=request, memory=Drifting(step.memory, drift))


def _looks_ahead(request: Any) -> bool:
    return isinstance(request, Round) and request.extras.stride is not None


def _points(request: Round) -> Tensor:
    assert request.extras.stride is not None
    return (request.shared.loc + torch.tensor(STRIDES)[:, None] * request.extras.stride)[None]


def _long_enough(stride: Tensor, q: Gaussian) -> Tensor | None:
    length = (stride * q.times(q.precision, stride)).sum().sqrt()
    return stride * (LEAST_STRIDE / length).clamp(min=1) if 0 < length < torch.inf else None


def _is_plateau(prior: Prior, request: Round, losses: Tensor) -> bool:
    here, *others = (losses + prior.values(_points(request)))[0].tolist()
    near, far, behind = (loss - here for loss in others)
    return abs(near) < LEVEL and abs(far) < LEVEL and not behind < WALL

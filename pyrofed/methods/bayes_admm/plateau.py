"""Finding a posterior that a flat prior leaves improper, as when a covariate separates outcomes.

Its Gaussian drifts out along a plateau of the loss, ever more slowly, and can pass for converged.
So rounds also take the loss at a few points along the drift. That costs no exchange.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import Gaussian
from pyrofed.io.records import record
from pyrofed.methods.bayes_admm.drift import NOTABLE, Drift, flat_values, runaway
from pyrofed.methods.bayes_admm.rounds import Round
from pyrofed.methods.protocol import Progress, Server
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.priors.prior import Prior

#: The points, in strides from the mean. A stride is at least so many standard deviations.
MULTIPLES = (1.0, 3.0, -3.0)
LEAST_STRIDE = 10.0
MAX_STRIDES = 8
#: In nats: the loss stays within LEVEL ahead, and rises by WALL behind. No parabola does both.
LEVEL, WALL = 1.0, 100.0
#: A plateau may have a far end, so a fit that can go on is given this many rounds to find it.
PATIENCE = 100


@record("Drifting")
class Drifting:
    #: The method's own.
    memory: Any
    drift: Drift


@dataclass(frozen=True)
class WatchingForPlateau:
    method: Any

    def client_step(self, likelihood: Likelihood, state: Any, request: Any) -> tuple[Any, Any]:
        state, reply = self.method.client_step(likelihood, state, request)
        if _looks_ahead(request):
            reply = replace(reply, losses_ahead=likelihood.losses().values(_points(request)))
        return state, reply

    def reply_form(self, server: Server, request: Any) -> Any:
        form = self.method.reply_form(server, request)
        if _looks_ahead(request):
            return replace(form, losses_ahead=torch.zeros(_points(request).shape[:2]))
        return form

    def server_step(self, server: Server, progress: Progress, total: Any) -> Progress:
        prior, sent, memory = server.prior, progress.request, progress.memory
        if not flat_values(prior).any():
            return self.method.server_step(server, progress, total)
        memory = memory if isinstance(memory, Drifting) else Drifting(memory, Drift())
        step = self.method.server_step(server, replace(progress, memory=memory.memory), total)
        q, request = step.outcome.gaussian, step.request
        drift = memory.drift.after(q.loc)
        level = _level_stride(prior, sent, total.losses_ahead) if _looks_ahead(sent) else None
        if level is not None and (request is None or drift.rounds >= PATIENCE):
            failure = runaway(prior, level / q.scale)
            outcome = replace(step.outcome, converged=False, failure=failure)
            return replace(step, request=None, outcome=outcome)
        if isinstance(request, Round) and len(drift.marks) > 1:
            strides = [] if level is None else [level]
            strides += [LEAST_STRIDE * way for way in _ways_out(prior, q, drift.marks[-2])]
            usable = [_long_enough(stride, q) for stride in strides if stride.any()]
            request = request.given(strides=tuple(usable[:MAX_STRIDES]))
        return replace(step, request=request, memory=Drifting(step.memory, drift))


def _looks_ahead(request: Any) -> bool:
    return isinstance(request, Round) and bool(request.extras.strides)


def _ways_out(prior: Prior, q: Gaussian, earlier: Tensor) -> list[Tensor]:
    """Directions in which a plateau is likeliest, each about as long as the fit has gone."""
    flat = flat_values(prior)
    recent, whole = (q.loc - earlier) * flat, (q.loc - prior.centre) * flat
    size, farthest = (recent / q.scale).abs(), whole.abs().max()
    # If a factor's reference level separates, the intercept and the other levels cancel exactly.
    contrast = whole.sign() * farthest * (whole.abs() > farthest / 2)
    singles = whole[0].abs().topk(min(MAX_STRIDES, q.dim)).indices
    alone = (whole * (torch.arange(q.dim) == index) for index in singles)
    return [recent * (size > NOTABLE * size.max()), whole, contrast, *alone]


def _long_enough(stride: Tensor, q: Gaussian) -> Tensor:
    length = (stride * q.times(q.precision, stride)).sum().sqrt()
    return stride * (LEAST_STRIDE / length).nan_to_num(1.0, 1.0).clamp(min=1)


def _points(request: Round) -> Tensor:
    """(1, points, dim): the mean, and then `MULTIPLES` of each stride from it."""
    strides = request.extras.strides[:MAX_STRIDES]
    steps = (torch.tensor(MULTIPLES)[:, None] * stride for stride in strides)
    return (request.shared.loc + torch.cat([torch.zeros_like(strides[0]), *steps]))[None]


def _level_stride(prior: Prior, request: Round, losses: Tensor) -> Tensor | None:
    """The first stride that leads along a plateau."""
    totals = (losses + prior.values(_points(request)))[0]
    near, far, behind = (totals[1:] - totals[0]).view(-1, len(MULTIPLES)).T
    is_level = (near.abs() < LEVEL) & (far.abs() < LEVEL) & ~(behind < WALL)
    return request.extras.strides[int(is_level.byte().argmax())] if is_level.any() else None

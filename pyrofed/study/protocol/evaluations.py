"""The points at which requests have a site's likelihood evaluated, which its rules limit."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pyrofed.federation.plan import Plan
from pyrofed.gaussians.families import FullGaussian
from pyrofed.io.records import tensors_in
from pyrofed.methods.bayes_admm.multi_start import STARTS, MultiStartRequest, Restarts
from pyrofed.methods.bayes_admm.rounds import Round
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.methods.correction.importance import MAX_DRAWS, MAX_EXCHANGES, Draws
from pyrofed.methods.protocol import Compressing, Server
from pyrofed.results.posterior import LOO_DRAWS
from pyrofed.results.questions import AskLoo, Question
from pyrofed.solvers.variational import draw_count, noise_for
from pyrofed.study.protocol.payloads import require_shape


def of_study(plan: Plan, dim: int, exchanges: int) -> int:
    """What the plan can need in so many exchanges, with one leave-one-out score."""
    method, each, once = plan.method, 1, LOO_DRAWS
    if isinstance(method, BayesADMM):
        is_full = method.family(dim) is FullGaussian
        each = draw_count(dim, is_full)
        once += MAX_EXCHANGES * MAX_DRAWS if plan.correction and is_full else 0
    elif isinstance(method, Compressing):
        each = dim + 2
    return exchanges * each + once


def of_request(plan: Plan, server: Server, body: Any) -> int:
    """It refuses a request of any kind or shape that the plan would not send."""
    method, dim = plan.method, server.prior.shared.dim
    if isinstance(body, Draws | AskLoo):
        require_shape(body.theta.dim() == 2 and body.theta.shape[1] == dim)
        require_shape(isinstance(body, AskLoo) or plan.correction is not None)
        return len(body.theta)
    if isinstance(body, Question):
        return 0
    if hasattr(method, "evaluations"):
        return method.evaluations(server, body)
    if isinstance(body, MultiStartRequest):
        require_shape(isinstance(method, BayesADMM) and type(method.schedule(dim)) is Restarts)
        require_shape(body.has_dim(dim))
        return STARTS * len(body.noise)
    numbers = [tensor for tensor in tensors_in(body) if tensor.is_floating_point()]
    require_shape(all(_is_one_iterate(tensor, dim) for tensor in numbers))
    if not isinstance(body, Round):
        return 1
    # A full guide draws out more than the diagonal one to which a site may have consented.
    require_shape(isinstance(method, BayesADMM) and type(body.shared) is method.family(dim))
    return len(noise_for(body.shared, body.seed))


def _is_one_iterate(tensor: Tensor, dim: int) -> bool:
    return tensor.shape in ((1,), (1, 1), (1, dim), (1, dim, dim))

"""A client's round: follow the server's move, do what is asked, and report."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import for_each, map_tensors
from pyrofed.methods.fedcef import curvature
from pyrofed.methods.fedcef.iteration import FedCEFIteration
from pyrofed.methods.fedcef.messages import UNSOUND_START, RoundRequest, Task, frame
from pyrofed.methods.fedcef.preconditioner import Preconditioner
from pyrofed.methods.fedcef.regularisers import build_regulariser, holding
from pyrofed.methods.fedcef.state import ClientState, SharedState
from pyrofed.methods.fedcef.workers import Worker, over_workers
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.runs.layout import Layout
from pyrofed.training.minibatch.minibatches import Minibatches

#: The columns of a client's figures. `RoundTotals` says what each means.
LOSS, UNSENT, CURVATURE, UNPREDICTED = range(4)


def first_state(iteration: FedCEFIteration, request: RoundRequest, layout: Layout) -> SharedState:
    assert request.start is not None
    regulariser = map_tensors(
        lambda tensor: tensor.to(request.dtype) if tensor.is_floating_point() else tensor,
        build_regulariser(layout, request.start.laplace, iteration.penalties),
    ).times(iteration.strength)
    if iteration.held is not None:
        regulariser = holding(regulariser, *iteration.held, request.dim)
    point = regulariser.boxed(request.read(request.start.point))
    return SharedState(
        request.start.totals,
        regulariser,
        Preconditioner.identity(point),
        point,
        control=torch.zeros_like(point),
        before_prox=point if iteration.dual_averaging else None,
    )


def moved(
    iteration: FedCEFIteration, shared: SharedState, request: RoundRequest, vector: Tensor
) -> SharedState:
    """z after the step. Clients compute it, except on the block, where the server sends it."""
    if not request.step:
        return shared
    if not request.block_only:
        shared = iteration.move(shared, request.step)
    index = shared.preconditioner.index
    return replace(shared, point=shared.point.index_copy(1, index, vector[:, index]))


def answer(
    iteration: FedCEFIteration,
    likelihood: Likelihood | Minibatches,
    state: Any,
    request: RoundRequest,
) -> tuple[tuple[SharedState, ClientState], list[bytes]]:
    count = len(likelihood)
    if request.start is not None:
        before = shared = first_state(iteration, request, likelihood.shared)
        zeros = for_each(shared.control, count)
        own = ClientState(zeros, zeros, torch.zeros(count, 0, 0))
    else:
        before = map_tensors(itemgetter(slice(1)), state[0])
        own = state[1]
        shared = before.preconditioned(request.diagonal, request.block)
    if request.vector is not None:
        vector = request.read(request.vector)
        shared = iteration.server_step(shared, vector.index_fill(1, shared.preconditioner.index, 0))
        shared = moved(iteration, shared, request, vector)

    work = partial(_evaluate, iteration, shared, own, request)
    values = over_workers(work, likelihood, shared, iteration.local_steps, request.seed)
    figures = values["figures"]
    if request.start is not None and request.start.is_from_priors:
        is_finite = bool(figures[:, LOSS].isfinite().all())
        if not is_finite or likelihood.fails_as_start(shared.point[0]):
            return (for_each(shared, count), own), [UNSOUND_START] * count
    gradient = values.get("gradient")
    payloads: list[bytes | None] = [b""] * count
    if request.task == Task.DIAGONAL:
        payloads = curvature.pack_diagonals(values["diagonal"])
    if gradient is not None:
        if iteration.has_line_search and request.step:
            own = _follow_move(shared, own, gradient, shared.point - before.point, figures)
        if request.task == Task.BLOCK:
            own, payloads = curvature.send_block(shared, own, gradient, values["block"], request)
        else:
            sender = replace(iteration, compressor=request.compressor(iteration.compressor))
            seeds = [derive_seed(request.seed, name) for name in likelihood.names]
            own, payloads = sender.client_step(shared, own, gradient, seeds)
        weigh = shared.effect_on_step if iteration.has_line_search else shared.preconditioner.whiten
        figures[:, UNSENT] = weigh(gradient - own.control).norm(dim=1) / shared.totals.clients
    return (for_each(shared, count), own), frame(figures, payloads)


def _evaluate(
    iteration: FedCEFIteration,
    shared: SharedState,
    own: ClientState,
    request: RoundRequest,
    worker: Worker,
) -> dict[str, Tensor]:
    """All that a request needs of some clients' data."""
    share = worker.rows / shared.totals.rows
    meter = curvature.Meter(worker, shared, request, iteration.has_line_search)
    figures = torch.nn.functional.pad(share * worker.losses(), (0, 3))
    if request.task in (Task.SHARPNESS, Task.GRADIENT_AND_SHARPNESS):
        figures[:, CURVATURE] = (share * meter.sharpness().square())[:, 0]
    values = {"figures": figures}
    if request.task == Task.DIAGONAL:
        values["diagonal"] = share * meter.diagonal()
    elif request.task != Task.SHARPNESS:
        control = own.control[worker.positions]
        values["gradient"] = iteration.local_gradient(worker, shared, control, request.lr)
    if request.task == Task.BLOCK:
        values["block"] = shared.totals.clients * share[..., None] * meter.block()
    return values


def _follow_move(
    shared: SharedState, own: ClientState, gradient: Tensor, move: Tensor, figures: Tensor
) -> ClientState:
    """Add to c_k the change in gradient that H_k predicts, so that only the rest need be sent.

    It also writes the two figures by which the line search judges the move.
    """
    index = shared.preconditioner.index
    clients = shared.totals.clients
    predicted = torch.zeros_like(gradient).index_copy_(1, index, own.predicted(move[0, index]))
    missed = shared.preconditioner.whiten(gradient - own.velocity - predicted)[:, index]
    figures[:, CURVATURE] = (gradient - own.control) @ move[0] / clients
    figures[:, UNPREDICTED] = (missed / clients).square().sum(1)
    return replace(own, control=own.control + predicted)

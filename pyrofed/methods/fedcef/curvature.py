"""Measuring curvature by differences of gradients, and making a preconditioner of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.io.records import for_each
from pyrofed.methods.fedcef import wire
from pyrofed.methods.fedcef.messages import RoundRequest, Task
from pyrofed.methods.fedcef.preconditioner import cholesky
from pyrofed.methods.fedcef.state import ClientState, SharedState
from pyrofed.methods.fedcef.workers import AllRowsWorker, MinibatchWorker, Worker
from pyrofed.model.runs.fastest import fastest_agreeing
from pyrofed.solvers import scales
from pyrofed.support.slowdowns import note_slowdown

#: The steps of the power iteration on all rows. A minibatch takes one, along its gradient.
POWER_STEPS = 6
#: The length of a difference depends on what it finds, so a first measurement is repeated.
FIRST_REPEATS = 3
#: Relative to its largest entry, the least curvature that a block sent in 16 bits can show.
LEAST_CURVATURE = 3e-5
#: The shares of its diagonal that are added to a new block, in the order in which they are tried.
RIDGES = (1e-4, 1e-7, 1e-10, 0.0)
#: A ridge is too large if it makes up more than this share of the curvature along the next step.
RIDGE_SHARE = 0.1
#: The share by which a block from the linear predictor may miss a difference of plain gradients.
AGREEMENT = 0.01


def evaluations(request: RoundRequest) -> int:
    """The points at which a request has a client's likelihood evaluated, apart from its steps."""
    if request.task == Task.BLOCK:
        return 1 + len(request.positions)
    counts = {
        Task.DIAGONAL: sum(scales.passes(is_warm=request.start is None)),
        Task.SHARPNESS: FIRST_REPEATS * POWER_STEPS,
        Task.GRADIENT_AND_SHARPNESS: POWER_STEPS,
    }
    return 1 + counts.get(request.task, 0)


@dataclass(frozen=True)
class Meter:
    """The curvature of some clients' mean losses at z."""

    worker: Worker
    shared: SharedState
    request: RoundRequest
    has_line_search: bool

    @property
    def length(self) -> float:
        """The step of a finite difference, in the preconditioner's norm."""
        totals = self.shared.totals
        if self.has_line_search:
            # In standard errors. Numerical integrals are too rough for a short difference.
            return (0.1 if totals.integrates else 1e-3) / math.sqrt(totals.rows)
        # Local steps feel the curvature over about their own length.
        return 0.3 if isinstance(self.worker, MinibatchWorker) else 0.01

    def diagonal(self) -> Tensor:
        is_warm = self.request.start is None
        passes = scales.passes(is_warm)
        guess = self.shared.preconditioner.diagonal * (1 if is_warm else scales.FIRST_GUESS)
        seed = derive_seed(self.request.seed, "scales")
        signs = normals((sum(passes), self.request.dim), seed).sign().to(guess)
        gradients, bend = self.worker.gradient_differences(sum(passes))
        diagonal = scales.equilibrate(bend, guess.expand_as(gradients), self.length * signs, passes)
        if not self.has_line_search:
            return diagonal
        return diagonal.maximum(_least_curvature(gradients, self.worker.losses()))

    def sharpness(self) -> Tensor:
        gradients, bend = self.worker.gradient_differences(1)
        root = self.shared.preconditioner.diagonal.sqrt()
        last = self.request.sharpness
        turns = 1 if isinstance(self.worker, MinibatchWorker) else POWER_STEPS
        sharpness = torch.full_like(self.worker.rows, last)
        for _ in range(FIRST_REPEATS if self.request.task == Task.SHARPNESS else 1):
            lengths = self.length / sharpness.nan_to_num(1e8 * last).clamp(min=1e-3 * last).sqrt()
            sharpness = scales.sharpness(bend, gradients / root, root, lengths, turns)
        return sharpness

    def block(self) -> Tensor:
        """In the units of the present preconditioner, so that 16 bits are enough to send it."""
        index = self.request.positions
        basis = self.shared.preconditioner.root_on(index)
        directions = torch.linalg.solve_triangular(basis, torch.eye(len(index)), upper=False)
        gradients, bend = self.worker.gradient_differences(len(index))

        def differences(length: float, along: Tensor = directions) -> Tensor:
            rows = []
            for some in scales.in_stretches(along, gradients):
                steps = torch.zeros(len(some), self.request.dim).index_add_(1, index, some)
                rows.append(bend(length * steps[None])[..., index] @ directions.T / length)
            return torch.cat(rows, 1)

        def agrees(block: Tensor) -> bool:
            mixture = normals((1, len(index)), self.request.seed) / len(index) ** 0.5
            plain = differences(self.length, mixture @ directions)
            return bool(
                ((mixture @ block - plain).norm(dim=2) <= AGREEMENT * plain.norm(dim=2)).all()
            )

        block, reason = fastest_agreeing([partial(self._linear_block, directions)], agrees)
        if block is None:
            if reason:
                note_slowdown("curvature is taken from differences", reason)
            block = differences(self.length)
        # Along a direction that seemed flat, a difference can reach a cliff.
        rise = block.abs().amax((1, 2), keepdim=True) * self.length**2 * self.worker.rows[..., None]
        if not (rise < 1e3).all():
            block = block.where(rise < 1e3, differences(1e-4 * self.length))
        return (block + block.mT) / 2

    def _linear_block(self, directions: Tensor) -> Tensor | None:
        assert isinstance(self.worker, AllRowsWorker)
        block = self.worker.linear_blocks(self.request.positions, self.length * directions)
        return None if block is None else block / self.length**2


def _least_curvature(slopes: Tensor, loss: Tensor) -> Tensor:
    """A floor under which a Newton step would predict a fall of more than |loss| + 1."""
    return slopes.square() / (2 * (loss.abs() + 1))


def pack_diagonals(diagonals: Tensor) -> list[bytes | None]:
    return [wire.pack_magnitudes(row) if row.isfinite().all() else None for row in diagonals]


def send_block(
    shared: SharedState, own: ClientState, gradient: Tensor, blocks: Tensor, request: RoundRequest
) -> tuple[ClientState, list[bytes | None]]:
    """Each client keeps as its H_k just what arrives, so that their mean is the server's."""
    index = request.positions
    payloads = list[bytes | None]()
    arrived = torch.zeros_like(blocks)
    for block, slopes, target in zip(blocks, gradient[:, index], arrived, strict=True):
        if not block.float().isfinite().all():
            payloads.append(None)
            continue
        packed = wire.pack_triangle(block)
        target.copy_(wire.unpack_triangle(packed, len(index)))
        payloads.append(wire.pack_floats(slopes) + packed)
    control = own.control.index_copy(1, index, gradient[:, index])
    basis = for_each(shared.preconditioner.root_on(index)[None], len(blocks))
    return ClientState(control, gradient, _symmetric(arrived), basis), payloads


def unwhitened(shared: SharedState, index: Tensor, triangles: Tensor) -> Tensor:
    basis = shared.preconditioner.root_on(index)
    return basis @ _symmetric(triangles) @ basis.T


def _symmetric(triangles: Tensor) -> Tensor:
    return triangles + triangles.tril(-1).mT


def new_block(shared: SharedState, index: Tensor, triangle: Tensor, objective: float) -> bytes:
    """The preconditioner's block, with the largest ridge that leaves the next step as it is.

    Without a ridge, noise would carry z far along any direction that the data leaves open.
    """
    basis = shared.preconditioner.root_on(index)
    values, vectors = torch.linalg.eigh(_symmetric(triangle))
    least = LEAST_CURVATURE * len(values) ** 0.5 * max(float(triangle.abs().max()), 1e-3)
    slopes = torch.linalg.solve_triangular(basis, shared.control[:, index].T, upper=False)
    floor = _least_curvature(slopes[:, 0] @ vectors, torch.tensor(objective)).clamp(min=least)
    # With negative curvature turned round, steps lead away from a saddle.
    convex = vectors * values.abs().maximum(floor) @ vectors.T
    diagonal = (basis @ convex * basis).sum(1)
    units = torch.linalg.solve_triangular(basis, torch.diag(diagonal.sqrt()), upper=False)
    positions = wire.pack_positions(index, shared.point.shape[1])
    for ridge in RIDGES:
        message = positions + wire.pack_triangle(cholesky(convex + ridge * units @ units.T))
        trial = shared.preconditioner.with_block(message, shared.regulariser)
        step = (replace(shared, preconditioner=trial).full_step(1.0)[0] - shared.point)[:, index]
        if ridge * step.square() @ diagonal <= RIDGE_SHARE * (step @ trial.root).square().sum():
            break
    return message

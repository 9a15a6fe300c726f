"""What the correction asks of the clients."""

from __future__ import annotations

import math
from itertools import chain

import torch
from torch import Tensor

from pyrofed.disclosure.precision import ceilings, coarsened
from pyrofed.io.records import map_tensors, record, sum_trees, tensors_in
from pyrofed.methods.bayes_admm.rounds import INTEGRAL_TOLERANCE
from pyrofed.methods.correction.surrogate import Basis, Shape
from pyrofed.methods.memory_estimate import LOSS_NUMBERS
from pyrofed.methods.protocol import BatchRequest, Party, Server, require_due
from pyrofed.model.marginal.likelihood import ClientLosses
from pyrofed.solvers.variational import DRAWS_PER_DIM


@record("FitPoints")
class FitPoints:
    """The points ``origin + y @ directions``, to whose gradients a `Shape` is to be fitted."""

    origin: Tensor
    directions: Tensor
    y: Tensor
    basis: Basis

    def fit(self, loss: ClientLosses, ceiling: Tensor | float = math.inf) -> Shape:
        """The sum of the clients' fits. Those at the same points are one fit, to their sum.

        A client leaves out a point where its loss is above its ``ceiling``, or has overflowed.
        """
        values, gradients = self._gradients(loss, torch.zeros(loss.count, dtype=torch.long))
        selections, group = (values < ceiling).unique(dim=0, return_inverse=True)
        if len(selections) > 1:
            _, gradients = self._gradients(loss, group)
        fits = (
            self.basis.fit(self.y[kept], own[kept])
            for kept, own in zip(selections, gradients, strict=True)
            if kept.any()
        )
        return sum_trees(chain([Shape.zero(len(self.directions))], fits))

    def _gradients(self, loss: ClientLosses, group: Tensor) -> tuple[Tensor, Tensor]:
        """Each client's losses at the points, and each ``group``'s total of their gradients."""
        dim = len(self.origin)
        values = []
        totals = []
        # No more at a time than a round has, which is what memory is set aside for.
        for y in self.y.split(max(DRAWS_PER_DIM * dim, LOSS_NUMBERS // dim)):
            losses, gradients = loss.gradients((self.origin + y @ self.directions)[None])
            total = torch.zeros(int(group.max()) + 1, len(y), dim)
            total.index_add_(0, group, gradients.nan_to_num(0.0, 0.0, 0.0))
            values.append(losses)
            totals.append(total @ self.directions.T)
        return torch.cat(values, 1), torch.cat(totals, 1)

    def is_well_formed(self, dim: int) -> bool:
        size = len(self.directions)
        shapes = (self.origin.shape, self.directions.shape, self.y.shape[1:])
        has_vectors = all(tensor.shape[-1:] == (size,) for tensor in tensors_in(self.basis))
        return shapes == ((dim,), (size, dim), (size,)) and has_vectors and size <= dim


@record("Draws", added=["points"])
class Draws(BatchRequest):
    """Asks for the loss at each of these draws, and perhaps for a surrogate's shape."""

    theta: Tensor
    clients: int
    points: FitPoints | None = None

    def client_step(self, party: Party, state: None) -> tuple[None, DrawsReply]:
        likelihood = party.likelihood
        weight = 1 / party.method.temperature
        loss = likelihood.near_losses(INTEGRAL_TOLERANCE / 2 / self.clients)
        losses = coarsened(loss.values(self.theta[None]) * weight, self.clients)
        if self.points is None:
            return None, DrawsReply(losses, loss.errors())
        rows = torch.tensor([report.rows for report in likelihood.reports])
        fresh = likelihood.losses if loss.has_rejected_stand_in else likelihood.near_losses
        rougher = fresh(INTEGRAL_TOLERANCE / self.clients)
        rougher.trust_stand_ins()
        shape = self.points.fit(rougher, ceilings(losses / weight, rows))
        shape = map_tensors(lambda tensor: tensor[None] * weight, shape)
        return None, DrawsReply(losses, loss.errors(), shape)

    def reply_form(self, server: Server) -> DrawsReply:
        shape = None if self.points is None else Shape.zero(len(self.points.directions))
        shape = map_tensors(lambda tensor: tensor[None], shape)
        return DrawsReply(torch.zeros(1, len(self.theta)), torch.zeros(1, 2), shape)

    def evaluations(self, server: Server) -> int:
        require_due(self.theta.dim() == 2 and self.theta.shape[1] == server.dim)
        require_due(self.points is None or self.points.is_well_formed(server.dim))
        return self.count

    @property
    def count(self) -> int:
        return len(self.theta) + (0 if self.points is None else len(self.points.y))

    def title(self, number: int) -> str:
        return f"exchange {number} (the correction)"


@record("DrawsReply", added=["shape"])
class DrawsReply:
    losses: Tensor
    #: How much the error of the client's integrals varies between draws, and how large it is.
    error: Tensor
    shape: Shape | None = None


def log_joint_at(server: Server, theta: Tensor, total: DrawsReply) -> Tensor:
    log_joint = -(total.losses + server.prior.values(theta[None]))[0]
    # Far in the tails a density can overflow. Such a draw has no weight.
    return log_joint.nan_to_num(-math.inf, -math.inf, -math.inf)

"""What the server and the clients keep from one round of FedCEF to the next."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.fedcef.preconditioner import Preconditioner
from pyrofed.solvers.block_multipliers import by_multipliers
from pyrofed.solvers.block_prox import BlockProblem, by_active_set
from pyrofed.solvers.regulariser import Regulariser


@record("Totals")
class Totals:
    rows: int
    clients: int
    #: The sites whose priors are in the regulariser, and so are not differentiated.
    laplace: tuple[str, ...]
    #: Whether any likelihood is a numerical integral.
    integrates: bool


@record("ClientState", added=["basis"])
class ClientState:
    """c_k, v_k, and the client's own curvature H_k on the preconditioner's block."""

    control: Tensor
    velocity: Tensor
    curvature: Tensor
    #: H_k is basis @ curvature @ basisᵀ, which costs too much to multiply out. 0.1.0 had none.
    basis: Tensor | None = None

    def predicted(self, move: Tensor) -> Tensor:
        """H_k times a move on the block."""
        if self.basis is None:
            return self.curvature @ move
        return move @ self.basis[0] @ self.curvature @ self.basis[0].T


@record("SharedState")
class SharedState:
    """What everyone holds alike, except that only the server knows c on the block.

    Vectors are (1, dim). Gradients and curvatures are those of the loss per row.
    """

    totals: Totals
    regulariser: Regulariser
    preconditioner: Preconditioner
    #: z and c.
    point: Tensor
    control: Tensor
    #: Under dual averaging: z before its proximal map, and the sum of the server's steps.
    before_prox: Tensor | None = None
    elapsed: float = 0.0

    def strengthened(self, factor: float) -> SharedState:
        return replace(self, regulariser=self.regulariser.times(factor))

    def prox(self, before: Tensor, step: float) -> Tensor:
        return self.regulariser.prox(before, step / self.totals.rows / self.preconditioner.diagonal)

    def proximal_step(self, gradients: Tensor, step: float = 1.0) -> Tensor:
        """Where a step from z ends, under the preconditioner's diagonal alone."""
        return self.prox(self.point - step / self.preconditioner.diagonal * gradients, step)

    def full_step(self, step: float) -> tuple[Tensor, float]:
        """Where a step ends under the whole preconditioner, and the proximal gradient's length.

        That length is in standard errors, and is zero only at a mode.
        """
        target = self.proximal_step(self.control, step)
        index = self.preconditioner.index
        rows = self.totals.rows
        unsolved = 0.0
        if len(index):
            problem = BlockProblem(
                self.regulariser.part(index),
                root=self.preconditioner.root[0] * math.sqrt(rows / step),
                slope=self.control[:, index] * rows,
                origin=self.point[:, index],
            )
            solve = by_active_set if problem.regulariser.is_separable else by_multipliers
            inside, unsolved = solve(problem)
            target = target.index_copy(1, index, inside)
        return target, self.standard_errors(target - self.point) / step + unsolved / math.sqrt(step)

    def standard_errors(self, move: Tensor) -> float:
        return math.sqrt(self.totals.rows) * self.preconditioner.length(move)

    def effect_on_step(self, errors: Tensor) -> Tensor:
        """Errors in c, whitened, as far as they would change the next step.

        An entry that stays at zero in spite of its error need not be sent.
        """
        whitened = self.preconditioner.whiten(errors)
        index = self.preconditioner.index
        if len(index) == errors.shape[1]:
            return whitened
        ends = self.proximal_step(torch.cat([self.control, self.control + errors]))
        effects = (ends[:1] - ends[1:]) * self.preconditioner.diagonal.sqrt()
        return effects.index_copy_(1, index, whitened[:, index])

    def preconditioned(self, diagonal: bytes | None, block: bytes | None) -> SharedState:
        """With the preconditioner that a request announces, and with c as clients know it."""
        old = self.preconditioner
        shared = replace(self, control=self.control.index_fill(1, old.index, 0))
        if block is not None:
            return replace(shared, preconditioner=old.with_block(block, self.regulariser))
        if diagonal is None:
            return shared
        new = old.with_diagonal(diagonal, self.regulariser, self.point.shape[1])
        before_prox = None if self.before_prox is None else self.point
        return replace(shared, preconditioner=new, before_prox=before_prox, elapsed=0.0)

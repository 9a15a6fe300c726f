"""Clients' mean losses with their share of the smooth priors, on all rows or on minibatches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyrofed.gaussians.noise import balanced_normals
from pyrofed.methods.fedcef.linear_blocks import EVALUATIONS, has_room, linear_blocks
from pyrofed.methods.fedcef.recording import replayed
from pyrofed.methods.fedcef.state import SharedState
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.solvers.scales import Bend
from pyrofed.training.curvature import CURVATURE_STREAM
from pyrofed.training.epochs import FixedSteps
from pyrofed.training.minibatch.minibatches import Minibatches
from pyrofed.training.proximal_sgd import ProximalSGD
from pyrofed.training.trainer import Group, Trainer

#: The error allowed in the change of all integrals over one standard error, in nats.
INTEGRAL_TOLERANCE = 0.003


class AllRowsWorker:
    """Clients that take their steps from z together. Columns are (clients, 1)."""

    def __init__(self, likelihood: Likelihood, shared: SharedState, steps: int) -> None:
        self._likelihood = likelihood
        self._shared = shared
        self._steps = steps
        # Integrals take a fresh evaluator for each call, and choose their rules as they go.
        self._losses, self._prior = None, likelihood.prior(without=shared.totals.laplace)
        if not shared.totals.integrates:
            self._losses, self._prior = replayed(likelihood, shared.totals.laplace)
        self.positions = list(range(len(likelihood)))
        self.rows = torch.tensor([[float(report.rows)] for report in likelihood.reports])

    def losses(self) -> Tensor:
        return self._at_point[0]

    def gradient_differences(self, count: int) -> tuple[Tensor, Bend]:
        """The gradients at z, and a function for their changes at ``count`` nearby points."""
        point = self._shared.point
        gradients = self._at_point[1]

        def changes(steps: Tensor) -> Tensor:
            if not self._shared.totals.integrates:
                return self._evaluate(point + steps)[1] - gradients
            # Each call chooses its own rule for an integral, and a difference needs just one.
            slopes = self._evaluate(point + pad(steps, (0, 0, 1, 0)))[1]
            return slopes[:, 1:] - slopes[:, :1]

        return gradients[:, 0], changes

    def linear_blocks(self, index: Tensor, steps: Tensor) -> Tensor | None:
        """The same as differences along ``steps`` on ``index``. None unless it would save time."""
        parts = self._likelihood.parts
        take_one_call = all(len(steps) <= part.batch.draws_per_call() for part in parts)
        if take_one_call or not all(has_room(part, len(index)) for part in parts):
            return None
        linear = self._likelihood.linear
        if linear is None or (~linear.predictor.direct[index]).sum() <= EVALUATIONS:
            return None
        point = self._shared.point
        blocks = linear_blocks(linear, point, index, steps) / self.rows[..., None]
        if not self._prior.batch.names:
            return blocks
        points = point.repeat(1 + len(steps), 1).index_add_(1, index, pad(steps, (0, 0, 1, 0)))
        pulls = self._prior(points[None], True)[1]
        assert pulls is not None
        return (
            blocks - (pulls[:, 1:] - pulls[:, :1])[..., index] @ steps.T / self._shared.totals.rows
        )

    def mean_gradient(self, optimiser: ProximalSGD) -> Tensor:
        gradients = [self._at_point[1][:, 0]]
        for rate in optimiser.rates(torch.arange(self._steps - 1)[:, None, None])[0]:
            optimiser.step(gradients[-1], gradients[-1], [rate], False)
            gradients.append(self._evaluate(optimiser.mean[:, None])[1][:, 0])
        return sum(gradients[1:], gradients[0]) / self._steps

    @cached_property
    def _at_point(self) -> tuple[Tensor, Tensor]:
        return self._evaluate(self._shared.point.expand(len(self.rows), 1, -1))

    def _evaluate(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Values (clients, draws) and gradients, at (clients or 1, draws, dim)."""
        values, slopes = self._of_data(theta)
        values = values / self.rows
        slopes = slopes / self.rows[..., None]
        if not self._prior.batch.names:
            return values, slopes
        densities, pulls = self._prior(theta.flatten(0, 1)[None], True)
        assert pulls is not None
        rows = self._shared.totals.rows
        return values - densities.view(theta.shape[:2]) / rows, slopes - pulls.view_as(theta) / rows

    def _of_data(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        totals = self._shared.totals
        if self._losses is not None:
            return self._losses.gradients(theta)
        losses = self._likelihood.losses(INTEGRAL_TOLERANCE / totals.clients)
        # Rules for integrals are judged on how their errors vary among the first few draws.
        errors = (totals.rows * self._shared.preconditioner.diagonal).rsqrt()
        spread = balanced_normals(4, theta.shape[2], seed=0) * errors
        values, slopes = losses.gradients(torch.cat([theta[:, :1] + spread, theta], 1))
        return values[:, len(spread) :], slopes[:, len(spread) :]


@dataclass(frozen=True, eq=False)
class MinibatchWorker:
    """The same, on minibatches. Its losses are those of a fixed sample of rows."""

    group: Group
    point: Tensor

    @property
    def positions(self) -> list[int]:
        return self.group.positions

    @property
    def rows(self) -> Tensor:
        return self.group.rows

    def losses(self) -> Tensor:
        return self.group.losses(self.group.each(self.point))

    def gradient_differences(self, count: int) -> tuple[Tensor, Bend]:
        """The first ``count`` steps have a minibatch each. Others share that of the gradients."""
        group = self.group
        here = group.each(self.point)
        schedule = FixedSteps(count)
        plans = [schedule.plan(h, group.generator(h, CURVATURE_STREAM)) for h in group.holdings]
        batches = zip(*group.tables(plans), strict=True)
        pending = ((batch, group.gradient(here, *batch)) for batch in batches)
        first = next(pending)
        in_turn = chain([first], pending, repeat(first))

        def change(step: Tensor) -> Tensor:
            batch, base = next(in_turn)
            return group.gradient(here + step, *batch) - base

        return first[1], lambda steps: torch.stack([*map(change, steps.unbind(1))], 1)

    def mean_gradient(self, optimiser: ProximalSGD) -> Tensor:
        return self.group.train(optimiser).total / self.group.steps - optimiser.correction


Worker = AllRowsWorker | MinibatchWorker


def over_workers(
    work: Callable[[Worker], dict[str, Tensor]],
    likelihood: Likelihood | Minibatches,
    shared: SharedState,
    steps: int,
    seed: int,
) -> dict[str, Tensor]:
    """What ``work`` gives for all clients, in their order."""
    if isinstance(likelihood, Likelihood):
        return work(AllRowsWorker(likelihood, shared, steps))
    trainer = Trainer(likelihood, shared.totals.rows, FixedSteps(steps), seed, shared.point)
    parts = trainer.run(lambda group: work(MinibatchWorker(group, shared.point)), list)
    order = torch.tensor([i for group in trainer.groups for i in group.positions]).argsort()
    return {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}

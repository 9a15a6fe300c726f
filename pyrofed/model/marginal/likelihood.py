"""Minus the log likelihood of the shared sites, for each of a group of clients."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress

import torch
from torch import Tensor

from pyrofed.model.marginal.condensed import Condensed, can_condense
from pyrofed.model.marginal.forest import Forest, find_forest
from pyrofed.model.marginal.linear_losses import LinearLosses, usable_predictor
from pyrofed.model.marginal.marginal import Marginal
from pyrofed.model.marginal.modes import Joint, find_modes
from pyrofed.model.marginal.stand_in_rows import Expander
from pyrofed.model.runs.batch import Batch, gradient
from pyrofed.model.runs.fastest import fastest_agreeing
from pyrofed.model.runs.layout import Layout
from pyrofed.model.validation.checked_clients import CheckedClients
from pyrofed.model.validation.common_start import StartFinder
from pyrofed.model.validation.packing import Packed


class Likelihood:
    """The checked batches of some clients. `losses` evaluates them."""

    def __init__(self, checked: CheckedClients, names: tuple[str, ...] = ()) -> None:
        self._checked = checked
        self.reports = checked.reports
        self.shared = checked.shared
        #: The clients' names, for a method that derives their seeds from them.
        self.names = names
        self._skipped: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.reports)

    @cached_property
    def parts(self) -> list[Packed]:
        measured = (
            replace(p, batch=replace(p.batch, skipped=self._skipped).measured(p.theta, p.start[0]))
            for p in self._checked.parts
        )
        return list(map(_with_own_start, measured))

    @cached_property
    def forests(self) -> list[Forest | None]:
        return [
            find_forest(part.batch, part.theta, part.start) if part.start.numel() else None
            for part in self.parts
        ]

    @cached_property
    def linear(self) -> LinearLosses | None:
        """A faster way to a full Gaussian's expectations, if the model has one."""
        predictor = usable_predictor(self.parts)
        return LinearLosses(self.parts, predictor, len(self)) if predictor else None

    @cached_property
    def expander(self) -> Expander | None:
        """For the parts that `can_condense`, if there are any and the model allows it."""
        parts = list(compress(self.parts, map(can_condense, self.parts, self.forests)))
        return fastest_agreeing([partial(Expander.of, parts)])[0] if parts else None

    def skip(self, factors: Collection[str]) -> None:
        """Leave out the terms that the server counts in its prior."""
        if tuple(factors) != self._skipped:
            self._skipped = tuple(factors)
            for cached in ("parts", "linear", "expander"):
                vars(self).pop(cached, None)

    def prior(self, without: Collection[str] = ()) -> Direct:
        """The log prior less some sites, as the clients' model has it, at (1, draws, dim)."""
        batch = self.parts[0].batch
        start = self.parts[0].start[0]
        names = {*self.shared.shapes, *self._skipped} - {*without}
        fixed = batch.local.unpack(start)
        alone = replace(batch, members=batch.members[:1], real=None, local=Layout({}), fixed=fixed)
        until = {*names, *self.shared.shapes, *fixed}
        return Direct(replace(alone, roles=(), names=names, skipped=(), until=until))

    @property
    def is_central(self) -> bool:
        """Whether every client's density could be computed at the prior's centre."""
        return all(part.batch.is_central for part in self._checked.parts)

    def fails_as_start(self, theta: Tensor) -> bool:
        """For a point at or near the prior's centre, which the set-up has already tried."""
        return not self.is_central

    def moves_from(self, theta: Tensor) -> Tensor:
        """(clients, dim): a move to where each one's density is finite. NaN if it finds none."""
        moves: dict[int, Tensor] = {}
        for part in self._checked.parts:
            finder = StartFinder(part.batch.program, self.shared, tuple(part.batch.local.shapes))
            for index in set(part.clients.tolist()) - moves.keys():
                moves[index] = finder.move_from(theta, self._checked.clients[index])
        return torch.stack([moves[index] for index in range(len(self))])

    def batches(self, steepness: float = math.inf) -> list[Batch]:
        return [
            batch if batch.steepness is None else replace(batch, steepness=steepness)
            for batch in (part.batch for part in self.parts)
        ]

    def losses(self, tolerance: float = math.inf, steepness: float = math.inf) -> ClientLosses:
        """A fresh evaluator, whose integrals over local sites err by about ``tolerance`` a client.

        It keeps warm starts between calls. Take a new one for each step, so that a step's
        result depends on its request alone. A finite ``steepness`` softens hard edges.
        """
        batches = self.batches(steepness)
        evaluators: list[Direct | Marginal] = [
            Direct(batch)
            if forest is None
            else Marginal(batch, forest, part.start, tolerance * len(batch))
            for batch, part, forest in zip(batches, self.parts, self.forests, strict=True)
        ]
        return ClientLosses([part.clients for part in self.parts], evaluators, len(self))

    def near_losses(self, tolerance: float, steepness: float = math.inf) -> ClientLosses:
        """`losses`, for calls whose draws lie as close together as a posterior's."""
        plain = self.losses(tolerance, steepness)
        if self.expander is None:
            return plain
        is_large = list(map(can_condense, self.parts, self.forests))
        is_small = [not large for large in is_large]
        large = list(compress(self.parts, is_large))
        condensed = Condensed(large, self.expander, tolerance)
        return ClientLosses(
            [torch.cat([*compress(plain.clients, is_large)]), *compress(plain.clients, is_small)],
            [condensed, *compress(plain.evaluators, is_small)],
            len(self),
        )


def _with_own_start(part: Packed) -> Packed:
    """If the prior's centre is no start for the local sites, begin at each client's mode."""
    if part.batch.is_central or not part.start.numel():
        return part
    joint = Joint(part.batch, find_forest(part.batch, part.theta, part.start), part.start)
    modes = find_modes(joint, part.theta.expand(len(part.batch), 1, -1), None)
    return replace(part, start=joint.vector([mode.loc[:, :, None] for mode in modes])[:, 0, 0])


class Direct:
    """The log likelihood of a batch that has no continuous local site."""

    error = 0.0

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __call__(self, theta: Tensor, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        # A small result from each call would split the heap's free blocks, and so let it grow.
        values = torch.empty(len(self.batch), theta.shape[1])
        slopes = torch.empty(theta.shape) if differentiate else None
        step = self.batch.draws_per_call()
        for first in range(0, theta.shape[1], step):
            draws = slice(first, first + step)
            with torch.set_grad_enabled(differentiate):
                part = theta[:, draws].detach().requires_grad_(differentiate)
                value = self.batch(part)
                if slopes is not None:
                    slopes[:, draws] = gradient(value, part)
            values[:, draws] = value.detach()
        return values, slopes


class ClientLosses:
    """Minus each client's log likelihood, added up over the batches that hold its rows."""

    def __init__(
        self,
        clients: Sequence[Tensor],
        evaluators: Sequence[Direct | Marginal | Condensed],
        count: int,
    ) -> None:
        #: For each evaluator, the client of each of its members.
        self.clients = clients
        self.evaluators = evaluators
        self.count = count

    @property
    def has_rejected_stand_in(self) -> bool:
        return any(isinstance(e, Condensed) and not e.stands_in for e in self.evaluators)

    def trust_stand_ins(self) -> None:
        """Stop comparing them with the rows, since what follows only steers a search."""
        for evaluator in self.evaluators:
            if isinstance(evaluator, Condensed):
                evaluator.stands_in, evaluator.is_checked = True, False

    def values(self, theta: Tensor) -> Tensor:
        """(clients, draws), at draws (1, draws, dim) that all clients have in common."""
        values = torch.zeros(self.count, theta.shape[1])
        for clients, evaluate in zip(self.clients, self.evaluators, strict=True):
            values.index_add_(0, clients, evaluate(theta, False)[0], alpha=-1)
        return values

    def gradients(self, theta: Tensor, active: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Values and gradients at (clients or 1, draws, dim). Inactive clients' are arbitrary."""
        theta = theta.expand(self.count, -1, -1)
        values = torch.zeros(theta.shape[:2])
        slopes = torch.zeros(theta.shape)
        for clients, evaluate in zip(self.clients, self.evaluators, strict=True):
            if active is None or active[clients].any():
                value, slope = evaluate(theta[clients], True)
                values.index_add_(0, clients, value, alpha=-1)
                slopes.index_add_(0, clients, slope, alpha=-1)  # type: ignore[arg-type]
        return values, slopes

    def errors(self) -> Tensor:
        """(clients, 2): each one's share of `Marginal.error`."""
        errors = torch.zeros(self.count, 2)
        for clients, evaluate in zip(self.clients, self.evaluators, strict=True):
            errors[clients] += evaluate.error / len(clients)
        return errors

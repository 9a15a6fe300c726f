"""The two requests of a minibatch method, and how clients answer them."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from operator import itemgetter
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import DiagonalGaussian
from pyrofed.io.records import T, map_tensors, record, sum_trees
from pyrofed.methods.minibatch.constant import Errors, errors_at
from pyrofed.methods.minibatch.loss_monitor import LastLoss, LossReport
from pyrofed.methods.minibatch.survey import Survey
from pyrofed.methods.protocol import Party, Request, Server, over_clients, require_one_iterate
from pyrofed.training.epochs import Epochs
from pyrofed.training.minibatch.units import Units
from pyrofed.training.trainer import Group, Trainer


@record("TrainingRound", renamed={"step_factor": "pace"}, added=("survey", "units"))
class TrainingRound(Request):
    """Asks clients to train from the server's iterate. Vectors are (1, dim)."""

    loc: Tensor
    #: None for a method that finds a point.
    precision: Tensor | None
    #: Where clients that have no state yet begin, if that is not ``loc``.
    start: Tensor | None
    #: The rounds that a client has taken part in so far, on average.
    turns: float
    seed: int
    #: Of the whole fit.
    clients: int
    rows: int
    temperature: float
    #: What step sizes are multiplied by. It halves with a bad round, and recovers slowly.
    step_factor: float
    #: The turns that did not lower the loss.
    stalls: float
    #: What clients also measure, in a fit's first round. Its sums are a third part of the reply.
    survey: Survey | None = None
    #: Those of the vectors here and in the reply, if they are not the model's own.
    units: Units | None = None

    @property
    def point(self) -> Tensor:
        return self.loc if self.start is None else self.start

    @property
    def shared(self) -> DiagonalGaussian:
        assert self.precision is not None
        return DiagonalGaussian(self.loc, self.precision)

    @property
    def is_tempered(self) -> bool:
        return self.temperature < 1

    def answer(self, party: Party, state: Any) -> tuple[Any, list[Any]]:
        method = party.method
        likelihood = party.likelihood.in_units(self.units)
        request = in_dtype(self, likelihood.dtype)
        if state is None:
            zeros = request.loc.new_zeros(()).expand(len(likelihood), request.loc.shape[1])
            state = LastLoss(zeros[:, :1], zeros[:, :1]), method.initial_state(zeros)
        state = in_dtype(state, likelihood.dtype)  # 0.1.0 trained on integers in float64
        # Made once the first group has trained, when its optimiser's memory is free again.
        new_state = cache(lambda: map_tensors(lambda tensor: tensor.new_empty(tensor.shape), state))
        storing = Lock()

        def advance(group: Group) -> Any:
            index = torch.tensor(group.positions)
            first = group.positions[0]
            taken = index if len(group) > 1 else slice(first, first + 1)  # a slice copies nothing
            own, replies = request._train(party, group, map_tensors(itemgetter(taken), state))
            with storing:
                map_tensors(lambda whole, part: whole.index_copy_(0, index, part), new_state(), own)
            return over_clients(replies)

        trainer = Trainer(likelihood, self.rows, Epochs(method.epochs), self.seed, request.loc)
        # Replies are added as they come, since one for each client would take too much memory.
        report, contribution = trainer.run(advance, sum_trees, method.simulates)
        start = request.point[0]
        if self.units is not None:
            start = self.units.point(likelihood.shared, start)
        if not self.turns and likelihood.fails_as_start(start):
            # The loss only looks finite.
            report = replace(report, excess_before=torch.full_like(report.rows, math.nan))
        surveyed = (
            [self.survey.answer(likelihood.holdings(self.rows), start)] if self.survey else []
        )
        return new_state(), [(report, contribution, *surveyed)]

    def _train(self, party: Party, group: Group, state: Any) -> tuple[Any, Any]:
        last, own = state
        mean, own, contribution = party.method.train(group, own, self)
        before, after = group.losses_around(group.each(self.point), mean)
        report = last.report(party.method.undo_rule, group.rows, before, after)
        return (LastLoss(before, torch.ones_like(before)), own), (report, contribution)

    def reply_form(self, server: Server) -> Any:
        zeros = torch.zeros_like(self.loc)
        surveyed = [self.survey.reply_form(server.prior.shared)] if self.survey else []
        return LossReport(*[zeros[:, :1]] * 5), server.method.contribution_form(zeros), *surveyed

    def evaluations(self, server: Server) -> int:
        require_one_iterate(replace(self, units=None), server.dim)
        return 1


@record("Check", added=("outcomes",))
class Check(Request):
    """Asks whether the loss is within its limit at the last point, which no round has tried."""

    loc: Tensor
    #: The point before it, which sets the limit.
    trusted: Tensor
    rows: int
    #: Outcomes to compare with a constant, and their columns. Their `Errors` join the reply.
    outcomes: dict[str, int] | None = None

    def answer(self, party: Party, state: Any) -> tuple[Any, list[Any]]:
        request = in_dtype(self, party.likelihood.dtype)

        def excess(group: Group) -> Tensor:
            limit = party.method.undo_rule.limit(group.losses(group.each(request.trusted)))
            return over_clients(group.rows * (group.losses(group.each(request.loc)) - limit))

        trainer = Trainer(party.likelihood, self.rows, Epochs(0), seed=0, like=request.loc)
        reply: Any = trainer.run(excess, sum_trees)
        if self.outcomes:
            holdings = party.likelihood.holdings(self.rows)
            reply = reply, errors_at(self.loc[0], holdings, self.outcomes)
        return state, [reply]

    def reply_form(self, server: Server) -> Any:
        excess = torch.zeros_like(self.loc[:, :1])
        if not self.outcomes:
            return excess
        return excess, {name: Errors.zeros(columns) for name, columns in self.outcomes.items()}

    def evaluations(self, server: Server) -> int:
        require_one_iterate(self, server.dim)
        return 1


def in_dtype(request: T, dtype: torch.dtype) -> T:
    return map_tensors(lambda tensor: tensor.to(dtype), request)

"""The request of a round of Bayesian-ADMM, how clients answer it, and their reply."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.disclosure.precision import coarsened
from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.gaussians.noise import Noise
from pyrofed.io.records import for_each, map_tensors, record
from pyrofed.methods.bayes_admm import soft_edges
from pyrofed.methods.bayes_admm.first_round import quadratic_start, widened
from pyrofed.methods.protocol import BatchRequest, Party, Server, require_due, require_one_iterate
from pyrofed.methods.start_search import marked_if_unsound
from pyrofed.model.marginal.likelihood import ClientLosses
from pyrofed.model.marginal.linear_losses import LinearLosses
from pyrofed.solvers.expectation import Expectation, expect_each, expect_sum
from pyrofed.solvers.variational import Solution, Solver, Subproblem, draw_count, noise_for
from pyrofed.support.limits import WIDE

#: The error allowed in the sum of all clients' integrals over local sites, in nats.
INTEGRAL_TOLERANCE = 0.05
#: The test for a plateau takes the loss at these multiples of each of at most this many strides.
MULTIPLES = (1.0, 3.0, -3.0)
MAX_STRIDES = 8
#: A fit is *large* from this many rows times shared values, with this many rows for each value.
#: Draws are then costly, and each row's predictor is known closely enough for a few nodes. A wide
#: fit needs no more rows for that, since it has only one pair of draws for each value.
LARGE = 200_000
LARGE_ROWS_EACH = 20
#: The losses of a large fit are reported at only this many pairs of draws.
LARGE_PAIRS = 32


@dataclass(frozen=True)
class Accuracy:
    """How closely subproblems are solved: the step that may remain, in standard deviations."""

    client: float
    #: Numerical integrals over local sites leave noise in a client's gradient.
    client_with_integrals: float
    client_steps: int
    server: float
    #: Of the Gaussian nearest to the prior, which is the first q_g.
    prior: float
    #: If so, solutions only steer a search that the server checks. A client then reports its loss
    #: at each draw, and not whether it found a minimum, and the first round takes fewer draws.
    is_rough: bool


@record("Reply", added=["losses_ahead"])
class Reply:
    #: Of ℓ_k / τ, under the Gaussian that the request has `evaluated`.
    expectation: Expectation
    #: The client's term in the server step, if it solved its subproblem.
    contribution: Natural | None = None
    #: The loss at each draw that the request wants `reported`.
    values: Tensor | None = None
    #: 1 if the client could find no minimum of its subproblem.
    unsolved: Tensor | None = None
    #: The loss at the request's `points_ahead`.
    losses_ahead: Tensor | None = None


def is_large(server: Server) -> bool:
    has_many_each = server.rows >= LARGE_ROWS_EACH * server.dim
    return server.rows * server.dim >= LARGE and (has_many_each or server.dim > WIDE)


@record("Round", added=["has_agreed_start", "soft_edge_rows", "strides", "is_large"])
class Round(BatchRequest):
    """The server's request. Gaussians have a leading axis of one."""

    #: q_g.
    shared: Gaussian
    #: ρ. None is infinity: clients only evaluate.
    penalty: float | None
    seed: int
    clients: int
    #: Only in the first round, when q_g is the prior and its draws can overflow: a very narrow
    #: Gaussian at the start, under which clients evaluate instead.
    ball: Gaussian | None = None
    #: Whether the ball lies at a point from the search for a start, and not at the prior's centre.
    has_agreed_start: bool = False
    #: The rows of all clients, if hard edges are to be softened. See `soft_edges`.
    soft_edge_rows: int | None = None
    #: Steps from the mean, along which to take the loss as well. See `plateau`.
    strides: tuple[Tensor, ...] = ()
    #: If so, clients use the model's linear predictor where it has one, and report fewer losses.
    is_large: bool = False

    @property
    def evaluated(self) -> Gaussian:
        return self.ball or self.shared

    @property
    def is_at_centre(self) -> bool:
        return self.ball is not None and not self.has_agreed_start

    def noise(self, accuracy: Accuracy) -> Noise:
        return noise_for(self.evaluated, self.seed, self._is_rough(accuracy))

    def _is_rough(self, accuracy: Accuracy) -> bool:
        return accuracy.is_rough and self.ball is not None

    def _draw_count(self, rough: bool = False) -> int:
        return draw_count(self.shared.dim, isinstance(self.shared, FullGaussian), rough)

    def reported(self, accuracy: Accuracy) -> Tensor | None:
        """The places, among the draws, of those whose losses the reply has."""
        if not accuracy.is_rough or (self.is_large and self.ball):
            return None
        pairs = torch.arange(self._draw_count(self._is_rough(accuracy))).view(2, -1)
        return (pairs[:, :LARGE_PAIRS] if self.is_large else pairs).flatten()

    def _schedule(self, method: Any) -> Any:
        return method.as_begun(self.shared).schedule(self.shared.dim)

    def points_ahead(self) -> Tensor:
        """(1, points, dim): the mean, and then `MULTIPLES` of each stride from it."""
        strides = self.strides[:MAX_STRIDES]
        steps = (torch.tensor(MULTIPLES)[:, None] * stride for stride in strides)
        return (self.shared.loc + torch.cat([torch.zeros_like(strides[0]), *steps]))[None]

    def client_step(self, party: Party, dual: Natural | None) -> tuple[Natural | None, Reply]:
        """Evaluate the loss under q_g. At a finite ρ, take the client and dual steps as well."""
        likelihood = party.likelihood
        schedule = self._schedule(party.method)
        iteration = schedule.iteration
        accuracy = schedule.accuracy
        # The first round is too far from the answer for accurate integrals to be worth their cost.
        integral_tolerance = math.inf if self.ball else INTEGRAL_TOLERANCE / self.clients
        is_narrow = self.is_large and schedule.family is FullGaussian
        losses = likelihood.near_losses if is_narrow else likelihood.losses
        loss = losses(integral_tolerance, soft_edges.steepness(self.soft_edge_rows))
        linear = likelihood.linear if is_narrow else None
        expectation, values = self._evaluate(loss, linear, accuracy)
        weight = 1 / iteration.temperature
        rounded = None if values is None else coarsened(values * weight, self.clients)
        reply = Reply(expectation * weight, values=rounded)

        if self.penalty is None:
            dual = None
        else:
            shared = for_each(self.shared, len(likelihood))
            if dual is None or self.ball:  # a first round that is repeated starts afresh too
                dual = map_tensors(torch.zeros_like, shared.natural)
            integrates = any(report.integrates for report in likelihood.reports)
            if integrates and iteration.gap_with_integrals:
                iteration = replace(iteration, gap=iteration.gap_with_integrals)
            loss.trust_stand_ins()
            is_quadratic = is_narrow and bool(linear or likelihood.expander)
            solve = self._solver(loss, linear, expectation, accuracy, integrates, is_quadratic)
            local = iteration.client_step(solve, shared, dual, self.penalty)
            dual = iteration.dual_step(dual, local, shared, self.penalty)
            reply = replace(
                reply,
                contribution=iteration.contribution(local, dual, self.penalty, self.clients),
                unsolved=None if accuracy.is_rough else (~local.is_minimum).double(),
            )

        if self.strides:
            ahead = likelihood.losses().values(self.points_ahead())
            reply = replace(reply, losses_ahead=coarsened(ahead, self.clients, around_first=True))
        return dual, marked_if_unsound(reply, likelihood) if self.is_at_centre else reply

    def _evaluate(
        self, loss: ClientLosses, linear: LinearLosses | None, accuracy: Accuracy
    ) -> tuple[Expectation, Tensor | None]:
        """The expectations, which each client needs for itself if it is to solve, and losses."""
        q = self.evaluated
        noise = self.noise(accuracy)
        reported = self.reported(accuracy)
        summed = self.penalty is None
        if linear and (expectation := linear.expect(q, summed=summed, blind=q is self.ball)):
            return expectation, None if reported is None else loss.values(q.draws(noise[reported]))
        if summed:
            expectation, values = expect_sum(loss, loss.count, q, noise)
        else:
            expectation, values = expect_each(loss, loss.count, q, noise)
        return expectation, None if reported is None else values[:, reported]

    def _solver(
        self,
        loss: ClientLosses,
        linear: LinearLosses | None,
        expectation: Expectation,
        accuracy: Accuracy,
        integrates: bool,
        is_quadratic: bool,
    ) -> Solver:
        """It goes on from where the clients have just taken this ``expectation``."""
        tolerance = accuracy.client_with_integrals if integrates else accuracy.client
        if is_quadratic:
            # A client's solution lies about this far from the pooled one, and many rows make its
            # loss a quadratic over such a distance.
            tolerance *= math.sqrt(self.shared.dim)
        shortcut = linear.expect if linear else None

        def solve(weight: float, base: Natural) -> Solution:
            problem = Subproblem(loss, weight, base, self.noise(accuracy), shortcut=shortcut)
            known: Expectation | None = expectation
            if self.ball is None:
                start = for_each(self.shared, len(expectation.value))
            elif is_quadratic:
                start, known = quadratic_start(
                    problem, self.ball, expectation, tolerance, self.seed
                )
            else:
                start, known = widened(self.ball, expectation * weight, self.seed), None
            return problem.solve(start, tolerance, accuracy.client_steps, known)

        return solve

    def reply_form(self, server: Server) -> Reply:
        accuracy = self._schedule(server.method).accuracy
        reported = self.reported(accuracy)
        return Reply(
            expectation=expectation_form(self.shared),
            contribution=None if self.penalty is None else self.shared.natural,
            values=None if reported is None else torch.zeros(1, len(reported)),
            unsolved=None if accuracy.is_rough else torch.zeros(1),
            losses_ahead=torch.zeros(self.points_ahead().shape[:2]) if self.strides else None,
        )

    def evaluations(self, server: Server) -> int:
        require_one_iterate(self, server.dim)
        require_due(self.shared.dim == server.dim)
        schedule = self._schedule(server.method)
        # A full guide reveals more than the diagonal one to which a study may have consented.
        require_due(type(self.shared) is schedule.family and self.penalty in schedule.penalties)
        require_due(type(self.evaluated) is schedule.family)
        ahead = self.points_ahead().shape[1] if self.strides else 0
        return self._draw_count() + ahead


def expectation_form(q: Gaussian) -> Expectation:
    """The shapes of one client's expectations under ``q``."""
    return Expectation(torch.zeros(len(q.loc)), q.loc, q.precision)

"""The messages of the ADMM family, and the steps that its members have in common."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian, Natural
from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.io.records import for_each, map_tensors, record
from pyrofed.methods.protocol import (
    BatchRequest,
    Party,
    Progress,
    Server,
    require_due,
    require_one_iterate,
)
from pyrofed.solvers.expectation import Expectation, of_quadratic
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Subproblem, noise_for

#: The error allowed in the sum of all clients' integrals over local sites, in nats.
INTEGRAL_TOLERANCE = 0.05
#: The first evaluation lies this near the prior's centre, where raw-scale data cannot overflow.
BALL_RADIUS = 1e-7
EDGE_STEEPNESS = 3.0


@record("Extras")
class Extras:
    """What few fits need in a request."""

    #: Whether the ball lies at a start that the clients agreed on, and not at the prior's centre.
    agreed: bool = False
    #: The rows of all clients, if hard edges are to be softened.
    rows: int | None = None
    #: Steps along which to take the loss as well; see `plateau`.
    strides: tuple[Tensor, ...] = ()


@record("Round", added=["extras"])
class Round(BatchRequest):
    """The server's request. Gaussians have a leading axis of one."""

    #: q_g.
    shared: Gaussian
    #: ρ. With None, clients only evaluate: the limit of an infinite penalty.
    penalty: float | None
    seed: int
    clients: int
    #: Where to evaluate and start solving while q_g is still the prior, whose draws overflow.
    ball: Gaussian | None = None

    extras: Extras = Extras()

    def given(self, **extras: Any) -> Round:
        return replace(self, extras=replace(self.extras, **extras))

    def client_step(self, party: Party, state: Any) -> tuple[Any, Reply]:
        return party.method.client_step(party.likelihood, state, self)

    def reply_form(self, server: Server) -> Reply:
        return server.method.reply_form(server, self)

    def evaluations(self, server: Server) -> int:
        require_one_iterate(self, server.dim)
        # A full guide draws out more than the diagonal one to which a site may have consented.
        require_due(type(self.shared) is server.method.family(server.dim))
        ahead = self.reply_form(server).losses_ahead
        return len(noise_for(self.shared, self.seed)) + (0 if ahead is None else ahead.numel())

    @property
    def start(self) -> Gaussian:
        return self.ball or self.shared

    @property
    def steepness(self) -> float:
        """Of a hard edge. One row beyond it must push back harder than all the others pull."""
        return EDGE_STEEPNESS * (self.extras.rows or math.inf)

    @property
    def integral_tolerance(self) -> float:
        """One client's share. The first round is too far from the answer for accuracy to pay."""
        return math.inf if self.ball else INTEGRAL_TOLERANCE / self.clients


@record("Reply", added=["losses_ahead"])
class Reply:
    #: Of the client's loss, under the request's ``start``.
    expectation: Expectation
    #: The client's natural parameter in the server's update, if it solved for one.
    contribution: Natural | None = None
    #: The loss at each of the draws behind ``expectation``.
    values: Tensor | None = None
    #: 1 if the client's subproblem had no solution that it could find.
    unsolved: Tensor | None = None
    #: At a few points along the request's ``strides``.
    losses_ahead: Tensor | None = None


def dual_weight(given: float | None, penalty: float, clients: int) -> float:
    """α, the weight of the duals against the clients' mean. The default is the paper's."""
    return given or 1 / (1 + penalty * clients)


def expectation_form(q: Gaussian) -> Expectation:
    """The shapes of one client's expectations under ``q``."""
    return Expectation(torch.zeros(len(q.loc)), q.loc, q.precision)


def zero_like(natural: Natural) -> Natural:
    return map_tensors(torch.zeros_like, natural)


def opening(server: Server, family: type[Gaussian], penalty: float, tolerance: float) -> Round:
    """The first request: the Gaussian nearest to the prior, and a small ball at its centre."""
    centre = server.prior.centre[None]
    start = family.independent(centre, torch.full_like(centre, 0.3))
    proper, flat = server.prior.proper()
    wide = family.independent(centre, flat[None].rsqrt())
    problem = Subproblem(proper, 1.0, wide.natural, noise_for(start, server.seed))
    shared = problem.solve(start, tolerance, max_steps=30).best
    ball = family.independent(centre, BALL_RADIUS * shared.scale.clamp(max=1))
    return Round(shared, penalty, server.seed, server.clients, ball)


class FirstRound:
    """How `FromGoodStart` reads the first round, and moves it."""

    def is_at_centre(self, request: object) -> bool:
        return isinstance(request, Round) and request.ball is not None and not request.extras.agreed

    def is_finite(self, total: Reply) -> bool:
        return bool(total.expectation.finite)

    def moved_to(self, server: Server, opening: Progress, point: Tensor) -> Progress:
        request = replace(opening.request, ball=replace(opening.request.ball, loc=point))
        return replace(opening, request=request.given(agreed=True, rows=server.rows))


def grown(request: Round, found: Expectation) -> Gaussian:
    """Where to search from, given a loss's derivatives in the ball: as wide as they allow."""
    ball = request.start
    curvature = found.curvature
    if isinstance(ball, FullGaussian):
        curvature = curvature.diagonal(dim1=-2, dim2=-1)
    widest = 0.3 * ball.scale / BALL_RADIUS
    radius = (curvature.abs().nan_to_num(0.0) * ball.dim + widest**-2).rsqrt()
    # Off centre, since a model that is symmetric about its prior's centre has a saddle there.
    offset = normals(ball.loc.shape, derive_seed(request.seed, "start"))
    return ball.independent(ball.loc + 0.3 * radius * offset, radius)


def with_prior(
    server: Server,
    total: Natural,
    start: Gaussian,
    weight: float,
    tolerance: float,
    point: bool = False,
) -> Search:
    """The server's update: the member that minimises E[weight ℓ₀ − ⟨total, T⟩] − entropy."""
    problem = Subproblem(server.prior, weight, total, noise_for(start, server.seed), point)
    return problem.solve(start, tolerance, max_steps=100)


def solve_locally(
    problem: Subproblem, request: Round, found: Expectation, tolerance: float, max_steps: int
) -> Search:
    """Each client's subproblem. ``found`` is its loss's expectation under the request's start."""
    if request.ball:
        return problem.solve(grown(request, found * problem.weight), tolerance, max_steps)
    return problem.solve(for_each(request.shared, len(found.value)), tolerance, max_steps, found)


def loss_at_solution(search: Search, base: Natural) -> Expectation:
    """The loss's own part of the slope at a subproblem's solution."""
    rest = search.slope + of_quadratic(base, search.best) * -1
    return replace(rest, value=rest.value + search.best.entropy)

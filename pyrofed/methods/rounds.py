"""The messages of the ADMM family, and the steps that its members have in common."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.gaussians.families import Gaussian, Natural
from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.methods.base import Server
from pyrofed.records import map_tensors, record
from pyrofed.solvers.expectation import Expectation, of_quadratic
from pyrofed.solvers.search import Search
from pyrofed.solvers.variational import Subproblem, noise_for

#: The error allowed in the sum of all clients' integrals over local sites, in nats.
INTEGRAL_TOLERANCE = 0.05


@record
class Round:
    """The server's request. Gaussians have a leading axis of one."""

    #: q_g.
    shared: Gaussian
    #: ρ. With None, clients only evaluate: the limit of an infinite penalty.
    penalty: float | None
    seed: int
    clients: int
    #: Where to evaluate and start solving while q_g is still the prior, whose draws overflow.
    ball: Gaussian | None = None

    @property
    def start(self) -> Gaussian:
        return self.ball or self.shared


@record
class Reply:
    #: Of the client's loss, under the request's ``start``.
    expectation: Expectation
    #: The client's natural parameter in the server's update, if it solved for one.
    contribution: Natural | None = None
    #: The loss at each of the draws behind ``expectation``.
    values: Tensor | None = None
    #: 1 if the client's subproblem had no solution that it could find.
    unsolved: Tensor | None = None


def each(tree: Gaussian, count: int) -> Gaussian:
    """A copy for each client of something with a leading axis of one."""
    return map_tensors(lambda tensor: tensor.expand(count, *tensor.shape[1:]), tree)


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
    radius = 0.01 * shared.scale.clamp(max=1)
    # Off centre, since a model that is symmetric about its prior's centre has a saddle there.
    loc = centre + radius * normals(centre.shape, derive_seed(server.seed, "start"))
    return Round(shared, penalty, server.seed, server.clients, family.independent(loc, radius))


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


def loss_at_solution(search: Search, base: Natural) -> Expectation:
    """The loss's own part of the slope at a subproblem's solution."""
    rest = search.slope + of_quadratic(base, search.best) * -1
    return replace(rest, value=rest.value + search.best.entropy)

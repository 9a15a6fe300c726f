"""The exchanges in which clients evaluate their losses under candidates, and at points."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pyrofed.disclosure.precision import for_ranking
from pyrofed.gaussians.families import FullGaussian
from pyrofed.io.records import map_tensors, record, same_form
from pyrofed.methods.bayes_admm import soft_edges
from pyrofed.methods.bayes_admm.modes.need import needs_search
from pyrofed.methods.bayes_admm.modes.size import TRIALS, SearchSize, noise_of
from pyrofed.methods.memory_estimate import LOSS_NUMBERS
from pyrofed.methods.protocol import BatchRequest, Party, Server, require_due
from pyrofed.model.marginal.likelihood import ClientLosses
from pyrofed.solvers.expectation import Expectation, Loss, from_draws


@record("Weighed")
class Weighed:
    #: Under each Gaussian.
    expectation: Expectation
    #: At each point, and rough: they only rank points, most of which fit very badly.
    losses: Tensor


@record("Weigh")
class Weigh(BatchRequest):
    """Asks for the loss's expectations under each Gaussian, and for its rough value at points."""

    gaussians: FullGaussian
    #: (points, dim).
    points: Tensor
    seed: int
    #: Of all clients.
    rows: int

    def client_step(self, party: Party, state: Any) -> tuple[None, Weighed]:
        weight = 1 / party.method.temperature
        expectation = self.expect(soft_losses(party, self.rows)) * weight
        losses = torch.zeros(len(party.likelihood), 0)
        if len(self.points):
            losses = for_ranking(soft_losses(party, self.rows).values(self.points[None]) * weight)
        return None, Weighed(expectation, losses)

    def expect(self, loss: Loss) -> Expectation:
        """With leading axes for the clients and the Gaussians."""
        q = map_tensors(itemgetter(None), self.gaussians)
        return expectations(loss, q, self.seed)

    def reply_form(self, server: Server) -> Weighed:
        q = map_tensors(itemgetter(None), self.gaussians)
        expectation = Expectation(torch.zeros(q.loc.shape[:2]), q.loc, q.precision)
        return Weighed(expectation, torch.zeros(1, len(self.points)))

    def evaluations(self, server: Server) -> int:
        dim = server.dim
        require_due(server.method.has_several_starts(dim) and needs_search(server.prior))
        most = SearchSize.at(dim)
        count, points = len(self.gaussians.loc), len(self.points)
        gaussians = FullGaussian(torch.zeros(count, dim), torch.zeros(count, dim, dim))
        require_due(0 < count <= TRIALS * most.candidates and points <= most.points)
        require_due(same_form((self.gaussians, self.points), (gaussians, torch.zeros(points, dim))))
        return count * len(noise_of(dim, self.seed)) + points


def soft_losses(party: Party, rows: int) -> ClientLosses:
    """A search strays beyond any hard edge, so edges are soft. Integrals are rough."""
    return party.likelihood.losses(steepness=soft_edges.steepness(rows))


def expectations(loss: Loss, q: FullGaussian, seed: int) -> Expectation:
    """Under Gaussians with the leading axes (clients or 1, Gaussians)."""
    noise = noise_of(q.dim, seed)
    parts = []
    # Two Gaussians have the draws of an ordinary round, which is what memory is set aside for.
    for some in torch.arange(q.loc.shape[1]).split(max(2, 2 * LOSS_NUMBERS // noise.numel())):
        part = map_tensors(itemgetter((slice(None), some)), q)
        draws = part.draws(noise)
        values, slopes = loss.gradients(draws.flatten(1, 2))
        axes = draws.shape[1:3]
        parts.append(from_draws(part, noise, values.unflatten(1, axes), slopes.unflatten(1, axes)))
    return map_tensors(lambda *tensors: torch.cat(tensors, 1), *parts)

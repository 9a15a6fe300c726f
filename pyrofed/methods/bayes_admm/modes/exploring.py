"""The exchange in which each client searches its own posterior for modes.

A client descends from many starts, and so has many *optima*. Only a sum may reach the server, so
clients must agree on which of them to add up, and on their labels. For that there are *anchors*,
common points with pulls of different strengths. For each anchor a client takes its best optimum
under that pull, and returns the quadratic that fits its loss there. A weak pull chooses the
client's main mode, in the labelling nearest to the anchor. A strong one may choose a lesser mode.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Natural
from pyrofed.gaussians.noise import derive_seed, normals, permutation, uniforms
from pyrofed.io.records import choose, map_tensors, record, same_form
from pyrofed.methods.bayes_admm.modes.need import needs_search
from pyrofed.methods.bayes_admm.modes.size import SearchSize, noise_of
from pyrofed.methods.bayes_admm.modes.weighing import expectations, soft_losses
from pyrofed.methods.protocol import BatchRequest, Party, Server, require_due
from pyrofed.model.marginal.likelihood import ClientLosses
from pyrofed.solvers.bfgs import Descent, descend

#: Of each of a client's two descents.
STEPS = 40
#: Each start of the first is the best of this many draws.
DRAWS_PER_START = 3
#: A start of the second is a good optimum with about this share of its values drawn afresh.
REDRAWN = 0.25
#: A prior can be far wider than any value that it is meant for. So the standard deviations of
#: draws are capped, by values from one to this.
WIDEST = 1e3
#: A first step is at most this share of those standard deviations.
FIRST_STEP = 0.3
#: The anchors' pulls, in nats for one of the prior's standard deviations in every value.
PULLS = (0.2, 50.0)
#: Anchors lie this many times as far out as the prior's draws, so some are beyond any mode.
OUTWARDS = 3.0
#: Curvature is measured over this share of an optimum's estimated width.
RADIUS = 0.1
#: A value counts as fixed by the data if it is this many times narrower than its prior.
INFORMED = 10.0


@record("Region")
class Region:
    """Where the prior lets modes be."""

    #: The Gaussian nearest to the prior, with a leading axis of one.
    prior: FullGaussian
    #: (1, dim): a typical point.
    centre: Tensor

    def draws(self, count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Draws from the prior under caps of all sizes, and the standard deviations of each."""
        caps = torch.logspace(0, math.log10(WIDEST), count)[permutation(count, seed), None]
        widths = torch.minimum(self.prior.scale, caps)
        offsets = self.prior.draws(normals((count, self.prior.dim), seed))[0] - self.centre
        return self.centre + offsets * widths / self.prior.scale, widths

    def loss(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """That of the Gaussian, and its gradient."""
        slopes = (points - self.prior.loc) @ self.prior.precision[0]
        return (slopes * (points - self.prior.loc)).sum(-1) / 2, slopes


@record("Explored")
class Explored:
    #: For each anchor.
    quadratics: Natural
    #: (3, dim): over those optima, the mean of a weight times the powers 0, 1 and 2 of each value's
    #: distance from the centre. The weight is near zero if the data leaves that value open.
    moments: Tensor


@record("Explore")
class Explore(BatchRequest):
    """Asks for the quadratic at each anchor's optimum."""

    region: Region
    size: SearchSize
    seed: int
    #: Of all clients.
    rows: int

    def client_step(self, party: Party, state: Any) -> tuple[None, Explored]:
        loss = soft_losses(party, self.rows)
        weight = 1 / party.method.temperature
        q = self._chosen(self._optima(loss, weight))
        near = FullGaussian(q.loc, q.precision / RADIUS**2)
        there = expectations(loss, near, self.seed) * weight
        eigenvalues, rebuild = q.spectrum(q.whiten(there.curvature))
        quadratics = q.tangent(there.gradient, q.unwhiten(rebuild(eigenvalues.abs())))
        weights = 1 / (1 + (INFORMED * q.scale / self.region.prior.scale) ** 2)
        offsets = q.loc - self.region.centre
        moments = torch.stack([weights * offsets**power for power in range(3)], 2)
        sums = (quadratics, moments)
        quadratics, moments = choose(there.finite, sums, map_tensors(torch.zeros_like, sums))
        return None, Explored(quadratics, moments.mean(1))

    def _optima(self, loss: ClientLosses, weight: float) -> Descent:
        """With leading axes for the clients and their optima."""

        def objective(points: Tensor) -> tuple[Tensor, Tensor]:
            values, slopes = loss.gradients(points)
            of_prior, pulls = self.region.loss(points)
            return weight * values + of_prior, weight * slopes + pulls

        count = self.size.starts
        draws, widths = self.region.draws(DRAWS_PER_START * count, derive_seed(self.seed, "starts"))
        values = weight * loss.values(draws[None]) + self.region.loss(draws)[0]
        best = values.nan_to_num(math.inf).unflatten(1, (count, -1)).argmin(-1)
        index = best + DRAWS_PER_START * torch.arange(count)
        draws, units = draws[index], FIRST_STEP * widths[index]
        first = descend(objective, draws, units, STEPS)
        second = descend(objective, self._varied(first, draws), units, STEPS)
        pairs = zip(vars(first).values(), vars(second).values(), strict=True)
        return Descent(*(torch.cat(pair, 1) for pair in pairs))

    def _varied(self, optima: Descent, draws: Tensor) -> Tensor:
        count, dim = draws.shape[1:]
        ranks = (count * uniforms((count,), derive_seed(self.seed, "ranks")) ** 3).long()
        parents = optima.point.take_along_dim(optima.value.argsort(1)[:, ranks, None], 1)
        lots = uniforms((count, dim), derive_seed(self.seed, "redrawn"))
        return torch.where(lots <= lots.amin(-1, keepdim=True).clamp(min=REDRAWN), draws, parents)

    def _chosen(self, optima: Descent) -> FullGaussian:
        """Each anchor's optimum, with a rough precision."""
        count = self.size.candidates
        prior = self.region.prior
        draws, _ = self.region.draws(count, derive_seed(self.seed, "anchors"))
        anchors = self.region.centre.lerp(draws, OUTWARDS)
        scale = prior.scale.clamp(max=WIDEST)
        distances = torch.cdist((anchors / scale)[None], optima.point / scale).square() / prior.dim
        pulls = torch.logspace(math.log10(PULLS[0]), math.log10(PULLS[1]), count)[:, None]
        index = (optima.value[:, None] + pulls * distances).nan_to_num(math.inf).argmin(-1)
        clients = torch.arange(len(index))[:, None]
        precision = torch.linalg.inv_ex(optima.inverse[clients, index]).inverse
        return FullGaussian(optima.point[clients, index], precision + prior.precision)

    def reply_form(self, server: Server) -> Explored:
        shape = (1, self.size.candidates, server.dim)
        quadratics = Natural(torch.zeros(shape), torch.zeros(*shape, server.dim))
        return Explored(quadratics, torch.zeros(1, 3, server.dim))

    def evaluations(self, server: Server) -> int:
        """As in a round, the points of a client's own search do not count."""
        dim = server.dim
        require_due(needs_search(server.prior) and server.method.has_several_starts(dim))
        point = torch.zeros(1, dim)
        require_due(same_form(self.region, Region(FullGaussian.independent(point, point), point)))
        most = SearchSize.at(dim)
        require_due(0 < self.size.starts <= most.starts)
        require_due(0 < self.size.candidates <= most.candidates)
        return self.size.candidates * len(noise_of(dim, self.seed))

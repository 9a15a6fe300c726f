"""Questions that clients answer from draws of the shared sites, in one exchange."""

from __future__ import annotations

from abc import ABC
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.federation.questions import Question
from pyrofed.gaussians.global_seeds import seeded
from pyrofed.gaussians.noise import derive_seed
from pyrofed.methods.protocol import Party, Request, Server, require_due
from pyrofed.model.forward.simulation import Values
from pyrofed.model.inputs.clients import Client
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior
from pyrofed.results.context import Context


def context_at(party: Party, theta: Tensor, factors: tuple[str, ...]) -> Context:
    prior = party.prior
    assert prior is not None
    # A study's site, which sees no other, may count fewer terms as priors than the fit did.
    if factors != prior.specification.factors:
        prior = Prior(prior.model, replace(prior.specification, factors=factors))
    return Context(prior, len(theta), theta.__getitem__)


class DrawsRequest(Request, ABC):
    #: Draws of the unconstrained shared sites, (draws, dim).
    theta: Tensor

    def context(self, party: Party) -> Context:
        return context_at(party, self.theta, party.factors)

    def evaluations(self, server: Server) -> int:
        require_due(self.theta.dim() == 2 and self.theta.shape[1] == server.dim)
        return len(self.theta)


class PosteriorQuestion(Question):
    """Its outcome is the total of the replies to one request."""

    def __init__(self, context: Context, request: DrawsRequest, seed: int) -> None:
        self._context = context
        self._request = request
        self.about = (context.prior,)
        self.seed = seed
        self.device = context.theta.device

    def first_request(self) -> DrawsRequest:
        return self._request

    def party(self, clients: dict[str, Client]) -> Party:
        tables = {name: client.data for name, client in clients.items()}
        return Party(self._context.bind_clients(clients), prior=self._context.prior, columns=tables)


def own_local_draws(context: Context, name: str, bound: Bound, seed: int) -> Values:
    """A client's local sites, the same whatever is asked of them, and wherever the client runs."""
    with seeded(derive_seed(seed, "local", name), torch.get_default_device()):
        return context.local_draws(bound)

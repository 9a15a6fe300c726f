"""Leave-one-out scores by Pareto-smoothed importance sampling. Only totals leave a client."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyrofed.errors import DataError, ModelError
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.protocol import Party, Server
from pyrofed.model.forward.observations import count_rows, counted
from pyrofed.model.forward.pointwise import pointwise
from pyrofed.model.forward.weights import as_count
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import CHUNK
from pyrofed.model.runs.program import with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.packing import Packed
from pyrofed.results.context import Context
from pyrofed.results.posterior_questions import DrawsRequest
from pyrofed.solvers.psis import PARETO_LIMIT, smooth


@dataclass(frozen=True)
class Loo:
    """The expected log predictive density of a new row of a known client, summed over rows."""

    elpd: float
    se: float
    #: The effective number of parameters.
    p_loo: float
    #: A row counts as often as its weight, here and in ``unreliable``.
    observations: float
    #: The observations whose Pareto k is above 0.7, so that their scores may be too high.
    unreliable: float

    def __repr__(self) -> str:
        doubt = f" ({self.unreliable:,.12g} unreliable)" if self.unreliable else ""
        return (
            f"elpd {self.elpd:.1f} ± {self.se:.1f}, p_loo {self.p_loo:.1f}, "
            f"from {self.observations:,.12g} observations{doubt}"
        )


@record("LooTotals")
class LooTotals:
    """Sums over a client's observations, with an entry for each model."""

    observations: Tensor
    scores: Tensor
    #: (models, models): of the scores' products, which give the errors of differences.
    products: Tensor
    in_sample: Tensor
    unreliable: Tensor

    def standard_error(self, weights: Tensor) -> float:
        """Of a weighted sum of the models' total scores."""
        spread = (
            weights @ self.products @ weights - (weights @ self.scores) ** 2 / self.observations
        )
        return math.sqrt(max(0.0, float(spread)))

    def of_model(self, index: int) -> Loo:
        alone = torch.eye(len(self.scores)).to(self.scores)[index]
        elpd = float(self.scores[index])
        gap = float(self.in_sample[index]) - elpd
        return Loo(
            elpd,
            self.standard_error(alone),
            gap,
            as_count(float(self.observations)),
            as_count(float(self.unreliable[index])),
        )


class ClientScores:
    """One client's scores under each model. They stay with the client, which answers in sums."""

    def __init__(self, owner: str, by_model: Sequence[Tensor]) -> None:
        if not all(scores[:, 3].equal(by_model[0][:, 3]) for scores in by_model):
            raise DataError(
                f"The models have different numbers of observations on {owner}, or different "
                "weights, so their scores cannot be compared."
            )
        table = torch.stack(list(by_model), 1).cpu()
        self.scores, self.in_sample, self.shapes, _ = table.unbind(2)
        #: The weight of each observation.
        self.counts = table[:, 0, 3]

    def totals(self) -> LooTotals:
        return LooTotals(
            self.counts.sum(),
            self.counts @ self.scores,
            self.scores.mT * self.counts @ self.scores,
            self.counts @ self.in_sample,
            self.counts @ (self.shapes > PARETO_LIMIT).double(),
        )

    def mixture(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The total score of a mixture of the models, its gradient, and minus its Hessian."""
        mixed = (self.scores + weights.log()).logsumexp(1, keepdim=True)
        ratios = (self.scores - mixed).exp()
        return self.counts @ mixed[:, 0], self.counts @ ratios, ratios.mT * self.counts @ ratios


@record("AskLoo")
class LooRequest(DrawsRequest):
    theta: Tensor
    temperature: float

    question: ClassVar[str] = "loo"

    def answer(self, party: Party, state: None) -> tuple[None, list[LooTotals]]:
        clients = list(party.clients.values())
        scores = leave_rows_out(self.context(party), clients, self.temperature)
        pairs = zip(clients, scores, strict=True)
        return None, [ClientScores(client.owner, [own]).totals() for client, own in pairs]

    def expand(self, method: Any, message: LooTotals) -> LooTotals:
        return map_tensors(Tensor.double, message)  # a stored answer may count in integers

    def reply_form(self, server: Server) -> LooTotals:
        one = torch.zeros(1)
        return LooTotals(one[0], one, one[None], one, one)


def log_likelihoods(context: Context, clients: list[Bound]) -> list[tuple[Tensor, Tensor]]:
    """For each client, (observations, draws) for one copy of each observation, and its weight."""
    pieces: list[list[tuple[Tensor, Tensor]]] = [[] for _ in clients]
    for part, values, weights, sizes in _by_part(context, clients):
        members = part.clients.tolist(), values.split(sizes), weights.split(sizes)
        for client, own, counts in zip(*members, strict=True):
            pieces[client].append((own, counts))
    return [
        map_tensors(lambda *parts: torch.cat(parts), *own) if own[1:] else own[0] for own in pieces
    ]


def leave_rows_out(context: Context, clients: list[Bound], temperature: float) -> list[Tensor]:
    """For each client, (observations, 4): the score, in-sample log density, Pareto k and weight."""
    pieces: list[list[Tensor]] = [[] for _ in clients]
    step = max(1, CHUNK // len(context.theta))
    for part, values, weights, sizes in _by_part(context, clients):
        chunks = zip(values.split(step), weights.split(step), strict=True)
        scores = torch.cat([_psis(*chunk, temperature) for chunk in chunks])
        for client, own in zip(part.clients.tolist(), scores.split(sizes), strict=True):
            pieces[client].append(own)
    return [torch.cat(own) for own in pieces]


def _by_part(
    context: Context, clients: list[Bound]
) -> Iterator[tuple[Packed, Tensor, Tensor, list[int]]]:
    """Each batch, with its members' log likelihoods, weights and sizes, without hidden rows."""
    if context.prior.specification.coupled_rows:
        raise ModelError(
            "With coupled rows, one row cannot be left out. Use `score` on held-out data."
        )
    clients = context.without_later_covariates(clients)
    likelihood = context.likelihood(clients)
    for part, forest in zip(likelihood.parts, likelihood.forests, strict=True):
        rows = count_rows(part.batch.members[0], context.prior.specification.forms)
        owners = _owners(context, part, clients)
        values, weights = pointwise(part, forest, rows, context.theta, owners, context.factors)
        shown = values.any(2)
        values = values.flatten(0, 1) if shown.all() else values[shown]
        yield part, values, weights[shown], shown.sum(1).tolist()


def _owners(context: Context, part: Packed, clients: list[Bound]) -> dict[str, str]:
    """`Effects.owners` on any member, unless all terms go by the same rows in any case."""
    sites = part.batch.run(part.theta, part.start[0], {})
    terms = [s for n, s in with_role(sites, Role.OBSERVED).items() if n not in context.factors]
    places = {(tuple(site.plates), counted(site).dim()) for site in terms}
    owners: dict[str, str] = {}
    if context.likelihood_factors(sites) and len(places) > 1:
        for client in part.clients.unique().tolist():
            owners |= context.experiment(clients[client], {}).effects().owners(sites)
    return owners


def _psis(log_likelihood: Tensor, weights: Tensor, temperature: float) -> Tensor:
    """One copy of each row is left out, or all of a row whose weight is less than one."""
    log_ratios = log_likelihood * (-weights.clamp(max=1) / temperature)[:, None]
    log_weights, shapes = smooth(log_ratios)
    in_sample = log_likelihood.logsumexp(1) - math.log(log_likelihood.shape[1])
    return torch.stack([(log_weights + log_likelihood).logsumexp(1), in_sample, shapes, weights], 1)

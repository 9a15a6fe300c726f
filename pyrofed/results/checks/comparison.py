"""Comparing fitted models by their leave-one-out scores, and stacking them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyrofed.errors import DataError, require, require_count
from pyrofed.gaussians.noise import derive_seed, permutation
from pyrofed.io.records import map_tensors, sum_trees
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.runs.scope import GLOBAL_STATE, isolated
from pyrofed.results.asking import LOO_DRAWS, warn_if_unreliable
from pyrofed.results.checks.leave_one_out import ClientScores, LooTotals, leave_rows_out
from pyrofed.results.checks.requests import ComparisonRequest
from pyrofed.results.checks.scoring import RowScores, Score
from pyrofed.results.checks.stacking import best_weights
from pyrofed.results.posterior import Posterior
from pyrofed.results.predictions.prediction import Ensemble
from pyrofed.results.predictions.quantiles import quantile
from pyrofed.results.result import ask_study, score_in_study


@dataclass(frozen=True)
class ClientsByModel:
    """The same clients, as each of a plan's models has prepared their rows."""

    each: Sequence[Any]


def compare(
    posteriors: Mapping[str, Posterior], clients: Any, draws: int = LOO_DRAWS, seed: int = 0
) -> pd.DataFrame:
    """Rank models that were fitted to the same clients, best first.

    The columns are each model's `Loo` figures, its difference from the best with that
    difference's standard error, and its stacking weight. A study's sites take one exchange, and
    give the weights to about 0.03.
    """
    require(
        isinstance(posteriors, Mapping)
        and len(posteriors) > 0
        and all(isinstance(p, Posterior) for p in posteriors.values()),
        "`posteriors` must be a mapping from name to Posterior.",
    )
    scored = _in_study if isinstance(clients, Remote) else _at_hand
    totals, weights = scored(list(posteriors.values()), clients, draws, seed)
    alone = torch.eye(len(posteriors)).to(totals.scores)
    best = int(totals.scores.argmax())
    loos = [totals.of_model(index) for index in range(len(posteriors))]
    warn_if_unreliable(max(loos, key=lambda loo: loo.unreliable))
    table = pd.DataFrame(map(vars, loos), index=list(posteriors))
    table.insert(2, "elpd_diff", table["elpd"] - loos[best].elpd)
    table.insert(3, "se_diff", [totals.standard_error(row - alone[best]) for row in alone])
    table.insert(4, "weight", weights.tolist())
    return table.sort_values("elpd", ascending=False)


def _at_hand(
    posteriors: list[Posterior], clients: Any, draws: int, seed: int
) -> tuple[LooTotals, Tensor]:
    scores = _client_scores(posteriors, clients, draws, seed)

    def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        return sum_trees(client.mixture(weights) for client in scores)[1:]

    with isolated():
        totals = sum_trees(client.totals() for client in scores)
        return totals, best_weights(derivatives, len(posteriors))


def _in_study(
    posteriors: list[Posterior], study: Remote, draws: int, seed: int
) -> tuple[LooTotals, Tensor]:
    if len({posterior._record.rows for posterior in posteriors}) > 1:
        raise DataError(
            "The models were fitted to different numbers of rows, so their scores cannot be "
            "compared. One of them may leave out more rows as incomplete."
        )
    totals, figures = ask_study(posteriors, ComparisonRequest, study, draws, seed)
    with isolated():
        return map_tensors(Tensor.cpu, totals), figures.best_weights()


def stack(
    posteriors: Mapping[str, Posterior], clients: Any, draws: int = LOO_DRAWS, seed: int = 0
) -> Stack:
    """The mixture of fitted models that predicts left-out rows best."""
    return Stack(posteriors, compare(posteriors, clients, draws, seed)["weight"])


class Stack:
    """Several fitted models that predict together.

    Args:
        posteriors: The models, by name.
        weights: Their weights by name, such as the ``weight`` column of `compare`.
    """

    def __init__(self, posteriors: Mapping[str, Posterior], weights: Mapping[str, float]) -> None:
        weights = {name: float(weight) for name, weight in weights.items()}
        valid = (
            weights.keys() == posteriors.keys()
            and min(weights.values()) >= 0
            and sum(weights.values()) > 0
        )
        require(valid, "`weights` must give each posterior a weight of zero or more.")
        self.posteriors = dict(posteriors)
        self.weights = {name: weights[name] / sum(weights.values()) for name in posteriors}

    def __repr__(self) -> str:
        return (
            f"Stack({', '.join(f'{name}: {weight:.3f}' for name, weight in self.weights.items())})"
        )

    def predict(
        self, data: Any, draws: int = 1000, given: Any = None, seed: int = 0
    ) -> dict[str, Tensor]:
        """As `Posterior.predict`, for the sites that all the models have."""
        require_count("draws", draws)
        weights = torch.tensor([0.0, *self.weights.values()], dtype=torch.float32)
        ends = (weights.cumsum(0) * draws).round().long()
        parts = [
            posterior.predict(data, max(count, 1), given, derive_seed(seed, name))
            for (name, posterior), count in zip(
                self.posteriors.items(), ends.diff().tolist(), strict=True
            )
        ]
        order = permutation(draws, seed)
        return {
            site: torch.cat(
                [part[site][:count] for part, count in zip(parts, ends.diff(), strict=True)]
            )[order]
            for site in parts[0]
            if all(site in part for part in parts)
        }

    def ensemble(
        self, data: Any, draws: int = 1000, given: Any = None, seed: int = 0
    ) -> dict[str, Distribution]:
        """As `Posterior.ensemble`, for the sites that all the models have."""
        parts = [
            posterior.ensemble(data, draws, given, seed) for posterior in self.posteriors.values()
        ]
        common = [site for site in parts[0] if all(site in part for part in parts)]
        return {
            site: StackedEnsemble([p[site] for p in parts], list(self.weights.values()))
            for site in common
        }

    def score(
        self,
        clients: Any,
        given: Any = None,
        site: str | None = None,
        draws: int = 1000,
        seed: int = 0,
    ) -> Score:
        """As `Posterior.score`."""
        if isinstance(clients, Remote):
            weighted = [(self.posteriors[name], weight) for name, weight in self.weights.items()]
            return score_in_study(weighted, clients, given, site, draws, seed)
        by_model = []
        for posterior in self.posteriors.values():
            with posterior._scope(seed):
                by_model.append(list(posterior._score_rows(clients, given, site, draws, seed)))
        with isolated():
            weights = list(self.weights.values())
            mixed = (RowScores.mixed(parts, weights) for parts in zip(*by_model, strict=True))
            return sum_trees(client.totals() for client in mixed).score()


class StackedEnsemble(Distribution):
    """A weighted mixture of several models' ensembles, which may be of different families."""

    arg_constraints = Ensemble.arg_constraints

    def __init__(self, parts: list[Ensemble], weights: list[float]) -> None:
        self._parts = parts
        self._weights = torch.tensor(weights, dtype=torch.float64)
        super().__init__(parts[0].batch_shape, parts[0].event_shape, validate_args=False)

    @constraints.dependent_property
    def support(self) -> Any:
        supports = {repr(part.support): part.support for part in self._parts}
        return supports.popitem()[1] if len(supports) == 1 else constraints.dependent

    def _mix(self, figures: list[Tensor]) -> Tensor:
        stacked = torch.stack(figures, -1)
        return stacked @ self._weights.to(stacked)

    def log_prob(self, value: Tensor) -> Tensor:
        stacked = torch.stack([part.log_prob(value) for part in self._parts], -1)
        return (stacked + self._weights.log().to(stacked)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self._mix([part.cdf(value) for part in self._parts])

    def icdf(self, value: Tensor | float) -> Tensor:
        return quantile(self, value)

    @property
    def mean(self) -> Tensor:
        return self._mix([part.mean for part in self._parts])

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return self._mix([part.variance + (part.mean - mean).square() for part in self._parts])

    @property
    def probs(self) -> Tensor:
        return self._mix([part.probs for part in self._parts])

    def sample(self, sample_shape: Any = ()) -> Tensor:
        count = torch.Size(sample_shape).numel()
        with GLOBAL_STATE:
            picks = torch.multinomial(self._weights, count, replacement=True)
            counts = picks.bincount(minlength=len(self._parts)).tolist()
            parts = [part.sample((n,)) for part, n in zip(self._parts, counts, strict=True) if n]
            order = torch.randperm(count)
        return torch.cat(parts)[order].reshape(self._extended_shape(sample_shape))


def _client_scores(
    posteriors: list[Posterior], clients: Any, draws: int, seed: int
) -> list[ClientScores]:
    """Have each client score its rows under each posterior."""
    each = clients.each if isinstance(clients, ClientsByModel) else [clients] * len(posteriors)
    by_model = []
    for posterior, own in zip(posteriors, each, strict=True):
        with posterior._scope(seed):
            context = posterior._context(draws, seed)
            bound = list(context.bind_clients(own).values())
            by_model.append(leave_rows_out(context, bound, posterior._record.temperature))
    return [
        ClientScores(client.owner, scores) for client, *scores in zip(bound, *by_model, strict=True)
    ]

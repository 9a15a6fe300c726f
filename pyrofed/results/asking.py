"""The calls of a posterior that ask the fitted clients a question."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import ApproximationWarning, require, warn
from pyrofed.federation.questions import ask
from pyrofed.io.records import sum_trees
from pyrofed.model.inputs.clients import listed_clients
from pyrofed.model.inputs.remote import Remote
from pyrofed.results.averages.average import AverageRequest, averages_of, require_separate_rows
from pyrofed.results.averages.settings import grid_of
from pyrofed.results.averages.site_effects import SiteEffectsRequest, effects_table
from pyrofed.results.checks.checking import Statistics, check_table, replicate_sums
from pyrofed.results.checks.influence import Influence
from pyrofed.results.checks.leave_one_out import Loo, LooRequest
from pyrofed.results.checks.requests import CheckRequest
from pyrofed.results.posterior_questions import PosteriorQuestion
from pyrofed.results.result import Result, ask_study
from pyrofed.results.summaries import noted, quantile_levels

LOO_DRAWS = 2000
AVERAGE_DRAWS = 2000


class AsksClients(Result):
    """A result whose draws go to the clients, who send back sums."""

    def average(
        self,
        clients: Any,
        at: Mapping[str, Any] | None = None,
        draws: int = AVERAGE_DRAWS,
        seed: int = 0,
        distributed: bool = False,
    ) -> dict[str, Tensor]:
        """Outcome → for each draw, its expectation averaged over all the clients' rows.

        Calls with the same ``draws`` and ``seed`` use the same draws, so their difference or ratio
        is a contrast. Each client's local sites are drawn given its real rows. A categorical
        outcome has a last axis, with the probability of each class. Only sums leave a client.

        Args:
            clients: The fitted clients.
            at: Column → the value that it gets in every row. A list of values gives a curve: the
                result then has an axis for each list, after that of the draws.
            draws: The number of posterior draws.
            seed: The same seed gives the same draws, which are those of `sample`.
            distributed: As for `loo`.
        """
        require_separate_rows(self._prior)
        with self._scope(seed):
            context = self._context(draws, seed)
            request = AverageRequest(context.theta, int(seed), grid_of(at, self._prior))
        total = ask(PosteriorQuestion(context, request, seed), clients, distributed)
        return self._in_dtype(averages_of(total, request.at))

    def site_effects(
        self,
        clients: Any,
        site: str,
        index: int | None = None,
        prob: float = 0.9,
        exp: bool = False,
        draws: int = AVERAGE_DRAWS,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Each client's value of a local site: its mean, its sd, and quantiles.

        These are each client's own figures, so a study's sites give them only if their rule
        ``questions`` has "site_effects".

        Args:
            clients: The fitted clients.
            site: A local site, or a deterministic one that follows from those. For a formula, a
                coefficient that varies by client, or the deviation from it, as ``"age|client"``.
            index: The element, if the site is a vector.
            prob: That of the outer interval. The inner one is the middle half, or half of this.
            exp: Whether to exponentiate the draws.
            draws: The number of posterior draws.
            seed: The same seed gives the same figures.
        """
        levels = quantile_levels(prob)
        names = _names_of(clients)
        with self._scope(seed):
            context = self._context(draws, seed)
            request = SiteEffectsRequest(
                context.theta, int(seed), names, site, index, bool(exp), torch.tensor(levels)
            )
            if isinstance(clients, Remote):  # a slip in a name would otherwise stop every site
                request.require_known(self._prior)
        total = ask(PosteriorQuestion(context, request, seed), clients, distributed=False)
        return noted(effects_table(request, total), self.notes)

    def loo(
        self, clients: Any, draws: int = LOO_DRAWS, seed: int = 0, distributed: bool = False
    ) -> Loo:
        """The leave-one-out score (PSIS-LOO) of the fitted clients. Only totals leave a client.

        With ``distributed``, the ranks of a ``torchrun`` job share the clients, and every rank
        must make this call.
        """
        with self._scope(seed):
            context = self._context(draws, seed)
            request = LooRequest(context.theta, self._record.temperature)
        loo = ask(PosteriorQuestion(context, request, seed), clients, distributed).of_model(0)
        warn_if_unreliable(loo)
        return loo

    def check(
        self,
        clients: Any,
        statistics: Statistics | None = None,
        site: str | None = None,
        draws: int = 1000,
        seed: int = 0,
    ) -> pd.DataFrame:
        """A posterior predictive check: pooled figures of the outcome, real and replicated.

        Args:
            clients: The fitted clients. Only sums leave each.
            statistics: Name → an elementwise function of the outcome, whose mean is checked
                beside the outcome's mean, sd and share of zeros. A study takes none.
            site: The outcome to check, if there are several.
            draws: The number of replicated data sets.
            seed: The same seed gives the same check.
        """
        if isinstance(clients, Remote):
            require(not statistics, "A study's sites run no Python of yours: omit `statistics`.")
            sums = ask_study([self], partial(CheckRequest, site=site), clients, draws, seed)
            with self._scope():
                return check_table(sums, {})
        with self._scope(seed):
            context = self._context(draws, seed)
            sums = sum_trees(
                replicate_sums(context, simulation, site, statistics or {})
                for simulation in self._conditioned(context, clients, clients)
            )
            return check_table(sums, statistics or {})

    def influence(self, clients: Any) -> pd.DataFrame:
        """How much each fitted client moves the answer, from one Newton step.

        ``information`` is its share of the posterior precision. ``shift`` is the most that a
        shared value would move without it, in posterior sds, and ``site`` is where. A study's
        sites give these only if their rule ``questions`` has "influence".
        """
        with self._scope():
            question = Influence(self._context(1, 0), self._record, _names_of(clients))
        return ask(question, clients, distributed=False)


def _names_of(clients: Any) -> tuple[str, ...]:
    return clients.names if isinstance(clients, Remote) else tuple(listed_clients(clients))


def warn_if_unreliable(loo: Loo) -> None:
    if loo.unreliable:
        message = (
            f"{loo.unreliable:.12g} of {loo.observations:.12g} observations have a Pareto k above "
            "0.7. The fit leans on each of them, so their leave-one-out scores may be too high."
        )
        warn(message, ApproximationWarning)

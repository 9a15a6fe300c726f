"""What posteriors and point estimates have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import require, require_count
from pyrofed.federation.questions import ask
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.io.records import T, sum_trees
from pyrofed.methods.protocol import Request
from pyrofed.model.forward.simulation import Simulation
from pyrofed.model.inputs.clients import named_clients
from pyrofed.model.inputs.data import Bound, Model
from pyrofed.model.inputs.remote import Remote
from pyrofed.model.networks import BayesianModule
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.fastest import Obstacle
from pyrofed.model.runs.scope import isolated
from pyrofed.results.checks.requests import ResultDraws, ScoreRequest, StudyQuestion
from pyrofed.results.checks.scoring import RowScores, Score, score_rows
from pyrofed.results.context import Context
from pyrofed.results.draws import Source
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.labels import Labels, coefficient_labels
from pyrofed.results.predictions.new_data import (
    PREDICTION,
    as_client,
    beside,
    bind_new,
    bind_prediction,
    divisible,
    in_parts,
)
from pyrofed.results.predictions.parts import Parts
from pyrofed.results.predictions.prediction import Ensemble, NewRows
from pyrofed.results.provenance import Provenance
from pyrofed.results.saved.storage import write_result
from pyrofed.results.summaries import paragraphs
from pyrofed.support.slowdowns import note_slowdown

#: The repr summarises models with at most this many shared values.
SHOWN_DIM = 200


class Result(ABC):
    def __init__(self, prior: Prior, fitted: FitRecord) -> None:
        self._prior = prior
        self._record = fitted

    @property
    def converged(self) -> bool:
        """Whether the rounds reached their tolerance, or the floor that kinks or integrals set."""
        return self._record.converged

    @property
    def history(self) -> pd.DataFrame:
        """One row for each exchange. Bytes are totals over all clients."""
        return pd.DataFrame(list(self._record.history)).rename_axis("exchange")

    @property
    def rounds(self) -> int:
        """The method's own rounds, without the set-up and the correction."""
        return sum(row["stage"] == "round" for row in self._record.history)

    @property
    def evaluators(self) -> dict[str, str]:
        """Client → how its log density was evaluated, and why if that is a slow way."""
        return dict(self._record.evaluators)

    @property
    def model(self) -> Model:
        """The model. A formula has the levels, scales and priors that it was fitted with."""
        return self._prior.model

    @property
    def provenance(self) -> Provenance:
        """Where it came from: the release, date, seed, model file and columns."""
        return self._record.provenance

    @property
    def notes(self) -> list[str]:
        """What a reader of this result's figures must know."""
        fitted = self._record
        notes = [] if fitted.converged else [f"Not converged: {fitted.stopped}."]
        if self._prior.formula is not None:
            notes += self._prior.formula.notes
        if fitted.temperature != 1:
            notes.append(f"Tempered: the log likelihood is divided by {fitted.temperature:g}.")
        return [*notes, *fitted.notes]

    def predict(
        self, data: Any, draws: int = 1000, given: Any = None, seed: int = 0
    ) -> dict[str, Tensor]:
        """Simulated outcomes and `pyro.deterministic` sites, each as (draws, *shape).

        Args:
            data: The model's arguments, in any form that a client's data takes. Outcomes that
                it holds are simulated afresh.
            draws: The number of posterior draws.
            given: A client's own data, to predict with its local sites. Otherwise the prediction
                is for a new client.
            seed: The same seed gives the same predictions.
        """
        with self._scope(seed):
            return self._on_rows(data, draws, given, seed, lambda rows: rows.predict(self._dtype))

    def ensemble(
        self, data: Any, draws: int = 1000, given: Any = None, seed: int = 0
    ) -> dict[str, Ensemble]:
        """Observed site → its predictive distribution. The arguments are those of `predict`."""
        with self._scope(seed):
            return self._on_rows(data, draws, given, seed, lambda r: r.ensembles(self._dtype, seed))

    def score(
        self,
        clients: Any,
        given: Any = None,
        site: str | None = None,
        draws: int = 1000,
        seed: int = 0,
    ) -> Score:
        """The log density, accuracy and calibration on held-out data. Only totals leave a client.

        Args:
            clients: The held-out data, as for `fit`. The sites of a `Study` join bins until none
                has fewer rows, with or without the outcome, than their rule ``min_cell`` allows.
            given: The fitted clients. Held-out data of the same name is then predicted with that
                client's local sites. Any other is a new client's. With a study, only that study.
            site: The outcome whose accuracy and calibration to report, if there are several.
            draws: The number of posterior draws.
            seed: The same seed gives the same score.
        """
        if isinstance(clients, Remote):
            return score_in_study([(self, 1.0)], clients, given, site, draws, seed)
        if isinstance(self._prior.formula, Formula):
            self._prior.formula.count_gaps(clients)
        with self._scope(seed):
            parts = in_parts(self._prior, clients) if given is None else [clients]
            scores = (self._score_rows(part, given, site, draws, seed) for part in parts)
            return sum_trees(client.totals() for part in scores for client in part).score()

    def to_module(
        self, network: BayesianModule, draw: bool = False, seed: int = 0
    ) -> torch.nn.Module:
        """A plain copy of a network's module that holds the mean weights, to deploy or to save.

        Args:
            network: What `bayesian` returned, and the model calls.
            draw: Whether it holds one draw from the posterior instead.
            seed: The same seed gives the same draw.
        """
        require(
            isinstance(network, BayesianModule),
            f"`network` must be what `bayesian` returned, not a {type(network).__name__}.",
        )
        require(isinstance(draw, bool), "`draw` is True or False. Give each draw its own `seed`.")
        with self._scope(seed):
            point = self._source(1, seed)(torch.arange(1))[0] if draw else self._record.gaussian.loc
        return network.holding(self._prior.shared.unpack(point))

    def save(self, path: FilePath) -> None:
        """Write one file for `pyrofed.load`. It holds no pickle and none of any client's rows."""
        with self._scope():
            write_result(path, self._prior, self._record)

    def _context(self, draws: int, seed: int) -> Context:
        require_count("draws", draws)
        return Context(self._prior, draws, self._source(draws, seed))

    def _on_rows(
        self, data: Any, draws: int, given: Any, seed: int, work: Callable[[NewRows], T]
    ) -> T:
        """Work on new data, and on a large dataset a part at a time if that gives the same."""
        client = as_client(data).loaded(PREDICTION)
        context = self._context(draws, seed)
        source = divisible(self._prior, PREDICTION, client) if given is None else None
        if source is not None and len(source.parts) > 1:
            try:
                return work(Parts.of(context, source))
            except Obstacle as obstacle:
                note_slowdown("all rows of a dataset are loaded at once", str(obstacle))
        new, known = self._new_data(client, given)
        return work(NewRows(context, context.simulation(new, context.local_draws(known))))

    def _new_data(self, data: Any, given: Any) -> tuple[Bound, Bound | None]:
        if given is not None:
            data, given = self._paired(data, given)
        known = None if given is None else self._given(given)
        model = None if known is None else known.model
        return bind_prediction(self._prior, data, model), known

    def _paired(self, data: Any, given: Any) -> tuple[Any, Any]:
        """Two sets of one client's rows, whose groups must have the same numbers."""
        owner = "the client given"
        return beside(self._prior, owner, data, given), beside(self._prior, owner, given, data)

    def _given(self, data: Any) -> Bound:
        return bind_new(self._prior, "the client given", data)

    def _conditioned(self, context: Context, clients: Any, given: Any) -> Iterator[Simulation]:
        """Each client's simulation, with its outcomes kept."""
        if given is not None and given is not clients and self._prior.formula is not None:
            clients, given = named_clients(clients), named_clients(given)
            for name in clients.keys() & given.keys():
                clients[name], given[name] = self._paired(clients[name], given[name])
        known = {} if given is None else context.bind_clients(given)
        bound = context.bind_clients(clients, like=known)
        require(
            given is None or bool(known.keys() & bound.keys()),
            "No client in `given` has the name of a held-out one. Leave it out for new clients.",
        )
        return (
            context.simulation(data, context.local_draws(known.get(name)), conditioned=True)
            for name, data in bound.items()
        )

    def _score_rows(
        self, clients: Any, given: Any, site: str | None, draws: int, seed: int
    ) -> Iterator[RowScores]:
        context = self._context(draws, seed)
        simulations = self._conditioned(context, clients, given)
        return (score_rows(context, simulation, site, seed) for simulation in simulations)

    @cached_property
    def _labels(self) -> Labels:
        with self._scope():
            return coefficient_labels(self._prior)

    @property
    def _dtype(self) -> torch.dtype:
        return getattr(torch, self._record.specification.dtype)

    @abstractmethod
    def summary(self) -> pd.DataFrame: ...

    @abstractmethod
    def _source(self, count: int, seed: int) -> Source:
        """Where ``count`` draws of the unconstrained shared sites come from."""

    @contextmanager
    def _scope(self, seed: int = 0) -> Iterator[None]:
        require(isinstance(seed, Integral), f"`seed` must be an integer, not {seed!r}.")
        with isolated(int(seed), self._record.gaussian.loc.device):
            yield

    def _in_dtype(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {k: v.to(self._dtype) if v.is_floating_point() else v for k, v in values.items()}

    def _headline(self) -> list[str]:
        fitted = self._record
        seconds = sum(row["seconds"] for row in fitted.history)
        status = "converged" if fitted.converged else "not converged"
        lines = [
            f"{type(self).__name__} from {len(fitted.evaluators):,} clients and {fitted.rows:,} "
            f"rows: {status} after {len(fitted.history)} exchanges in {seconds:.2f} s."
        ]
        slow = dict.fromkeys(way for way in fitted.evaluators.values() if "(" in way or ";" in way)
        return lines + [f"Evaluated {way}." for way in slow]

    def __repr__(self) -> str:
        if self._prior.shared.dim > SHOWN_DIM:
            return "\n".join(self._headline() + self.notes)
        return "\n".join(
            [*self._headline(), self.summary().to_string(float_format="{:.4g}".format, max_rows=60)]
        )

    def _repr_html_(self) -> str:
        if self._prior.shared.dim > SHOWN_DIM:
            return paragraphs(self._headline() + self.notes)
        return paragraphs(self._headline()) + (self.summary()._repr_html_() or "")


def ask_study(
    results: Sequence[Result],
    request: Callable[[tuple[ResultDraws, ...]], Request],
    study: Remote,
    draws: int,
    seed: int,
) -> Any:
    """The total of the sites' replies to a request about these results."""
    contexts = []
    sent = []
    for result in results:
        with result._scope(seed):
            contexts.append(result._context(draws, seed))
            sent.append(ResultDraws.of(contexts[-1], result._record.temperature))
    return ask(StudyQuestion(contexts, request(tuple(sent)), seed), study, distributed=False)


def score_in_study(
    weighted: Sequence[tuple[Result, float]],
    study: Remote,
    given: Any,
    site: str | None,
    draws: int,
    seed: int,
) -> Score:
    require(
        given is None or given is study,
        "A study's sites have only their own rows, so `given` can be only that same study.",
    )
    results, weights = zip(*weighted, strict=True)
    request = partial(ScoreRequest, weights=weights, site=site, is_known=given is not None)
    total = ask_study(results, request, study, draws, seed)
    with results[0]._scope():
        return ScoreRequest.score(total)

"""The clients' side of a fit that never runs the model on all of a client's rows at once."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import PyrofedError
from pyrofed.io.records import record
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.initial import initial_point, may_be_rescaled, networks_of
from pyrofed.model.runs.kernels import is_given_probs
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, at, at_centre, blamed_on, free_values
from pyrofed.model.runs.rows import Rows, rows_by_length
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.checks import check_not_empty
from pyrofed.model.validation.purity import refusing_impure
from pyrofed.model.validation.reference_runs import RADII, ReferencePoints
from pyrofed.model.validation.report import Report
from pyrofed.training.minibatch import sound_start
from pyrofed.training.minibatch.gradients import MinibatchGradients
from pyrofed.training.minibatch.layers import run_with_layers
from pyrofed.training.minibatch.loss import RowLoss
from pyrofed.training.minibatch.sample_checks import (
    check_every_row,
    check_samples,
    require_separate_rows,
    sample_of,
    sampled_clients,
    verify_on_sample,
)
from pyrofed.training.minibatch.tables import RowTable, table_of
from pyrofed.training.minibatch.units import Units

#: Minibatches of small clients are padded to a power of two, but at least to this.
NARROWEST = 32
#: A model with several matrices is taken for a network if they are a module's weights, or if it
#: has more shared values than this.
NETWORK_DIM = 1000
#: A client's loss is monitored on at most this many of its rows, the same in every round.
MONITORED_ROWS = 128
#: The most numbers of datasets that are held in memory, where each takes 12 bytes.
HELD_NUMBERS = 2**26
_FLOATS = frozenset([torch.float32, torch.float64])


@record("Batching")
class Batching:
    """What a method asks of its minibatches."""

    #: The most rows in one.
    size: int
    #: Whether the loss of each row includes that row's share of the prior.
    with_prior: bool = False
    #: False leaves Laplace priors out of that share, for a method that takes proximal steps.
    with_kinks: bool = True
    #: Whether any model but a network is to be evaluated on all of a client's rows at once.
    networks_only: bool = False

    def applies_to(self, shared: Layout, program: Program) -> bool:
        """It depends on the model alone, so that the server and all clients agree."""
        return not self.networks_only or (_is_network(shared) and not program.local)


def _is_network(shared: Layout) -> bool:
    matrices = [name for name, shape in shared.shapes.items() if len(shape) > 1]
    is_module = all("weight" in name.rpartition(".")[2] and "." in name for name in matrices)
    return len(matrices) > 1 and (is_module or shared.dim > NETWORK_DIM)


@dataclass(frozen=True, eq=False)
class Holding:
    """Where a client's rows lie in a table, and what evaluates them."""

    name: str
    gradients: MinibatchGradients
    first: int
    rows: int

    @property
    def monitored(self) -> np.ndarray:
        """Evenly spaced rows, counted from the client's first."""
        count = min(self.rows, MONITORED_ROWS)
        return np.arange(count) * self.rows // count

    def monitored_sample(self) -> Bound:
        return self._rows(self.monitored)

    def monitored_batches(self) -> Iterator[Bound]:
        """The same rows, no more at a time than training takes."""
        parts = np.array_split(
            self.monitored, math.ceil(len(self.monitored) / self.gradients.width)
        )
        return map(self._rows, parts)

    def _rows(self, own: np.ndarray) -> Bound:
        index = torch.as_tensor(self.first + own)
        return self.gradients.loss.bind(self.gradients.table.take(index), len(index))


@dataclass(frozen=True, eq=False)
class _Kind:
    """Clients whose minibatches one graph can evaluate."""

    names: list[str]
    #: The largest client's.
    report: Report
    loss: RowLoss
    table: RowTable
    #: Shared values at which a recorded graph is compared with plain Pyro.
    test_point: Tensor
    #: Whether an outcome's distribution is given probabilities, which torch rounds.
    can_saturate: bool
    evaluators: dict[Hashable, MinibatchGradients] = field(default_factory=dict)

    def gradients(
        self, width: int, factors: tuple[str, ...], prior_share: float, units: Units | None
    ) -> MinibatchGradients:
        key = width, factors, prior_share, units and units.key
        if key not in self.evaluators:
            loss = replace(self.loss, factors=factors, prior_share=prior_share, units=units)
            self.evaluators[key] = MinibatchGradients(loss, self.table, width, self.test_point)
        return self.evaluators[key]


class Minibatches:
    """Some clients' data. The model's checks run on a sample of rows, and the data's on all."""

    def __init__(self, clients: Mapping[str, Bound], program: Program, batching: Batching) -> None:
        self.names = tuple(clients)
        self.batching = batching
        self._dtypes = {bound.dtypes & _FLOATS for bound in clients.values()} - {frozenset()}
        #: Lets a trainer keep buffers from one round to the next.
        self.cache: dict[Any, Any] = {}
        self._factors: tuple[str, ...] = ()
        self._units: Units | None = None
        #: The sites of the last layer, if the fit fine-tunes a trained network.
        self.head: tuple[str | None, ...] | None = None
        clients = _held_if_small(clients)
        rows = _guess_rows(clients)
        self._counts = {
            name: len(bound.source) if bound.source else rows[name].count(bound)
            for name, bound in clients.items()
        }
        try:
            self._kinds = self._checked(clients, rows, program)
        except PyrofedError as error:
            # With one number of rows everywhere, an integer may equal it by chance.
            if len({self._counts[name] for name in clients if rows[name].counts}) != 1:
                raise
            plain = {name: replace(guess, counts=()) for name, guess in rows.items()}
            try:
                self._kinds = self._checked(clients, plain, program)
            except PyrofedError:
                raise error from error.__cause__

    def _checked(
        self, clients: Mapping[str, Bound], rows: dict[str, Rows], program: Program
    ) -> list[_Kind]:
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for name in sorted(clients, key=lambda name: -self._counts[name]):
            alike[_key(clients[name], rows[name])].append(name)
        sampled = []
        for names in alike.values():
            sampled += names[: sampled_clients(clients[names[0]], rows[names[0]])]
        checked = check_samples([sample_of(clients[n], rows[n]) for n in sampled], program)
        self.shared = checked.shared
        near = checked.parts[0].theta
        reports = dict(zip(sampled, checked.reports, strict=True))
        return [
            self._prepare({n: clients[n] for n in names}, rows[names[0]], reports[names[0]], near)
            for names in alike.values()
        ]

    def _prepare(
        self, clients: dict[str, Bound], guess: Rows, report: Report, near: Tensor
    ) -> _Kind:
        sample = sample_of(next(iter(clients.values())), guess)
        program = report.program
        with blamed_on(sample.owner), torch.no_grad():
            sites = program.unsummed.run(sample, at_centre)
            centre = self.shared.pack(free_values(sites, Role.SHARED))
            points = [at(self.shared.unpack(t), at_centre) for t in (near, 2 * centre - near)]
            rows, coupling = verify_on_sample(guess, list(clients.values()), program, points)
        self.dtype = _training_dtype(self._dtypes, networks_of(sites).values())
        if self.head is None and not may_be_rescaled(sites):
            calls = run_with_layers(program, sample, self.shared.unpack(near))[1]
            last = [call.layer for call in calls.values()][-1:]
            self.head = tuple(name for layer in last for name in (layer.weight, layer.bias))
        factors = tuple(site for site, value in report.factors.items() if value is not None)
        require_separate_rows(sites, rows, factors, coupling, sample.owner)
        reference = ReferencePoints(program, self.shared, sample, min(RADII))
        for bound in clients.values():
            check_every_row(bound, rows, reference, self.shared.unpack(near), self.dtype)
        # At the prior's centre most of a network's gradient is zero, and would check nothing.
        test_point = initial_point(sites, self.shared, seed=0) + near - centre
        table = table_of(list(clients.values()), rows, self.dtype)
        loss = RowLoss(program, sample, self.shared, rows, factors, 0.0, self.batching.with_kinks)
        can_saturate = any(is_given_probs(site.unwrapped()[0]) for site in sites.values())
        return _Kind(list(clients), report, loss, table, test_point.to(self.dtype), can_saturate)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def reports(self) -> list[Report]:
        reports = {name: kind.report for kind in self._kinds for name in kind.names}
        dtype = str(self.dtype).removeprefix("torch.")
        return [
            replace(reports[h.name], rows=h.rows, dtype=dtype, evaluator=h.gradients.name)
            for h in self.holdings()
        ]

    def skip(self, factors: Collection[str]) -> None:
        """Count these terms as part of the prior."""
        self._factors = tuple(factors)

    @property
    def is_network(self) -> bool:
        return _is_network(self.shared)

    def fails_as_start(self, theta: Tensor) -> bool:
        """Whether some client's loss gives training no gradient to follow. See `sound_start`."""
        return any(kind.can_saturate for kind in self._kinds) and any(
            sound_start.is_saturated(h.gradients.loss, h.monitored_sample(), theta.double())
            for h in self.holdings()
        )

    def moves_from(self, theta: Tensor) -> Tensor:
        """(clients, dim): each one's way to a sound start. NaN if it finds none."""
        moves = [
            sound_start.move_from(h.gradients.loss, h.monitored_sample(), theta, self.is_network)
            for h in self.holdings()
        ]
        return torch.stack(moves)

    def in_units(self, units: Units | None) -> Minibatches:
        """The same clients, whose losses and gradients take values in these units."""
        other = copy.copy(self)
        other._units = units
        return other

    def only(self, positions: Sequence[int]) -> Minibatches:
        some = copy.copy(self)
        some.names = tuple(self.names[position] for position in positions)
        return some

    def holdings(self, all_rows: int | None = None) -> list[Holding]:
        """One for each client, in order. ``all_rows`` counts those of clients elsewhere too."""
        share = self.batching.with_prior / (all_rows or sum(self._counts.values()))
        by_name = {}
        for kind in self._kinds:
            counts = [self._counts[name] for name in kind.names]
            first = 0
            for name, count in zip(kind.names, counts, strict=True):
                padded = max(NARROWEST, 1 << (count - 1).bit_length())
                width = min(self.batching.size, max(counts), padded)
                factors = self._factors or tuple(kind.loss.factors)
                gradients = kind.gradients(width, factors, share, self._units)
                by_name[name] = Holding(name, gradients, first, count)
                first += count
        return [by_name[name] for name in self.names]


def in_minibatches(bound: Bound, program: Program, batching: Batching | None) -> bool:
    """Whether a method works on minibatches of this client. A broken model fails later."""
    if batching is None or not batching.networks_only:
        return batching is not None
    check_not_empty(bound)
    rows = rows_by_length(bound)
    with refusing_impure(bound), torch.no_grad():
        sample = sample_of(bound, rows) if rows.arguments else bound
        sites = replace(program, lenient=True).run(sample, at_centre, partial=True)
    return batching.applies_to(Layout.of(free_values(sites, Role.SHARED)), program)


def _training_dtype(
    data: Collection[frozenset[torch.dtype]], networks: Iterable[Any]
) -> torch.dtype:
    """``data`` has the floating-point types of each client that has any.

    A float32 network stays so beside some float64 data, which is how Python's floats are collated.
    """
    weights = {w.dtype for network in set(networks) for w in network.module.parameters()}
    if weights and torch.float64 not in weights:
        is_narrow = all(torch.float32 in own for own in data)
    else:
        is_narrow = set(data) == {frozenset([torch.float32])}
    return torch.float32 if is_narrow else torch.float64


def _held_if_small(clients: Mapping[str, Bound]) -> Mapping[str, Bound]:
    """Datasets as tensors, if they are plain and small. Those train faster than loaded rows."""
    loaded = {name: (b, b.source) for name, b in clients.items() if b.source is not None}
    numbers = sum(
        len(source) * tensor[:1].numel()
        for bound, source in loaded.values()
        for tensor in bound.tensors.values()
        if tensor.dim()
    )
    if numbers > HELD_NUMBERS or not all(source.is_plain for _, source in loaded.values()):
        return clients
    return {**clients, **{n: replace(b.whole(), source=None) for n, (b, _) in loaded.items()}}


def _guess_rows(clients: Mapping[str, Bound]) -> dict[str, Rows]:
    """An integer counts a client's rows only if it does so on all that have its model."""
    for bound in clients.values():
        check_not_empty(bound)
    guesses = {name: rows_by_length(bound) for name, bound in clients.items()}
    others = {
        (id(bound.model), key)
        for name, bound in clients.items()
        for key, value in bound.arguments.items()
        if type(value) is int and key not in guesses[name].counts
    }

    def counts(name: str) -> tuple[str, ...]:
        return tuple(k for k in guesses[name].counts if (id(clients[name].model), k) not in others)

    return {name: replace(guess, counts=counts(name)) for name, guess in guesses.items()}


def _key(bound: Bound, rows: Rows) -> Hashable:
    def kind(key: str, value: Any) -> Hashable:
        if isinstance(value, Tensor) and bound.source is not None:
            return value.dtype, value.dim()
        if isinstance(value, Tensor):
            return value.dtype, key in rows.arguments, value.shape[key in rows.arguments :]
        if key in rows.counts:
            return None
        return value if isinstance(value, int | float | str) else id(value)

    return id(bound.model), tuple((key, kind(key, v)) for key, v in bound.arguments.items())

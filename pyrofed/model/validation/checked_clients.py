"""The clients' side of the set-up: the order of the checks, and what comes of them.

Clients with one model and the same kinds of argument are checked together. Checks of the data run
on each of them, and checks of the model's code on the largest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.fastest import Obstacle, fastest_agreeing
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, Sites, blamed_on
from pyrofed.model.runs.rows import Rows, guess_rows
from pyrofed.model.validation.checks import check_not_empty, empty_error
from pyrofed.model.validation.first_runs import check_roles, check_spelling, complete_program
from pyrofed.model.validation.packing import Packed
from pyrofed.model.validation.pooling import can_pool
from pyrofed.model.validation.reference_runs import check_shapes
from pyrofed.model.validation.report import Report
from pyrofed.model.validation.similar_clients import Prepared, SimilarClients
from pyrofed.support.slowdowns import Slowdowns, note_slowdown


@dataclass(frozen=True, eq=False)
class CheckedClients:
    """Clients that passed the checks, with their data in batches and their reports in order."""

    clients: Sequence[Bound]
    parts: list[Packed]
    reports: list[Report]
    shared: Layout


def check_clients(clients: Sequence[Bound], program: Program, coupled_rows: bool) -> CheckedClients:
    """Check the model on every client's data, and raise the first reason to refuse it."""
    by_kind: dict[Hashable, dict[int, Bound]] = defaultdict(dict)
    for index, bound in enumerate(clients):
        check_not_empty(bound)
        kinds = frozenset((key, _kind(value)) for key, value in bound.arguments.items())
        by_kind[_kind(bound.model), kinds, torch.float32 in bound.dtypes][index] = bound
    parts: list[Packed] = []
    reports: dict[int, Report] = {}
    for similar in by_kind.values():
        new_parts, new_reports = _check_similar(similar, program, coupled_rows)
        parts += new_parts
        reports |= new_reports
        new = new_parts[0].batch
        first = parts[0].batch
        check_shapes(new.shared, first.shared, new.members[0].owner, first.members[0].owner)
    in_order = [reports[index] for index in range(len(clients))]
    return CheckedClients(clients, parts, in_order, parts[0].batch.shared)


def _kind(value: Any) -> Hashable:
    """Clients whose models and arguments are of equal kinds can be checked and batched together."""
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.shape[1:]
    if isinstance(value, int):
        return "number", isinstance(value, bool)
    # Any other object is of one kind only with itself: it may hold data, and need not hash.
    return value if isinstance(value, str) else id(value)


def _check_similar(clients: dict[int, Bound], program: Program, coupled_rows: bool) -> Prepared:
    clients = dict(sorted(clients.items(), key=lambda item: -_size(item[1])))
    bounds = list(clients.values())
    largest = bounds[0]
    slowdowns = Slowdowns()
    with blamed_on(largest.owner), slowdowns.collecting():
        program, sites = complete_program(largest, program)
        with _blaming_misspelt_local(program, sites):
            check_roles(sites, program, largest.owner)
            rows = _nonempty_rows(bounds, sites)
            if can_pool(bounds, rows, sites):
                pooled = partial(_check_pooled, clients, program, sites, rows)
                prepared, reason = fastest_agreeing([pooled])
                if prepared is not None:
                    return prepared
                note_slowdown("checked one client at a time", reason)
            similar = SimilarClients.run(clients, program, sites, rows).verified(coupled_rows)
            if not coupled_rows:
                similar.check_every_row()
        return similar.prepared(slowdowns.suffix)


def _check_pooled(
    clients: dict[int, Bound], program: Program, sites: Sites, rows: Rows
) -> Prepared:
    """The same checks on the clients' rows joined together; see `pooling`."""
    similar = SimilarClients.run(clients, program, sites, rows, pooled=True)
    similar = similar.verified(coupled_rows=False)
    if not similar.is_divisible:
        raise Obstacle("not every term belongs to one row")
    parts, reports = similar.prepared()
    # Such a model may treat some clients in ways that their joined rows hide.
    if not parts[0].batch.evaluator.over_clients:
        raise Obstacle("the clients cannot share a batch")
    return parts, reports


def _size(bound: Bound) -> int:
    return sum(tensor.numel() for tensor in bound.tensors.values())


@contextmanager
def _blaming_misspelt_local(program: Program, sites: Sites) -> Iterator[None]:
    """A typo in ``local`` leaves a site shared. That fails other checks, whose errors mislead."""
    try:
        yield
    except ModelError:
        check_spelling(program, sites)
        raise


def _nonempty_rows(bounds: list[Bound], sites: Sites) -> Rows:
    rows = guess_rows(bounds, sites)
    for bound in bounds:
        if rows.count(bound) == 0:
            raise empty_error(bound)
    return rows

"""The clients' side of the set-up: checked batches, and reports of what may be shared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program
from pyrofed.model.validation.checks import check_not_empty
from pyrofed.model.validation.client_setup import prepare
from pyrofed.model.validation.packing import Packed
from pyrofed.model.validation.reference_runs import check_shapes
from pyrofed.model.validation.report import Report


@dataclass(frozen=True, eq=False)
class CheckedClients:
    """Checked batches for some clients, and those clients' reports in order."""

    parts: list[Packed]
    reports: list[Report]
    shared: Layout


def check_clients(clients: Sequence[Bound], program: Program, coupled_rows: bool) -> CheckedClients:
    cohorts: dict[Hashable, dict[int, Bound]] = defaultdict(dict)
    for index, bound in enumerate(clients):
        check_not_empty(bound)
        kinds = frozenset((key, _kind(value)) for key, value in bound.arguments.items())
        cohorts[_kind(bound.model), kinds, torch.float32 in bound.dtypes][index] = bound
    parts: list[Packed] = []
    reports: dict[int, Report] = {}
    for cohort in cohorts.values():
        packed, reported = prepare(cohort, program, coupled_rows)
        parts, reports = parts + packed, reports | reported
        new, first = packed[0].batch, parts[0].batch
        check_shapes(new.shared, first.shared, new.members[0].owner, first.members[0].owner)
    return CheckedClients(
        parts, [reports[index] for index in range(len(clients))], parts[0].batch.shared
    )


def _kind(value: Any) -> Hashable:
    """Clients whose models and arguments are of equal kinds can be checked and batched together."""
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.shape[1:]
    if isinstance(value, int):
        return "number", isinstance(value, bool)
    # Any other object is of one kind only with itself: it may hold data, and need not hash.
    return value if isinstance(value, str) else id(value)

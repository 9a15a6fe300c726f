"""Choosing the reference points: values of the latent sites at which the checks can be trusted.

They lie near the prior's centre if the density can be computed there. If not, they lie near a start
that is searched for.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, Sites, free_values, with_role
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.checks import BadPoint
from pyrofed.model.validation.common_start import StartFinder
from pyrofed.model.validation.coupling import verify_rows
from pyrofed.model.validation.pooling import run_pooled
from pyrofed.model.validation.reference_runs import (
    RADII,
    Mismatch,
    ReferencePoints,
    ReferenceRun,
    Start,
)


@dataclass(frozen=True, eq=False)
class Reference:
    """The reference points, and each client's run at the first of them."""

    points: ReferencePoints
    runs: dict[int, ReferenceRun]

    @property
    def is_saturated(self) -> bool:
        return any(run.saturated for run in self.runs.values())


def choose_reference(
    clients: Mapping[int, Bound], program: Program, sites: Sites, rows: Rows, pooled: bool
) -> Reference:
    """``sites`` is a run on the first client. ``pooled`` runs the clients' rows joined together."""
    bounds = list(clients.values())
    first_index, first = next(iter(clients.items()))
    shared = Layout.of(dict(sorted(free_values(sites, Role.SHARED).items())))

    def run_at(start: Start, radius: float) -> Reference:
        points = ReferencePoints(program, shared, first, radius, start)
        if pooled:
            return Reference(points, run_pooled(points, clients, rows))
        try:
            return Reference(points, {i: points.checked_run(b) for i, b in clients.items()})
        except Mismatch:
            # If the site has a value for each row, this raises a more helpful error.
            verify_rows(rows, bounds, program, points.for_any_rows)
            raise

    def around(start: Start) -> Reference:
        for radius in RADII[:-1]:
            with suppress(BadPoint):
                reference = run_at(start, radius)
                count = reference.runs[first_index].count_rows(first, rows)
                if not reference.is_saturated and reference.points.are_comparable(count):
                    return reference
        return run_at(start, RADII[-1])

    finder = StartFinder(program, shared, tuple(with_role(sites, Role.LOCAL)))
    try:
        central = around(Start())
    except BadPoint as fault:
        if pooled:
            raise
        return around(finder.after(fault, bounds))
    start = finder.faultless(bounds) if central.is_saturated else None
    return central if start is None else around(start)

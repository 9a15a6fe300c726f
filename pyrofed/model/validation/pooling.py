"""Checking many small clients in a few runs of the model, on their rows joined together.

That is sound only for a model that has one term for each row and nothing else. The batches must
then give the joined rows' likelihood. If anything fails, clients are checked one by one instead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import Sites, with_role
from pyrofed.model.runs.rows import Rows, differ_only_in_rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.packing import BATCH_ROWS
from pyrofed.model.validation.reference_runs import ReferencePoints, ReferenceRun

#: With fewer clients, a failed attempt would cost more than a good one saves.
MANY_CLIENTS = 50


def can_pool(clients: Sequence[Bound], rows: Rows, sites: Sites) -> bool:
    """Whether the clients are many, and differ in nothing but their rows."""
    if len(clients) < MANY_CLIENTS or not rows.arguments or with_role(sites, Role.LOCAL):
        return False
    return differ_only_in_rows(clients, rows)


def run_pooled(
    points: ReferencePoints, clients: Mapping[int, Bound], rows: Rows
) -> dict[int, ReferenceRun]:
    """One reference run for each pool. Its clients share it, and divide its ``work``."""
    indices = list(clients)
    bounds = list(clients.values())
    runs = {}
    for pool in rows.pools(bounds, BATCH_ROWS):
        joined = rows.join([bounds[position] for position in pool])
        run = points.checked_run(joined)
        for position in pool:
            work = run.work * rows.count(bounds[position]) // rows.count(joined)
            runs[indices[position]] = replace(run, work=work)
    return runs

"""Checks for a fit in minibatches: of the model on a sample of rows, and of the data on all."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyrofed.errors import ModelError, PyrofedError
from pyrofed.io.records import map_tensors
from pyrofed.model.inputs.clients import SAMPLED_ROWS
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.batch import LIKELIHOOD
from pyrofed.model.runs.program import (
    Chooser,
    Program,
    Sites,
    at,
    at_centre,
    blamed_on,
    total,
    with_role,
)
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.checked_clients import CheckedClients, check_clients
from pyrofed.model.validation.checks import check_sites
from pyrofed.model.validation.coupling import verify_guess
from pyrofed.model.validation.reference_runs import ReferencePoints
from pyrofed.support.dtypes import default_dtype
from pyrofed.support.slowdowns import note_slowdown

#: A model is checked on a sample of the rows of this many clients, the largest.
SAMPLED_CLIENTS = 3
#: The test for coupled rows adds the most unusual row of up to this many clients.
UNUSUAL_ROWS = 8
#: Rows of more numbers than this, such as images, are costly in float64, and fewer are taken.
LARGE_ROW = 512
SAMPLED_LARGE_ROWS = 7
#: Numbers of input in one run of a check. A network's layers hold many times more.
CHECKED_NUMBERS = 2**19


def sample_of(bound: Bound, rows: Rows) -> Bound:
    count = rows.count(bound)
    is_costly = bound.source is not None or _row_size(bound, rows) > LARGE_ROW
    taken = min(count, SAMPLED_LARGE_ROWS if is_costly else SAMPLED_ROWS)
    return rows.take(bound, torch.arange(taken) * count // taken)


def sampled_clients(bound: Bound, rows: Rows) -> int:
    """Loaded samples may be padded differently, and each would then go through all the checks."""
    return 1 if bound.source or _row_size(bound, rows) > LARGE_ROW else SAMPLED_CLIENTS


def verify_on_sample(
    rows: Rows, clients: Sequence[Bound], program: Program, points: Sequence[Chooser]
) -> tuple[Rows, ModelError | None]:
    """`verify_guess` on the first client's sample, and on the clients' most unusual rows.

    A rare value, such as a missing one or an outlier, may be all that couples the rows.
    """
    verify = partial(verify_guess, rows, program=program, points=points)
    sample = sample_of(clients[0], rows)
    if not rows.arguments or sample.source is not None or _row_size(sample, rows) > LARGE_ROW:
        return verify(sample)
    distances = [_distances(bound, rows).max(0) for bound in clients]
    ranked = sorted(zip(distances, clients, strict=True), key=lambda pair: -float(pair[0].values))
    unusual = {bound: rows.take(bound, far.indices[None]) for far, bound in ranked[:UNUSUAL_ROWS]}
    verified, coupling = verify(rows.join([sample, *unusual.values()]))
    if coupling is None:
        return verified, None
    # Only a client's own rows count: `beds[0]` is right for a column that is constant within each.
    for bound, row in unusual.items():
        verified, coupling = verify(rows.join([sample_of(bound, rows), row]))
        if coupling is not None:
            return verified, coupling
    return verify(sample)


def _distances(bound: Bound, rows: Rows) -> Tensor:
    """Of each row's oddest value from its column's mean, in sds. A missing one is infinite."""
    count = rows.count(bound)
    table = torch.cat(
        [bound.arguments[key].reshape(count, -1).float() for key in rows.arguments], 1
    )
    distances = ((table - table.nanmean(0)) / table.nan_to_num().std(0, correction=0)).abs()
    return distances.nan_to_num(0.0).masked_fill(table.isnan(), math.inf).amax(1)


def check_samples(samples: list[Bound], program: Program) -> CheckedClients:
    try:
        # Coupled rows are refused later, and without the advice to allow them.
        return check_clients(samples, program, coupled_rows=True)
    except PyrofedError as error:
        error.add_note(f"Shapes are those of a minibatch of at most {SAMPLED_ROWS} rows.")
        raise


def check_every_row(
    bound: Bound,
    rows: Rows,
    reference: ReferencePoints,
    values: dict[str, Tensor],
    dtype: torch.dtype,
) -> None:
    """One run at ``values`` clears most rows. A run with gradients judges the rest."""
    length = max(SAMPLED_ROWS, CHECKED_NUMBERS // max(1, _row_size(bound, rows)))
    chunks = (rows.take(bound, index) for index in torch.arange(rows.count(bound)).split(length))
    for chunk in chunks if bound.source is None else bound.loaded_chunks(length):
        if dtype == torch.float32:  # many times faster, but a model need not run in it
            try:
                if _is_plainly_sound(chunk, reference.program, values, dtype):
                    continue
            except PyrofedError:
                note_slowdown("rows were checked in float64", "a run in float32 failed")
        if not _is_plainly_sound(chunk, reference.program, values, torch.float64):
            reference.checked_run(chunk)


def _is_plainly_sound(
    chunk: Bound, program: Program, values: dict[str, Tensor], dtype: torch.dtype
) -> bool:
    """Whether the data and its density are finite. It raises for a fault that one run shows."""
    tensors, point = map_tensors(
        lambda t: t.to(dtype) if t.is_floating_point() else t, (chunk.tensors, values)
    )
    with default_dtype(dtype), blamed_on(chunk.owner), torch.no_grad():
        program = program if dtype == torch.float64 else replace(program, lenient=False)
        sites = program.unsummed.run(chunk.given(tensors), at(point, at_centre))
        check_sites(sites, chunk)
        terms = [site.log_density() for site in with_role(sites, Role.OBSERVED).values()]
    return bool(total([*terms, *filter(torch.is_floating_point, tensors.values())]).isfinite())


def _row_size(bound: Bound, rows: Rows) -> int:
    return sum(bound.arguments[key][:1].numel() for key in rows.arguments)


def require_separate_rows(
    sites: Sites, rows: Rows, factors: Collection[str], coupling: ModelError | None, owner: str
) -> None:
    if local := list(with_role(sites, Role.LOCAL)):
        raise ModelError(
            f"Local site {local[0]!r} on {owner} has to be integrated out over all of the client's "
            "rows, which minibatches cannot do. Share the site, or use BayesADMM."
        )
    if coupling is not None:
        raise ModelError(
            f"The model couples the rows of {owner}: a row's likelihood depends on the other rows, "
            "so minibatches would change it. Standardise inputs beforehand, or use BayesADMM."
        ) from coupling
    whole = [n for n in with_role(sites, *LIKELIHOOD) if n not in (*(rows.axes or ()), *factors)]
    if whole:
        raise ModelError(
            f"Site {whole[0]!r} on {owner} does not have one term for each row, so it cannot be "
            "cut into minibatches. Give each argument its rows along the first axis, take sizes "
            "from `len(...)`, and do not sum over rows in the model. Or use BayesADMM."
        )

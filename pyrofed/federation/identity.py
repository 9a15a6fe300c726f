"""What tells a fit's clients from others, however they are divided among groups and ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pyrofed.federation.parts import Part, join
from pyrofed.io.files import digest
from pyrofed.io.records import tensors_in
from pyrofed.model.inputs.arrays import widened
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import at, free_values, total, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.fingerprint import reproducible_point
from pyrofed.model.validation.made_up import rows_of
from pyrofed.model.validation.report import Report

Identity = dict[str, str | Tensor]

NAMES = "the list of clients"
MODEL = "the model or its constants"
#: Distances from the prior's centre. At the second, not even raw-scale data overflows.
RADII = (1e-2, 1e-6)
#: The rows on which a model that takes minibatches is evaluated.
SAMPLED_ROWS = 8


def hashes(clients: Iterable[Bound]) -> dict[str, str]:
    return {f"the data of {bound.owner}": _hash(bound) for bound in clients}


def _hash(bound: Bound) -> str:
    if bound.source is None:
        return _hash_of_arguments(bound)
    parts = map(_hash_of_arguments, bound.loaded_chunks(SAMPLED_ROWS))
    return digest("".join(parts), {})


def _hash_of_arguments(bound: Bound) -> str:
    """Of the numbers in every tensor, whatever their type, including those in a list of arrays."""
    tensors = {
        f"{key} {place}" if place else key: widened(tensor).cpu()
        for key, value in bound.arguments.items()
        for place, tensor in enumerate(tensors_in(value))
    }
    return digest("", tensors)


def identify(clients: dict[str, Bound], reports: Sequence[Report], sampled: bool) -> Identity:
    pairs = list(zip(clients.values(), reports, strict=True))
    if sampled:
        pairs = [(_head(bound, report), report) for bound, report in pairs]
    likelihoods = torch.stack([_log_likelihoods(pairs, radius) for radius in RADII], 1)
    return {NAMES: repr(list(clients)), **hashes(clients.values()), MODEL: likelihoods}


def combine(names: Sequence[str], parts: Sequence[Part]) -> Identity:
    """The identity of all clients, from those of parts of them."""
    own = {key: value for _, part in parts for key, value in part.items()}
    likelihoods = join([(positions, part[MODEL]) for positions, part in parts], len(names))
    del own[MODEL]
    return own | {NAMES: repr(list(names)), MODEL: likelihoods}


@torch.no_grad()
def _log_likelihoods(pairs: Sequence[tuple[Bound, Report]], radius: float) -> Tensor:
    """Each client's log likelihood at one point, which shows changes that no hash would."""
    shared: dict[str, Tensor] = {}
    values = []
    for bound, report in pairs:
        sites = report.program.unsummed.run(bound, at(shared, reproducible_point(radius)))
        shared = free_values(sites, Role.SHARED)
        counted = with_role(sites, Role.OBSERVED, Role.LOCAL).values()
        values.append(total(site.log_density() for site in counted))
    return torch.stack(values)


def _head(bound: Bound, report: Report) -> Bound:
    rows = rows_of(bound, report.forms)
    return rows.take(bound, torch.arange(min(SAMPLED_ROWS, rows.count(bound))))

"""The folds of a cross-validation, and the likelihood of the rows that remain without each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import DataError, require
from pyrofed.gaussians.noise import derive_seed, permutation
from pyrofed.methods.protocol import Party
from pyrofed.model.marginal.dense_codes import with_dense_codes
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.runs.program import Program
from pyrofed.model.validation.checked_clients import check_clients
from pyrofed.model.validation.made_up import rows_of
from pyrofed.model.validation.reference_runs import check_shapes

#: Each fold costs a path, and a copy of the rows.
MOST_FOLDS = 100
#: With more clients than this, "clients" deals them into so many folds.
CLIENT_FOLDS = 10
USAGE = (
    '`folds` must be a number, "clients", or for each client the number of its fold or an array '
    "with that of each of its rows"
)


@dataclass(frozen=True)
class Training:
    """The rows of a party that one fit uses."""

    #: Of the clients that have any.
    positions: Sequence[int]
    #: None if none has.
    likelihood: Likelihood | None


@dataclass(frozen=True, eq=False)
class Folds:
    count: int
    seed: int
    #: Client → its fold, or that of each row. Without these, each client deals its own rows.
    labels: Mapping[str, np.ndarray] | None
    program: Program
    coupled_rows: bool
    _trainings: WeakKeyDictionary[Party, list[Training]] = field(default_factory=WeakKeyDictionary)

    @classmethod
    def checked(
        cls, given: Any, names: Sequence[str], seed: int, program: Program, coupled_rows: bool
    ) -> Folds:
        """From ``folds`` as a user gives it."""
        if isinstance(given, str) and given == "clients":
            given = (permutation(len(names), derive_seed(seed, "folds")) % CLIENT_FOLDS).tolist()
        labels = None if isinstance(given, Integral) else _numbered(given, names)
        count = int(given) if labels is None else 1 + max(int(v.max()) for v in labels.values())
        require(
            2 <= count <= MOST_FOLDS,
            f"Cross-validation takes from 2 to {MOST_FOLDS} folds, and `folds` gives {count}.",
        )
        return cls(count, seed, labels, program, coupled_rows)

    def training(self, party: Party, fold: int | None) -> Training:
        """Without the rows of a fold. None leaves out nothing."""
        if fold is None:
            return Training(range(len(party)), party.likelihood)
        if party not in self._trainings:
            self._trainings[party] = [self._without(party, each) for each in range(self.count)]
        training = self._trainings[party][fold]
        if training.likelihood is not None:
            training.likelihood.skip(party.factors)
        return training

    def _without(self, party: Party, fold: int) -> Training:
        kept = {}
        for position, (name, bound) in enumerate(party.clients.items()):
            rows = rows_of(bound, party.likelihood.reports[position].forms)
            is_kept = self._of_rows(name, rows.count(bound)) != fold
            if is_kept.all():
                kept[position] = bound
            elif is_kept.any():
                kept[position] = rows.take(bound, is_kept.nonzero()[:, 0])
        if not kept:
            return Training((), None)
        bounds = with_dense_codes(list(kept.values()), self.program)
        checked = check_clients(bounds, self.program, self.coupled_rows)
        check_shapes(checked.shared, party.likelihood.shared, "the rows outside a fold", "all rows")
        names = party.likelihood.names
        return Training(list(kept), Likelihood(checked, tuple(names[i] for i in kept)))

    def _of_rows(self, name: str, rows: int) -> Tensor:
        if self.labels is None:
            # Clients start at different folds, so that their odd rows do not all land in the first.
            seed = derive_seed(self.seed, "folds", name)
            return (permutation(rows, seed) + seed % self.count) % self.count
        labels = self.labels[name]
        if labels.shape not in ((), (rows,)):
            raise DataError(
                f"`folds` has {len(labels):,} entries for client {name!r}, but the model gets "
                f"{rows:,} of its rows."
            )
        return torch.as_tensor(labels).expand(rows)


def _numbered(given: Any, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each client's labels, as numbers from 0 without gaps."""
    if isinstance(given, Sequence) and not isinstance(given, str) and len(given) == len(names):
        given = dict(zip(names, given, strict=True))
    require(isinstance(given, Mapping) and {*map(str, given)} == {*names}, f"{USAGE}.")
    labels = {
        str(name): np.asarray(own.cpu() if isinstance(own, Tensor) else own)
        for name, own in given.items()
    }
    for name, own in labels.items():
        is_valid = own.dtype.kind in "iu" and own.ndim <= 1 and own.size > 0
        require(is_valid, f"{USAGE}. Those of client {name!r} are not such whole numbers.")
    known = np.unique(np.concatenate([own.ravel() for own in labels.values()]))
    return {name: np.asarray(known.searchsorted(own)) for name, own in labels.items()}

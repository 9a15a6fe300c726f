"""A site's rows as hashes, by which it tells how many differ between two models or two times."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.dictionary.documents import columns_as_data
from pyrofed.disclosure.census import STRETCH
from pyrofed.formulas.model import Formula
from pyrofed.io.records import record
from pyrofed.study.protocol.sealing import sha256
from pyrofed.tables.copies.surprise import mix
from pyrofed.tables.model_file import ModelFile


@record("Cohort")
class Cohort:
    """What a site remembers of one of a study's terms. It never leaves."""

    sites: tuple[str, ...]
    #: The `reading` of each model → its `row_hashes`.
    rows: dict[str, Tensor]
    has_sent_sums: bool = False


def reading(file: ModelFile) -> str:
    """It is the same for models that take the same values from a file, whatever they do then."""
    if not isinstance(file.model, Formula):
        return file.sha256
    data = file.model.as_data()
    # A range is widened as rows are added, and changes no value.
    columns = {
        name: None if entry["kind"] == "number" else entry
        for name, entry in columns_as_data(file.model.columns).items()
    }
    return sha256(json.dumps([columns, data["impute"]], sort_keys=True).encode())


def row_hashes(values: Mapping[str, Tensor], count: int) -> Tensor:
    """One for each of ``count`` rows. Rows with the same values get different ones, in turn."""
    hashes = np.zeros(count, np.uint64)
    for name in sorted(values):
        if values[name].numel() and len(values[name]) == count:
            cells = values[name].detach().cpu().reshape(count, -1)
            stretches = cells.split(max(1, STRETCH // cells.shape[1]))
            hashes = mix(hashes + np.concatenate([_hashed(stretch) for stretch in stretches]))
    turns = pd.Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64)
    return torch.from_numpy(mix(hashes + turns).view(np.int64))


def _hashed(cells: Tensor) -> np.ndarray:
    # Formats differ in a number's last digits, and in the sign of a zero or a NaN.
    rounded = cells.float().numpy() + np.float32(0)
    bits = np.where(np.isnan(rounded), np.float32("nan"), rounded).view(np.uint32)
    return mix(bits + mix(np.arange(bits.shape[1], dtype=np.uint64))).sum(1, np.uint64)


def not_among(rows: Tensor, others: Tensor) -> Tensor:
    """The positions of the hashes in ``rows`` that ``others`` lacks."""
    return (~torch.isin(rows.cpu(), others.cpu())).nonzero()[:, 0]


def count_apart(one: Tensor, other: Tensor) -> int:
    return len(not_among(one, other)) + len(not_among(other, one))

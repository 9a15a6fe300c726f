"""A site's rows as hashes, by which it tells how many differ between two models or two times."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.dictionary.documents import columns_as_data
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
        # Formats differ in a number's last digits, and in the sign of a zero or a NaN.
        cells = values[name].detach().cpu().float().reshape(count, -1).numpy() + np.float32(0)
        bits = np.where(np.isnan(cells), np.float32("nan"), cells).view(np.uint32)
        places = mix(np.arange(bits.shape[1], dtype=np.uint64))
        hashes = mix(hashes + mix(bits + places).sum(1, np.uint64))
    turns = pd.Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64)
    return torch.from_numpy(mix(hashes + turns).view(np.int64))


def not_among(rows: Tensor, others: Tensor) -> Tensor:
    """The positions of the hashes in ``rows`` that ``others`` lacks."""
    return (~torch.isin(rows.cpu(), others.cpu())).nonzero()[:, 0]


def count_apart(one: Tensor, other: Tensor) -> int:
    return len(not_among(one, other)) + len(not_among(other, one))

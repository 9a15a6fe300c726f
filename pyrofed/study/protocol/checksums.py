"""Checksums of a site's rows, by which the coordinator sees that two sites gave the same ones."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from pyrofed.errors import DataError
from pyrofed.io.records import record
from pyrofed.model.validation.report import Report
from pyrofed.tables.copies.surprise import MOST_COLUMNS, Coded, mix, sorted_surprise, surprise

#: Hexadecimal digits. Two sites that differ then agree by accident once in 2⁴⁰.
DIGITS = 10
#: Rows that hold less than this could be found by trying every table, so they get no checksum.
LEAST_BITS = 2 * 4 * DIGITS


@record("SetUpReply", added=["key", "further"])
class SetUpReply:
    """A site's answer to the set-up. One with nothing else to send sends its report alone."""

    report: Report
    #: Of all the rows together: in their own order, and sorted.
    checksums: tuple[str, ...]
    #: The site's public key, for masks. In a study of 0.1.0 there is none.
    key: str | None = None
    #: The same for each model after the first, without the key.
    further: tuple[SetUpReply, ...] = ()


def checksums(study: str, arguments: Sequence[Tensor]) -> tuple[str, ...]:
    """``arguments`` are the model's that have one row for each of the site's."""
    arrays = [tensor.detach().cpu().numpy() for tensor in arguments if tensor.numel()]
    if not arrays:
        return ()
    # Formats differ in a number's last digits, and in the sign of a zero or a NaN.
    with np.errstate(over="ignore"):
        rounded = [a.reshape(len(a), -1).T.astype(np.float32) + np.float32(0) for a in arrays]
    columns = [np.where(np.isnan(cells), np.float32("nan"), cells) for r in rounded for cells in r]
    hashes = np.zeros(len(columns[0]), np.uint64)
    keys = []
    for cells in columns:
        # A column is known by its values, so that the order of the columns does not matter.
        values = mix(cells.view(np.uint32).astype(np.uint64))
        keys.append(values.sum())
        hashes += mix(values + keys[-1])
    varied = [columns[k] for k in np.argsort(keys) if (columns[k] != columns[k][0]).any()]
    coded = [Coded.of(pd.Series(cells)) for cells in varied[:MOST_COLUMNS]]
    rows = np.arange(len(hashes))
    versions = [(hashes, surprise(coded, rows)), (np.sort(hashes), sorted_surprise(coded, rows))]
    return tuple(
        hashlib.sha256(study.encode() + version.astype("<u8").tobytes()).hexdigest()[:DIGITS]
        for version, bits in versions
        # An order that a plan explains leaves no more to guess when it is forgotten.
        if min(bits, versions[0][1]) >= LEAST_BITS
    )


def require_distinct_rows(sites: Mapping[str, SetUpReply]) -> None:
    holders: dict[tuple[int, str], str] = {}
    for name, introduction in sites.items():
        for checksum in introduction.checksums:
            if (other := holders.setdefault((introduction.report.rows, checksum), name)) != name:
                raise DataError(
                    f"Sites {other!r} and {name!r} have the same rows, which would count twice. "
                    "Once each has its own file, run the study again. If the rows are meant, one "
                    "of the two can say so with --repeated-rows."
                )

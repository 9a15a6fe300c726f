"""Whether `prepare` would treat a row alike at every site.

If it does, its result for a whole table is made up of its results for the table's parts. That is
tried for several splits, and for made-up rows of kinds that only another site may have.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from pyrofed.tables.messages import TableError, quote
from pyrofed.tables.prepare.runner import Prepare, close
from pyrofed.tables.prepare.sample_rows import (
    MOST_CODES,
    MOST_SAMPLE_ROWS,
    UNKNOWN_LABEL,
    sample_rows,
)
from pyrofed.tables.table import Rows, Table, hashable

#: A made-up row is judged beside this many real ones.
CONTEXT_ROWS = 2000
#: A made-up outlier lies this many times a column's range away, beyond any usual rule for outliers.
OUTLIER_RANGES = 9.0


def refuse_coupled_rows(prepare: Prepare, tables: Sequence[tuple[Table, Rows]]) -> None:
    """Clients whose columns are alike are pooled, so that their own split is among those tried."""
    alike: defaultdict[tuple, list[tuple[str, pd.DataFrame]]] = defaultdict(list)
    for table, rows in tables:
        types = table.frame.dtypes.items()
        kinds = tuple((name, "f" if t.kind in "iu" else t.kind) for name, t in types)
        alike[kinds] += [(table.source, table.frame.iloc[own]) for own in rows.values()]
    for clients in alike.values():
        frames = [frame for _, frame in clients]
        name = _coupled_result(prepare, frames)
        if name and _drops_repeats(prepare, frames):
            name = _coupled_result(prepare, list(map(_without_repeats, frames)))
        if name:
            raise TableError(
                f"{clients[0][0]}: what `prepare` in {prepare.path} gives a row for "
                f"{quote(name)} depends on the other rows, so each client would get its own codes, "
                "scale or choice of rows. In place of factorize, get_dummies, mean, quantile and "
                "the like, write the categories and numbers into the file. If it is meant, as for "
                f"the index of a local site, add per_client = [{name!r}] to the file, or "
                "per_client = ['*'] for a filter such as each patient's first visit."
            )


def _coupled_result(prepare: Prepare, clients: list[pd.DataFrame]) -> str | None:
    """The name of a result in which a row's value depends on the table's other rows.

    A result that is not per row, such as a hospital's number of beds, may differ between clients.
    So it is judged only on one client's real rows.
    """
    pooled = pd.concat(clients, ignore_index=True)
    sample = sample_rows(pooled, prepare.words)
    one_client = len(clients) == 1
    splits = [_uneven_split(pooled, sample), clients]
    return (
        _compare_with_parts(prepare, sample, [_cut(sample, [len(sample) // 2])], one_client)
        or _compare_with_parts(prepare, pooled, splits, one_client)
        or (None if one_client else _check_client(prepare, max(clients, key=len)))
        or _check_made_up_rows(prepare, pooled, sample)
    )


def _check_client(prepare: Prepare, frame: pd.DataFrame) -> str | None:
    frame = frame.reset_index(drop=True)
    parts = _uneven_split(frame, sample_rows(frame, prepare.words))
    return _compare_with_parts(prepare, frame, [parts], one_client=True)


def _uneven_split(frame: pd.DataFrame, sample: pd.DataFrame) -> list[pd.DataFrame]:
    """Parts that grow fourfold in size, with each row of the sample in a part of its own."""
    growing = 4 ** np.arange(1 + len(frame).bit_length() // 2)
    return _cut(frame, [*growing, *sample.index, *(sample.index + 1)])


def _cut(frame: pd.DataFrame, positions: Sequence[int] | np.ndarray) -> list[pd.DataFrame]:
    bounds = np.unique(np.clip([0, *positions, len(frame)], 0, len(frame)))
    return [frame.iloc[start:end] for start, end in pairwise(bounds)]


def _check_made_up_rows(prepare: Prepare, frame: pd.DataFrame, sample: pd.DataFrame) -> str | None:
    """No split shows how `prepare` treats an outlier or a label that only another site has."""
    context = frame.iloc[:: 1 + len(frame) // CONTEXT_ROWS]
    trials = [
        (row, sample.iloc[1:] if len(sample) > 1 else sample) for row in _other_values(sample)
    ]
    trials += [(row, context) for row in _outliers(context, prepare.words)]
    for parts in trials:
        if name := _compare_with_parts(prepare, pd.concat(parts), [list(parts)], one_client=False):
            return name
    return None


def _other_values(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """For each column that has one value throughout, a row with another."""
    first = rows.iloc[:1]
    columns = zip(rows.columns, rows.to_numpy(object).T, strict=True)
    for name in [name for name, cells in columns if len(set(map(str, cells))) == 1][
        :MOST_SAMPLE_ROWS
    ]:
        kind = first[name].dtype.kind
        if kind in "iuf":
            yield first.assign(**{name: first[name] - 1})
        elif kind in "bO":
            yield first.assign(**{name: ~first[name] if kind == "b" else UNKNOWN_LABEL})


def _outliers(rows: pd.DataFrame, wanted: tuple[str, ...]) -> Iterator[pd.DataFrame]:
    """A row far above the others in all its measurements, and one far below."""
    names = [name for name in rows.select_dtypes("number") if name in wanted]
    spans = {n: (rows[n].min(), rows[n].max()) for n in names if rows[n].nunique() > MOST_CODES}
    first = rows.iloc[[int(rows[names].isna().sum(axis=1).argmin())]]
    for sign in (1, -1) if spans else ():
        yield first.assign(
            **{n: low + sign * OUTLIER_RANGES * (high - low) for n, (low, high) in spans.items()}
        )


def _compare_with_parts(
    prepare: Prepare, frame: pd.DataFrame, splits: list[list[pd.DataFrame]], one_client: bool
) -> str | None:
    """The first result for ``frame`` that is not made up of those for the parts of a split."""
    splits = [parts for parts in splits if len(parts) > 1]
    usual = prepare.attempt(frame) if splits else None
    for parts in splits:
        # A part may be too small for `prepare`, which is no sign either way.
        results = [(part, prepare.attempt(part)) for part in parts]
        done = [(part, result) for part, result in results if result is not None]
        if len(done) < 2:
            continue
        whole = usual if len(done) == len(parts) else prepare.attempt(pd.concat(p for p, _ in done))
        for name, value in (whole or {}).items():
            if prepare.is_per_client(name):
                continue
            pieces = [result[name] for _, result in done if name in result]
            if len(pieces) < len(done) or not _assembles(value, pieces, one_client):
                return name
    return None


def _assembles(value: np.ndarray, pieces: list[np.ndarray], one_client: bool) -> bool:
    """Whether the whole's result is the parts' rows in some order, their sum, or a constant."""
    if any(array.dtype.kind != "f" for array in (value, *pieces)):
        return True
    if any(piece.shape != value.shape for piece in pieces):
        are_rows = all(piece.ndim and piece.shape[1:] == value.shape[1:] for piece in pieces)
        joined = np.concatenate(pieces, 0 if are_rows else None)
        return np.array_equal(value, joined) or close(np.sort(value, None), np.sort(joined, None))
    if not one_client:
        return True
    return close(value, np.sum(pieces, axis=0)) or all(close(value, piece) for piece in pieces)


def _drops_repeats(prepare: Prepare, frames: list[pd.DataFrame]) -> bool:
    """Whether `prepare` keeps one of each set of identical rows, which is the same at any site."""
    pairs = [(frame, _without_repeats(frame)) for frame in frames]
    pairs = [(frame, distinct) for frame, distinct in pairs if len(distinct) < len(frame)]
    return bool(pairs) and all(prepare.treats_alike(*pair) for pair in pairs)


def _without_repeats(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[~frame.apply(hashable).duplicated()]

"""Whether `prepare` would treat a row alike at every site: on a whole table as on its parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from pyrofed.tables.messages import TableError, quote
from pyrofed.tables.prepare.runner import Arrays, Prepare, close, same
from pyrofed.tables.prepare.sample_rows import MOST_CODES, PROBE_ROWS, hashable, sample_rows
from pyrofed.tables.reading import Rows, Table

#: A made-up row is judged beside this many real ones.
CONTEXT_ROWS = 2000


def refuse_coupled_rows(prepare: Prepare, shares: Sequence[tuple[Table, Rows]]) -> None:
    """Clients whose columns are alike are pooled, so that their own split is among those tried."""
    alike: defaultdict[tuple, list[tuple[str, pd.DataFrame]]] = defaultdict(list)
    for table, rows in shares:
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
                f"{clients[0][0]}: what `prepare` in {prepare.file.path} gives a row for "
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
    telling, one_client = sample_rows(pooled, prepare.file.words), len(clients) == 1
    splits = [_uneven_split(pooled, telling), clients]
    return (
        _judge(prepare, telling, [_cut(telling, [len(telling) // 2])], one_client)
        or _judge(prepare, pooled, splits, one_client)
        or (None if one_client else _judge_client(prepare, max(clients, key=len)))
        or _judge_made_up_rows(prepare, pooled, telling)
    )


def _judge_client(prepare: Prepare, frame: pd.DataFrame) -> str | None:
    frame = frame.reset_index(drop=True)
    parts = _uneven_split(frame, sample_rows(frame, prepare.file.words))
    return _judge(prepare, frame, [parts], one_client=True)


def _uneven_split(frame: pd.DataFrame, telling: pd.DataFrame) -> list[pd.DataFrame]:
    """Parts of every order of size, with each telling row alone."""
    growing = 4 ** np.arange(1 + len(frame).bit_length() // 2)
    return _cut(frame, [*growing, *telling.index, *(telling.index + 1)])


def _cut(frame: pd.DataFrame, positions: Sequence[int] | np.ndarray) -> list[pd.DataFrame]:
    bounds = np.unique(np.clip([0, *positions, len(frame)], 0, len(frame)))
    return [frame.iloc[start:end] for start, end in pairwise(bounds)]


def _judge_made_up_rows(prepare: Prepare, frame: pd.DataFrame, telling: pd.DataFrame) -> str | None:
    """No split shows how `prepare` treats an outlier or a label that only another site has."""
    context = frame.iloc[:: 1 + len(frame) // CONTEXT_ROWS]
    trials = [(row, telling.iloc[1:] if len(telling) > 1 else telling) for row in _unseen(telling)]
    trials += [(row, context) for row in _outliers(context, prepare.file.words)]
    for parts in trials:
        if name := _judge(prepare, pd.concat(parts), [list(parts)], one_client=False):
            return name
    return None


def _unseen(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """For each column that has one value throughout, a row with another."""
    first = rows.iloc[:1]
    columns = zip(rows.columns, rows.to_numpy(object).T, strict=True)
    for name in [name for name, cells in columns if len(set(map(str, cells))) == 1][:PROBE_ROWS]:
        kind = first[name].dtype.kind
        if kind in "iuf":
            yield first.assign(**{name: first[name] - 1})
        elif kind in "bO":
            yield first.assign(**{name: ~first[name] if kind == "b" else "!"})


def _outliers(rows: pd.DataFrame, wanted: tuple[str, ...]) -> Iterator[pd.DataFrame]:
    """A row far above the others in all its measurements, and one far below."""
    names = [name for name in rows.select_dtypes("number") if name in wanted]
    spans = {n: (rows[n].min(), rows[n].max()) for n in names if rows[n].nunique() > MOST_CODES}
    first = rows.iloc[[int(rows[names].isna().sum(axis=1).argmin())]]
    for sign in (1, -1) if spans else ():
        yield first.assign(
            **{n: low + sign * 9.0 * (high - low) for n, (low, high) in spans.items()}
        )


def _judge(
    prepare: Prepare, frame: pd.DataFrame, splits: list[list[pd.DataFrame]], one_client: bool
) -> str | None:
    """The first result for ``frame`` that is not made up of those for the parts of a split."""
    usual = prepare.attempt(frame)
    for parts in splits:
        if len(parts) < 2:
            continue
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


def _assembles(value: np.ndarray, pieces: list[np.ndarray], judge_all: bool) -> bool:
    """Whether the whole's result is the parts' rows in some order, their sum, or a constant."""
    if any(array.dtype.kind != "f" for array in (value, *pieces)):
        return True
    if any(piece.shape != value.shape for piece in pieces):
        flat, joined = value.ravel(), np.concatenate([piece.ravel() for piece in pieces])
        return np.array_equal(flat, joined) or close(np.sort(flat), np.sort(joined))
    is_sum = close(value, np.sum(pieces, axis=0))
    return not judge_all or is_sum or all(close(value, piece) for piece in pieces)


def _drops_repeats(prepare: Prepare, frames: list[pd.DataFrame]) -> bool:
    """Whether `prepare` keeps one of each set of identical rows, which is the same at any site."""
    results: list[tuple[Arrays | None, Arrays | None]] = [
        (prepare.attempt(frame), prepare.attempt(distinct))
        for frame in frames
        if len(distinct := _without_repeats(frame)) < len(frame)
    ]
    return bool(results) and all(same(*pair) for pair in results)


def _without_repeats(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[~frame.apply(hashable).duplicated()]

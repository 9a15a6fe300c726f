"""Parquet, SPSS, Stata and SAS files, which store their columns' names and types."""

from __future__ import annotations

import io
from dataclasses import replace

import pandas as pd

from pyrofed.dictionary.spelling import tidy
from pyrofed.support.extras import import_extra
from pyrofed.tables.formats.cells import Cells
from pyrofed.tables.messages import TableError

PARQUET = (".parquet", ".pq")
#: Suffix → what such a file is called, and pyreadstat's function for it.
PACKAGES = {
    ".sav": ("an SPSS file", "read_sav"),
    ".zsav": ("an SPSS file", "read_sav"),
    ".por": ("an SPSS portable file", "read_por"),
    ".dta": ("a Stata file", "read_dta"),
    ".sas7bdat": ("a SAS data set", "read_sas7bdat"),
    ".xpt": ("a SAS transport file", "read_xport"),
}
#: A transport file does not count its rows, but consists of records of this many bytes.
_TRANSPORT_RECORD = 80


def read_parquet(source: str, content: bytes) -> Cells:
    arrow = import_extra("pyarrow", "tables")
    try:
        frame = pd.read_parquet(arrow.BufferReader(content))
    except arrow.ArrowException as error:
        raise TableError(f"{source} is not a Parquet file that can be read: {error}") from None
    return _cells(source, frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True))


def read_package_file(source: str, content: bytes, suffix: str, encoding: str | None) -> Cells:
    """Values that the file declares to be missing are so. Labelled columns hold their codes."""
    readstat = import_extra("pyreadstat", "tables")
    kind, function = PACKAGES[suffix]
    stated = {"encoding": encoding} if encoding and suffix != ".por" else {}
    try:
        frame, meta = getattr(readstat, function)(
            io.BytesIO(content), dates_as_pandas_datetime=True, **stated
        )
    except (readstat.ReadstatError, readstat.PyreadstatError, UnicodeError) as error:
        raise TableError(
            f"{source} is not {kind} that can be read. It may be damaged, locked with a password, "
            f"of another kind than its name says, or in need of --encoding ({error})."
        ) from None
    if suffix == ".xpt" and len(content) % _TRANSPORT_RECORD:
        raise TableError(f"{source} is cut short, so it has lost rows. Copy it again.")
    for name, stored in meta.readstat_variable_types.items():
        if stored == "float":
            # Stata's usual type has 32 bits, whose 25.1 would otherwise be more than 25.1.
            frame[name] = frame[name].to_numpy("float32").astype(str).astype(float)
    labels = {frame.columns.get_loc(n): codes for n, codes in meta.variable_value_labels.items()}
    return replace(_cells(source, frame), value_labels=labels)


def plain(cells: pd.Series) -> pd.Series:
    """A column indexed by row number. Stored categories go, since their codes differ by file."""
    is_text = isinstance(cells.dtype, pd.StringDtype)
    values = cells if is_text else pd.Series(cells.to_numpy()).infer_objects()
    return values.set_axis(pd.RangeIndex(1, len(cells) + 1))


def _cells(source: str, frame: pd.DataFrame) -> Cells:
    body = pd.DataFrame({k: plain(cells) for k, (_, cells) in enumerate(frame.items())}, copy=False)
    return Cells(source, list(map(tidy, frame.columns)), body, ".")

"""A data dictionary as plain data, for an invitation or a TOML file."""

from __future__ import annotations

import math
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyrofed.dictionary.entries import Binary, Columns, Entry, Labels, Levels, Number
from pyrofed.errors import FileError, SettingsError, require
from pyrofed.io.atomic import FilePath

_KINDS: dict[str, type[Entry]] = {
    "binary": Binary,
    "levels": Levels,
    "number": Number,
    "labels": Labels,
}
_KEYS = {
    "binary": ("yes", "no"),
    "levels": ("levels",),
    "number": ("low", "high", "unit", "whole"),
    "labels": (),
}


def columns_as_data(columns: Columns) -> dict[str, dict[str, Any]]:
    """Only dicts, lists, texts, truth values and finite numbers, so that JSON can hold it."""
    return {name: _as_data(entry) for name, entry in columns.items()}


def columns_from_data(data: Any, source: str = "the dictionary") -> dict[str, Entry]:
    """The inverse of `columns_as_data`. An entry's keys show its kind, where it has any."""
    require(isinstance(data, Mapping), f"{source} must have a table for each column.")
    columns = {}
    for name, fields in data.items():
        try:
            columns[str(name)] = _from_data(fields)
        except SettingsError as error:
            raise SettingsError(f"Column {name!r} in {source}: {error}") from None
    return columns


def read_columns(path: FilePath) -> dict[str, Entry]:
    """From a TOML file with a table for each column."""
    try:
        data = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise FileError(f"Cannot read the dictionary {path}: {error.strerror}.") from None
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise FileError(f"The dictionary {path} is not TOML in UTF-8: {error}.") from None
    return columns_from_data(data, str(path))


def _as_data(entry: Entry) -> dict[str, Any]:
    data: dict[str, Any] = {"kind": type(entry).__name__.lower()}
    for key, value in vars(entry).items():
        is_unset = value in (None, (), math.inf, -math.inf) or (key == "whole" and not value)
        if not is_unset:
            data[key] = list(value) if isinstance(value, tuple) else value
    return data


def _from_data(fields: Any) -> Entry:
    require(isinstance(fields, Mapping), "its entry must be a table, such as {low = 0, high = 9}.")
    fields = dict(fields)
    shown = next((kind for kind, keys in _KEYS.items() if fields.keys() & set(keys)), None)
    kind = fields.pop("kind", shown)
    require(
        isinstance(kind, str) and kind in _KINDS,
        "its entry needs `yes` and `no`, `levels`, `low` and `high`, or a `kind`: "
        f"{', '.join(_KINDS)}.",
    )
    allowed = (*_KEYS[kind], "missing")
    for key in fields:
        require(key in allowed, f"an entry of kind {kind} takes {', '.join(allowed)}, not {key!r}.")
    return _KINDS[kind](**fields)

"""A finding as a JSON file. A fit's result lies beside it, in a file of its own."""

from __future__ import annotations

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyrofed.errors import FileError
from pyrofed.io.atomic import write_atomically
from pyrofed.plans.findings import Finding
from pyrofed.results.checks.leave_one_out import Loo
from pyrofed.results.checks.scoring import Score
from pyrofed.results.summaries import noted
from pyrofed.survival.estimator import KaplanMeier, LogRank

VERSION = 1
_CLASSES = {cls.__name__: cls for cls in (Finding, KaplanMeier, LogRank, Loo, Score)}


def write_finding(path: Path, finding: Finding) -> None:
    content = json.dumps(
        {"version": VERSION, "finding": _as_data(finding)}, default=np.generic.item
    )
    write_atomically(path, content.encode(), "finding")


def read_finding(path: Path) -> Finding:
    try:
        data = json.loads(path.read_bytes())
        if data["version"] > VERSION:
            raise FileError(f"{str(path)!r} has a newer format. Upgrade pyrofed.")
        return _from_data(data["finding"])
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise FileError(f"{str(path)!r} is damaged. Delete it, and run the study again.") from error


def _as_data(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        types = list(map(str, value.dtypes))
        cells = value.astype(object).where(value.notna(), None).to_dict("tight")
        return {"table": {"cells": cells, "types": types, "notes": value.attrs.get("notes", [])}}
    if (name := type(value).__name__) in _CLASSES:
        keys = LogRank.__annotations__ if name == "LogRank" else [f.name for f in fields(value)]
        return {name: {key: _as_data(getattr(value, key)) for key in keys}}
    return value


def _from_data(data: Any) -> Any:
    if not isinstance(data, dict):
        return tuple(data) if isinstance(data, list) else data
    ((kind, body),) = data.items()
    if kind != "table":
        return _CLASSES[kind](**{key: _from_data(value) for key, value in body.items()})
    table = pd.DataFrame.from_dict(body["cells"], "tight")
    for place, dtype in enumerate(body["types"]):
        table.isetitem(place, table.iloc[:, place].astype(dtype))
    return noted(table, body["notes"])

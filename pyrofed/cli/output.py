"""A result on the terminal and in a file."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer

from pyrofed.errors import require


def check_destination(out: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Called before a fit, so that no fit is lost to a path, and no input to a result."""
    if out is None:
        return
    out = out.expanduser()
    require(not out.is_dir(), f"--out {out} is a folder. Name a file.")
    require(
        out.parent.is_dir() and os.access(out.parent, os.W_OK),
        f"--out {out}: there is no folder {out.parent} that can be written to.",
    )
    for path in inputs if out.exists() else ():
        require(not (path.exists() and out.samefile(path)), f"--out would overwrite {path}.")


def summary_options(exp: bool, prob: float | None) -> dict[str, Any]:
    """For `summary`. Called before a fit, so that none is lost to a wrong number."""
    require(
        prob is None or 0 < prob < 1, f"--prob must lie between 0 and 1, as 0.95 does, not {prob}."
    )
    return {name: value for name, value in {"exp": exp, "prob": prob}.items() if value}


def check_summary(options: dict[str, Any], method: Any) -> None:
    require(
        not (options and method.point),
        "--exp and --prob need a posterior, and this method finds one point.",
    )


def report(result: Any, out: Path | None, as_json: bool, options: dict[str, Any]) -> None:
    """Save the result if asked, and print its summary. With ``as_json``, stdout holds only JSON."""
    if out is not None:
        result.save(out)
    if as_json:
        table = result.summary(**options)
        typer.echo(json.dumps(_figures(table, with_interval=bool(options)), indent=2))
        for line in table.attrs["notes"]:
            typer.echo(f"Note: {line}", err=True)
    elif options:
        table = result.summary(**options).to_string(float_format="{:.4g}".format)
        typer.echo("\n".join([*result._headline(), table]))
    else:
        typer.echo(repr(result))
    if out is not None:
        typer.echo(f"Saved {out}. Open it with pyrofed.load.", err=True)


def _figures(table: Any, with_interval: bool) -> dict[str, dict[str, float | None]]:
    """Scalar name → mean and sd. A point estimate has its value as the mean, and no sd."""
    ends = [name for name in table.columns if with_interval and name.endswith("%")]
    table = table.rename(columns={"value": "mean"}).reindex(columns=["mean", "sd", *ends])
    return {
        name: {key: value if math.isfinite(value) else None for key, value in row.items()}
        for name, row in table.to_dict("index").items()
    }

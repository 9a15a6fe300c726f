"""The commands, and how they report."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any

import typer

from pyrofed.cli import fit, reports, site, study
from pyrofed.errors import PyrofedError, PyrofedWarning
from pyrofed.support.logs import showing_progress

# Typer's own tracebacks can show local variables, which hold patients' rows.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for commands in (fit, study, site, reports):
    commands.register(app)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(version("pyrofed"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fit an ordinary Pyro model across sites that cannot pool their data."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Our own errors and warnings are one plain message each, on stderr."""
    _print_any_text()
    with warnings.catch_warnings(), showing_progress():
        warnings.simplefilter("always", PyrofedWarning)
        warnings.showwarning = partial(_show_warning, set())
        try:
            app(arguments, prog_name="pyrofed")
        except PyrofedError as error:
            typer.echo(f"Error: {error}", err=True)
            sys.exit(1)


def _print_any_text() -> None:
    """Windows gives a file or a pipe its own code page, which has no μ and no Ł."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def _show_warning(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    """Each of a plan's fits reads the same file, and would repeat the notes on it."""
    if str(message) not in shown:
        shown.add(str(message))
        typer.echo(f"Note: {message}", err=True)

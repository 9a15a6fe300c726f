"""The options for reading tables, for every command that reads one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from pyrofed.tables.options import TableOptions

#: Field of `TableOptions` → its type, flag, placeholder and help.
_OPTIONS: dict[str, tuple[Any, str, str | None, str]] = {
    "sheet": (str | None, "--sheet", "NAME", "The sheet of a workbook."),
    "encoding": (str | None, "--encoding", "NAME", "The encoding of a file, such as cp1250."),
    "separator": (str | None, "--separator", "CHAR", "What separates fields: a character, or tab."),
    "decimal": (str | None, "--decimal", "CHAR", "The decimal mark: a point or a comma."),
    "dates": (str | None, "--dates", "dmy|mdy", "The order in dates such as 01/02/2024."),
    "header_row": (int | None, "--header-row", "N", "The row that names the columns."),
    "skip_rows": (list[int] | None, "--skip-row", "N", "A row to leave out; -1 is the last."),
    "all_rows": (bool, "--all-rows", None, "Keep rows that look like a footer or a total."),
    "missing": (list[str] | None, "--missing", "TEXT", "Another mark of a missing value."),
    "text": (list[str] | None, "--text", "COLUMN", "A column to take as text, as it is spelled."),
    "repeated_rows": (bool, "--repeated-rows", None, "Keep rows that look like copies of others."),
}


def with_table_options(command: Callable[..., None]) -> Callable[..., None]:
    """Offer a flag for each field of the command's parameter ``options: TableOptions``."""
    signature = inspect.signature(command, eval_str=True)
    defaults = TableOptions()
    parameters = [p for p in signature.parameters.values() if p.name != "options"]
    for name, (kind, flag, placeholder, text) in _OPTIONS.items():
        option = typer.Option(
            flag, metavar=placeholder, help=text, rich_help_panel="Reading tables"
        )
        default = getattr(defaults, name)
        parameters.append(
            inspect.Parameter(
                f"table_{name}",
                inspect.Parameter.KEYWORD_ONLY,
                default=None if default == () else default,
                annotation=Annotated[kind, option],
            )
        )

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: arguments.pop(f"table_{name}") for name in _OPTIONS}
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in given.items()
        }
        options = TableOptions(**{k: v for k, v in fields.items() if v is not None})
        command(**arguments, options=options)

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run

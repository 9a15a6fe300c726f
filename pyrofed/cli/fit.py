"""`pyrofed fit`: all clients' tables on this machine."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from pyrofed.cli.formula_options import (
    ColumnsOption,
    FamilyOption,
    ImputeOption,
    ModelOrPlanArgument,
    OnMissingOption,
    PriorOption,
    advising_options,
    choose_model,
    is_formula,
    is_plan,
)
from pyrofed.cli.interrupts import exiting_afterwards
from pyrofed.cli.library import load_library
from pyrofed.cli.methods import MethodOption, choose_method
from pyrofed.cli.output import check_destination, check_summary, report, summary_options
from pyrofed.cli.shared_options import (
    CoupledRowsOption,
    DeviceOption,
    ExpOption,
    JsonOption,
    LocalOption,
    ProbOption,
    RoundsOption,
    SeedOption,
)
from pyrofed.cli.table_options import with_table_options
from pyrofed.errors import require
from pyrofed.tables.options import TableOptions


def register(app: typer.Typer) -> None:
    app.command("fit")(fit)


@with_table_options
@exiting_afterwards()
def fit(
    model: ModelOrPlanArgument,
    data: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATA...",
            help="CSV, Excel, Parquet, SPSS, Stata or SAS: one file with --by, or one for "
            "each client.",
        ),
    ],
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that names each row's client.")
    ] = None,
    local: LocalOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the result, or a plan's report as HTML."),
    ] = None,
    as_json: JsonOption = False,
    exp: ExpOption = False,
    prob: ProbOption = None,
    method: MethodOption = None,
    rounds: RoundsOption = None,
    seed: SeedOption = 0,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep each round here, and resume from it.")
    ] = None,
    coupled_rows: CoupledRowsOption = False,
    device: DeviceOption = None,
    family: FamilyOption = None,
    columns: ColumnsOption = None,
    prior: PriorOption = None,
    on_missing: OnMissingOption = None,
    impute: ImputeOption = None,
    *,
    options: TableOptions,
) -> None:
    """Fit a model to tables on this machine, as if each client kept its own rows.

    MODEL is a formula, or a Python file that defines `model`, whose arguments are filled from the
    columns of the same name or by its `prepare(table)`. It may also be a plan's TOML file. DATA is
    one file with --by, or one for each client.
    """
    files = [] if is_formula(model) else [Path(model)]
    check_destination(out, [*files, *data, *filter(None, [columns])])
    shown = summary_options(exp, prob)
    if by is None and len(data) == 1:
        typer.echo(f"Note: without --by, all the rows of {data[0]} are one client's.", err=True)
    load_library()
    if is_plan(model):
        of_one_model = local, as_json, shown, method, seed, checkpoint, coupled_rows, device
        require(
            not any([*of_one_model, family, columns, prior, on_missing, impute]),
            "A plan has its own settings. Beside the options for reading tables, it takes only "
            "--by, --rounds and --out.",
        )
        return _run_plan(model, data, by, options, rounds, out)
    # Whatever the model file prints must not spoil the JSON.
    with redirect_stdout(sys.stderr), advising_options():
        import pyrofed

        file = choose_model(model, family, columns, prior, on_missing, impute)
        settings = choose_method(method, file.method)
        check_summary(shown, settings)
        result = pyrofed.fit(
            file.model,
            file.read_clients(data, by, options),
            method=settings,
            local=list(dict.fromkeys([*file.local, *(local or ())])),
            constants=file.constants,
            rounds=rounds,
            seed=seed,
            progress=sys.stderr.isatty(),
            checkpoint=checkpoint,
            coupled_rows=coupled_rows,
            device=device,
        )
    report(result, out, as_json, shown)


def _run_plan(
    plan: str,
    data: list[Path],
    by: str | None,
    options: TableOptions,
    rounds: int | None,
    out: Path | None,
) -> None:
    import pyrofed
    from pyrofed.reports.page import check_name
    from pyrofed.tables.model_file import ClientFiles

    if out is not None:
        check_name(out)
    files = ClientFiles(data, by, options)
    found = pyrofed.run_plan(plan, files, rounds=rounds, progress=sys.stderr.isatty())
    typer.echo(repr(found))
    if out is not None:
        pyrofed.report(found, out)
        typer.echo(f"Wrote {out}", err=True)
    if len(found) < len(found.details):
        raise typer.Exit(1)

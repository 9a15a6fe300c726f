"""`pyrofed study`: the coordinator's commands."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from pyrofed.cli.formula_options import (
    ColumnsOption,
    FamilyOption,
    ImputeOption,
    ModelArgument,
    OnMissingOption,
    PriorOption,
    choose_model,
)
from pyrofed.cli.interrupts import exiting_at_once
from pyrofed.cli.methods import MethodOption, choose_method
from pyrofed.cli.output import check_destination, check_summary, report, summary_options
from pyrofed.cli.shared_options import (
    CoupledRowsOption,
    ExchangeOption,
    ExpOption,
    JsonOption,
    LocalOption,
    ProbOption,
    RoundsOption,
    SeedOption,
)
from pyrofed.errors import AwaitingSites

#: The exit status when the timeout has passed: EX_TEMPFAIL of sysexits.h.
AWAITING = 75

Folder = Annotated[Path, typer.Argument(metavar="STUDY", help="The coordinator's private folder.")]

study = typer.Typer(no_args_is_help=True, help="Coordinate sites that keep their own files.")


def register(app: typer.Typer) -> None:
    app.add_typer(study, name="study")


@study.command()
def init(
    folder: Folder,
    model: ModelArgument,
    sites: Annotated[list[str], typer.Argument(metavar="NAME...", help="The sites' names.")],
    exchange: Annotated[
        str | None,
        typer.Option(
            metavar="PLACE",
            help="A folder, s3://... or sftp://... for messages. By default, STUDY-exchange.",
        ),
    ] = None,
    local: LocalOption = None,
    method: MethodOption = None,
    rounds: RoundsOption = None,
    exchanges: Annotated[
        int | None, typer.Option(metavar="N", help="How many the sites are asked to allow.")
    ] = None,
    seed: SeedOption = 0,
    coupled_rows: CoupledRowsOption = False,
    unmasked: Annotated[
        bool, typer.Option("--unmasked", help="Read each site's own replies, if its rules allow.")
    ] = False,
    family: FamilyOption = None,
    columns: ColumnsOption = None,
    prior: PriorOption = None,
    on_missing: OnMissingOption = None,
    impute: ImputeOption = None,
) -> None:
    """Fix a study's terms, and write one invitation for each site.

    The invitations carry a formula, which needs --columns. Of a model file, each site needs a copy.
    """
    from pyrofed.study.coordinator.study import Study

    file = choose_model(model, family, columns, prior, on_missing, impute)
    created = Study.create(
        folder,
        cast(Any, file.model) if file.is_data else file.path,
        sites,
        exchange=exchange,
        method=choose_method(method, file.method),
        local=list(dict.fromkeys([*file.local, *(local or ())])),
        rounds=rounds,
        exchanges=exchanges,
        seed=seed,
        coupled_rows=coupled_rows,
        masked=not unmasked,
    )
    also = "" if file.is_data else f"{file.path.name} and "
    typer.echo(f"Send each site {also}its invitation, which holds a secret key:")
    for name, path in created.invitations.items():
        typer.echo(f"  {name!r}: {path}")
    place = created.folder.enrolment.exchange
    typer.echo(f"Messages pass through {place}, where each site must be allowed to write.")


@study.command()
def run(
    folder: Folder,
    once: Annotated[
        bool, typer.Option("--once", help="Collect the replies, send the next requests, and exit.")
    ] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The longest wait for one exchange.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(metavar="N", help="Another budget than the invitations'.")
    ] = None,
    keep_open: Annotated[
        bool, typer.Option("--keep-open", help="Leave the sites waiting afterwards, as for LOO.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a copy of the result.")
    ] = None,
    as_json: JsonOption = False,
    exp: ExpOption = False,
    prob: ProbOption = None,
    exchange: ExchangeOption = None,
) -> None:
    """Coordinate the fit. Stop it at any moment: the same command takes it up again."""
    check_destination(out, folder.glob("*"))
    shown = summary_options(exp, prob)
    # Whatever the model file prints must not spoil the JSON.
    with redirect_stdout(sys.stderr), exiting_at_once():
        from pyrofed.fitting.fit import fit
        from pyrofed.study.coordinator.study import Study

        opened = Study(folder, timeout=0 if once else timeout, exchange=exchange)
        check_summary(shown, opened.coordinator.plan().method)
        try:
            result = fit(opened.model, opened, rounds=rounds, progress=sys.stderr.isatty())
        except AwaitingSites as error:
            typer.echo(str(error), err=True)
            for name, path in opened.folder.requests(exchange).items():
                if name in error.sites:
                    typer.echo(f"  {name!r} needs {path}", err=True)
            raise typer.Exit(0 if once else AWAITING) from None
    report(result, out, as_json, shown)
    if not keep_open:
        opened.close()


@study.command()
def status(folder: Folder, exchange: ExchangeOption = None) -> None:
    """Show who has answered the present exchange, and who is awaited."""
    from pyrofed.study.coordinator.folder import StudyFolder
    from pyrofed.study.coordinator.status import status_of

    opened = StudyFolder(folder)
    typer.echo(repr(status_of(opened, opened.transport(exchange))))


@study.command()
def close(folder: Folder, exchange: ExchangeOption = None) -> None:
    """Tell the sites that they may stop."""
    from pyrofed.study.coordinator.study import Study

    Study(folder, exchange=exchange).close()

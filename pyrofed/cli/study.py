"""`pyrofed study`: the coordinator's commands."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from pyrofed.cli.formula_options import (
    ColumnsOption,
    FamilyOption,
    ImputeOption,
    ModelOrPlanArgument,
    OnMissingOption,
    PriorOption,
    choose_model,
    is_plan,
)
from pyrofed.cli.interrupts import exiting_at_once
from pyrofed.cli.library import load_library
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
from pyrofed.errors import AwaitingSites, require

#: The exit status when the timeout has passed: EX_TEMPFAIL of sysexits.h.
AWAITING = 75

Folder = Annotated[Path, typer.Argument(metavar="STUDY", help="The coordinator's private folder.")]

study = typer.Typer(no_args_is_help=True, help="Coordinate sites that keep their own files.")


def register(app: typer.Typer) -> None:
    app.add_typer(study, name="study")


@study.command()
def init(
    folder: Folder,
    model: ModelOrPlanArgument,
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

    The invitations carry a plan, or a formula, which needs --columns. Of a model file, each site
    needs a copy.
    """
    load_library()
    from pyrofed.study.coordinator.study import Study

    chosen = _model_or_plan(model, family, columns, prior, on_missing, impute)
    created = Study.create(
        folder,
        _as_model(chosen),
        sites,
        exchange=exchange,
        method=choose_method(method) if method else None,
        local=list(dict.fromkeys([*(() if is_plan(model) else chosen.local), *(local or ())])),
        rounds=rounds,
        exchanges=exchanges,
        seed=seed,
        coupled_rows=coupled_rows,
        masked=not unmasked,
    )
    _show_invitations(created, created.invitations)
    place = created.folder.enrolment.exchange
    typer.echo(f"Messages pass through {place}, where each site must be allowed to write.")


def _model_or_plan(model: str, *formula_options: Any) -> Any:
    """A plan's path, or a `ModelFile`."""
    if not is_plan(model):
        return choose_model(model, *formula_options)
    require(not any(formula_options), "A plan gives its own family, columns, priors and gaps.")
    return model


def _as_model(chosen: Any) -> Any:
    return chosen if isinstance(chosen, str) else chosen.model if chosen.is_data else chosen.path


def _show_invitations(opened: Any, invitations: dict[str, Path]) -> None:
    files = {fit.model: None for fit in opened.plan.document.fits.values() if fit.model}
    also = "".join(f"{name} and " for name in files)
    typer.echo(f"Send each of these sites {also}its invitation, which holds a secret key:")
    for name, path in invitations.items():
        typer.echo(f"  {name!r}: {path}")


def _sites_option(text: str) -> Any:
    return typer.Option(metavar="NAME", help=f"{text} It may be repeated.")


@study.command()
def amend(
    folder: Folder,
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="As for init: all the analyses from now on."),
    ] = None,
    add: Annotated[list[str] | None, _sites_option("A site that joins.")] = None,
    drop: Annotated[list[str] | None, _sites_option("A site that leaves.")] = None,
    new_rows: Annotated[
        bool, typer.Option("--new-rows", help="Let the sites bring other rows than before.")
    ] = False,
    reinvite: Annotated[
        list[str] | None, _sites_option("A site whose invitation went astray.")
    ] = None,
    family: FamilyOption = None,
    columns: ColumnsOption = None,
    prior: PriorOption = None,
    on_missing: OnMissingOption = None,
    impute: ImputeOption = None,
) -> None:
    """Change the sites, the rows or the analyses, and write new invitations."""
    from pyrofed.study.coordinator.study import Study

    options = family, columns, prior, on_missing, impute
    require(bool(model) or not any(options), "The options of a formula need that formula.")
    plan = _as_model(_model_or_plan(model, *options)) if model else None
    opened = Study(folder)
    invitations = opened.amend(
        plan, add=add or (), drop=drop or (), new_rows=new_rows, reinvite=reinvite or ()
    )
    _show_invitations(opened, invitations)
    typer.echo("A site that has taken part puts it beside its old one, and runs with it.")
    if opened.terms.counts_at_once:
        typer.echo("They wait for a first request, which `pyrofed study run` writes.")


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
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="One of a plan's analyses to leave out."),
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
    """Coordinate the analyses. Stop it at any moment: the same command takes it up again."""
    check_destination(out, folder.glob("*"))
    shown = summary_options(exp, prob)
    # Whatever the model file prints must not spoil the JSON.
    with redirect_stdout(sys.stderr), exiting_at_once():
        load_library()
        from pyrofed.fitting.run_plan import run_plan
        from pyrofed.study.coordinator.study import Study

        opened = Study(folder, timeout=0 if once else timeout, exchange=exchange)
        plan = opened.plan
        require(
            plan.is_one_model or not (shown or out or as_json),
            "A plan sets `exp` and `prob` itself, and its findings are saved in "
            f"{opened.folder.results}. Leave out --exp, --prob, --out and --json.",
        )
        check_summary(shown, next(iter(plan.fits.values())).plan.method)
        try:
            found = run_plan(
                plan, opened, skip=skip or (), rounds=rounds, progress=sys.stderr.isatty()
            )
        except AwaitingSites as error:
            typer.echo(str(error), err=True)
            for name, path in opened.folder.requests(exchange).items():
                if name in error.sites:
                    typer.echo(f"  {name!r} needs {path}", err=True)
            raise typer.Exit(0 if once else AWAITING) from None
    if plan.is_one_model and found:
        report(next(iter(found.values())), out, as_json, shown)
    else:
        typer.echo(repr(found))
        typer.echo(f"The findings are in {opened.folder.results}", err=True)
    if len(found) < len(found.details):
        raise typer.Exit(1)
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

"""`pyrofed site`, `rehearse`, `inspect` and `withdraw`: a site's commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pyrofed.cli.library import load_library
from pyrofed.cli.shared_options import DeviceOption, ExchangeOption
from pyrofed.cli.table_options import with_table_options
from pyrofed.tables.options import TableOptions


def _file(name: str, text: str) -> Any:
    """A mistyped path is refused here, before the coordinator would hear of a failure."""
    return typer.Argument(metavar=name, help=text, exists=True, dir_okay=False)


InvitationFile = Annotated[Path, _file("INVITATION", "The file that the coordinator sent.")]
OwnFiles = Annotated[
    list[Path],
    _file(
        "[MODEL.py...] DATA",
        "This site's own copy of each model file, unless the study is of formulas, and its rows.",
    ),
]
RulesOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="This site's limits, in TOML.")
]

StateOption = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="For state and log. By default, beside INVITATION."),
]


def register(app: typer.Typer) -> None:
    app.command("rehearse")(rehearse)
    app.command("site")(site)
    app.command("inspect")(inspect)
    app.command("withdraw")(withdraw)


@with_table_options
def rehearse(
    invitation: InvitationFile,
    files: OwnFiles,
    rules: RulesOption = None,
    state: StateOption = None,
    device: DeviceOption = None,
    *,
    options: TableOptions,
) -> None:
    """Without sending anything: would this site take part, what would leave, and what is rare?"""
    load_library()
    from pyrofed.study.site.site import Site

    rehearsal = Site(
        invitation,
        *_model_and_data(files),
        rules=rules,
        folder=state,
        options=options,
        device=device,
    ).rehearse()
    typer.echo(rehearsal)
    if rehearsal.refusal is not None:
        raise typer.Exit(1)


@with_table_options
def site(
    invitation: InvitationFile,
    files: OwnFiles,
    once: Annotated[
        bool, typer.Option("--once", help="Answer the request that is there, and exit.")
    ] = False,
    review: Annotated[
        bool, typer.Option("--review", help="Show each reply, and ask before releasing it.")
    ] = False,
    rules: RulesOption = None,
    state: StateOption = None,
    exchange: ExchangeOption = None,
    device: DeviceOption = None,
    *,
    options: TableOptions,
) -> None:
    """Answer a study's requests from this site's rows, within this site's rules."""
    load_library()
    from pyrofed.study.site.site import Site

    Site(
        invitation,
        *_model_and_data(files),
        rules=rules,
        folder=state,
        options=options,
        review=_confirm if review else None,
        device=device,
    ).run(once=once, exchange=exchange)


def _model_and_data(files: list[Path]) -> tuple[list[Path], Path]:
    *models, data = files
    if len(models) > 1 and any(path.suffix != ".py" for path in models):
        raise typer.BadParameter("give one file of rows, after the model files if there are any.")
    return models, data


def withdraw(
    invitation: InvitationFile, state: StateOption = None, exchange: ExchangeOption = None
) -> None:
    """Leave a study for good, and tell the coordinator. Stop `pyrofed site` first."""
    from pyrofed.study.protocol.invitation import Invitation
    from pyrofed.study.site.state import usual_folder
    from pyrofed.study.site.withdrawal import withdraw

    opened = Invitation.read(invitation)
    withdraw(opened, (state or usual_folder(invitation, opened)).expanduser(), exchange)


def _confirm(reply: str) -> bool:
    typer.echo(reply)
    return typer.confirm("Release it?")


def inspect(
    file: Annotated[Path, _file("FILE", "A saved result, or an invitation.")],
    message: Annotated[Path | None, _file("[MESSAGE]", "That site's request or reply.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Print every number of a long tensor.")
    ] = False,
    state: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The site's, whose key takes the masks off its reply."),
    ] = None,
) -> None:
    """Show where a result came from, what an invitation asks for, or all that a message holds."""
    from pyrofed.io.files import is_tensor_file
    from pyrofed.results.saved.inspection import describe_result
    from pyrofed.study.protocol.invitation import Invitation
    from pyrofed.study.site.consent_form import describe_invitation
    from pyrofed.study.site.inspection import describe_message
    from pyrofed.study.site.state import usual_folder

    if message is None and is_tensor_file(file):
        return typer.echo(describe_result(file))
    opened = Invitation.read(file)
    if message is None:
        typer.echo(describe_invitation(opened))
    else:
        beside = message.with_suffix(".request")
        request = beside.read_bytes() if beside.exists() else None
        folder = state or usual_folder(file, opened)
        typer.echo(describe_message(opened, message.read_bytes(), request, everything, folder))

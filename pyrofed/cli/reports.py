"""`pyrofed study report` and `pyrofed site-report`: pages for people to read."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from pyrofed.cli.shared_options import ExpOption
from pyrofed.cli.site import InvitationFile
from pyrofed.cli.study import Folder, study

OutOption = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="By default, beside the first argument.")
]


def register(app: typer.Typer) -> None:
    study.command("report")(report)
    app.command("site-report")(site_report)


def report(
    folder: Folder,
    out: OutOption = None,
    exp: ExpOption = False,
    prob: Annotated[
        float | None,
        typer.Option(metavar="P", help="That of the fits' intervals. By default, the plan's."),
    ] = None,
) -> None:
    """Write one HTML page of the findings, their methods and provenance. No site is asked."""
    from pyrofed.reports import study_page
    from pyrofed.study.coordinator.study import Study

    path = out or _beside(folder.expanduser().resolve())
    with redirect_stdout(sys.stderr):  # a model file may print
        study_page.report(Study(folder), path, exp=exp, prob=prob)
    typer.echo(f"Wrote {path}")


def site_report(
    invitation: InvitationFile,
    out: OutOption = None,
    state: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="If the site was run with --state.")
    ] = None,
    contents: Annotated[
        bool, typer.Option("--contents", help="Also show each reply's figures, without masks.")
    ] = False,
) -> None:
    """Write one HTML page of all that this site has sent."""
    from pyrofed.reports import site_page

    path = out or _beside(invitation.with_suffix(""))
    site_page.site_report(invitation, path, folder=state, contents=contents)
    typer.echo(f"Wrote {path}")


def _beside(path: Path) -> Path:
    return path.with_name(f"{path.name}-report.html")

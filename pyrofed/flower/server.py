"""The ServerApp. It runs on the SuperLink's machine, where the study's folder is."""

from __future__ import annotations

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from pyrofed.errors import require
from pyrofed.flower.transport import FlowerTransport
from pyrofed.study.coordinator.folder import StudyFolder
from pyrofed.study.protocol.sealing import MOST_READ, Direction
from pyrofed.study.protocol.transport import FolderTransport, Polling
from pyrofed.support.logs import log, showing_progress

#: The seconds to spend on telling sites that the study is over.
CLOSING_SECONDS = 30.0

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    path = Path(str(context.run_config.get("study", ""))).expanduser()
    require(
        path.is_absolute(),
        "Name the study's folder on the SuperLink's machine, with -c 'study=\"/full/path\"'",
    )
    folder = StudyFolder(path)
    # Flower passes on what is printed to whoever follows the run.
    with showing_progress():
        work = relay if context.run_config.get("relay") else coordinate
        work(folder, FlowerTransport(grid, folder.enrolment))


def coordinate(folder: StudyFolder, transport: FlowerTransport) -> None:
    """What `pyrofed study run` does. Flower returns no files, so the result stays in the folder."""
    from pyrofed.fitting.run_plan import run_plan  # It imports torch, which a relay does not need.
    from pyrofed.study.coordinator.study import Study

    study = Study(folder.path, post=transport)
    found = run_plan(study.plan, study, progress=False)
    shown = next(iter(found.values())) if study.plan.is_one_model else found
    log.info("%r\nThe result is %s", shown, folder.outcome)
    study.close()
    if untold := transport.flush(CLOSING_SECONDS):
        log.warning("%s could not be told that the study is over.", ", ".join(map(repr, untold)))


def relay(folder: StudyFolder, transport: FlowerTransport) -> None:
    """Join the exchange folder to the nodes, so that the coordinator works as without Flower."""
    exchange = FolderTransport(
        folder.enrolment.exchange, folder.enrolment.terms.study, Direction.REPLY
    )
    polling = Polling(exchange)
    requests: dict[int, bytes] = {}
    replies: dict[int, bytes] = {}
    log.info("Relaying messages for %s until `flwr stop`.", folder.enrolment.exchange)
    for _ in polling.looks(None):
        for site in (invitee.number for invitee in folder.enrolment.sites):
            reply = transport.fetch(site, MOST_READ)
            with polling.through_outages():
                if reply is not None and reply is not replies.get(site):
                    exchange.send(site, reply)
                    replies[site] = reply
                    polling.restart()
                request = exchange.fetch(site, MOST_READ)
                if request and request != requests.get(site):
                    transport.send(site, request)
                    requests[site] = request
                    polling.restart()

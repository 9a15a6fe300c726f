"""What a waiting site reads from each kind of exchange, and how fast a message comes from afar."""

import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from inference.output import markdown
from pyrofed.study.protocol.sealing import MOST_READ, Direction
from pyrofed.study.protocol.transport import FolderTransport, Polling
from tests.helpers.servers import s3_server, sftp_server

MEGABYTES, ROUND_TRIP = 30, 0.05
#: The first seconds of a wait, in which a site looks most often, and some later ones.
EARLY, LATE = 5, 30


def sides(exchange: str) -> list[FolderTransport]:
    return [FolderTransport(exchange, "ab" * 16, way) for way in Direction]


def idle_rates(exchange: str, read: Callable[[], int]) -> tuple[float, float]:
    """In kB a second, early and late, for the looks of a site that has replied."""
    coordinator, site = sides(exchange)
    coordinator.send(1, os.urandom(MEGABYTES * 10**6))
    site.fetch(1, MOST_READ)
    site.send(1, reply := os.urandom(MEGABYTES * 10**6))
    start = early = read()
    for waited in Polling(site).looks(EARLY + LATE):
        site.fetch(1, MOST_READ)
        site.send(1, reply)
        early = read() if waited <= EARLY else early
    return (early - start) / EARLY / 1000, (read() - early) / LATE / 1000


def seconds_to_fetch(exchange: str) -> float:
    site = sides(exchange)[1]
    site.fetch(2, MOST_READ)  # to connect
    start = time.perf_counter()
    site.fetch(1, MOST_READ)
    return time.perf_counter() - start


def read_by_this_process() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [("folder", *idle_rates(folder, read_by_this_process), math.nan)]
        for name, serving in (("S3", s3_server()), ("SFTP", sftp_server(Path(folder)))):
            with serving as server:
                rates = idle_rates(server.address, lambda: server.line.received)
                server.line.delay = ROUND_TRIP
                rows.append((name, *rates, seconds_to_fetch(server.address)))
    columns = ["", "first 5 s (kB/s)", "next 30 s (kB/s)", f"{MEGABYTES} MB from afar (s)"]
    print(markdown(pd.DataFrame(rows, columns=columns)))


if __name__ == "__main__":
    main()

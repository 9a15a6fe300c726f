"""Whatever holds the exchange folder, messages arrive whole, and are read once."""

import errno
import os
from pathlib import Path

import pytest
from servers import eventually
from transport_tools import REQUEST, fetch, message, sides

from pyrofed.study.protocol import transport
from pyrofed.study.storage.connection import Unreachable


@pytest.fixture(params=["folder", "sftp", "s3", "memory"])
def exchange(request, tmp_path):
    if request.param in ("sftp", "s3"):
        return request.getfixturevalue(request.param).address
    return tmp_path / "a::b" if request.param == "folder" else f"memory://{tmp_path.name}"


def test_each_message_arrives_though_lengths_and_times_repeat(exchange):
    coordinator, site = sides(exchange)
    assert fetch(site) is None
    for seed, length in enumerate([200, 200, 0, 20, 100_001, 100_001, 200]):
        coordinator.send(1, sent := message(length, seed))
        assert site.fetch(1, 150) == sent[:150]
        assert fetch(site) == sent


def test_a_message_that_was_overwritten_is_sent_again(exchange):
    (coordinator, site), (stranger, _) = sides(exchange), sides(exchange)
    for harm in (message(500, 1), message(500)[:-1], message(500) + b"!"):
        coordinator.send(1, message(500))
        stranger.send(1, harm)
        assert fetch(site) == harm
        coordinator.send(1, message(500))
        assert fetch(site) == message(500)


def test_damage_that_leaves_no_trace_is_found_in_the_end(sftp, monkeypatch):
    coordinator, site = sides(sftp.address)
    coordinator.send(1, message(500))
    path = sftp.root / "trial" / REQUEST
    before = path.stat()
    path.write_bytes(message(500)[:-1] + b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fetch(site) != message(500)
    monkeypatch.setattr(transport, "REREAD_SECONDS", 0)
    monkeypatch.setattr(transport, "REREAD_RATE", 1e12)
    coordinator.send(1, message(500))
    assert fetch(site) == message(500)


class Clock:
    """Sleeping takes no time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def read_by_this_process():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("kind", ["folder", "sftp", "s3"])
def test_an_idle_site_reads_under_ten_kilobytes_a_second(kind, request, tmp_path, monkeypatch):
    """In the five seconds after its reply, when it looks most often."""
    if kind == "folder" and not Path("/proc/self/io").exists():
        pytest.skip("Only Linux counts a process's reads.")
    server = None if kind == "folder" else request.getfixturevalue(kind)
    read = (lambda: server.line.received) if server else read_by_this_process
    monkeypatch.setattr(transport, "time", Clock())
    coordinator, site = sides(server.address if server else tmp_path)
    asked, reply = message(10**6), message(10**6, 1)
    coordinator.send(1, asked)
    assert fetch(site) == asked
    site.send(1, reply)
    before = read()
    for _ in transport.Polling(site).looks(5):
        assert fetch(site) == asked
        site.send(1, reply)
    assert 0 < read() - before < 5 * 10_000


@pytest.mark.parametrize("kind", ["sftp", "s3"])
def test_a_server_that_goes_silent_at_any_point_is_given_up(kind, request, impatient):
    server = request.getfixturevalue(kind)
    coordinator, _ = sides(server.address)
    coordinator.send(1, message(300_000))
    kept = len(server.line.open)
    for passed in (0, 1_000, 100_000):
        server.line.silent_after = server.line.received + passed
        with pytest.raises(Unreachable, match=r"silent for 1 seconds|[Tt]ime"):
            fetch(site := sides(server.address)[1])
        assert eventually(lambda: len(server.line.open) <= kept)
    server.line.silent_after = float("inf")
    assert fetch(site) == message(300_000)


def test_a_full_disk_keeps_the_old_message_and_no_draft(tmp_path, monkeypatch):
    coordinator, site = sides(tmp_path)
    coordinator.send(1, message(100))

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    for seed in range(1, 4):
        with pytest.raises(Unreachable, match=f"No space left on device.*/{REQUEST}"):
            coordinator.send(1, message(100, seed))
    assert os.listdir(tmp_path) == [REQUEST] and fetch(site) == message(100)


def test_a_sender_sweeps_only_its_own_drafts(tmp_path):
    others = f".{REQUEST.replace('request', 'reply')}.0a1b2c3d.part"
    for name in (f".{REQUEST}.0a1b2c3d.part", others):
        (tmp_path / name).touch()
    sides(tmp_path)[0].send(1, b"hello")
    assert set(os.listdir(tmp_path)) == {REQUEST, others}


def test_a_long_outage_is_reported_again_and_so_is_its_end(monkeypatch, caplog):
    monkeypatch.setattr(transport, "time", Clock())
    polling = transport.Polling(sides("s3://never/opened")[0])
    for waited in polling.looks(2000):
        with polling.through_outages():
            if 1 < waited < 1500:
                raise Unreachable("Gone")
    assert caplog.messages == ["Gone. Trying again."] * 3 + ["The exchange folder works again."]

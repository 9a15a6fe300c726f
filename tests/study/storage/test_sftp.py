"""SFTP servers as hospitals have them."""

import asyncio
import gc
import os

import asyncssh
import fsspec.config
import paramiko
import pytest
from fsspec.asyn import get_loop, sync
from servers import eventually
from study_tools import LASSO, Trial
from transport_tools import REQUEST, fetch, message, sides

import pyrofed
from pyrofed.study.storage.connection import Unreachable


def refusal(side, cause):
    """An error that is not waited out."""
    with pytest.raises(pyrofed.StudyError, match=cause) as refused:
        fetch(side)
    assert not isinstance(refused.value, Unreachable)
    return str(refused.value)


def test_a_timeout_ends_a_study_whose_server_has_gone_silent(sftp, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("pyrofed.study.protocol.transport.LEAST_PATIENCE", 0.1)
    trial = Trial.create(tmp_path / "trial", LASSO, exchange=sftp.address)
    study = pyrofed.Study(trial.study.folder.path, timeout=1)
    with pytest.raises(pyrofed.AwaitingSites):
        trial.fit(study)
    sftp.line.silent_after = 0
    with pytest.raises(pyrofed.StudyError, match="silent for 1 seconds"):
        trial.fit(study)


def test_a_long_message_outlasts_the_patience_and_needs_few_round_trips(sftp, impatient):
    coordinator, site = sides(sftp.address)
    fetch(site), fetch(coordinator)
    # At 8 kB a round trip this would take four minutes. No single wait comes near a second.
    sftp.line.delay = 0.2
    coordinator.send(1, message(10**7))
    assert fetch(site) == message(10**7)
    assert sftp.line.made == 2


def test_blocks_are_asked_for_many_at_a_time(sftp, monkeypatch):
    coordinator, site = sides(sftp.address)
    coordinator.send(1, message(4 * 10**6))
    read, underway, most = asyncssh.sftp.SFTPClientHandler.read, [], [0]

    async def counted(self, handle, offset, length):
        underway.append(length)
        most[0] = max(most[0], sum(underway))
        try:
            return await read(self, handle, offset, length)
        finally:
            underway.remove(length)

    monkeypatch.setattr(asyncssh.sftp.SFTPClientHandler, "read", counted)
    assert fetch(site) == message(4 * 10**6) and most[0] >= 10**6


def test_failed_sends_leave_no_connection_and_no_draft(sftp):
    coordinator, _ = sides(sftp.address)
    sftp.is_full = True
    for _ in range(3):
        with pytest.raises(Unreachable, match=f"would not store /trial/{REQUEST}"):
            coordinator.send(1, message(100_000))
    assert eventually(lambda: not sftp.line.open) and not os.listdir(sftp.root / "trial")


def test_a_draft_of_a_lost_connection_is_replaced_and_not_followed(sftp):
    (sftp.root / "other").write_text("kept")
    (sftp.root / "trial" / f".{REQUEST}.part").symlink_to(sftp.root / "other")
    sides(sftp.address)[0].send(1, b"hello")
    assert os.listdir(sftp.root / "trial") == [REQUEST]
    assert (sftp.root / "other").read_text() == "kept"


def test_a_dropped_connection_is_made_again_at_once_and_closed_with_its_transport(sftp):
    coordinator = sides(sftp.address)[0]
    fetch(coordinator)
    sftp.line.cut()
    coordinator.send(1, b"hello")
    assert sftp.line.made == 2
    del coordinator
    gc.collect()
    assert eventually(lambda: not sftp.line.open)


def test_only_the_last_part_of_a_folder_is_made(sftp, caplog):
    sides(f"{sftp.address}/new/")[0].send(1, b"hello")
    assert (sftp.root / "trial/new" / REQUEST).exists() and "Made the exchange" in caplog.text
    with pytest.raises(Unreachable, match="no folder '/trial/mistyped'"):
        sides(f"{sftp.address}/mistyped/new")[0].send(1, b"hello")


def test_it_works_inside_an_event_loop(sftp):
    async def as_in_jupyter():
        return fetch(sides(sftp.address)[1])

    sides(sftp.address)[0].send(1, b"hello")
    assert asyncio.run(as_in_jupyter()) == b"hello"


def test_a_server_must_be_among_the_known_hosts(sftp):
    line, (_, site) = sftp.known_hosts.read_text(), sides(sftp.address)
    other = paramiko.ECDSAKey.generate().get_base64()
    for text in (line.replace(sftp.key.get_base64(), other), line.replace(".1]", ".2]")):
        sftp.known_hosts.write_text(text)
        assert sftp.key.fingerprint in refusal(site, "does not hold the key")
    sftp.known_hosts.write_text(f"{line}@revoked {line}")
    refusal(site, "does not hold the key")
    sftp.known_hosts.write_text(line, "utf-16")
    refusal(site, "not UTF-8")
    sftp.known_hosts.write_text(f"{line}stray\n")
    refusal(site, "this line.*stray")
    sftp.known_hosts.unlink()
    refusal(site, "does not hold the key")
    assert eventually(lambda: not sftp.line.open)


def test_known_hosts_may_hold_authorities_hashes_and_windows_line_ends(sftp):
    host, key = sftp.known_hosts.read_text().split(" ", 1)
    authority = asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode()
    text = f"# comment\n@cert-authority * {authority}{paramiko.HostKeys.hash_host(host)} {key}"
    sftp.known_hosts.write_text(text, "utf-8-sig", newline="\r\n")
    assert fetch(sides(sftp.address)[1]) is None


def test_a_server_with_a_certificate_and_posix_rename(sftp):
    authority, key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    certificate = authority.generate_host_certificate(key, "sftp", principals=["127.0.0.1"])
    user = f"{sftp.user_key.get_name()} {sftp.user_key.get_base64()}"

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_host_keys=[(key, certificate)],
            authorized_client_keys=asyncssh.import_authorized_keys(user),
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, os.fsencode(sftp.root)),
        )

    server = sync(get_loop(), listen)
    try:
        coordinator, site = sides(f"sftp://site@127.0.0.1:{server.get_port()}/trial")
        refusal(site, "does not hold the key")
        public = authority.export_public_key().decode()
        sftp.known_hosts.write_text(f"@cert-authority 127.0.0.* {public}")
        for seed in range(2):
            coordinator.send(1, message(100, seed))
            assert fetch(site) == message(100, seed)
    finally:
        get_loop().call_soon_threadsafe(server.close)


def test_a_refused_login_is_tried_once_and_a_password_can_be_configured(sftp, monkeypatch):
    sftp.user_key, sftp.password = paramiko.ECDSAKey.generate(), "123456"
    refusal(sides(sftp.address)[1], "Cannot log in")
    assert sftp.logins == 1
    assert fetch(sides(sftp.address.replace("site@", "site:123456@"))[1]) is None
    monkeypatch.setitem(fsspec.config.conf, "sftp", {"password": 123456})
    assert fetch(sides(sftp.address)[1]) is None


def test_a_locked_key_is_passed_over_unless_it_is_configured(sftp, monkeypatch):
    path = sftp.known_hosts.with_name("id_ecdsa")
    sftp.user_key.write_private_key_file(path, "secret")
    sftp.password = "other"
    assert fetch(sides(sftp.address.replace("site@", "site:other@"))[1]) is None
    settings = {"key_filename": str(path.rename(path.with_name("own"))), "passphrase": "wrong"}
    monkeypatch.setitem(fsspec.config.conf, "sftp", settings)
    refusal(sides(sftp.address)[1], "Cannot log in")
    settings["passphrase"] = "secret"
    assert fetch(sides(sftp.address)[1]) is None

"""What Windows does otherwise, emulated from its documentation. None of this has run there."""

import errno
import io
import os
import shutil
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from study_tools import LASSO, Trial, by_hand
from transport_tools import REQUEST, fetch, message, sides

import pyrofed
from pyrofed.cli.app import main
from pyrofed.io import atomic, private
from pyrofed.study.site.origin import is_original, note_origin


def held(*_):
    raise PermissionError(errno.EACCES, "The file is being used by another process")


@pytest.fixture
def scanner(monkeypatch):
    """A file is held for the first two tries to move or remove it, and no folder opens."""
    tries, usual_open = Counter(), os.open

    def after_two_tries(operation):
        def attempt(path, *rest, **options):
            tries[str(path)] += 1
            is_scanned = os.path.isfile(path) and os.path.getsize(path) and tries[str(path)] <= 2
            return held() if is_scanned else operation(path, *rest, **options)

        return attempt

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, after_two_tries(getattr(os, name)))
    monkeypatch.setattr(
        os,
        "open",
        lambda path, *a, **k: held() if os.path.isdir(path) else usual_open(path, *a, **k),
    )


def test_a_study_ends_though_a_scanner_holds_every_file(tmp_path, request):
    trial = Trial.create(tmp_path, LASSO)
    request.getfixturevalue("scanner")
    assert by_hand(trial.fit, trial.sites()).converged


def test_a_file_that_stays_held_is_named_and_keeps_its_content(tmp_path, monkeypatch):
    atomic.write_atomically(tmp_path / "state", b"old", "state")
    monkeypatch.setattr(os, "replace", held)
    monkeypatch.setattr(atomic, "LOCK_PATIENCE", 0.05)
    with pytest.raises(pyrofed.FileError, match="state': The file is being used"):
        atomic.write_atomically(tmp_path / "state", b"new", "state")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_message_is_never_written_in_place(tmp_path, monkeypatch):
    """Where a rename refuses to replace, `shutil.move` copies over the file that others read."""
    monkeypatch.setattr(os, "rename", mock.Mock(side_effect=FileExistsError))
    coordinator, site = sides(tmp_path)
    coordinator.send(1, message(100))
    with open(tmp_path / REQUEST, "rb") as reader:
        coordinator.send(1, message(100, 1))
        assert reader.read() == message(100)
    assert fetch(site) == message(100, 1)


@pytest.fixture
def access_lists(monkeypatch):
    """Path → its size when it was given an access list, and that list."""
    given = {}

    def set_security(path, parts, allowed):
        assert isinstance(path, str)  # pywin32 takes no Path
        given[Path(path)] = os.path.getsize(path), allowed

    security = mock.Mock(
        GetTokenInformation=lambda *_: ("user", 0),
        ConvertSidToStringSid=lambda _: "S-1-5-21-7",
        ConvertStringSecurityDescriptorToSecurityDescriptor=lambda text, _: text,
        SetFileSecurity=set_security,
    )
    error = type("error", (Exception,), {"strerror": "Access is denied."})
    monkeypatch.setitem(sys.modules, "win32security", security)
    monkeypatch.setitem(sys.modules, "win32api", mock.Mock())
    monkeypatch.setitem(sys.modules, "pywintypes", SimpleNamespace(error=error))
    monkeypatch.setattr(private, "WINDOWS", True)
    return given


def test_every_file_with_a_key_gets_an_access_list_before_its_content(tmp_path, access_lists):
    trial = Trial.create(tmp_path, LASSO)
    trial.site(0).run(once=True)
    assert access_lists[tmp_path / "study"][1].startswith("D:P(A;OICI;FA;;;S-1-5-21-7)")
    only_the_user = 0, "D:P(A;;FA;;;S-1-5-21-7)(A;;FA;;;SY)(A;;FA;;;BA)"
    # A draft keeps its list when it is renamed.
    files = {p.with_name(p.name[1:-14]): v for p, v in access_lists.items() if p.suffix == ".part"}
    for path in (tmp_path / "study/study.json", trial.files(0)[0], trial.state(0) / "state"):
        assert files[path] == only_the_user
    assert access_lists[trial.state(0) / "log.jsonl"] == only_the_user
    assert trial.message_file(0, "reply") not in files


def test_no_key_is_written_where_it_cannot_be_private(tmp_path, access_lists):
    refused = mock.Mock(side_effect=sys.modules["pywintypes"].error)
    sys.modules["win32security"].SetFileSecurity = refused
    with pytest.raises(pyrofed.FileError, match=r"cannot make it private \(Access is denied\)"):
        atomic.write_atomically(tmp_path / "key", b"secret", "key")
    assert not os.listdir(tmp_path)


def test_a_state_restored_in_place_is_known_for_a_copy(tmp_path, monkeypatch):
    """`st_ctime` is the time of creation there, which a copy over the file leaves as it is."""
    usual = Path.stat

    def stat(path, **options):
        facts = usual(path, **options)
        names = ("st_mode", "st_ino", "st_mtime_ns")
        return SimpleNamespace(st_ctime_ns=0, **{name: getattr(facts, name) for name in names})

    monkeypatch.setattr(Path, "stat", stat)
    (tmp_path / "backup").write_text("old")
    os.utime(tmp_path / "backup", (1, 1))
    (state := tmp_path / "state").write_text("new")
    note_origin(state, None)
    assert is_original(state, None)
    shutil.copy2(tmp_path / "backup", state)
    assert not is_original(state, None)


def test_redirected_output_keeps_every_letter(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(LASSO)
    redirected = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", redirected)
    with pytest.raises(SystemExit) as ended:
        main(["study", "init", str(tmp_path / "μ"), str(tmp_path / "model.py"), "Łódź"])
    printed = redirected.buffer.getvalue().decode()
    assert ended.value.code == 0 and "'Łódź'" in printed and "μ-exchange" in printed

"""A study's own folders, on disks that are full or odd."""

import errno
import os
import stat

import pytest
from study_tools import LASSO, Trial, by_hand

import pyrofed
from pyrofed.cli.app import main
from pyrofed.io.atomic import append_line, write_atomically


def failing(code, when=lambda descriptor: True):
    def fsync(descriptor):
        if when(descriptor):
            raise OSError(code, os.strerror(code))

    return fsync


def test_a_full_disk_at_a_site_is_one_message_and_loses_nothing(tmp_path, monkeypatch, capsys):
    trial = Trial.create(tmp_path, LASSO)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "fsync", failing(errno.ENOSPC))
        main([str(part) for part in trial.site_command(0, "--once")])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: Cannot write") and "No space left" in line
    assert not list(tmp_path.rglob("*.part")) and trial.log(0) == []
    assert by_hand(trial.fit, trial.sites()).converged


def test_a_line_that_is_not_stored_leaves_no_part_in_the_log(tmp_path, monkeypatch):
    append_line(tmp_path / "log", "first", "log")
    monkeypatch.setattr(os, "fsync", failing(errno.EDQUOT))
    with pytest.raises(pyrofed.FileError, match="quota"):
        append_line(tmp_path / "log", "second", "log")
    assert (tmp_path / "log").read_text() == "first\n"


def test_a_nas_may_add_subfolders_anywhere(tmp_path):
    trial = Trial.create(tmp_path, LASSO)

    def step():
        for folder in [path for path in tmp_path.rglob("*") if path.is_dir()]:
            if "@eaDir" not in folder.parts:
                (folder / "@eaDir/thumbnails").mkdir(parents=True, exist_ok=True)
        return trial.fit()

    assert by_hand(step, trial.sites()).converged


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EBADF])
def test_a_mount_need_not_sync_folders(code, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(code, lambda d: stat.S_ISDIR(os.fstat(d).st_mode)))
    write_atomically(tmp_path / "state", b"new", "state")
    assert (tmp_path / "state").read_bytes() == b"new"


def test_a_disk_that_fails_to_sync_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "fsync", failing(errno.EIO, lambda d: stat.S_ISDIR(os.fstat(d).st_mode))
    )
    with pytest.raises(pyrofed.FileError, match="Input/output error"):
        write_atomically(tmp_path / "state", b"new", "state")

"""Whether a site's state file is the one that it last wrote, and still where it wrote it.

A copy, such as a restored backup, cannot know which requests were answered after it was taken.
"""

from __future__ import annotations

import platform
from pathlib import Path

import numpy as np
import pyro
import torch

from pyrofed import __version__
from pyrofed.io.atomic import write_atomically


def note_origin(state: Path, device: torch.device | str | None) -> None:
    write_atomically(_note(state), _origin(state, device), "note of the state's origin")


def is_original(state: Path, device: torch.device | str | None) -> bool:
    return _note(state).exists() and _note(state).read_bytes() == _origin(state, device)


def _note(state: Path) -> Path:
    return state.with_name("origin")


def _origin(state: Path, device: torch.device | str | None) -> bytes:
    """No program that copies files can set a file's number or its time of change.

    An image of a whole disk keeps both, so what could alter a reply's last digits is noted too.
    """
    file = state.stat()
    place = torch.device(device or "cpu")
    facts = [
        file.st_ino,
        file.st_ctime_ns,
        file.st_mtime_ns,  # on Windows, a copy over the file changes neither of those
        platform.machine(),
        torch.backends.cpu.get_cpu_capability(),
        torch.get_num_threads(),
        torch.cuda.get_device_name(place) if place.type == "cuda" else place.type,
        __version__,
        *(package.__version__ for package in (pyro, torch, np)),
    ]
    return "\n".join(map(str, facts)).encode()

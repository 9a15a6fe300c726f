"""Importing the library, for a command that computes."""

from __future__ import annotations

import gc
import sys

import pyrofed
from pyrofed.support.extras import collector_paused


def load_library() -> None:
    """Its objects last until the exit, where the collector would take half a second over them."""
    if "pyrofed.public" not in sys.modules:
        with collector_paused():
            pyrofed.fit  # noqa: B018 (a public name imports them all)
            gc.freeze()

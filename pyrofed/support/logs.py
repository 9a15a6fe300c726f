"""The logger through which a study tells how it is getting on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("pyrofed")


@contextmanager
def showing_progress() -> Iterator[None]:
    """Print it on stderr, for commands and apps. A library call leaves that to its caller."""
    handler = logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)

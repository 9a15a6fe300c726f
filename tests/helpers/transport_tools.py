"""The two sides of one exchange folder, and messages for them."""

import random

from pyrofed.study.protocol.sealing import MOST_READ, Direction
from pyrofed.study.protocol.transport import FolderTransport

STUDY = "ab" * 16
REQUEST = "abababab-site-1.request"


def sides(exchange):
    """The coordinator's, and the site's."""
    return [FolderTransport(str(exchange), STUDY, way) for way in Direction]


def message(length, seed=0):
    return random.Random(seed).randbytes(length)


def fetch(side):
    return side.fetch(1, MOST_READ)

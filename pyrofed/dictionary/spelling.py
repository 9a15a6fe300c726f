"""When two spellings are the same word."""

from __future__ import annotations

import re
import unicodedata
from functools import lru_cache
from typing import Any

import pandas as pd

INVISIBLE = "\u200b\u2060\ufeff"
_INVISIBLE = re.compile(f"[{INVISIBLE}]")


def tidy(cell: Any) -> str:
    """A cell as text, without the differences that no reader could see."""
    if isinstance(cell, str) and cell.isascii():
        return cell.strip()
    if pd.isna(cell) is True:
        return ""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", str(cell))).strip()


def label_key(label: str) -> str:
    """The same for "Oslo", "oslo" and "OSLO.", but not for "A+" and "A-"."""
    return " ".join(unicodedata.normalize("NFKC", tidy(label)).casefold().split()).rstrip(".")


def ascii_key(label: str) -> str:
    """The same for "Łódź" in whichever code page its bytes are read."""
    return label_key(re.sub(r"[^\x00-\x7f]+", "\ufffd", label))


@lru_cache(maxsize=2**14)
def header_key(name: str) -> str:
    """The same for "Blood Pressure" and "blood_pressure"."""
    return re.sub(r"[ _.-]+", "_", label_key(name))

"""A file's bytes, unpacked if they are compressed, and those bytes as text."""

from __future__ import annotations

import lzma
import re
import tarfile
import zipfile
import zlib
from pathlib import Path

from pandas.io.common import get_handle

from pyrofed.tables.messages import TableError

COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
#: What Excel on Windows writes in the Americas and Western Europe. No file declares it.
WINDOWS = "cp1252"
_CONTROLS = re.compile("[\x01-\x08\x0e-\x19]")
_UNPACKING_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


def unpacked_name(path: Path) -> Path:
    """Oslo.csv for Oslo.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def read_content(path: Path) -> bytes:
    if unpacked_name(path) == path:
        return path.read_bytes()
    try:
        # An absolute path is never taken for a URL.
        with get_handle(path.absolute(), "rb", compression="infer", is_text=False) as opened:
            return opened.handle.read()
    except _UNPACKING_ERRORS as error:
        if getattr(error, "errno", None):
            raise
        raise TableError(
            f"{path} cannot be unpacked. It must be a whole {path.suffix} file that holds one "
            f"table and has no password ({error})."
        ) from None


def decode(source: str, content: bytes, encoding: str | None) -> tuple[str, bool]:
    """The text, and whether it was taken for Windows-1252 only because it is not Unicode."""
    if encoding is not None:
        return _decode_as(source, content, encoding), False
    if not content:
        return "", False
    from bs4 import UnicodeDammit  # it is slow to import, and only files need it

    # After a byte-order mark it tries these in turn, and guesses only if both fail.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", WINDOWS])
    text = decoded.unicode_markup or ""
    used = decoded.original_encoding or ""
    if used.startswith("utf") and not decoded.contains_replacement_characters:
        return text, False
    if used != WINDOWS or _CONTROLS.search(text[:1000]):
        raise TableError(
            f"{source} is not UTF-8, UTF-16 or Windows-1252 text. If it is text, name its encoding "
            "with --encoding. If it is a workbook, a compressed file or a statistics package's, "
            "give it its own suffix, such as .xlsx, .csv.gz or .sav."
        )
    return text, True


def _decode_as(source: str, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except LookupError:
        raise TableError(f"--encoding {encoding!r} is not a known text encoding.") from None
    except UnicodeError:
        raise TableError(f"{source} is not {encoding} text, which --encoding says it is.") from None

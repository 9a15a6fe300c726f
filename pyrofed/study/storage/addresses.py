"""An exchange folder's address, and the storage that it names."""

from __future__ import annotations

from urllib.parse import urlsplit

from pyrofed.errors import require
from pyrofed.study.storage.base import Storage
from pyrofed.study.storage.local import LocalStorage
from pyrofed.support.extras import import_extra

#: What an invitation may point to.
PUBLIC_PROTOCOLS = ("file", "s3", "sftp")


def protocol_of(exchange: str) -> str:
    return exchange.split("://")[0] if "://" in exchange else "file"


def check_public(exchange: str) -> None:
    """Refuse an address that must not stand in an invitation."""
    require(
        protocol_of(exchange) in PUBLIC_PROTOCOLS and exchange.count("://") < 2,
        "An invitation's exchange must be a folder, or begin with s3:// or sftp://. For other "
        "storage, each side names it as its own `exchange`.",
    )
    require(
        "://" not in exchange or urlsplit(exchange).password is None,
        "The exchange's address holds a password, which every invitation would repeat. Leave it "
        "out, and use a key or fsspec's own configuration.",
    )


def open_storage(exchange: str, patience: float) -> Storage:
    """``patience`` is the seconds for which a server may be silent."""
    match protocol_of(exchange):
        case "file":
            return LocalStorage(exchange.removeprefix("file://"))
        case "s3":
            import_extra("botocore", "s3")
            from pyrofed.study.storage.s3 import S3Storage

            return S3Storage(exchange, patience)
        case "sftp" | "ssh":
            import_extra("asyncssh", "sftp")
            from pyrofed.study.storage.sftp import SFTPStorage

            return SFTPStorage(exchange, patience)
        case _:
            from pyrofed.study.storage.other import FsspecStorage

            return FsspecStorage(exchange)

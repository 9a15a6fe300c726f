"""A study's small files: JSON that a person can read, versioned, and private to its owner."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Final, Literal, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, ValidationError

from pyrofed.errors import FileError, StudyError
from pyrofed.io.atomic import FilePath, sweep_drafts, write_atomically

#: Version 1 knew no masks.
VERSION: Final = 2


class Strict(BaseModel):
    # An error must not quote its input, which may be a key.
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class Document(Strict):
    #: What users call such a file.
    kind: ClassVar[str]

    version: Literal[1, 2] = VERSION

    def write(self, path: FilePath) -> None:
        write_atomically(path, self.model_dump_json(indent=1).encode(), self.kind)

    @classmethod
    def read(cls, path: FilePath) -> Self:
        name = repr(str(path))
        try:
            return cls.model_validate_json(Path(path).expanduser().read_text("utf-8-sig"))
        except OSError as error:
            raise FileError(f"Cannot read the {cls.kind} {name}: {error.strerror}.") from error
        except UnicodeError:
            raise FileError(f"{name} is not a pyrofed {cls.kind}: it is not UTF-8 text.") from None
        except ValidationError as error:
            if any(fault["loc"] == ("version",) for fault in error.errors()):
                raise FileError(f"{name} has a newer format. Upgrade pyrofed.") from None
            raise FileError(
                f"{name} is damaged, or is not a pyrofed {cls.kind} ({first_fault(error)})."
            ) from None


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))


@contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """The system releases the lock when its holder dies, however it dies."""
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise StudyError(f"Another process is working in {str(folder)!r}.") from None
    except OSError as error:
        raise FileError(f"Cannot write in {str(folder)!r}: {error.strerror}.") from error
    with lock:
        sweep_drafts(folder)
        yield

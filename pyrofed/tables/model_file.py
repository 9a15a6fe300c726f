"""MODEL.py: a model, and how a table becomes its arguments."""

from __future__ import annotations

import ast
import hashlib
import sys
import traceback
import types
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyrofed.errors import FileError, ModelError, PyrofedError
from pyrofed.io.atomic import FilePath
from pyrofed.io.model_source import ModelSource, remember_source
from pyrofed.support.extras import check_install
from pyrofed.tables.options import TableOptions
from pyrofed.tables.prepare.words import spelled_words

if TYPE_CHECKING:
    import pandas as pd

    from pyrofed.tables.feeding import Feeder

_DEFAULTS = TableOptions()


def file_hash(path: FilePath) -> str:
    """The SHA-256 that `ModelFile.load` would report. It runs nothing."""
    return hashlib.sha256(_read(Path(path))).hexdigest()


def has_hash(path: FilePath, sha256: str) -> bool:
    """An invitation of format 1 may hold the hash of a file with a mark or another last line."""
    return _matches(_read(Path(path)), sha256)


def _matches(content: bytes, sha256: str) -> bool:
    body = content.removesuffix(b"\n")
    spellings = (mark + body + b"\n" * ends for mark in (b"", BOM_UTF8) for ends in range(100))
    return any(hashlib.sha256(spelling).hexdigest() == sha256 for spelling in spellings)


@dataclass(frozen=True)
class ModelFile:
    path: Path
    #: Of its bytes, with Unix line ends, one of them at the end, and no byte-order mark.
    sha256: str
    model: Callable[..., Any]
    prepare: Callable[[Any], Any] | None = None
    local: tuple[str, ...] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)
    method: Any = None
    #: The results of `prepare` that are meant to depend on a client's other rows.
    per_client: tuple[str, ...] = ()
    #: The text that the file spells out, among which are the columns and labels that it expects.
    words: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: FilePath, sha256: str | None = None) -> ModelFile:
        """Run the file. Given ``sha256``, a file with another hash is refused and not run."""
        path = Path(path)
        content = _read(path)
        found = hashlib.sha256(content).hexdigest()
        if sha256 is not None and not _matches(content, sha256):
            raise ModelError(f"{path} has the hash {found}, but {sha256} was expected.")
        tree, names = _run(path, content, found)
        if "model" not in names:
            raise ModelError(f"{path} must define a function named `model`.")

        def get(name: str, kind: Any, what: str) -> Any:
            if names.get(name) is not None and not isinstance(names[name], kind):
                raise ModelError(f"`{name}` in {path} must be {what}.")
            return names.get(name)

        def texts(name: str) -> tuple[str, ...]:
            value = get(name, (str, list, tuple, set), "a list of names") or ()
            return (value,) if isinstance(value, str) else tuple(sorted(map(str, value)))

        remember_source(names["model"], ModelSource(path.name, found, tree))
        return cls(
            path,
            found,
            get("model", Callable, "a function"),
            get("prepare", Callable, "a function of one client's table"),
            texts("local"),
            dict(get("constants", Mapping, "a dict") or {}),
            names.get("method"),
            texts("per_client"),
            spelled_words(tree),
        )

    def read(self, path: FilePath, options: TableOptions = _DEFAULTS) -> Any:
        """One site's file as its data for `fit`."""
        return self._feeder().read(path, options)

    def read_clients(
        self, paths: Sequence[FilePath], by: str | None = None, options: TableOptions = _DEFAULTS
    ) -> dict[str, Any]:
        """The clients for `fit`: one for each file, or for each value of the column ``by``."""
        return self._feeder().read_clients([Path(path) for path in paths], by, options)

    def client(self, table: pd.DataFrame, source: str = "the table") -> Any:
        """One site's DataFrame as its data for `fit`. Messages call it ``source``."""
        return self._feeder().client(table, source)

    def _feeder(self) -> Feeder:
        from pyrofed.tables.feeding import Feeder  # It imports pandas, which hashing does not need.

        return Feeder(self)


def describe_failure(error: BaseException, path: Path) -> str:
    """An exception from the user's code, with the line of theirs that raised it."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    where = f"{path}, line {lines[-1]}" if lines else str(path)
    return f"{where}: {type(error).__name__}: {error}"


def _read(path: Path) -> bytes:
    """Without the differences that editors make, none of which Python reads."""
    try:
        content = path.expanduser().read_bytes()
    except OSError as error:
        raise FileError(f"Cannot read the model file {path}: {error.strerror}.") from None
    return b"\n".join(content.removeprefix(BOM_UTF8).splitlines()).rstrip(b"\n") + b"\n"


def _run(path: Path, content: bytes, sha256: str) -> tuple[ast.Module, dict[str, Any]]:
    module = types.ModuleType(f"pyrofed_model_{sha256[:16]}")
    module.__file__ = str(path.expanduser().resolve())
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    try:
        tree = ast.parse(content, str(path))
        exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    except PyrofedError:
        raise
    except Exception as error:
        check_install()
        raise ModelError(f"Cannot load {describe_failure(error, path)}") from error
    return tree, vars(module)

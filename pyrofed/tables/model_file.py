"""The user's model file: its model, its settings, and how a table becomes its arguments."""

from __future__ import annotations

import ast
import hashlib
import json
import sys
import types
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from pyrofed.dictionary.entries import Entry, checked_columns
from pyrofed.errors import FileError, ModelError, PyrofedError
from pyrofed.formulas.model import Formula
from pyrofed.io.atomic import FilePath
from pyrofed.io.model_source import ModelSource, remember_source
from pyrofed.model.inputs.signature import Signature
from pyrofed.support.extras import check_install
from pyrofed.tables.declared import DeclaredFeeder, Dictionary
from pyrofed.tables.feeding import Feeder
from pyrofed.tables.formula_tables import FormulaFeeder
from pyrofed.tables.messages import describe_failure
from pyrofed.tables.options import TableOptions
from pyrofed.tables.prepare.runner import Prepare
from pyrofed.tables.prepare.words import spelled_words

_DEFAULTS = TableOptions()
_IN_FORMULA = 'Give the formula missing="{}"'
_IN_FILE = 'Write missing = "{}" in the model file'


def file_hash(path: FilePath) -> str:
    """The SHA-256 that `ModelFile.load` would report. It runs nothing."""
    return hashlib.sha256(_read(Path(path))).hexdigest()


def has_hash(path: FilePath, sha256: str) -> bool:
    """Whether this is the file that an invitation names. It runs nothing."""
    return _matches(_read(Path(path)), sha256)


def _matches(content: bytes, sha256: str) -> bool:
    """The hashes of release 0.1.0 covered a byte-order mark and any blank lines at the end."""
    body = content.removesuffix(b"\n")
    spellings = (mark + body + b"\n" * ends for mark in (b"", BOM_UTF8) for ends in range(100))
    return any(hashlib.sha256(spelling).hexdigest() == sha256 for spelling in spellings)


@dataclass(frozen=True)
class ClientFiles:
    """One file for each client, or one file whose column ``by`` names each row's client."""

    paths: Sequence[FilePath]
    by: str | None
    options: TableOptions


@dataclass(frozen=True)
class ClientRows:
    #: Each client's data for `fit`, and the table that it was made from.
    clients: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    #: How many rows a dictionary has left out as incomplete. A formula leaves them out later.
    left_out: int


@dataclass(frozen=True)
class ModelFile:
    """What a model file defines, or a formula in its place. docs/tables.md describes each name."""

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
    #: The file's `columns` and its choice for `missing` values.
    dictionary: Dictionary | None = None
    #: Whether this is a formula that came as data. There is then no file at ``path``.
    is_data: bool = False
    #: How this user would make another choice for a formula's gaps, with {} for the choice.
    how: str = _IN_FORMULA
    #: The columns that are read beside a formula's own, for a Table 1. They may have gaps.
    described: Mapping[str, Entry] = field(default_factory=dict)

    @classmethod
    def of_formula(cls, model: Formula, how: str = _IN_FORMULA) -> ModelFile:
        text = json.dumps(model.as_data(), sort_keys=True)
        sha256 = hashlib.sha256(text.encode()).hexdigest()
        return cls(Path("the formula"), sha256, model, is_data=True, how=how)

    @classmethod
    def load(cls, path: FilePath, sha256: str | None = None) -> ModelFile:
        """Run the file. Given ``sha256``, a file with another hash is refused and not run."""
        path = Path(path)
        content = _read(path)
        own_hash = hashlib.sha256(content).hexdigest()
        if sha256 is not None and not _matches(content, sha256):
            raise ModelError(f"{path} has the hash {own_hash}, but {sha256} was expected.")
        tree, names = _run(path, content, own_hash)
        if "model" not in names:
            raise ModelError(f"{path} must define a function named `model`.")

        if isinstance(names["model"], Formula) and "prepare" in names:
            raise ModelError(f"{path} has a formula, which takes its columns without `prepare`.")

        def get(name: str, kind: Any, what: str) -> Any:
            if names.get(name) is not None and not isinstance(names[name], kind):
                raise ModelError(f"`{name}` in {path} must be {what}.")
            return names.get(name)

        def texts(name: str) -> tuple[str, ...]:
            value = get(name, (str, list, tuple, set), "a list of names") or ()
            return (value,) if isinstance(value, str) else tuple(sorted(map(str, value)))

        dictionary = _dictionary(path, names)
        columns = dict(dictionary.columns) if dictionary and not names.get("prepare") else {}
        remember_source(names["model"], ModelSource(path.name, own_hash, tree, columns))
        return cls(
            path,
            own_hash,
            get("model", Callable, "a function"),
            get("prepare", Callable, "a function of one client's table"),
            texts("local"),
            dict(get("constants", Mapping, "a dict") or {}),
            names.get("method"),
            texts("per_client"),
            spelled_words(tree),
            dictionary,
        )

    def read(self, path: FilePath, options: TableOptions = _DEFAULTS) -> Any:
        """One site's file as its data for `fit`."""
        return self._feeder().read(path, options)

    def read_clients(
        self, paths: Sequence[FilePath], by: str | None = None, options: TableOptions = _DEFAULTS
    ) -> dict[str, Any]:
        """The clients for `fit`: one for each file, or for each value of the column ``by``."""
        return self.read_files(ClientFiles(paths, by, options)).clients

    def read_files(self, files: ClientFiles) -> ClientRows:
        feeder = self._feeder()
        clients, tables = feeder.read_clients(list(map(Path, files.paths)), files.by, files.options)
        return ClientRows(clients, tables, feeder.left_out)

    def client(
        self, table: pd.DataFrame, source: str = "the table", repeated_rows: bool = True
    ) -> Any:
        """One site's DataFrame as its data for `fit`. Messages call it ``source``.

        Without ``repeated_rows``, rows that look like copies of others are refused.
        """
        return self._feeder().client(table, source, repeated_rows)

    def at_site(
        self, data: FilePath | pd.DataFrame, source: str, options: TableOptions
    ) -> tuple[Any, int]:
        """A site's data, and how many of its rows a dictionary has left out as incomplete."""
        feeder = self._feeder()
        if isinstance(data, pd.DataFrame):
            return feeder.client(data, source, options.repeated_rows), feeder.left_out
        return feeder.read(data, options), feeder.left_out

    def _feeder(self) -> Feeder:
        if isinstance(self.model, Formula):
            return FormulaFeeder(self.path, self.model, self.how, self.described)
        signature = Signature.of(self.model)
        parameters = tuple(name for name in signature.names if name not in self.constants)
        prepare = None
        if self.prepare:
            prepare = Prepare(self.prepare, self.path, self.words, self.per_client, parameters)
        if self.dictionary:
            return DeclaredFeeder(self.path, signature, parameters, prepare, self.dictionary)
        return Feeder(self.path, signature, parameters, prepare)


def _dictionary(path: Path, names: Mapping[str, Any]) -> Dictionary | None:
    """A file may use the name `columns` for something else, such as a list."""
    columns = names.get("columns")
    if not (isinstance(columns, Mapping) and any(isinstance(e, Entry) for e in columns.values())):
        return None
    return Dictionary(
        checked_columns(columns, f"`columns` in {path}"),
        names.get("missing", "refuse"),
        _IN_FILE,
    )


def _read(path: Path) -> bytes:
    """The file's bytes, without the differences that editors make and Python ignores."""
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

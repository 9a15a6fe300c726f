"""The file that a model came from, and a digest of the `prepare` that feeds it."""

from __future__ import annotations

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelSource:
    #: Without its folder.
    name: str
    sha256: str
    tree: ast.Module
    #: The entries of its data dictionary, unless a `prepare` stands between them and the model.
    columns: dict[str, Any] = field(default_factory=dict)


#: id(model) → the model and its file. Holding the model keeps its id from being used again.
_LOADED: dict[int, tuple[Any, ModelSource]] = {}


def remember_source(model: Any, source: ModelSource) -> None:
    _LOADED[id(model)] = model, source


def loaded_source(layers: Iterable[Any]) -> ModelSource | None:
    """The model file that defined one of these callables, if any did."""
    return next((_LOADED[id(layer)][1] for layer in layers if id(layer) in _LOADED), None)


def imported_tree(layers: Iterable[Any]) -> ast.Module | None:
    """The code of a model file that prepares its data, if it was imported like any other module."""
    for layer in layers:
        name = getattr(layer, "__module__", "__main__")
        module = sys.modules.get(name) if name != "__main__" else None
        if module and getattr(module, "model", None) is layer:
            with suppress(OSError, TypeError):  # a module need not have a file
                tree = ast.parse(inspect.getsource(module))
                if hasattr(module, "prepare") or _declares_columns(tree):
                    return tree
    return None


def prepare_digest(tree: ast.Module) -> str | None:
    """Of `prepare`, the dictionary, and all that they rely on. Comments and layout do not count."""
    needed = {"prepare", "columns"} if _declares_columns(tree) else {"prepare"}
    used = set[int]()
    while True:
        reached = {k for k, node in enumerate(tree.body) if not needed.isdisjoint(_sets(node))}
        if reached == used:
            break
        used = reached
        needed |= {name for k in used for name in _reads(tree.body[k])}
    if not used:
        return None
    lines = "\n".join(_outline(tree.body[k], needed) for k in sorted(used)).splitlines()
    imports = {line for line in lines if line.startswith("import ")}  # in any order
    code = [*sorted(imports), *(line for line in lines if line not in imports)]
    return hashlib.sha256("\n".join(code).encode()).hexdigest()


def _declares_columns(tree: ast.Module) -> bool:
    """Whether `columns` is a data dictionary. Files of 0.1.0 may use that name otherwise."""
    calls = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    called = {getattr(call, "attr", None) or getattr(call, "id", None) for call in calls}
    is_set = any("columns" in _sets(statement) for statement in tree.body)
    return is_set and not called.isdisjoint({"Binary", "Labels", "Levels", "Number"})


def _sets(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement may bind or change, as `CODES["T"] = 1` does."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                names |= _reads(node.value)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):
                names.add(name)
            case ast.alias():
                names.add(_bound_by(node))
    return names


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _reads(node: ast.AST) -> set[str]:
    """The global names that it uses."""
    names = [child for child in ast.walk(node) if isinstance(child, ast.Name)]
    own = set()
    if isinstance(node, ast.FunctionDef):
        own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        own |= {argument.arg for argument in node.args.args[:1]}
    return {name.id for name in names} - own


def _outline(node: Any, needed: set[str]) -> str:
    """Like `ast.dump`, but without docstrings, and the same in every version of Python."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        module = getattr(node, "module", "")
        aliases = [alias for alias in node.names if _bound_by(alias) in needed]
        return "\n".join(f"import {module} {alias.name} {alias.asname}" for alias in aliases)
    if isinstance(node, list):
        return ",".join(_outline(item, needed) for item in node if not _is_docstring(item))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (
        f"{name}={_outline(value, needed)}"
        for name, value in ast.iter_fields(node)
        if value not in (None, []) and name not in ("annotation", "returns")
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def columns_read(tree: ast.Module) -> Iterator[str]:
    """The names by which `prepare` indexes its table, and the attributes that it takes from it."""
    for function in tree.body:
        if not (isinstance(function, ast.FunctionDef) and function.name == "prepare"):
            continue
        table = [argument.arg for argument in function.args.args[:1]]
        for node in ast.walk(function):
            match node:
                case ast.Attribute(value=ast.Name(id=name), attr=column) if name in table:
                    yield column
                case ast.Subscript(value=ast.Name(id=name), slice=index) if name in table:
                    for item in getattr(index, "elts", [index]):
                        if isinstance(item, ast.Constant) and isinstance(item.value, str):
                            yield item.value

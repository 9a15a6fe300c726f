"""A method's settings from the command line."""

import ast
from typing import Annotated, Any

import typer

from pyrofed.errors import PyrofedError, SettingsError

MethodOption = Annotated[
    str | None,
    typer.Option(
        "--method",
        metavar="CALL",
        help="As in Python, such as IVONADMM or \"BayesADMM('diagonal')\". By default, the model "
        "file's `method`, or else BayesADMM.",
    ),
]


def choose_method(text: str | None, default: Any = None) -> Any:
    """The text is parsed, never run: it may hold only pyrofed's settings and literals."""
    if text is None and default is not None:
        return default
    try:
        node = ast.parse((text or "BayesADMM").strip(), mode="eval").body
        return _value(node if isinstance(node, ast.Call) else ast.Call(node, [], []))
    except PyrofedError:
        raise
    except (SyntaxError, TypeError, ValueError) as error:
        raise SettingsError(f"--method {text!r} is not a method's settings: {error}.") from None


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Dict):
        return {_value(k): _value(v) for k, v in zip(node.keys, node.values, strict=True) if k}
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    known = _settings()
    name = ast.unparse(node.func).rpartition(".")[2]
    kind = {key.lower(): kind for key, kind in known.items()}.get(name.lower())
    if kind is None:
        raise SettingsError(f"--method knows no {name!r}, only {', '.join(sorted(known))}.")
    return kind(*map(_value, node.args), **{str(k.arg): _value(k.value) for k in node.keywords})


def _settings() -> dict[str, type]:
    """The public classes of `pyrofed.methods`: the methods, and parts such as compressors."""
    from pyrofed import baselines, public

    offered = {**vars(baselines), **vars(public)}
    return {
        name: kind
        for name, kind in offered.items()
        if isinstance(kind, type) and kind.__module__.startswith("pyrofed.methods.")
    }

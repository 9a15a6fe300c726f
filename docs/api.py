"""Write api.md from the docstrings of the public names: `make docs`."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyrofed
from pyrofed.results.checks.leave_one_out import Loo
from pyrofed.results.checks.scoring import Score
from pyrofed.results.guides import FittedGaussian
from pyrofed.results.predictions.prediction import Ensemble
from pyrofed.survival.curves import Curves
from pyrofed.survival.estimator import KaplanMeier

PAGE = Path(__file__).with_suffix(".md")
PREFACE = "# API reference\n\n`make docs` writes this page from the docstrings."
#: Users meet these only as what a call returns.
RETURNED = (Curves, Ensemble, FittedGaussian, KaplanMeier, Loo, Score)
#: The heading of the classes in a package, other than methods and errors.
TOPICS = {
    "dictionary": "The data dictionary",
    "reports": "Results",
    "results": "Results",
    "survival": "Survival",
    "methods": "Compressors and penalties",
}
ERRORS = "Errors and warnings"
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Examples?):\n((?:(?:    .*)?\n)+)", re.M)
#: A field and the `#:` comments above it.
FIELD = re.compile(r"^((?:    #: .*\n)*)    ([a-z]\w*): (?!ClassVar)", re.M)
#: Lines that are set out in columns, such as a method's steps.
COLUMNS = re.compile(r"(?:^\S+  +\S.*\n)+", re.M)


def members(module: Any) -> dict[str, Any]:
    """A module's `__all__`, or else the public functions and classes that it defines."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
    ]
    return {name: getattr(module, name) for name in sorted(names, key=str.lower)}


def attributes(kind: type) -> dict[str, Any]:
    """A class's documented methods and properties. A method's own are for `fit` alone."""
    if kind.__module__.startswith("pyrofed.methods") and kind is not pyrofed.Compressor:
        return {}
    ours = [base for base in kind.__mro__ if base.__module__.startswith("pyrofed")]
    names = {
        name
        for base in ours
        for name, value in vars(base).items()
        if (inspect.isroutine(value) or isinstance(value, property)) and value.__doc__
    }
    return {name: getattr(kind, name) for name in sorted(names) if name[0] != "_"}


def default(value: Any) -> str:
    """Settings show only what differs from their own defaults."""
    if not dataclasses.is_dataclass(value):
        return getattr(value, "__name__", None) or repr(value).replace("'", '"')
    changed = (f.name for f in dataclasses.fields(value) if getattr(value, f.name) != f.default)
    arguments = ", ".join(f"{name}={default(getattr(value, name))}" for name in changed)
    return f"{type(value).__name__}({arguments})"


def call(name: str, thing: Any) -> str:
    """The signature, without annotations."""
    parts: list[str] = []
    for parameter in inspect.signature(thing).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in parts):
            parts.append("*")
        bare = str(inspect.Parameter(parameter.name, parameter.kind))
        if parameter.default is not parameter.empty:
            parts.append(f"{bare}={default(parameter.default)}")
        elif bare != "self":
            parts.append(bare)
    return f"`{name}({', '.join(parts)})`"


def section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Returns":
        return f"**Returns:** {body}\n\n"
    if title.startswith("Example"):
        return f"```text\n{body}\n```\n\n"
    items = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.M)
    return f"**Raises:**\n\n{items}\n\n" if title == "Raises" else f"{items}\n\n"


def prose(name: str, thing: Any) -> str:
    text = inspect.getdoc(thing)
    # A dataclass without a docstring is given its signature for one.
    if not text or text.startswith(f"{getattr(thing, '__name__', '')}("):
        raise SystemExit(f"The public name {name} has no docstring.")
    text = COLUMNS.sub(r"```text\n\g<0>```\n", text.replace("``", "`") + "\n")
    return SECTION.sub(section, text).strip()


def fields(kind: type) -> str:
    found = FIELD.findall(inspect.getsource(kind))
    return "\n".join(
        f"- `{name}`: {' '.join(comment.replace('#:', '').split())}".removesuffix(": ")
        for comment, name in found
    )


def entry(name: str, thing: Any, seen: dict[Any, str]) -> Iterator[str]:
    """``seen`` has the attributes that stand earlier on the page."""
    is_class = inspect.isclass(thing)
    returned = thing in RETURNED or (is_class and issubclass(thing, tuple))
    yield f"### {name}"
    if not (returned or thing in (pyrofed.Posterior, pyrofed.Estimate, pyrofed.PenaltyPath)):
        yield call(name, thing)
    yield prose(name, thing)
    if returned:
        yield fields(thing)
    repeated = []
    for attribute, value in attributes(thing).items() if is_class else ():
        full = f"{name}.{attribute}"
        if seen.setdefault(value, name) != name:
            repeated.append((attribute, seen[value]))
        else:
            title = f"`{full}`" if isinstance(value, property) else call(full, value)
            yield f"**{title}**\n\n{prose(full, value)}"
    if repeated:
        yield f"As on `{repeated[0][1]}`: {', '.join(f'`{a}`' for a, _ in repeated)}."


def topic(thing: Any) -> str:
    if inspect.isfunction(thing):
        return "Functions"
    if issubclass(thing, Exception):
        return ERRORS
    if hasattr(thing, "server_step"):
        return "Methods"
    return TOPICS.get(thing.__module__.split(".")[1], "Clients and studies")


def page() -> str:
    # Posterior comes first, so that what all results share is told there.
    public = {"Posterior": pyrofed.Posterior} | members(pyrofed)
    public |= {kind.__name__: kind for kind in RETURNED}
    order = ("Functions", "Methods", *TOPICS.values(), "Clients and studies")
    groups: dict[str, dict[str, Any]] = {title: {} for title in order}
    for name, thing in public.items():
        if inspect.ismodule(thing):
            groups[f"pyrofed.{name}"] = {f"{name}.{n}": it for n, it in members(thing).items()}
        else:
            groups.setdefault(topic(thing), {})[name] = thing
    errors = groups.pop(ERRORS)
    contents = (
        f"[{t}](#{t.lower().replace('.', '').replace(' ', '-')})" for t in (*groups, ERRORS)
    )
    parts = [PREFACE, " · ".join(contents)]
    seen: dict[Any, str] = {}
    for title, group in groups.items():
        parts.append(f"## {title}")
        if module := public.get(title.removeprefix("pyrofed.")):
            parts.append(prose(title, module))
        for name, thing in group.items():
            parts.extend(entry(name, thing, seen))
    parts.append(f"## {ERRORS}")
    parts.append("\n".join(f"- `{name}`: {prose(name, kind)}" for name, kind in errors.items()))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

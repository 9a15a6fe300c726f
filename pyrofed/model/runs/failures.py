"""What to say when a model raises an exception. Its own message may quote data."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any

import pyro
import pyro.distributions as dist

from pyrofed.errors import DataError, ModelError
from pyrofed.model.runs.sites import ModelSite

#: What torch says of an index or a class that does not fit → what is wrong with the data's codes.
BAD_CODES = {
    r"index -?\d+ (is )?out of (range|bounds)|index out of range in self|Class values must"
    r"|Target -?\d+ is out of bounds": (
        "an index is out of range. The codes of K groups must run from 0 to K - 1: subtract one "
        "from codes that start at 1, and look for a code that means missing, or for a group that "
        "the model does not have."
    ),
    r"tensors used as indices must be|[Ee]xpected dtype int.* for index|'indices' to have one of"
    r"|one_hot is only applicable to index": (
        "an index is not made of integers. Convert the codes with `.astype(int)`. If they are "
        "floats because some are missing, drop those rows or give them a code of their own."
    ),
}
#: What torch and Pyro say when a model was written for other data → what to do about it.
HINTS = {
    "invalid data type 'str'|too many indices|'Tensor' object has no attr|builtin_function_or_m": (
        " Arrays, columns and tables reach a model as tensors, without labels. If it reads "
        '`table["age"]` or `age.values`, give it an argument for each column, as in '
        "`model(age, y)`, and use those as they are."
    ),
    "not positive.definite|matrix is singular": (
        " A matrix is not positive definite. If it is a kernel's, close or repeated inputs make "
        "it singular: add the noise's variance, or a small jitter, to its diagonal. If it comes "
        "from the data, look for NaN and for columns that repeat others."
    ),
    "must match the size|Shape mismatch inside plate|out of (range|bounds)|not broadcastable": (
        " The model sees one client's rows at a time. If it has a size that was fixed for the "
        "pooled data, such as a plate's, take that size from an argument: `len(y)`."
    ),
}


def explained(error: Exception, owner: str) -> DataError | ModelError:
    """Our error for a model's own, with the site and the likely cause where those are known."""
    name, fn = _statement(error)
    where = "" if name is None else f" at site {name!r}"
    if cause := _matching(BAD_CODES, error):
        return DataError(f"The data of {owner} does not fit the model{where}: {cause}")
    hint = _matching(HINTS, error)
    if isinstance(fn, dist.LKJ):
        hint = " A plate cannot expand `LKJ`: use `LKJCholesky`."
    return ModelError(
        f"The model raised {type(error).__name__}{where} on {owner}; its traceback is above.{hint}"
    )


def _matching(texts: dict[str, str], error: Exception) -> str:
    return next((text for sign, text in texts.items() if re.search(sign, str(error))), "")


def _statement(error: Exception) -> tuple[str | None, Any]:
    """The name and distribution of the site that was being built, sampled or scored, if any."""
    frames = list(traceback.walk_tb(error.__traceback__))
    for frame, _ in frames:
        if frame.f_code is pyro.sample.__code__:
            return frame.f_locals["name"], frame.f_locals["fn"]
        if isinstance(site := frame.f_locals.get("self"), ModelSite):
            return site.name, site.message["fn"]
    return next(filter(None, (_site_on_line(*place) for place in frames)), None), None


def _site_on_line(frame: FrameType, line: int) -> str | None:
    """A distribution is built before `pyro.sample` is called, so only the source has its name."""
    with suppress(OSError, SyntaxError):
        lines, first = inspect.getsourcelines(frame.f_code)
        for node in ast.walk(ast.parse(textwrap.dedent("".join(lines)))):
            match node:
                case ast.Call(
                    ast.Attribute(attr="sample") | ast.Name("sample"), [ast.Constant(str(name)), *_]
                ) if node.lineno <= line - first + 1 <= (node.end_lineno or 0):
                    return name
    return None

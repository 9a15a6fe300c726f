"""`load`: a saved result, joined to its model again."""

from __future__ import annotations

from typing import Any

from pyrofed.errors import require
from pyrofed.io.atomic import FilePath
from pyrofed.model.inputs.data import Model
from pyrofed.model.runs.scope import isolated
from pyrofed.results.posterior import result_of
from pyrofed.results.saved.storage import read_result


def load(path: FilePath, model: Model | None = None) -> Any:
    """The `Posterior` or `Estimate` that was saved at ``path``. No client's data is needed.

    A result of a `formula` holds that formula, so it needs no ``model``.

    Raises:
        FileError: The file is damaged, has a newer format, or was fitted with another model
            or another `prepare`.
    """
    require(
        model is None or callable(model), f"`model` must be callable, not a {type(model).__name__}."
    )
    with isolated():
        return result_of(*read_result(path, model))

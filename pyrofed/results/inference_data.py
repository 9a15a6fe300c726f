"""Draws in ArviZ's formats: InferenceData before ArviZ 1.0, and a DataTree since."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pyrofed.extras import import_extra


def to_arviz(groups: Mapping[str, Mapping[str, Tensor]], notes: list[str]) -> Any:
    arviz = import_extra("arviz", "arviz")
    # One chain, so that ArviZ gives no R-hat: these draws are independent, and have none.
    arrays = {
        group: {name: draws[None].cpu().numpy() for name, draws in sites.items()}
        for group, sites in groups.items()
    }
    old = int(arviz.__version__.split(".")[0]) < 1
    data = arviz.from_dict(**arrays) if old else arviz.from_dict(arrays)
    data.posterior.attrs.update(inference_library="pyrofed", notes=" ".join(notes))
    return data

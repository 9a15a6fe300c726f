"""Draws in ArviZ's formats: InferenceData before ArviZ 1.0, and a DataTree since."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyrofed.model.runs.sites import ModelSite
from pyrofed.results.labels import Labels
from pyrofed.support import internals
from pyrofed.support.extras import import_extra


@dataclass(frozen=True, eq=False)
class Variable:
    #: (draws, *shape), or the shape alone for observed data.
    values: Tensor
    #: An axis of the shape → the name of its plate.
    plates: Mapping[int, str]


Group = dict[str, Variable]


def plate_axes(site: ModelSite | None) -> dict[int, str]:
    """An axis of the site's value → the plate that runs along it. A formula's rows are no sites."""
    if site is None:
        return {}
    shape = site.value.shape
    event_dims = len(site.message["fn"].event_shape)
    if internals.is_deterministic(site.message) and event_dims == len(shape):
        event_dims = 0  # `pyro.deterministic` calls every axis an event, unless told otherwise
    frames = [frame for frame in site.message["cond_indep_stack"] if frame.vectorized]
    axes = {len(shape) - event_dims + frame.dim: frame for frame in frames}
    return {i: frame.name for i, frame in axes.items() if i >= 0 and shape[i] == frame.size}


def to_arviz(groups: Mapping[str, Group], labels: Labels, notes: list[str]) -> Any:
    arviz = import_extra("arviz", "arviz")
    datasets = {
        name: _dataset(group, labels, () if name == "observed_data" else ("chain", "draw"))
        for name, group in groups.items()
        if group
    }
    datasets["posterior"].attrs.update(inference_library="pyrofed", notes=" ".join(notes))
    if int(arviz.__version__.split(".")[0]) < 1:
        return arviz.InferenceData(**datasets)
    return import_extra("xarray", "arviz").DataTree.from_dict(datasets)


def _dataset(group: Group, labels: Labels, leading: tuple[str, ...]) -> Any:
    """One chain, so that ArviZ gives no R-hat: these draws come from no Markov chain."""
    variables = {}
    coordinates: dict[str, list[Any]] = {}
    for name, variable in group.items():
        values = (variable.values[None] if leading else variable.values).detach().cpu().numpy()
        dims = list(leading)
        coordinates |= {dim: list(range(n)) for dim, n in zip(leading, values.shape, strict=False)}
        for axis, size in enumerate(values.shape[len(leading) :]):
            own = list(labels.get(name, {}).get(axis, range(size)))
            dim = variable.plates.get(axis)
            # A plate's name serves only where it means the same throughout the group.
            if dim is None or dim in dims or dim in group or coordinates.get(dim, own) != own:
                dim = f"{name}_dim_{axis}"
            dims.append(dim)
            coordinates[dim] = own
        variables[name] = (dims, values)
    return import_extra("xarray", "arviz").Dataset(variables, coordinates)

"""Made-up arguments, on which a model shows the parts of it that depend on no data."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.density.data import Arguments, Bound
from pyrofed.density.program import Chooser, Program, Sites, at, free_values, near_centre
from pyrofed.density.rows import Rows
from pyrofed.density.sites import Role
from pyrofed.gaussians.noise import uniforms
from pyrofed.records import record

#: (rows, float value, integer value). They differ widely, so that dependence on data shows.
VARIANTS = ((2, 1.0, 1), (3, 0.0, 0), (5, 1000.0, 2))
#: Radii of the points at which the parties compare the data-free parts of their models.
RADII = (0.1, 1.0, 3.0)
_DTYPES = {"float": torch.float64, "int": torch.int64, "bool": torch.bool}


@record
class Form:
    """All that a client reports about one argument."""

    #: "float", "int" or "bool" for a tensor; otherwise "count", "number", "text" or "other".
    kind: str
    #: A tensor's shape, with None for an axis of rows.
    shape: tuple[int | None, ...] = ()


def forms(bound: Bound, rows: Rows) -> dict[str, Any]:
    described = {key: _form(value) for key, value in bound.arguments.items()}
    for key in rows.arguments:
        described[key] = replace(described[key], shape=(None, *described[key].shape[1:]))
    return {**described, **dict.fromkeys(rows.counts, Form("count"))}


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Form(next(k for k, d in _DTYPES.items() if d == value.dtype), tuple(value.shape))
    if type(value) is dict:
        return {key: _form(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return tuple(map(_form, value))
    return Form(
        "number" if isinstance(value, int) else "text" if isinstance(value, str) else "other"
    )


def make_up(form: Any, variant: int) -> Any:
    """Arguments of the given forms."""
    if isinstance(form, dict):
        return {key: make_up(item, variant) for key, item in form.items()}
    if isinstance(form, tuple):
        return tuple(make_up(item, variant) for item in form)
    rows, real, integer = VARIANTS[variant]
    if form.kind not in _DTYPES:
        return {"count": rows, "number": integer + 1, "text": "", "other": None}[form.kind]
    shape = tuple(rows if size is None else size for size in form.shape)
    if form.kind == "float" and real > 1:
        return real * uniforms(shape, seed=0)
    return torch.full(shape, real if form.kind == "float" else integer).to(_DTYPES[form.kind])


def stand_ins(bound: Bound, described: Arguments) -> list[Bound]:
    return [replace(bound, arguments=make_up(described, v)) for v in range(len(VARIANTS))]


def reaches(
    program: Program, bound: Bound, names: Mapping[str, Any], point: Chooser
) -> Sites | None:
    """The run up to the named sites, if the model gets that far."""
    sites = program.unsummed.run(bound, point, until=names, partial=True)
    return sites if names.keys() <= sites.keys() else None


def site_values(sites: Sites, role: Role) -> dict[str, Tensor]:
    """For each site with this role: its log density and, if latent, its value, as one vector."""
    values = {}
    for name, site in sites.items():
        if site.role is role:
            with suppress(Exception):
                value = [] if site.free is None else [site.value.flatten()]
                values[name] = torch.cat([site.log_density().sum()[None], *value]).detach()
    return values


def agree(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return False
    return torch.allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True)


def probe_points(
    program: Program, stand_in: Bound, shared: Mapping[str, Any]
) -> list[dict[str, Tensor]]:
    """Values of the shared sites that every party with the same prior finds alike."""
    runs = (program.unsummed.run(stand_in, near_centre(r, 0), until=shared) for r in RADII)
    return [free_values(sites, Role.SHARED) for sites in runs]


def profile(
    program: Program, bound: Bound, points: list[dict[str, Tensor]], role: Role, seed: int
) -> dict[str, Tensor]:
    """`site_values` over the probe points. ``seed`` picks the values of the local sites."""
    until = points[0] if role is Role.SHARED else None
    found = [
        site_values(
            program.unsummed.run(bound, at(p, near_centre(1.0, seed)), until=until, partial=True),
            role,
        )
        for p in points
    ]
    complete = [name for name in found[0] if all(name in values for values in found)]
    return {name: torch.cat([values[name] for values in found]) for name in complete}


def data_free_terms(
    program: Program, made_up: list[Bound], points: list[dict[str, Tensor]], rows: Rows
) -> dict[str, Tensor]:
    """Observed sites and factors that depend on neither data nor local sites: priors, really."""
    profiles: list[dict[str, Tensor]] = []
    for seed, bound in enumerate(made_up):
        profiles.append(profile(program, bound, points, Role.OBSERVED, seed))
        if profiles[-1] and profiles[-1].keys() <= (rows.axes or {}).keys():
            return {}
    free = {}
    for name in dict.fromkeys(name for found in profiles for name in found):
        first, *rest = (found[name] for found in profiles if name in found)
        if rest and all(agree(first, other) for other in rest):
            free[name] = first
    return free

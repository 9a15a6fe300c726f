"""The server's view of a model: the prior over the shared sites, evaluated without data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrofed.density import made_up
from pyrofed.density.batch import EVALUATORS, Batch, gradient
from pyrofed.density.data import Arguments, Bound, Model, accepts, required
from pyrofed.density.layout import Layout
from pyrofed.density.packing import close
from pyrofed.density.program import (
    Program,
    Sites,
    at_centre,
    free_values,
    with_role,
)
from pyrofed.density.reading import reparametrised, unknown_local
from pyrofed.density.rows import Rows
from pyrofed.density.sites import Role, base_support
from pyrofed.density.survey import Report, mismatch
from pyrofed.errors import ModelError, SettingsError
from pyrofed.gaussians.noise import normals
from pyrofed.records import record

#: The standard deviations that stand in for a flat prior while a fit starts.
FLAT_SCALE = 1e6
FLAT_LOG_SCALE = 10.0


@record
class Specification:
    """All that is needed, beside the model itself, to rebuild its prior."""

    program: Program
    forms: dict[str, Any]
    constants: Arguments
    shared: Layout
    #: Factors and observed sites that depend on no data, and so count once.
    factors: tuple[str, ...]
    #: The log prior and the values of each shared site and factor at the probe points.
    fingerprint: dict[str, Tensor]
    dtype: str
    coupled_rows: bool


class Prior:
    """Minus the log prior of unconstrained shared values, and their map to the model's sites."""

    def __init__(self, model: Model, specification: Specification) -> None:
        self.model, self.specification = model, specification
        self.program, self.shared = specification.program.unsummed, specification.shared
        self.stand_in, self.sites = _stand_in(model, specification)
        self.centre = self.shared.pack(free_values(self.sites, Role.SHARED))

    @cached_property
    def _batch(self) -> Batch:
        factors = self.specification.factors
        until = self._last_sites(*factors)
        sites = self.program.run(self.stand_in, at_centre, until=until)
        # Local sites that come first in the model get fixed values, which the prior ignores.
        fixed = {
            name: site.value if site.free is None else site.free
            for name, site in with_role(sites, Role.LOCAL, Role.SUMMED).items()
        }
        members, layout = [self.stand_in], Layout({})
        *faster, loop = (
            Batch(
                self.program,
                e,
                members,
                self.shared,
                layout,
                roles=(Role.SHARED,),
                names=factors,
                until=until,
                fixed=fixed,
            )
            for e in EVALUATORS
            if not e.over_clients
        )
        points = self.centre + 0.01 * normals((1, 1, self.shared.dim), seed=0)
        reference = torch.cat(_with_gradients(loop, points), -1)
        for batch in faster:
            try:
                if close(torch.cat(_with_gradients(batch, points), -1), reference):
                    return batch
            except Exception:
                continue
        return loop

    def _last_sites(self, *others: str) -> set[str]:
        return {*self.shared.shapes, *self.reported, *others}

    @cached_property
    def reported(self) -> list[str]:
        """The shared sites in the model's order, under the names that the user gave them."""
        originals = {
            name: latents
            for name, latents in reparametrised(self.sites).items()
            if all(latent in self.shared.shapes for latent in latents)
        }
        hidden = {latent for latents in originals.values() for latent in latents}
        return [
            n for n in self.sites if n in originals or (n in self.shared.shapes and n not in hidden)
        ]

    def values(self, theta: Tensor) -> Tensor:
        """(1, draws), from (1, draws, dim)."""
        with torch.no_grad():
            return -torch.cat(
                [self._batch(part) for part in theta.split(self._batch.draws_per_call(), 1)], 1
            )

    def gradients(self, theta: Tensor, active: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values, slopes = _with_gradients(self._batch, theta)
        return -values[..., 0], -slopes

    def proper(self) -> tuple[Prior, Tensor]:
        """This prior less its flat sites, and the precision of a wide Gaussian in their place."""
        flat = [name for name in self.shared.shapes if self.sites[name].is_flat]
        precisions = {name: torch.zeros(shape) for name, shape in self.shared.shapes.items()}
        for name in flat:
            is_real = (
                base_support(self.sites[name].message["fn"].support)
                is torch.distributions.constraints.real
            )
            precisions[name] += (FLAT_SCALE if is_real else FLAT_LOG_SCALE) ** -2
        rest = object.__new__(Prior)
        vars(rest).update(vars(self), _batch=replace(self._batch, skipped=flat))
        return rest, self.shared.pack(precisions)

    def constrain(self, theta: Tensor) -> dict[str, Tensor]:
        """Reported site → (draws, *shape). It runs the model: a support may depend on a latent."""
        return self._read(theta, lambda sites: {name: sites[name].value for name in self.reported})

    def change_variables(self, theta: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """For each shared latent, its values (draws, *shape) and its log Jacobians (draws,)."""
        names = [name for name in self.sites if name in self.shared.shapes]

        def both(sites: Sites) -> dict[str, Tensor]:
            values = {f"value {name}": sites[name].value for name in names}
            return values | {
                f"jacobian {n}": torch.zeros(()) + sites[n].log_jacobian(0) for n in names
            }

        found = self._read(theta, both)
        return {n: found[f"value {n}"] for n in names}, {n: found[f"jacobian {n}"] for n in names}

    def _read(self, theta: Tensor, pick: Callable[[Sites], dict[str, Tensor]]) -> dict[str, Tensor]:
        batch, layout = self._batch, Layout.of(pick(self.sites))
        read = batch.evaluator.map(
            lambda point: layout.pack(pick(batch.run(point, torch.zeros(0), {}))), (0,)
        )
        with torch.no_grad():
            return layout.unpack(
                torch.cat([read(part) for part in theta.split(batch.draws_per_call())])
            )

    def fingerprint(self) -> dict[str, Tensor]:
        """What `Specification.fingerprint` holds, computed afresh from the model."""
        points = made_up.probe_points(self.program, self.stand_in, self.shared.shapes)
        found = made_up.profile(self.program, self.stand_in, points, Role.SHARED, 0)
        if self.specification.factors:
            stand_ins = made_up.stand_ins(self.stand_in, self.specification.forms)
            free = made_up.data_free_terms(self.program, stand_ins, points, Rows())
            found |= {name: free[name] for name in self.specification.factors if name in free}
        return found


def _with_gradients(batch: Batch, theta: Tensor) -> tuple[Tensor, Tensor]:
    theta = theta.detach().requires_grad_()
    values = batch(theta)
    return values.detach()[..., None], gradient(values, theta)


def _stand_in(model: Model, specification: Specification) -> tuple[Bound, Sites]:
    """The first made-up arguments on which the model reaches all that the prior needs."""
    constants = {k: v for k, v in specification.constants.items() if accepts(model, k)}
    empty = Bound("the server", model, {}, constants)
    program, shapes = specification.program.unsummed, specification.shared.shapes
    missing = next(iter(shapes))
    for bound in made_up.stand_ins(empty, specification.forms):
        sites = program.run(bound, at_centre, partial=True)
        found = Layout.of(free_values(sites, Role.SHARED)).shapes
        wrong = [name for name in shapes if found.get(name) != shapes[name]]
        wrong += [name for name in specification.factors if name not in sites]
        if not wrong:
            return bound, sites
        missing = wrong[0]
    raise mismatch(missing, "the server", "the clients")


def agree_on_prior(
    model: Model,
    constants: Arguments,
    reports: Mapping[str, Report],
    local: tuple[str, ...],
    coupled_rows: bool,
) -> Prior:
    """Build the server's prior from the clients' reports, and check that it is also theirs."""
    fitting = [
        r for r in reports.values() if all(key.isdigit() or accepts(model, key) for key in r.forms)
    ]
    report = max(
        fitting or reports.values(), key=lambda r: sum(n in r.forms for n in required(model))
    )
    forms = {k: form for k, form in report.forms.items() if k.isdigit() or accepts(model, k)}
    if "0" not in forms:
        absent = [name for name in required(model) if name not in forms and name not in constants]
        forms |= dict.fromkeys(absent, made_up.Form("float", (None,)))
    shared = report.shared
    dtypes = {r.dtype for r in reports.values()}
    dtype = "float32" if "float32" in dtypes and "float64" not in dtypes else "float64"
    draft = Specification(report.program, forms, constants, shared, (), {}, dtype, coupled_rows)
    prior = Prior(model, draft)
    for pattern in local:
        if not any(pattern in r.matched for r in reports.values()):
            raise unknown_local(
                pattern, list(with_role(prior.sites, Role.SHARED, Role.LOCAL, Role.SUMMED))
            )
    if factors := _common_factors(prior, reports):
        prior = Prior(model, replace(draft, factors=factors))
    fingerprint = prior.fingerprint()
    for client, r in reports.items():
        for name in dict.fromkeys([*shared.shapes, *r.prior]):
            if (
                name not in r.prior
                or name not in fingerprint
                or r.prior[name].shape != fingerprint[name].shape
            ):
                raise mismatch(name, f"client {client!r}", "the server")
            if not made_up.agree(r.prior[name], fingerprint[name]):
                raise ModelError(
                    f"Shared site {name!r} has another prior on client {client!r} than on the "
                    "server. Every model needs the same prior, set only by `constants`."
                )
    prior.specification = replace(prior.specification, fingerprint=fingerprint)
    return prior


def _common_factors(prior: Prior, reports: Mapping[str, Report]) -> tuple[str, ...]:
    """The terms that the server and every client that has them find alike and free of data."""
    if all(value is None for r in reports.values() for value in r.factors.values()):
        return ()
    points = made_up.probe_points(prior.program, prior.stand_in, prior.shared.shapes)
    stand_ins = made_up.stand_ins(prior.stand_in, prior.specification.forms)
    free = made_up.data_free_terms(prior.program, stand_ins, points, Rows())
    return tuple(
        name
        for name, values in free.items()
        if all(
            made_up.agree(r.factors[name], values) for r in reports.values() if name in r.factors
        )
    )


def check_constants(models: list[Model], constants: Arguments) -> None:
    for key in constants:
        if not any(accepts(model, key) for model in models):
            raise SettingsError(f"`constants` has {key!r}, which is not an argument of the model.")

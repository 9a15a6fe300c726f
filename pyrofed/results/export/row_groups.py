"""The groups of an export to ArviZ that need rows: data, replicates and log likelihoods."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import DataError, ModelError
from pyrofed.gaussians.noise import derive_seed
from pyrofed.model.forward.observations import seen
from pyrofed.model.forward.replicates import copies_of
from pyrofed.model.forward.simulation import Simulation, Values
from pyrofed.model.forward.weights import element_weights, is_weighted
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.scope import isolated
from pyrofed.model.runs.sites import ModelSite, with_trailing
from pyrofed.model.validation.fingerprint import agree
from pyrofed.results.checks.leave_one_out import log_likelihoods
from pyrofed.results.checks.scoring import observed_sites, require_comparable
from pyrofed.results.context import Context
from pyrofed.results.export.inference_data import Group, Variable, plate_axes
from pyrofed.results.labels import Labels
from pyrofed.results.predictions.prediction import as_written, outcomes, predicted_sites, simulate

#: ArviZ knows no weights, so weighted rows are written out, up to this many numbers a client.
MOST_NUMBERS = 10**8
CLIENT = "client"


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype
    temperature: float
    seed: int


@dataclass(frozen=True, eq=False)
class Export:
    """The groups that come from clients. Its "posterior" holds their local sites."""

    groups: dict[str, Group]
    labels: Labels
    notes: list[str]


def export_data(
    context: Context, data: Bound | None, given: Bound | None, settings: Settings
) -> Export:
    rows = data or given
    if rows is None:
        return Export({}, {}, [])
    client = ClientGroups(context, rows, given, settings)
    groups = {"posterior": client.local_sites()}
    if data is not None and client.has_outcomes:
        groups |= client.with_outcomes()
    elif data is not None:
        groups["posterior_predictive"] = client.predictions()
    return Export(groups, {}, client.notes)


def export_clients(context: Context, clients: Any, columns: Labels, settings: Settings) -> Export:
    """``columns`` labels one client's sites."""
    bound = context.bind_clients(clients)
    by_client = []
    notes: list[str] = []
    for name, data in bound.items():
        own = replace(settings, seed=derive_seed(settings.seed, "client", name))
        client = ClientGroups(context, data, data, own)
        by_client.append({"posterior": client.local_sites(), **client.with_outcomes()})
        notes = notes or client.notes
    groups = {}
    labels: Labels = {}
    for kind in by_client[0]:
        lead = int(kind != "observed_data")
        by_row = kind != "posterior"
        groups[kind] = _joined([own[kind] for own in by_client], lead, by_row)
    for name, variable in groups["posterior"].items():
        # Predictions have the deterministic sites too, but joined as rows are.
        groups["posterior_predictive"].pop(name, None)
        if variable.plates.get(0) == CLIENT:
            shifted = {axis + 1: names for axis, names in columns.get(name, {}).items()}
            labels[name] = {0: tuple(bound), **shifted}
        else:
            labels[name] = {}
    for name in context.prior.deterministics.shared:
        groups["posterior_predictive"].pop(name, None)
    return Export(groups, labels, notes)


@dataclass(frozen=True, eq=False)
class ClientGroups:
    """One client's groups. A group that cannot be right is left out, with a note that says why."""

    context: Context
    data: Bound
    #: The client whose local sites predict ``data``.
    given: Bound | None
    settings: Settings
    notes: list[str] = field(default_factory=list)

    @cached_property
    def local(self) -> Values:
        with self._seeded():
            return self.context.local_draws(self.given)

    def local_sites(self) -> Group:
        if self.given is None or not self.local:
            return {}
        sites = self.context.simulation(self.given, self.local, conditioned=True).sites
        values = self.context.reported_local(self.given, self.local)
        return {n: self._variable(v, sites.get(n)) for n, v in values.items()}

    def predictions(self) -> Group:
        names = predicted_sites(self.context, self._simulation)
        values = simulate(self._simulation, names, self.settings.dtype)
        return {n: self._variable(v, self._simulation.sites[n]) for n, v in values.items()}

    @property
    def has_outcomes(self) -> bool:
        names = outcomes(self._simulation, self.context.factors)
        return all(self._simulation.sites[name].message["is_observed"] for name in names)

    def with_outcomes(self) -> dict[str, Group]:
        predictive = self._unless_refused("posterior_predictive", self.predictions) or {}
        observed: Group = {}
        for name in outcomes(self._simulation, self.context.factors) if predictive else ():
            pair = self._unless_refused("observed_data", self._compared, name, predictive[name])
            if pair is not None:
                written = as_written(self._simulation, name)
                observed[written], predictive[written] = pair["observed"], pair["replicated"]
        scores = self._unless_refused("log_likelihood", self._log_likelihood)
        return {
            "posterior_predictive": predictive,
            "observed_data": observed,
            "log_likelihood": scores or {},
        }

    @cached_property
    def _simulation(self) -> Simulation:
        return self.context.simulation(self.data, self.local)

    def _seeded(self) -> AbstractContextManager[None]:
        """From this one seed, `local` and the log likelihood draw the same local sites."""
        return isolated(self.settings.seed, torch.get_default_device())

    def _variable(self, values: Tensor, site: ModelSite | None) -> Variable:
        values = values.to(self.settings.dtype) if values.is_floating_point() else values
        return Variable(values, plate_axes(site))

    def _unless_refused(
        self, group: str, make: Callable[..., Group], *arguments: object
    ) -> Group | None:
        try:
            return make(*arguments)
        except (ModelError, DataError) as error:
            self.notes.append(f"Left out of {group}: {error}")
            return None

    def _compared(self, name: str, predicted: Variable) -> Group:
        """An outcome and its replicates, with hidden elements as NaN and weights written out."""
        conditioned = replace(self._simulation, kept=None)
        sites = observed_sites(conditioned, self.context.factors)
        require_comparable(self.context, conditioned, name)
        site = sites[name]
        kept = seen(sites[name])
        real = site.value.expand(kept.shape)
        replicated = predicted.values
        if is_weighted(site):
            real, replicated = self._written_out(site, real, kept)
        elif not kept.all():
            real, replicated = (torch.where(kept, v, math.nan) for v in (real, replicated))
        plates = {} if is_weighted(site) else predicted.plates
        return {
            "observed": Variable(real.to(replicated.dtype), plates),
            "replicated": Variable(replicated, plates),
        }

    def _written_out(self, site: ModelSite, real: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        weights = torch.where(kept, element_weights(site), 0.0)
        copies = int(weights.max())
        self._require_whole(weights, copies * weights.numel())
        drawn = simulate(
            copies_of(self._simulation, max(copies, 1)), [site.name], self.settings.dtype
        )
        drawn_by_copy = drawn[site.name].unflatten(0, (self.context.draws, -1))[:, :copies]
        used = (with_trailing(torch.arange(copies), weights.dim()) < weights).movedim(0, -1)
        return real[..., None].expand(used.shape)[used], drawn_by_copy.movedim(1, -1)[:, used]

    def _require_whole(self, weights: Tensor, size: float) -> None:
        if (weights % 1).any() or size * self.context.draws > MOST_NUMBERS:
            raise ModelError(
                f"ArviZ takes no weights, and those of {self.data.owner} are fractional or too "
                "large to write out. Use `loo` and `check`, which count them."
            )

    def _log_likelihood(self) -> Group:
        if self.settings.temperature != 1:
            raise ModelError("ArviZ's scores do not hold for a tempered posterior. Use `loo`.")
        given = self.given.tensors if self.given and self.local else {}
        rows = self.data.tensors
        if not all(agree(tensor, rows.get(key)) for key, tensor in given.items()):
            raise DataError("These rows are not those of the client given. Use `score`.")
        with self._seeded():
            ((values, weights),) = log_likelihoods(self.context, [self.data])
        self._require_whole(weights, float(weights.sum()))
        values = (
            values if (weights == 1).all() else values.repeat_interleave(weights.long(), 0)
        ).mT
        # One variable, since all the terms of a row are left out together.
        names = outcomes(self._simulation, self.context.factors)
        if len(names) != 1:
            return {"observations": Variable(values, {})}
        site = self._simulation.sites[names[0]]
        by_row = site.value.shape[:1] == values.shape[1:] and not is_weighted(site)
        plates = plate_axes(site) if by_row else {}
        return {as_written(self._simulation, names[0]): Variable(values, plates)}


def _joined(groups: Sequence[Group], lead: int, by_row: bool) -> Group:
    """Several clients' variables as one. A local site of one shape gains an axis of clients.

    ``lead`` axes come before a variable's own. Rows follow one another, client by client, as do
    local sites whose lengths differ. A variable that some client lacks is left out.
    """
    group = {}
    for name, first in groups[0].items():
        parts = [own[name].values for own in groups if name in own]
        shapes = {part.shape[lead:] for part in parts}
        if len(parts) < len(groups):
            continue
        if len(shapes) == 1 and not (by_row and first.values.dim() > lead):
            plates = {0: CLIENT} | {axis + 1: plate for axis, plate in first.plates.items()}
            group[name] = Variable(torch.stack(parts, lead), plates)
            continue
        ragged = [i for i, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
        if len(ragged) > 1 or len({len(shape) for shape in shapes}) > 1:
            flat = [part.reshape(*part.shape[:lead], -1) for part in parts]
            group[name] = Variable(torch.cat(flat, lead), {})
        else:
            group[name] = Variable(_concatenated(parts, lead + sum(ragged)), first.plates)
    return group


def _concatenated(parts: list[Tensor], axis: int) -> Tensor:
    """In the parts' own order in memory. `torch.cat` alone would transpose the log likelihoods."""
    order = sorted(range(parts[0].dim()), key=parts[0].stride, reverse=True)
    joined = torch.cat([part.permute(order) for part in parts], order.index(axis))
    return joined.movedim(tuple(range(len(order))), tuple(order))

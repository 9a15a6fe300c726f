"""The `pyro.deterministic` sites that need no data, and so can be reported with the latents."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from pyro.ops.provenance import get_provenance, track_provenance
from torch import Tensor

from pyrofed.io.records import map_tensors
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.specification import DryRun
from pyrofed.model.runs.batch import EVALUATORS, Batch
from pyrofed.model.runs.fastest import fastest_agreeing
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Sites, at, near_centre, with_role
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation import made_up
from pyrofed.model.validation.fingerprint import agree
from pyrofed.support import internals
from pyrofed.support.slowdowns import note_slowdown

_DATA = frozenset({"data"})
_LOCAL = frozenset({"local"})
#: Plain numbers are also tried at these values, since a model may branch on them.
OTHER_NUMBERS = (0, 100)


def is_deterministic(site: ModelSite) -> bool:
    return internals.is_deterministic(site.message)


@dataclass(frozen=True, eq=False)
class Deterministics:
    """A site needs no data if it is the same on all made-up arguments, and is computed from none.

    Each test covers the other's gap: values miss a threshold that no made-up argument crosses, and
    Pyro's provenance misses what passes through Python, such as ``len(x)``.
    """

    dry_run: DryRun

    @cached_property
    def shared(self) -> Sites:
        """Those that depend on shared sites alone, from a run on made-up arguments."""
        if not self._data_free:
            return {}
        bound, sites = self._fullest_run
        others = [self._run(bound, seed) for seed in (1, 2)]
        return {
            name: sites[name]
            for name in self._data_free
            if name in sites
            and not _LOCAL & self._provenance.get(name, frozenset())
            and all(_same(sites[name], run[name]) for run in others if name in run)
        }

    @cached_property
    def local(self) -> list[str]:
        """Those that depend on a client's local sites too."""
        return [name for name in self._data_free if name not in self.shared]

    @property
    def size(self) -> int:
        return sum(site.value.numel() for site in self.shared.values())

    def values(self, theta: Tensor) -> dict[str, Tensor]:
        """Site in `shared` → (draws, *shape)."""
        if not self.shared:
            return {}
        *batched, plain = self._batches
        values, reason = fastest_agreeing(partial(self._read, batch, theta) for batch in batched)
        if values is None:
            note_slowdown("deterministic sites one draw at a time", reason)
            return self._read(plain, theta)
        return values

    def _read(self, batch: Batch, theta: Tensor) -> dict[str, Tensor]:
        def read(point: Tensor) -> dict[str, Tensor]:
            sites = batch.run(point, torch.zeros(0), {})
            return {name: sites[name].value for name in self.shared}

        return batch.over_draws(read, theta)

    @cached_property
    def _batches(self) -> list[Batch]:
        specification = self.dry_run.specification
        bound, _ = self._fullest_run
        until = {*specification.shared.shapes, *self.shared}
        sites = specification.program.unsummed.run(bound, self._chooser(0), until=until)
        fixed = {
            name: site.value if site.free is None else site.free
            for name, site in with_role(sites, Role.LOCAL, Role.SUMMED).items()
        }
        work = sum(site.value.numel() for site in sites.values())
        program = specification.program.unsummed
        layouts = (specification.shared, Layout({}))
        return [
            Batch(program, evaluator, [bound], *layouts, work, until=until, fixed=fixed)
            for evaluator in EVALUATORS
            if not evaluator.over_clients
        ]

    def _chooser(self, seed: int) -> Any:
        """The shared sites at one point, and the local ones where the seed puts them."""
        return at(self.dry_run.fingerprinter.points[0], near_centre(1.0, seed, alike=seed == 0))

    def _run(self, bound: Bound, seed: int = 0) -> Sites:
        with torch.no_grad():
            program = self.dry_run.specification.program.unsummed
            return program.run(bound, self._chooser(seed), partial=True)

    @cached_property
    def _runs(self) -> list[tuple[Bound, Sites]]:
        """A run on each made-up variant, or none if the model has no deterministic site."""
        specification = self.dry_run.specification
        bounds = made_up.variants(self.dry_run.made_up, specification.forms)
        # Made-up text is never what the model expects, and it may choose a branch by it.
        if made_up.Form("text") in specification.forms.values():
            return []
        with torch.no_grad():
            program = specification.program.unsummed
            choose = near_centre(0.0, 0, alike=True)
            first = (program.run(bound, choose, partial=True) for bound in bounds)
            if not any(is_deterministic(site) for sites in first for site in sites.values()):
                return []
        return [(bound, self._run(bound)) for bound in bounds]

    @cached_property
    def _fullest_run(self) -> tuple[Bound, Sites]:
        """The run that reaches the most of the sites that need no data."""
        return max(self._runs, key=lambda run: sum(name in run[1] for name in self._data_free))

    @cached_property
    def _data_free(self) -> list[str]:
        runs = [sites for _, sites in self._runs]
        names = dict.fromkeys(n for sites in runs for n in sites if is_deterministic(sites[n]))
        runs += [self._run(bound) for bound in self._with_other_numbers()] if names else []
        alike = []
        for name in names:
            first, *others = (sites[name] for sites in runs if name in sites)
            if others and all(_same(first, other) for other in others):
                alike.append(name)
        return [name for name in alike if not _DATA & self._provenance.get(name, frozenset())]

    def _with_other_numbers(self) -> Iterator[Bound]:
        forms = self.dry_run.specification.forms
        keys = [key for key, form in forms.items() if form == made_up.Form("number")]
        for number in OTHER_NUMBERS if keys else ():
            yield self.dry_run.made_up.given(dict.fromkeys(keys, number))

    @cached_property
    def _provenance(self) -> dict[str, frozenset[str]]:
        """Deterministic site → whether data or a local site enters its computation."""
        bound, _ = max(self._runs, key=lambda run: len(run[1]))
        arguments = map_tensors(lambda tensor: track_provenance(tensor, _DATA), bound.arguments)
        untracked = self._chooser(0)

        def choose(msg: dict[str, Any], role: Role, transform: Any) -> Tensor:
            free = untracked(msg, role, transform)
            if role is Role.SHARED:
                return free
            return track_provenance(internals.without_provenance(free), _LOCAL)

        program = self.dry_run.specification.program.unsummed
        with torch.no_grad():
            sites = program.run(replace(bound, arguments=arguments), choose, partial=True)
        return {n: get_provenance(s.value) for n, s in sites.items() if is_deterministic(s)}


def _same(a: ModelSite, b: ModelSite) -> bool:
    return agree(a.value.double(), b.value.double())

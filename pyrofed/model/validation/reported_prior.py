"""A client's account of its prior: what it computes on made-up arguments, and so may report."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.inputs.data import Arguments, Bound
from pyrofed.model.runs.program import at, near_centre
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation import made_up
from pyrofed.model.validation.fingerprint import Fingerprint, Fingerprinter, agree, site_values
from pyrofed.model.validation.reference_runs import ReferencePoints, ReferenceRun

#: Picks the local sites' values on real data. The stand-ins have the seeds below it.
OWN_SEED = len(made_up.VARIANTS)


@dataclass(frozen=True, eq=False)
class PublicPart:
    """The part of ``probe.first``'s model that the server must be able to evaluate."""

    probe: ReferencePoints
    rows: Rows
    #: The names of its observed sites.
    observed: Set[str]

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        return Fingerprinter.of(self.probe.program, self._on_stand_ins[0][0], self.probe.shared)

    def check_prior(self, bound: Bound, reading: ReferenceRun) -> None:
        """Require that a client's prior is what the model gives on made-up arguments."""
        self._require_same(reading.prior, self._on_stand_ins[0][1], bound.owner)

    def factors(self, bound: Bound, observed: Collection[str]) -> dict[str, Tensor | None]:
        """Observed site → its fingerprint if it is really a prior, and None if it is not."""
        factors: dict[str, Tensor | None] = dict.fromkeys(observed)
        if candidates := self._candidates:
            own = self.fingerprinter.observed(bound, OWN_SEED)
            factors |= {n: v for n, v in candidates.items() if agree(own.get(n), v)}
        return factors

    def hides_rows(self) -> bool:
        """Whether a term sums over rows inside the model, where padding cannot be masked."""
        return bool(self._rowless and self._rowless - self._unmoved_by_rows(local_seed=0).keys())

    @property
    def _rowless(self) -> Set[str]:
        return self.observed - (self.rows.axes or {}).keys()

    @cached_property
    def _forms(self) -> Arguments:
        return made_up.forms(self.probe.first, self.rows)

    @cached_property
    def _stand_ins(self) -> list[Bound]:
        return made_up.variants(self.probe.first, self._forms)

    @cached_property
    def _on_stand_ins(self) -> list[tuple[Bound, Fingerprint]]:
        """The prior at the probe point, for each stand-in on which the model gets that far."""
        found, owner = list(self._priors()), self.probe.first.owner
        if not found:
            raise ModelError(
                f"The model of {owner} does not reach its shared sites on made-up arguments, which "
                "is how the server evaluates the prior. Pass sizes and settings in `constants`, "
                "and sample the shared sites before working on the data."
            )
        for _, prior in found[1:]:
            self._require_same(prior, found[0][1], owner)
        return found

    def _priors(self) -> Iterator[tuple[Bound, Fingerprint]]:
        program, shapes = self.probe.program.unsummed, self.probe.shared.shapes
        for seed, bound in enumerate(self._stand_ins, 1):
            # The local sites differ as well, so that a prior which depends on one shows.
            point = at(self.probe.points[0], near_centre(1.0, seed))
            sites = program.run(bound, point, until=shapes, partial=True)
            if shapes.keys() <= sites.keys():
                yield bound, site_values(sites, Role.SHARED)

    def _require_same(self, prior: Fingerprint, other: Fingerprint, owner: str) -> None:
        for name in self.probe.shared.shapes:
            if not agree(prior.get(name), other.get(name)):
                raise ModelError(
                    f"The prior of shared site {name!r} on {owner} depends on the client's data or "
                    "on a local site, through its parameters, support or size. All clients need "
                    "the same prior: pass such figures in `constants`, or name the site in `local`."
                )

    @cached_property
    def _candidates(self) -> Fingerprint:
        """The terms that are alike on all made-up arguments."""
        first = self.probe.first
        if not self._rowless:
            return {}
        compared = self.fingerprinter.compared(self._stand_ins)
        self._check_unreached(self._rowless - compared.keys())
        free = {name: values for name, values in compared.items() if values is not None}
        if first.common is None or not free:
            return free
        # A client's own model may close over data. Only what the server's model also has is public.
        stand_ins = made_up.variants(first.common, made_up.forms_for(first.common, self._forms))
        common = self.fingerprinter.data_free(stand_ins)
        return {name: values for name, values in free.items() if agree(values, common.get(name))}

    def _check_unreached(self, names: Collection[str]) -> None:
        """Refuse a term that acts as a prior where the server cannot get to it."""
        if not names or self.rows.axes is None:
            return
        for name, values in self._unmoved_by_rows(local_seed=1).items():
            if name in names and len(values.unique()) > 1:
                raise ModelError(
                    f"Site {name!r} on {self.probe.first.owner} does not depend on the rows, so it "
                    "may be a prior, but the model fails before it on made-up arguments, which is "
                    "how the server evaluates the prior. Put it before any work on the data. If "
                    "it is an outcome in a plate of fixed size, size the plate with `len(y)`."
                )

    def _unmoved_by_rows(self, local_seed: int) -> Fingerprint:
        """The terms that stay as they are when each row comes twice. Seed 0 keeps the locals."""
        first = self.probe.first
        twice = self.rows.take(first, torch.arange(self.rows.count(first)).repeat(2))
        own, doubled = (
            self.fingerprinter.observed(first, 0),
            self.fingerprinter.observed(twice, local_seed),
        )
        return {name: values for name, values in own.items() if agree(values, doubled.get(name))}

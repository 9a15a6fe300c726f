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

#: Picks the local sites' values on real data. Made-up arguments take the seeds below it.
OWN_SEED = len(made_up.VARIANTS)


@dataclass(frozen=True, eq=False)
class ReportedPrior:
    """The part of the largest client's model that the server must be able to evaluate."""

    reference: ReferencePoints
    rows: Rows
    #: The names of its observed sites.
    observed: Set[str]

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        return Fingerprinter.of(
            self.reference.program, self._made_up_priors[0][0], self.reference.shared
        )

    def check(self, bound: Bound, run: ReferenceRun) -> None:
        """Require that a client's prior is what the model gives on made-up arguments."""
        self._require_same(run.prior, self._made_up_priors[0][1], bound.owner)

    def factors(self, bound: Bound, observed: Collection[str]) -> dict[str, Tensor | None]:
        """Observed site → its fingerprint if it is really a prior, and None if it is not."""
        factors: dict[str, Tensor | None] = dict.fromkeys(observed)
        if candidates := self._candidates:
            own = self.fingerprinter.observed(bound, OWN_SEED)
            factors |= {n: v for n, v in candidates.items() if agree(own.get(n), v)}
        return factors

    def sums_over_rows(self) -> bool:
        """Whether a term sums over rows inside the model, where padding cannot be masked."""
        names = self._without_row_axis
        return bool(names and names - self._unmoved_by_rows(local_seed=0).keys())

    @property
    def _without_row_axis(self) -> Set[str]:
        return self.observed - (self.rows.axes or {}).keys()

    @cached_property
    def _forms(self) -> Arguments:
        return made_up.forms(self.reference.first, self.rows)

    @cached_property
    def _made_up(self) -> list[Bound]:
        return made_up.variants(self.reference.first, self._forms)

    @cached_property
    def _made_up_priors(self) -> list[tuple[Bound, Fingerprint]]:
        """The prior at the first reference point, on each made-up variant that reaches it."""
        priors = list(self._priors())
        owner = self.reference.first.owner
        if not priors:
            raise ModelError(
                f"The model of {owner} does not reach its shared sites on made-up arguments, which "
                "is how the server evaluates the prior. Pass sizes and settings in `constants`, "
                "and sample the shared sites before working on the data."
            )
        for _, prior in priors[1:]:
            self._require_same(prior, priors[0][1], owner)
        return priors

    def _priors(self) -> Iterator[tuple[Bound, Fingerprint]]:
        program = self.reference.program.unsummed
        shapes = self.reference.shared.shapes
        for seed, bound in enumerate(self._made_up, 1):
            # The local sites differ as well, so that a prior which depends on one shows.
            point = at(self.reference.points[0], near_centre(1.0, seed))
            sites = program.run(bound, point, until=shapes, partial=True)
            if shapes.keys() <= sites.keys():
                yield bound, site_values(sites, Role.SHARED)

    def _require_same(self, prior: Fingerprint, other: Fingerprint, owner: str) -> None:
        for name in self.reference.shared.shapes:
            if not agree(prior.get(name), other.get(name)):
                raise ModelError(
                    f"The prior of shared site {name!r} on {owner} depends on the client's data or "
                    "on a local site, through its parameters, support or size. All clients need "
                    "the same prior: pass such figures in `constants`, or name the site in `local`."
                )

    @cached_property
    def _candidates(self) -> Fingerprint:
        """The observed sites that may be priors, as they are the same on all made-up arguments."""
        first = self.reference.first
        if not self._without_row_axis:
            return {}
        compared = self.fingerprinter.compared(self._made_up)
        self._check_unreached(self._without_row_axis - compared.keys())
        free = {name: values for name, values in compared.items() if values is not None}
        if first.common is None or not free:
            return free
        # A client's own model may close over data. Only what the server's model also has is public.
        on_server = made_up.variants(first.common, made_up.forms_for(first.common, self._forms))
        common = self.fingerprinter.data_free(on_server)
        return {name: values for name, values in free.items() if agree(values, common.get(name))}

    def _check_unreached(self, names: Collection[str]) -> None:
        """Refuse a term that acts as a prior where the server cannot get to it."""
        if not names or self.rows.axes is None:
            return
        owner = self.reference.first.owner
        for name, values in self._unmoved_by_rows(local_seed=1).items():
            if name in names and len(values.unique()) > 1:
                raise ModelError(
                    f"Site {name!r} on {owner} does not depend on the rows, so it "
                    "may be a prior, but the model fails before it on made-up arguments, which is "
                    "how the server evaluates the prior. Put it before any work on the data. If "
                    "it is an outcome in a plate of fixed size, size the plate with `len(y)`."
                )

    def _unmoved_by_rows(self, local_seed: int) -> Fingerprint:
        """The terms that stay as they are when each row comes twice.

        With a ``local_seed`` other than 0, they must also ignore a change in the local sites.
        """
        first = self.reference.first
        twice = self.rows.take(first, torch.arange(self.rows.count(first)).repeat(2))
        own = self.fingerprinter.observed(first, 0)
        doubled = self.fingerprinter.observed(twice, local_seed)
        return {name: values for name, values in own.items() if agree(values, doubled.get(name))}

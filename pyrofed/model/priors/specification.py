"""What the server keeps of the clients' reports, and how it runs a model without data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from pyrofed.io.records import record
from pyrofed.model.inputs.data import Arguments, Bound, without_data
from pyrofed.model.inputs.signature import Model
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, Sites, at_centre, free_values
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.fingerprint import Fingerprint, Fingerprinter
from pyrofed.model.validation.made_up import variants
from pyrofed.model.validation.reference_runs import mismatch


@record("Specification")
class Specification:
    """All that is needed, beside the model itself, to rebuild its prior."""

    program: Program
    forms: dict[str, Any]
    constants: Arguments
    shared: Layout
    #: Factors and observed sites that depend on no data, and so count once.
    factors: tuple[str, ...]
    #: Each shared site and factor → its fingerprint.
    fingerprint: dict[str, Tensor]
    dtype: str
    coupled_rows: bool


@dataclass(frozen=True, eq=False)
class DryRun:
    """The model on the first made-up arguments with which it reaches all that the prior needs."""

    specification: Specification
    made_up: Bound
    #: A run at the prior's centre, as far as it goes.
    sites: Sites

    @classmethod
    def of(cls, model: Model, specification: Specification) -> DryRun:
        shapes = specification.shared.shapes
        server = without_data(model, specification.constants)
        for bound in variants(server, specification.forms):
            sites = specification.program.unsummed.run(bound, at_centre, partial=True)
            reached = Layout.of(free_values(sites, Role.SHARED)).shapes
            wrong = [name for name in shapes if reached.get(name) != shapes[name]]
            wrong += [name for name in specification.factors if name not in sites]
            if not wrong:
                return cls(specification, bound, sites)
        raise mismatch(wrong[0], "the server", "the clients")

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        return Fingerprinter.of(self.specification.program, self.made_up, self.specification.shared)

    @cached_property
    def data_free(self) -> Fingerprint:
        return self.fingerprinter.data_free(variants(self.made_up, self.specification.forms))

    def fingerprint(self, factors: tuple[str, ...]) -> Fingerprint:
        terms = {name: self.data_free[name] for name in factors if name in self.data_free}
        return self.fingerprinter.prior | terms

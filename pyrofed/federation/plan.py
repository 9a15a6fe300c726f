"""What a fit is asked to do, apart from its model, its clients and its budget."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

from pyrofed.errors import require
from pyrofed.federation.clients import SetUp
from pyrofed.io.records import record
from pyrofed.methods.protocol import Server
from pyrofed.methods.stages import Method
from pyrofed.model.inputs.data import Arguments, Model, prepare_constants
from pyrofed.model.priors.prior import agree_on_prior
from pyrofed.model.runs.program import Program
from pyrofed.model.validation.report import Report


@record("Plan")
class Plan:
    method: Method
    local: tuple[str, ...]
    constants: Arguments
    seed: int
    coupled_rows: bool

    @classmethod
    def checked(
        cls,
        method: Method,
        local: Iterable[str] | str | None,
        constants: Mapping[str, Any] | None,
        seed: int,
        coupled_rows: bool,
    ) -> Plan:
        """From the arguments as a user gives them."""
        require(
            isinstance(method, Method),
            f"`method` must be a method's settings, such as BayesADMM(), not {method!r}.",
        )
        names = (local,) if isinstance(local, str) else tuple(local or ())
        require(all(isinstance(n, str) for n in names), "`local` must hold the names of sites.")
        if isinstance(local, Set):  # its order differs between processes, which compare plans
            names = tuple(sorted(names))
        return cls(method, names, prepare_constants(constants), seed, coupled_rows)

    @property
    def set_up(self) -> SetUp:
        program = Program(self.local, self.method.point)
        return SetUp(program, self.coupled_rows, self.method.batching)

    def server(self, model: Model, reports: Mapping[str, Report]) -> Server:
        """What the server knows once it has agreed with these clients on the prior."""
        self.method.memory.limit.check(max(report.shared.dim for report in reports.values()))
        prior = agree_on_prior(model, self.constants, reports, self.local, self.coupled_rows)
        rows = sum(report.rows for report in reports.values())
        integrates = any(report.integrates for report in reports.values())
        return Server(self.method, prior, len(reports), rows, integrates, self.seed)

"""What a fit is asked to do, apart from its model, its clients and its budget."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

from pyrofed.errors import require
from pyrofed.federation.clients import SetUp
from pyrofed.io.records import record
from pyrofed.methods.correction.importance import Correction
from pyrofed.methods.protocol import Method
from pyrofed.model.inputs.data import Arguments, prepare_constants
from pyrofed.model.runs.program import Program


@record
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
            isinstance(method, Method) and not isinstance(method, type),
            f"`method` must be a method's settings, such as BayesADMM(), not {method!r}.",
        )
        names = (local,) if isinstance(local, str) else tuple(local or ())
        require(all(isinstance(n, str) for n in names), "`local` must hold the names of sites.")
        if isinstance(local, Set):  # its order differs between processes, which compare plans
            names = tuple(sorted(names))
        return cls(method, names, prepare_constants(constants), seed, coupled_rows)

    @property
    def set_up(self) -> SetUp:
        batching = getattr(self.method, "batching", None)
        return SetUp(Program(self.local, self.method.point), self.coupled_rows, batching)

    @property
    def temperature(self) -> float:
        return getattr(self.method, "temperature", 1.0)

    @property
    def correction(self) -> Correction | None:
        return Correction(self.temperature) if getattr(self.method, "correct", False) else None

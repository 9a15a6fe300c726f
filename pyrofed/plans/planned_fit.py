"""A model with all that is fixed about its fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyrofed.errors import require
from pyrofed.federation.plan import Plan
from pyrofed.formulas.model import Formula
from pyrofed.methods.bayes_admm.settings import BayesADMM
from pyrofed.methods.stages import Method
from pyrofed.model.priors.prior import check_constants
from pyrofed.model.runs.scope import isolated
from pyrofed.tables.model_file import ModelFile


@dataclass(frozen=True)
class PlannedFit:
    file: ModelFile
    plan: Plan
    rounds: int | None = None

    @classmethod
    def of(
        cls,
        file: ModelFile,
        *,
        method: Method | None = None,
        local: Iterable[str] | str | None = None,
        constants: Mapping[str, Any] | None = None,
        rounds: int | None = None,
        seed: int = 0,
        coupled_rows: bool = False,
    ) -> PlannedFit:
        """What is left out comes from the file."""
        if isinstance(formula := file.model, Formula):
            require(
                formula.lacking is None,
                f"A study cannot look at its sites' rows: {formula.lacking}.",
            )
            require(
                not (local or constants or file.local or file.constants),
                "A formula knows its local sites, and takes no `local` or `constants`.",
            )
            local = formula.local
            coupled_rows = coupled_rows or formula.coupled_rows
        with isolated(seed):
            plan = Plan.checked(
                method or file.method or BayesADMM(),
                file.local if local is None else local,
                file.constants if constants is None else constants,
                seed,
                coupled_rows,
            )
            check_constants([file.model], plan.constants)
        return cls(file, plan, rounds)

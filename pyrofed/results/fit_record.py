"""The record of a fit: all that a result holds beside the user's model."""

from __future__ import annotations

from dataclasses import field
from typing import Any

from pyrofed.gaussians.families import Gaussian
from pyrofed.io.records import record
from pyrofed.methods.correction.diagnostics import Corrected
from pyrofed.model.priors.prior import Specification
from pyrofed.results.provenance import Provenance


@record("Findings", added=["notes"])
class FitRecord:
    specification: Specification
    #: The method's settings, as text.
    method: str
    temperature: float
    gaussian: Gaussian
    corrected: Corrected | None
    converged: bool
    #: Why the fit stopped short, if it did.
    stopped: str | None
    history: tuple[dict[str, Any], ...]
    #: Client → how its log density was evaluated.
    evaluators: dict[str, str]
    rows: int
    provenance: Provenance = field(default_factory=Provenance)
    #: What the method says that a reader must know.
    notes: tuple[str, ...] = ()

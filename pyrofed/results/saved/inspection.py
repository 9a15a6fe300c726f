"""A saved result in words. It needs no model, and runs none."""

from __future__ import annotations

from pyrofed.io.atomic import FilePath
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.saved.storage import RESULT

UNKNOWN = "not recorded"


def describe_result(path: FilePath) -> str:
    fitted: FitRecord = RESULT.read(path).fitted
    origin = fitted.provenance
    specification = fitted.specification
    libraries = "".join(f", {name} {release}" for name, release in origin.libraries.items())
    arguments = [
        f"{key} ({', '.join(map(repr, names))})" if names else key
        for key, names in (origin.columns or dict.fromkeys(specification.forms, ())).items()
    ]
    facts = {
        "Result": "an estimate" if specification.program.point else "a posterior",
        "Status": "converged" if fitted.converged else f"not converged: {fitted.stopped}",
        "Fitted": origin.date or UNKNOWN,
        "Release": f"pyrofed {origin.release}{libraries}",
        "Seed": UNKNOWN if origin.seed is None else origin.seed,
        "Method": fitted.method,
        "Model": origin.model or UNKNOWN,
    }
    if origin.model_file is not None:
        facts["Model file"] = f"{origin.model_file!r}, SHA-256 {origin.model_sha256}"
        facts["Its prepare"] = (
            f"SHA-256 {origin.prepare_sha256}" if origin.prepare_sha256 else "none"
        )
    facts |= {
        "Table's columns": ", ".join(map(repr, origin.prepared_columns)),
        "Arguments": ", ".join(arguments),
        "Constants": ", ".join(specification.constants),
        "Local sites": ", ".join(specification.program.local),
        "Clients": f"{len(fitted.evaluators):,}, with {fitted.rows:,} rows",
    }
    return "\n".join(f"{name + ':':<19}{value}" for name, value in facts.items() if value != "")

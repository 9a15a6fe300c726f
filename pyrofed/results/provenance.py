"""Where a result came from."""

from __future__ import annotations

from dataclasses import field
from datetime import UTC, datetime

import pandas as pd
import pyro
import torch

from pyrofed import __version__
from pyrofed.io.model_source import columns_read, loaded_source, prepare_digest
from pyrofed.io.records import record
from pyrofed.model.inputs.signature import layers
from pyrofed.model.priors.prior import Prior
from pyrofed.model.validation.made_up import columns_of


@record("Provenance")
class Provenance:
    """Where a result came from. One that was saved by 0.1.0 knows only its release."""

    #: Of pyrofed.
    release: str = "0.1.0"
    #: The releases of torch and Pyro.
    libraries: dict[str, str] = field(default_factory=dict)
    #: When the fit ended, in UTC and ISO format.
    date: str | None = None
    seed: int | None = None
    #: The name of the model's function.
    model: str | None = None
    #: The name and the hash of the model file, if the model came from one.
    model_file: str | None = None
    model_sha256: str | None = None
    #: A hash of that file's `prepare`, and of the code that it uses. None if it has none.
    prepare_sha256: str | None = None
    #: The columns of the table that `prepare` spells out.
    prepared_columns: tuple[str, ...] = ()
    #: Each of the model's arguments → the names of its columns, if it came as a DataFrame.
    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def now(cls, prior: Prior, seed: int) -> Provenance:
        callables = layers(prior.model)
        forms = prior.specification.forms
        source = loaded_source(callables)
        spelled = dict.fromkeys(columns_read(source.tree) if source else ())
        return cls(
            release=__version__,
            libraries={"torch": str(torch.__version__), "Pyro": pyro.__version__},
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            seed=seed,
            model=getattr(callables[-1], "__name__", type(callables[-1]).__name__),
            model_file=source.name if source else None,
            model_sha256=source.sha256 if source else None,
            prepare_sha256=prepare_digest(source.tree) if source else None,
            prepared_columns=tuple(name for name in spelled if not hasattr(pd.DataFrame, name)),
            columns=dict.fromkeys(forms, ()) | columns_of(forms),
        )

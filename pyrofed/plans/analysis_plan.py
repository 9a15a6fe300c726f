"""`read_plan`, and the plan that it gives."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from pyrofed.dictionary.documents import columns_as_data, columns_from_data, read_columns
from pyrofed.dictionary.entries import Binary, Entry, Labels, Levels
from pyrofed.errors import FileError, SettingsError, require
from pyrofed.formulas.model import Formula, formula
from pyrofed.io.atomic import FilePath
from pyrofed.model.inputs.data import Model
from pyrofed.plans.document import (
    Analysis,
    Average,
    Consent,
    Fit,
    Inquiry,
    PlanDocument,
    SurvivalCurves,
    Table1,
)
from pyrofed.plans.planned_fit import PlannedFit
from pyrofed.results.averages.settings import coded_setting
from pyrofed.tables.model_file import ModelFile

#: The name of the analysis in a study that was created from one model.
ONLY_FIT = "fit"


@dataclass(frozen=True, eq=False, repr=False)
class AnalysisPlan:
    """Several analyses of the same clients, for `run_plan` and `Study.create`."""

    document: PlanDocument
    fits: dict[str, PlannedFit]
    #: Whether it stands for a study that was created from one model, and so fixes no questions.
    is_one_model: bool = False

    @classmethod
    def of_one(cls, fit: PlannedFit) -> AnalysisPlan:
        model = fit.file.model
        if isinstance(model, Formula):
            analysis = Fit(formula=model.text, family=model.family)
        else:
            analysis = Fit(model=fit.file.path.name)
        columns = columns_as_data(model.columns) if isinstance(model, Formula) else {}
        document = PlanDocument(columns=columns, seed=fit.plan.seed, analyses={ONLY_FIT: analysis})
        return cls(document, {ONLY_FIT: fit}, is_one_model=True)

    @property
    def consent(self) -> Consent:
        """Its `title`, `purpose`, `investigator`, `approval` and `expires`."""
        return self.document.consent

    @property
    def analyses(self) -> dict[str, Analysis]:
        """Name → its `kind`, its `title` and its other settings, in the order of the file."""
        return dict(self.document.analyses)

    @property
    def models(self) -> dict[str, Model]:
        """The name of each fit → its model."""
        return {name: fit.file.model for name, fit in self.fits.items()}

    def __repr__(self) -> str:
        return f"AnalysisPlan({self.document.title!r}) of {', '.join(self.analyses)}"


def is_plan_file(path: FilePath) -> bool:
    return PurePath(path).suffix.lower() == ".toml"


def read_plan(path: FilePath) -> AnalysisPlan:
    """A plan of several analyses, from its TOML file. Any model files that it names are run.

    Raises:
        FileError: The file cannot be read as TOML.
        SettingsError: An analysis is faulty. The message names it.
    """
    path = Path(path).expanduser()
    try:
        data = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise FileError(f"Cannot read the plan {path}: {error.strerror}.") from None
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise FileError(f"The plan {path} is not TOML in UTF-8: {error}.") from None
    with _within(f"The plan {path}"):
        if isinstance(data.get("columns"), str):
            data["columns"] = columns_as_data(read_columns(path.parent / data["columns"]))
        document = PlanDocument.of(data)
        columns = columns_from_data(document.columns)
    fits = {}
    for name in document.fits:
        with _within(f"The plan {path}, in {name!r}"):
            fits[name] = _planned(name, document, columns, path.parent)
    for name, inquiry in document.inquiries.items():
        with _within(f"The plan {path}, in {name!r}"):
            for fit in inquiry.of:
                _require_answerable(inquiry, fits[fit])
    return AnalysisPlan(_for_others(document, columns), fits)


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"{place}: {error}") from None


def _planned(
    name: str, document: PlanDocument, columns: dict[str, Entry], folder: Path
) -> PlannedFit:
    fit = document.fits[name]
    if fit.formula is None:
        file = ModelFile.load(folder / str(fit.model))
    else:
        family = fit.family or document.family
        missing = fit.missing or ("impute" if fit.impute else document.missing)
        options = {"missing": missing, "impute": fit.impute or None}
        whole = formula(fit.formula, family, columns, fit.priors, **options)  # type: ignore[arg-type]
        # So that a change to another column's entry leaves this model as it was.
        used = {key: columns[key] for key in whole.columns if key in columns}
        model = Formula.from_data(whole.as_data() | {"columns": columns_as_data(used)})
        described = [key for key in document.described(name) if key not in model.columns]
        for key in described:
            require(key in columns, f"a Table 1 of it shows {key!r}, so declare that in `columns`.")
        file = ModelFile.of_formula(model, 'Write missing = "{}" in the plan')
        file = replace(file, described={key: columns[key] for key in described})
    return PlannedFit.of(
        file,
        constants={**file.constants, **fit.constants},
        rounds=fit.rounds,
        seed=document.seed,
        coupled_rows=fit.coupled_rows,
    )


def _require_answerable(inquiry: Inquiry, fit: PlannedFit) -> None:
    """As far as that shows without rows. A slip would otherwise show only after days."""
    if inquiry.needs_results and inquiry.kind != "score":
        require(not fit.plan.method.point, "it needs a posterior, and this method finds one point.")
    if inquiry.kind in ("average", "loo", "compare"):
        require(
            not fit.plan.coupled_rows,
            "it cannot be of a fit whose rows are coupled, as a Cox model's `strata` make them. "
            "Name another fit with `of`.",
        )
    model = fit.file.model
    if not isinstance(model, Formula):
        return
    require(
        inquiry.kind != "check" or model.family != "cox", "censored times cannot be replicated."
    )
    if isinstance(inquiry, Average):
        for name, given in inquiry.at.items():
            _require_among(name, model.predictors)
            coded_setting(name, given, model.columns[name])
    if isinstance(inquiry, SurvivalCurves):
        for name in filter(None, [inquiry.time, inquiry.event, inquiry.by, inquiry.entry]):
            _require_among(name, list(model.columns))
    if isinstance(inquiry, Table1):
        entries = {**model.columns, **fit.file.described}
        for name in inquiry.variables or ():
            require(not isinstance(entries.get(name), Labels), f"{name!r} stays at each site.")
        is_grouping = isinstance(entries.get(inquiry.by or ""), Binary | Levels)
        require(inquiry.by in (None, "client") or is_grouping, "`by` needs a column of categories.")


def _require_among(name: str, known: list[str]) -> None:
    require(name in known, f"it names {name!r}, but the columns of its fit are {known}.")


def _for_others(document: PlanDocument, columns: dict[str, Entry]) -> PlanDocument:
    """Without this machine's folders, and with the dictionary in a form that JSON can hold."""
    fits = {
        name: fit.model_copy(update={"model": PurePath(fit.model).name})
        for name, fit in document.fits.items()
        if fit.model is not None
    }
    changes = {"columns": columns_as_data(columns), "analyses": document.analyses | fits}
    return document.model_copy(update=changes)

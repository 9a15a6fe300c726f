"""What a plan's TOML file may say. An invitation carries the same, as JSON."""

from __future__ import annotations

import re
from datetime import date
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
)

from pyrofed.errors import SettingsError, require

#: An analysis's name becomes part of a file's. Its `title` can be any text.
NAME = "[A-Za-z0-9][A-Za-z0-9_-]{0,59}"
#: What a site can be asked beside a fit.
QuestionName = Literal[
    "describe",
    "table1",
    "kaplan_meier",
    "average",
    "loo",
    "compare",
    "check",
    "score",
    "table1_by_site",
    "site_effects",
    "influence",
]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Consent(_Strict):
    """What those who approve a study read first."""

    title: str = ""
    purpose: str = ""
    investigator: str = ""
    #: The number that an ethics board gave it.
    approval: str = ""
    #: The last day on which sites answer.
    expires: date | None = None


class Fit(_Strict):
    kind: Literal["fit"] = "fit"
    title: str = ""
    #: An earlier fit, which gives all that this one leaves out.
    like: str | None = None
    formula: str | None = None
    family: str | None = None
    priors: dict[str, str] = Field(default_factory=dict)
    missing: Literal["refuse", "drop", "impute"] | None = None
    impute: Names = ()
    #: The path of a model file, in place of a formula.
    model: str | None = None
    constants: dict[str, Any] = Field(default_factory=dict)
    coupled_rows: bool = False
    rounds: PositiveInt | None = None
    #: Whether its coefficients are shown as ratios.
    exp: bool = False


class Inquiry(_Strict):
    """An analysis that is no fit, but is ``of`` some."""

    #: Whether it needs those fits' results, or only their rows.
    needs_results: ClassVar[bool] = True

    kind: Any
    title: str = ""
    of: Names = ()

    @property
    def question(self) -> str:
        """Its name in a site's rules."""
        return self.kind


class Table1(Inquiry):
    needs_results = False

    kind: Literal["table1"]
    by: str | None = None
    variables: Names | None = None
    smd: bool = False

    @property
    def question(self) -> str:
        return "table1_by_site" if self.by == "client" else "table1"


class SurvivalCurves(Inquiry):
    needs_results = False

    kind: Literal["kaplan_meier"]
    time: str
    event: str
    by: str | None = None
    entry: str | None = None


class Average(Inquiry):
    kind: Literal["average"]
    at: dict[str, Any] = Field(default_factory=dict)


class Comparison(Inquiry):
    kind: Literal["compare"]


class WholeFitCheck(Inquiry):
    kind: Literal["loo", "influence"]


class OutcomeCheck(Inquiry):
    kind: Literal["check", "score"]
    site: str | None = None


class SiteEffects(Inquiry):
    kind: Literal["site_effects"]
    site: str
    index: int | None = None
    exp: bool = False


Analysis = Annotated[
    Fit
    | Table1
    | SurvivalCurves
    | Average
    | Comparison
    | WholeFitCheck
    | OutcomeCheck
    | SiteEffects,
    Field(discriminator="kind"),
]


class PlanDocument(Consent):
    #: The data dictionary, as `columns_from_data` reads it.
    columns: dict[str, Any] = Field(default_factory=dict)
    #: For each formula that states none.
    family: str = "gaussian"
    missing: Literal["refuse", "drop"] = "refuse"
    seed: int = 0
    #: That of each interval.
    prob: Annotated[float, Field(gt=0, lt=1)] = 0.95
    #: The kinds of question that may be asked afterwards, beside those of the analyses.
    follow_up: tuple[QuestionName, ...] = ()
    analyses: dict[str, Analysis]

    @field_validator("analyses", mode="before")
    @classmethod
    def _fits_by_default(cls, analyses: Any) -> Any:
        if not isinstance(analyses, dict):
            return analyses
        return {n: {"kind": "fit"} | a if isinstance(a, dict) else a for n, a in analyses.items()}

    @classmethod
    def of(cls, data: Any) -> PlanDocument:
        """Checked, with `like` worked out and each `of` filled in."""
        try:
            given = cls.model_validate(data)
        except ValidationError as error:
            raise SettingsError(_first_fault(error)) from None
        _require_names(list(given.analyses))
        fits: dict[str, Fit] = {}
        for name, analysis in given.fits.items():
            fits[name] = _whole_fit(name, analysis, fits)
        require(
            bool(fits), "A plan needs at least one fit: an analysis with a `formula` or `model`."
        )
        analyses = {
            name: _with_fits(name, analysis, list(fits))
            if isinstance(analysis, Inquiry)
            else fits[name]
            for name, analysis in given.analyses.items()
        }
        return given.model_copy(update={"analyses": analyses})

    def as_data(self) -> dict[str, Any]:
        """Analyses are listed, since JSON's objects need not keep their order."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        return data | {"analyses": [list(pair) for pair in data["analyses"].items()]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> PlanDocument:
        try:
            return cls.of(data | {"analyses": dict(data["analyses"])})
        except (KeyError, TypeError, ValueError) as error:
            raise SettingsError(f"The study's plan cannot be read. {error}") from None

    @property
    def consent(self) -> Consent:
        return Consent(**{name: getattr(self, name) for name in Consent.model_fields})

    @property
    def fits(self) -> dict[str, Fit]:
        return {name: a for name, a in self.analyses.items() if isinstance(a, Fit)}

    @property
    def inquiries(self) -> dict[str, Inquiry]:
        return {name: a for name, a in self.analyses.items() if isinstance(a, Inquiry)}

    @property
    def questions(self) -> tuple[str, ...]:
        """All that the sites are asked beside the fits."""
        asked = (inquiry.question for inquiry in self.inquiries.values())
        return tuple(dict.fromkeys([*asked, *self.follow_up]))

    def described(self, fit: str) -> list[str]:
        """The columns that a Table 1 of this fit's rows names."""
        tables = (a for a in self.inquiries.values() if isinstance(a, Table1) and a.of == (fit,))
        names = (name for table in tables for name in (*(table.variables or ()), table.by))
        return [name for name in dict.fromkeys(names) if name not in (None, "client")]


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = list(map(str, fault["loc"]))
    if place[:1] == ["analyses"]:
        del place[2:3]  # pydantic's name for the kind
    problem = "there is no such setting" if fault["type"] == "extra_forbidden" else fault["msg"]
    return f"`{'.'.join(place)}`: {problem}."


def _require_names(names: list[str]) -> None:
    for name in names:
        require(
            re.fullmatch(NAME, name) is not None,
            f"The name of an analysis may have only letters, digits, - and _, unlike {name!r}. "
            "Its `title` can be any text.",
        )
    require(
        len({name.lower() for name in names}) == len(names),
        "The names of two analyses differ only in their capitals.",
    )


def _whole_fit(name: str, fit: Fit, earlier: dict[str, Fit]) -> Fit:
    if fit.like is not None:
        require(fit.like in earlier, f"{name!r} is `like` {fit.like!r}, which is no earlier fit.")
        base = earlier[fit.like]
        own = {key: getattr(fit, key) for key in fit.model_fields_set} | {
            "title": fit.title,
            "like": None,
            "priors": base.priors | fit.priors,
            "constants": base.constants | fit.constants,
        }
        fit = base.model_copy(update=own)
    require(
        (fit.formula is None) != (fit.model is None),
        f"{name!r} needs a `formula` or a `model` file, but not both. Or else give it a `kind`.",
    )
    unused = ("constants",) if fit.model is None else ("family", "priors", "missing", "impute")
    for key in unused:
        source = "a formula" if fit.model is None else "a model file, which says that itself"
        require(not getattr(fit, key), f"{name!r} takes no `{key}`, since it has {source}.")
    return fit


def _with_fits(name: str, inquiry: Inquiry, fits: list[str]) -> Inquiry:
    is_comparison = isinstance(inquiry, Comparison)
    of = inquiry.of or tuple(fits if is_comparison else fits[:1])
    for fit in of:
        require(fit in fits, f"{name!r} is `of` {fit!r}, but the plan's fits are {fits}.")
    require(len(set(of)) == len(of), f"{name!r} names a fit twice.")
    require(
        is_comparison == (len(of) > 1),
        f"{name!r} must be `of` {'two fits or more' if is_comparison else 'one fit'}.",
    )
    return inquiry.model_copy(update={"of": of})

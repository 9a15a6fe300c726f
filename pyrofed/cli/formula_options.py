"""A command's model: a formula with its options, or a model file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pyrofed.errors import DataError, require

if TYPE_CHECKING:
    from pyrofed.tables.model_file import ModelFile

#: How a user of the command line makes a choice for missing values.
HOW = "Use --on-missing {}"


def _option(flag: str, placeholder: str, text: str) -> Any:
    return typer.Option(flag, metavar=placeholder, help=text, rich_help_panel="Formulas")


ModelOrPlanArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help='A formula in quotes, such as "died ~ arm + age", a model file, or a plan.',
    ),
]
FamilyOption = Annotated[
    str | None, _option("--family", "NAME", "Such as bernoulli. The default is gaussian.")
]
ColumnsOption = Annotated[
    Path | None, _option("--columns", "FILE", "The data dictionary, in TOML.")
]
PriorOption = Annotated[
    list[str] | None, _option("--prior", "NAME=PRIOR", 'Such as "age=Normal(0, 0.1)".')
]
OnMissingOption = Annotated[
    str | None,
    _option("--on-missing", "drop|impute", "Fit the complete rows, or model the missing values."),
]
ImputeOption = Annotated[
    list[str] | None, _option("--impute", "COLUMN", "A column to impute. A study needs each named.")
]


def is_formula(model: str) -> bool:
    """A path may have a tilde too."""
    return "~" in model[1:] and not model.endswith(".py") and not os.path.exists(model)


def is_plan(model: str) -> bool:
    from pyrofed.plans.analysis_plan import is_plan_file

    return is_plan_file(model)


def choose_model(
    model: str,
    family: str | None,
    columns: Path | None,
    priors: list[str] | None,
    missing: str | None,
    impute: list[str] | None,
) -> "ModelFile":
    from pyrofed.dictionary.coding import MISSING_CHOICES
    from pyrofed.dictionary.documents import read_columns
    from pyrofed.formulas.model import formula
    from pyrofed.tables.model_file import ModelFile

    if not is_formula(model):
        require(
            not any([family, columns, priors, missing, impute]),
            "--family, --columns, --prior, --on-missing and --impute go with a formula, such as "
            f'"died ~ arm + age". A model file, as {model} is taken to be, says these itself.',
        )
        return ModelFile.load(model)
    require(missing in (None, *MISSING_CHOICES), "--on-missing must be refuse, drop or impute.")
    made = formula(
        model,
        family or "gaussian",
        read_columns(columns) if columns else None,
        dict(map(_prior, priors or ())),
        missing=missing or "refuse",
        impute=impute or None,
    )
    return ModelFile.of_formula(made, HOW)


@contextmanager
def advising_options() -> Iterator[None]:
    """An error about gaps then names the option, and not Python's argument."""
    from pyrofed.dictionary.coding import MismatchError, advice

    try:
        yield
    except MismatchError as error:
        message = str(error).removesuffix(advice(error.choices))
        raise DataError(message + advice(error.choices, HOW)) from None


def _prior(text: str) -> tuple[str, str]:
    """Both sides may hold an equals sign within brackets, as bs(age, df=4) does."""
    for place, character in enumerate(text):
        before = text[:place]
        is_outside = sum(map(before.count, "([")) == sum(map(before.count, ")]"))
        if character == "=" and is_outside:
            return before.strip(), text[place + 1 :].strip()
    raise typer.BadParameter(f'write "age=Normal(0, 0.1)", not {text!r}.', param_hint="--prior")

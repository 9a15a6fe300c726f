"""Numbers, lists and data frames as a paper would print them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import pandas as pd

from pyrofed.formulas.model import Formula
from pyrofed.reports.blocks import Row, Table

MOST_DECIMALS = 6
REGRESSIONS = {
    "gaussian": "linear regression",
    "student": "linear regression with Student's t errors",
    "bernoulli": "logistic regression",
    "binomial": "binomial logistic regression",
    "poisson": "Poisson regression",
    "negative_binomial": "negative binomial regression",
    "ordinal": "proportional odds regression",
    "categorical": "multinomial logistic regression",
    "cox": "proportional hazards regression",
}


def number(value: Any, decimals: int | None = None) -> str:
    """By default, a whole number as it is and any other with three digits."""
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return "\N{EN DASH}"
    if isinstance(value, Integral):
        decimals = 0
    elif decimals is None:
        decimals = decimals_for(value / 10)
    if decimals > MOST_DECIMALS and 0 < abs(value) < 1:
        text = f"{value:.{max(0, decimals + math.floor(math.log10(abs(value))))}e}"
    else:
        text = f"{value:.3g}" if abs(value) >= 1e15 else f"{value:z,.{decimals}f}"
    return text.replace("-", "\N{MINUS SIGN}").replace("inf", "∞")


def decimals_for(spread: float) -> int:
    """Those that show two digits of it."""
    is_usable = math.isfinite(spread) and spread != 0
    return max(0, 1 - math.floor(math.log10(abs(spread)))) if is_usable else 2


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def counted(count: int, thing: str, things: str | None = None) -> str:
    return f"{count:,} {thing if count == 1 else things or thing + 's'}"


def between(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def listed(names: Iterable[str]) -> str:
    *others, last = [*names] or [""]
    return f"{', '.join(others)} and {last}" if others else last


def regression(model: Formula) -> str:
    """What a paper would call it."""
    return REGRESSIONS.get(model.family, f"{model.family} regression with the {model.link} link")


def handling_of_gaps(model: Formula) -> str:
    """As a clause. Empty if the sites had to bring complete rows."""
    if imputed := model.as_data()["impute"]:
        return (
            f"missing values of {listed(imputed)} were imputed jointly with the outcome, and rows "
            "with any other missing value were left out"
        )
    return "rows with a missing value were left out" * (model.missing != "refuse")


def sentence(clause: str) -> str:
    return clause and f"{clause[0].upper()}{clause[1:]}."


def frame_table(
    caption: str,
    corner: str,
    frame: pd.DataFrame,
    headings: Mapping[str, str],
    notes: Sequence[str] = (),
) -> Table:
    """``headings`` has the columns to show, and what to call each."""
    columns = [frame[name].tolist() for name in headings]
    rows = [
        Row(str(label), list(map(number, cells)))
        for label, *cells in zip(frame.index, *columns, strict=True)
    ]
    return Table(caption, [corner, *headings.values()], rows, notes)


def estimate_cells(centres: Sequence[float], sd: float, low: float, high: float) -> list[str]:
    """The centres, the sd and the interval, all with the decimals that the width calls for."""
    spread = (high - low) / 4
    # A skewed ratio's lower end can be far smaller than that, and should not read as zero.
    decimals = decimals_for(low if spread / 100 < low < spread else spread)
    *figures, first, last = (number(value, decimals) for value in (*centres, sd, low, high))
    return [*figures, f"{first} to {last}"]

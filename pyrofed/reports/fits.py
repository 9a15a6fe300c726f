"""A fit's section: its model, its estimates, and how far to trust them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrofed.formulas.model import Formula
from pyrofed.reports.blocks import Block, Caution, Code, Facts, Paragraph, Row, Table
from pyrofed.reports.figures import forest
from pyrofed.reports.wording import (
    counted,
    decimals_for,
    estimate_cells,
    frame_table,
    handling_of_gaps,
    number,
    percent,
    regression,
    sentence,
)
from pyrofed.results.drawing import MAX_INTERVALS, legend_of_intervals
from pyrofed.results.posterior import Posterior
from pyrofed.results.ratios import chosen_sites
from pyrofed.results.result import Result
from pyrofed.results.summaries import quantile_levels, scalars
from pyrofed.results.summary_draws import summary_draws

#: A model with more shared values, such as a network, gets no table.
MOST_VALUES = 1000
#: What an exponentiated coefficient is, by family. For any other it is just a ratio.
RATIOS = {
    **dict.fromkeys(["bernoulli", "binomial", "ordinal"], "odds ratio"),
    **dict.fromkeys(["poisson", "negative_binomial"], "rate ratio"),
    "gamma": "ratio of means",
    "cox": "hazard ratio",
}
ERRORS_NOTE = (
    "Intervals are central. MCSE is the Monte Carlo error of the mean, and ESS the effective "
    "number of draws."
)


@dataclass(frozen=True)
class Estimates:
    """A posterior's scalars, on the scale on which the plan shows them."""

    summary: pd.DataFrame
    prob: float
    #: Each row's quantiles at the five `quantile_levels`.
    quantiles: dict[str, np.ndarray]
    #: The rows that are exponentiated, and those of a forest plot.
    ratios: frozenset[str]
    effects: list[str]
    #: What an effect is, such as "odds ratio".
    scale: str

    @classmethod
    def of(cls, posterior: Posterior, prob: float, exp: bool) -> Estimates:
        with posterior._scope():
            parts, _ = summary_draws(posterior._prior, posterior._record)
            draws = {site: values for part in parts for site, values in part.items()}
            chosen = chosen_sites(exp, posterior._prior, list(draws))
        quantiles: dict[str, np.ndarray] = {}
        rows = {}
        for site, values in draws.items():
            values = values.exp() if site in chosen else values
            rows[site], figures = scalars({site: values}, posterior._labels)
            found = np.quantile(figures, quantile_levels(prob), axis=0).T
            quantiles |= dict(zip(rows[site], found, strict=True))
        model = posterior.model
        is_formula = isinstance(model, Formula)
        drawn = chosen or (model.coefficients if isinstance(model, Formula) else list(draws))
        effects = [row for site in drawn if not site.endswith("Intercept") for row in rows[site]]
        ratio = RATIOS.get(model.family, "ratio") if isinstance(model, Formula) else "ratio"
        return cls(
            posterior.summary(prob, exp),
            prob,
            quantiles,
            frozenset(row for site in chosen for row in rows[site]),
            effects,
            ratio if chosen else "coefficient" if is_formula else "value",
        )

    def table(self) -> Table:
        groups = {
            f"Exponentiated ({self.scale})": [row for row in self.effects if row in self.ratios],
            "Exponentiated (baseline)": [
                row for row in self.quantiles if row in self.ratios and row not in self.effects
            ],
            "Not exponentiated": [row for row in self.quantiles if row not in self.ratios],
        }
        rows = []
        for heading, names in groups.items():
            rows += [Row(heading)] if names and self.ratios else []
            rows += [Row(name, self._cells(name), bool(self.ratios)) for name in names]
        interval = f"{percent(self.prob)} interval"
        headings = ["Parameter", "Median", interval, "Mean", "SD", "MCSE", "ESS"]
        return Table("The posterior of the shared parameters.", headings, rows, [ERRORS_NOTE])

    def _cells(self, name: str) -> list[str]:
        mean, sd, low, high, mcse, ess = self.summary.loc[name]
        centres = [self.quantiles[name][2], mean]
        median, *moments, interval = estimate_cells(centres, sd, low, high)
        return [median, interval, *moments, number(mcse, decimals_for(mcse * 10)), number(int(ess))]

    def forest(self, caption: str, rows: Mapping[str, np.ndarray]) -> list[Block]:
        caption += f": the {legend_of_intervals(quantile_levels(self.prob))}."
        shown = rows if len(rows) <= MAX_INTERVALS else {}
        return [*forest(caption, shown, self.scale, bool(self.ratios))]


def estimates_of(result: Result, prob: float, exp: bool) -> Estimates | None:
    if isinstance(result, Posterior) and result._prior.shared.dim <= MOST_VALUES:
        return Estimates.of(result, prob, exp)
    return None


def doubts(result: Result) -> list[str]:
    """Its notes, but for those on its rows."""
    plain = result.model.notes if isinstance(result.model, Formula) else ()
    return [note for note in result.notes if note not in plain]


def fit_blocks(result: Result, estimates: Estimates | None) -> list[Block]:
    blocks: list[Block] = [*map(Caution, doubts(result)), Facts(_model(result) | _checks(result))]
    if estimates is not None:
        effects = {name: estimates.quantiles[name] for name in estimates.effects}
        blocks += [estimates.table(), *estimates.forest(f"Each {estimates.scale}", effects)]
    elif (dim := result._prior.shared.dim) > MOST_VALUES:
        blocks.append(Paragraph(f"Its {dim:,} shared values are too many to list."))
    else:
        caption = "The point estimate. This method gives no intervals."
        blocks.append(frame_table(caption, "Parameter", result.summary(), {"value": "Estimate"}))
    if isinstance(result.model, Formula):
        priors = [Row(str(name), [prior]) for name, prior in result.model.priors.items()]
        notes = ["A centred prior holds at the other variables' centres."]
        notes *= any("centred" in row.cells[0] for row in priors)
        caption = "The priors. Those of coefficients are on the scale of the linear predictor."
        blocks.append(Table(caption, ["Parameter", "Prior"], priors, notes, worded=1))
    return blocks


def _model(result: Result) -> dict[str, str]:
    model, fitted = result.model, result._record
    rows = f"{fitted.rows:,}, at {counted(len(fitted.evaluators), 'site')}."
    if not isinstance(model, Formula):
        origin = result.provenance
        return {"Model": Code(origin.model_file or origin.model or ""), "Rows": rows}
    return {
        "Model": sentence(regression(model)),
        "Formula": Code(model.text),
        "Rows": f"{rows} {sentence(handling_of_gaps(model))}",
    }


def _checks(result: Result) -> dict[str, str]:
    verdict = "Converged" if result.converged else "Not converged"
    facts = {"Convergence": f"{verdict} after {counted(result.rounds, 'round')}."}
    corrected = result._record.corrected
    if not isinstance(result, Posterior):
        return facts
    check = "Not verified." if result.approximate else "Verified."
    if corrected is None:
        return facts | {"Importance check": "None was made."}
    if corrected.effective_size is not None:
        check += f" {corrected.effective_size:,.0f} effective draws"
        check += (
            "." if corrected.pareto_k is None else f", Pareto k {number(corrected.pareto_k, 2)}."
        )
    elif not result.approximate:
        check += " The Gaussian needed no reweighting."
    evidence = f"{number(corrected.log_evidence, 2)} (SE {number(corrected.log_evidence_se, 3)})"
    return facts | {"Importance check": check, "Log evidence": evidence}


def side_by_side(fits: Mapping[str, tuple[Formula, Estimates]]) -> list[Block]:
    """The first fit's first coefficient, in each fit of the same outcome on the same scale."""
    if not fits:
        return []
    first, lead = next(iter(fits.values()))
    rows = {
        title: estimates.quantiles[name]
        for name in lead.effects[:1]
        for title, (model, estimates) in fits.items()
        if name in estimates.effects
        and (_outcome(model), model.link, estimates.scale)
        == (_outcome(first), first.link, lead.scale)
    }
    if len(rows) < 2:
        return []
    warning = Paragraph(
        "A coefficient holds with the other terms of its own model fixed. Where it is part of an "
        "interaction, it holds at the other variable's reference level, or at zero."
    )
    return [warning, *lead.forest(f"The {lead.scale} of {lead.effects[0]} in each fit", rows)]


def _outcome(model: Formula) -> str:
    return "".join(model.text.partition("~")[0].split())

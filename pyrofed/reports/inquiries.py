"""The section of each analysis that is no fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pandas as pd

from pyrofed import plots
from pyrofed.reports.blocks import Block, Caution, Facts, Paragraph, Row, Table
from pyrofed.reports.figures import bars, drawn, forest
from pyrofed.reports.wording import estimate_cells, frame_table, number, percent
from pyrofed.results.checks.leave_one_out import Loo
from pyrofed.results.checks.scoring import Score
from pyrofed.results.drawing import legend_of_intervals
from pyrofed.results.summaries import quantile_levels
from pyrofed.results.table1.layout import MISSING
from pyrofed.survival.estimator import KaplanMeier

OWN_FIGURES = "These are each site's own figures. Ask the sites before they are published."


@dataclass(frozen=True)
class Asked:
    #: Its entry in the plan.
    inquiry: Any
    #: The name of each of its fits → the fit's title.
    fits: Mapping[str, str]
    prob: float

    @property
    def fit(self) -> str:
        return f"“{next(iter(self.fits.values()))}”"


def _table1(table: pd.DataFrame, asked: Asked) -> list[Block]:
    rows = []
    lines = zip(table.index, table.to_numpy().tolist(), strict=True)
    for variable, own in groupby(lines, lambda line: line[0][0]):
        levels = {level: cells for (_, level), cells in own}
        first, *others = levels
        if set(others) <= {MISSING}:  # a measurement, or a yes or no
            rows.append(Row(variable + f": {first}" * bool(first), levels.pop(first)))
        else:
            rows.append(Row(variable, [""] * table.shape[1]))
        rows += [Row(level, cells, is_indented=True) for level, cells in levels.items()]
    by = asked.inquiry.by
    grouping = f", by {'site' if by == 'client' else by}" if by else ""
    notes = ["SMD is the standardised mean difference."] * asked.inquiry.smd
    caption = f"The rows of {asked.fit}{grouping}."
    shown = Table(caption, ["", *table.columns], rows, [*table.attrs["notes"], *notes])
    return [*[Caution(OWN_FIGURES)] * (by == "client"), shown]


def _survival(curves: KaplanMeier, asked: Asked) -> list[Block]:
    caption = f"Kaplan–Meier curves for the rows of {asked.fit}."
    if not curves.is_fine:
        caption += " Events are counted in intervals, within which the curves are interpolated."
    groups = curves.groups.astype({"median": object}).fillna({"median": "not reached"})
    groups["expected"] = [number(count, 1) for count in groups["expected"]]
    headings = {"events": "Events", "expected": "Expected", "median": "Median time"}
    notes = ["Expected is the number of events if all groups had one hazard."]
    if (test := curves.log_rank) is not None:
        notes.append("Log-rank test: χ² = {:.2f} on {} df, p = {:.2g}.".format(*test))
    return [
        drawn(caption, curves.plot, 4 + 0.15 * len(groups)),
        frame_table("The events in each group.", str(groups.index.name), groups, headings, notes),
        *([] if curves.is_fine else [_intervals(curves)]),
    ]


def _intervals(curves: KaplanMeier) -> Table:
    """The figure can give the numbers at risk only where an interval starts at one of its ticks."""
    rows = []
    for group, curve in curves.table.groupby(level=0, sort=False):
        rows.append(Row(str(group)))
        ends = curve.index.get_level_values(1)
        for start, end, row in zip([0, *ends], ends, curve.itertuples(), strict=False):
            band = f"{number(row.lower, 3)} to {number(row.upper, 3)}"
            cells = [number(row.at_risk), number(row.events), number(row.survival, 3), band]
            rows.append(Row(f"{start:g} to {end:g}", cells, is_indented=True))
    band = f"{percent(curves.prob)} interval"
    headings = [str(curves.table.index.names[1]), "At risk", "Events", "Free of the event", band]
    return Table("Each interval: the rows at its start, and the curve at its end.", headings, rows)


def _average(table: pd.DataFrame, asked: Asked) -> list[Block]:
    at = asked.inquiry.at
    fixed = [f"{name} = {value}" for name, value in at.items() if not isinstance(value, list)]
    caption = f"The expected outcome under {asked.fit}, averaged over all its rows"
    caption += f", with {', '.join(fixed)}." if fixed else "."
    rows = [
        Row(str(label), estimate_cells([mean], sd, low, high))
        for label, (mean, sd, low, high) in table.iterrows()
    ]
    notes = ["Each setting is given to every row in turn."] * bool(at)
    if len(at) - len(fixed) == 1:
        notes.append("A minus marks a difference and a slash a ratio, each taken draw by draw.")
    notes.append("For a yes or no, or a level in brackets, the expected outcome is a risk.")
    headings = ["", "Mean", "SD", f"{percent(asked.prob)} interval"]
    settings = table[[any(f": {name} = " in label for name in at) for label in table.index]]
    centres, _, *ends = settings.to_numpy().T
    figure = f"The mean at each setting, with its {percent(asked.prob)} interval."
    return [
        Table(caption, headings, rows, notes),
        *bars(figure, list(settings.index), centres, ends, "average expected outcome"),
    ]


def _comparison(table: pd.DataFrame, asked: Asked) -> list[Block]:
    decimals = {"elpd": 1, "se": 1, "elpd_diff": 1, "se_diff": 1, "weight": 2, "p_loo": 1}
    titles = [asked.fits[name] for name in table.index]
    rows = [
        Row(title, [number(row[column], places) for column, places in decimals.items()])
        for title, (_, row) in zip(titles, table.iterrows(), strict=True)
    ]
    headings = ["Fit", "ELPD", "SE", "Difference", "Its SE", "Weight", "Parameters"]
    note = (
        "ELPD is the expected log predictive density of left-out rows, so higher is better. A "
        "difference within about two standard errors, or under 4, is weak evidence. Weights are "
        "those of stacking, and parameters the effective number."
    )
    centres, errors = table["elpd_diff"].to_numpy(), 2 * table["se_diff"].to_numpy()
    figure = "Each fit's difference from the best, with two standard errors."
    return [
        *_unreliable(table["unreliable"].max()),
        Table("Leave-one-out cross-validation, best first.", headings, rows, [note]),
        *bars(figure, titles, centres, (centres - errors, centres + errors), "difference in ELPD"),
    ]


def _loo(loo: Loo, asked: Asked) -> list[Block]:
    facts = {
        "Fit": asked.fit,
        "ELPD": f"{number(loo.elpd, 1)} (SE {number(loo.se, 1)}), the expected log predictive "
        f"density of {loo.observations:,.12g} left-out observations",
        "Effective parameters": number(loo.p_loo, 1),
    }
    return [*_unreliable(loo.unreliable), Facts(facts)]


def _unreliable(count: float) -> list[Block]:
    text = f"Pareto k is above 0.7 for {count:,.12g} of the observations. Scores may be too high."
    return [Caution(text)] if count else []


def _check(table: pd.DataFrame, asked: Asked) -> list[Block]:
    names = {"mean": "Mean", "sd": "SD", "zeros": "Share of zeros"}
    rows = []
    for name, (observed, replicated, low, high, p) in table.iterrows():
        *centres, _, interval = estimate_cells([observed, replicated], 0.0, low, high)
        rows.append(Row(names.get(name, name), [*centres, interval, number(p, 2)]))
    headings = ["Of the outcome", "Observed", "Replicated", "90% interval", "p"]
    note = "p is the share of replicates above the observed figure. Near 0 or 1 it shows a misfit."
    return [Table(f"The outcome beside replicates from {asked.fit}.", headings, rows, [note])]


def _score(score: Score, asked: Asked) -> list[Block]:
    facts = {
        "Mean log density": f"{number(score.log_density)} (SE {number(score.se)})",
        "Accuracy": "" if score.accuracy is None else f"{score.accuracy:.1%}",
        "Calibration error": number(score.calibration_error),
    }
    blocks: list[Block] = [
        Paragraph(
            f"How well {asked.fit} predicts the {score.observations:,.12g} observations to which "
            "it was fitted. New rows would be predicted less well."
        ),
        Facts(facts),
    ]
    if pd.notna(score.calibration_error):
        caption = "Calibration, with two standard errors."
        blocks.append(drawn(caption, lambda ax: plots.calibration(score, ax)))
    return blocks


def _site_effects(table: pd.DataFrame, asked: Asked) -> list[Block]:
    inquiry = asked.inquiry
    effect = inquiry.site if inquiry.index is None else f"{inquiry.site}[{inquiry.index}]"
    effect += ", exponentiated" * inquiry.exp
    rows = [
        Row(str(site), estimate_cells([median, mean], sd, low, high))
        for site, (mean, sd, low, _, median, _, high) in table.iterrows()
    ]
    headings = ["Site", "Median", "Mean", "SD", f"{percent(asked.prob)} interval"]
    quantiles = dict(zip(map(str, table.index), table.to_numpy()[:, 2:], strict=True))
    figure = f"Each site's value: the {legend_of_intervals(quantile_levels(asked.prob))}."
    return [
        Caution(OWN_FIGURES),
        Table(f"Each site's {effect}, under {asked.fit}.", headings, rows),
        *forest(figure, quantiles, effect, inquiry.exp),
    ]


def _influence(table: pd.DataFrame, asked: Asked) -> list[Block]:
    headings = {"rows": "Rows", "information": "Information", "shift": "Shift"}
    note = (
        "Information is the site's share of the posterior precision. Shift is the most that a "
        "parameter would move without the site, in posterior standard deviations."
    )
    caption = f"How much each site moves {asked.fit}."
    return [Caution(OWN_FIGURES), frame_table(caption, "Site", table, headings, [note])]


#: Kind → its title where the plan gives none, and its blocks.
KINDS: dict[str, tuple[str, Callable[[Any, Asked], list[Block]]]] = {
    "table1": ("Characteristics of the patients", _table1),
    "kaplan_meier": ("Survival curves", _survival),
    "average": ("Averages and contrasts", _average),
    "compare": ("Comparison of the models", _comparison),
    "loo": ("Cross-validation", _loo),
    "check": ("Posterior predictive check", _check),
    "score": ("Accuracy and calibration", _score),
    "site_effects": ("Effects at each site", _site_effects),
    "influence": ("Influence of each site", _influence),
}

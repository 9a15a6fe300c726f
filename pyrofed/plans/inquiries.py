"""A plan's analyses other than fits, each as the call that it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrofed.dictionary.entries import Binary, Columns, Levels
from pyrofed.plans.document import (
    Average,
    Inquiry,
    OutcomeCheck,
    SiteEffects,
    SurvivalCurves,
    Table1,
)
from pyrofed.results.averages.settings import declared_columns
from pyrofed.results.checks.comparison import compare
from pyrofed.results.kaplan_meier import kaplan_meier
from pyrofed.results.summaries import noted, summarise
from pyrofed.results.table1.question import table1


def answer(
    inquiry: Inquiry,
    results: Mapping[str, Any],
    clients: Any,
    prob: float,
    columns: Columns | None = None,
) -> Any:
    """``clients`` have the rows of its fits, whose ``results`` it may need."""
    if isinstance(inquiry, Table1):
        return table1(clients, inquiry.by, inquiry.variables, columns=columns, smd=inquiry.smd)
    if isinstance(inquiry, SurvivalCurves):
        names = inquiry.time, inquiry.event, inquiry.by
        return kaplan_meier(clients, *names, entry=inquiry.entry, columns=columns, prob=prob)
    if inquiry.kind == "compare":
        return compare({name: results[name] for name in inquiry.of}, clients)
    result = results[inquiry.of[0]]
    if isinstance(inquiry, Average):
        averages = result.average(clients, inquiry.at)
        lists = {name: values for name, values in inquiry.at.items() if isinstance(values, list)}
        by_class = _by_class(averages, len(lists), declared_columns(result.model))
        return noted(_contrasts(by_class, lists, prob), result.notes)
    if isinstance(inquiry, SiteEffects):
        return result.site_effects(clients, inquiry.site, inquiry.index, prob, inquiry.exp)
    if isinstance(inquiry, OutcomeCheck) and inquiry.kind == "score":
        return result.score(clients, given=clients, site=inquiry.site)
    if isinstance(inquiry, OutcomeCheck):
        return result.check(clients, site=inquiry.site)
    return result.loo(clients) if inquiry.kind == "loo" else result.influence(clients)


def _by_class(averages: dict[str, Tensor], lists: int, columns: Columns) -> dict[str, Tensor]:
    """The probability of each level of an outcome, under that level's name."""
    named: dict[str, Tensor] = {}
    for outcome, values in averages.items():
        entry = columns.get(outcome)
        if isinstance(entry, Binary | Levels) and values.shape[1 + lists :] == (len(entry.levels),):
            named |= {f"{outcome}[{level}]": values[..., k] for k, level in enumerate(entry.levels)}
        else:
            named[outcome] = values
    return named


def _contrasts(
    averages: dict[str, Tensor], lists: Mapping[str, list[Any]], prob: float
) -> pd.DataFrame:
    """Each setting's average. Along one list, also its difference from the first, and ratio."""
    settings = [
        ", ".join(f"{name} = {value}" for name, value in zip(lists, values, strict=True))
        for values in itertools.product(*lists.values())
    ]
    rows = {}
    for outcome, values in averages.items():
        draws = (
            values.double()
            .cpu()
            .reshape(len(values), len(settings), *values.shape[1 + len(lists) :])
        )
        for place, setting in enumerate(settings):
            rows[f"{outcome}: {setting}" if setting else outcome] = draws[:, place]
        if len(lists) != 1:
            continue
        ((first, *others),) = lists.values()
        for place, value in enumerate(others, 1):
            rows[f"{outcome}: {value} - {first}"] = draws[:, place] - draws[:, 0]
            if (draws > 0).all():
                rows[f"{outcome}: {value} / {first}"] = draws[:, place] / draws[:, 0]
    # The draws are resampled, so their own count says nothing of the Monte Carlo error.
    return summarise(rows, prob, {}, torch.arange(len(draws))).drop(columns=["mcse", "ess"])

"""Fits of one problem, each with its signs and its error against the pooled posterior.

Finished fits are nearly all right. So every exchange's weighted draws count as a fit, and the
correction is also run without parts of it, as a model that it cannot see into would have it.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import pyrofed
from inference.flags.problems import Problem
from inference.flags.reference import pooled_draws
from pyrofed.methods.correction import chains, structure
from pyrofed.methods.correction.diagnostics import Weighted
from pyrofed.results.draws import from_weighted
from pyrofed.solvers.psis import smooth

#: A right fit has each mean and each 5% and 95% quantile within so many sds, and each sd within
#: that factor, as a log. Each limit includes three Monte Carlo errors of the pooled draws.
LIMITS = {"mean": 0.10 + 0.03, "sd": 0.10 + 0.03, "tails": 0.25 + 0.07}
DRAWS = 20_000


def _variants() -> dict[str, AbstractContextManager[Any]]:
    blind = structure.Structure((), (), {})
    return {
        "default": nullcontext(),
        "no chains": mock.patch.object(chains, "MAX_DIM", 0),
        "no structure": mock.patch.multiple(
            structure, _of_prior=lambda *_: blind, record_model=lambda _: None
        ),
    }


def trials(problem: Problem, seed: int) -> Iterator[dict[str, Any]]:
    clients = problem.clients(seed)
    reference = None
    for variant, patch in _variants().items():
        spy = mock.patch.object(
            Weighted, "corrected", autospec=True, side_effect=Weighted.corrected
        )
        with patch, spy as calls, warnings.catch_warnings(action="ignore"):
            pyrofed.fit(problem.model, clients, seed=seed, progress=False)
        fits = [call.args[0] for call in calls.call_args_list]
        if reference is None:
            reference = pooled_draws(problem.model, clients, _resampled(fits[-1])[:1024])
        for weighted in fits:
            row = {"variant": variant, "is_last": weighted is fits[-1], **asdict(weighted.signs)}
            yield row | {"error": _error(_resampled(weighted), reference)}


def _resampled(weighted: Weighted) -> Tensor:
    source = from_weighted(weighted.theta, smooth(weighted.ratios)[0], DRAWS, seed=0)
    return source(torch.arange(DRAWS))


def _error(draws: Tensor, reference: Tensor) -> float:
    """The worst of any kind, as a multiple of its limit."""

    def tails(values: Tensor) -> Tensor:
        return values.sort(0).values[[len(values) // 20, -len(values) // 20]]

    sd = reference.std(0)
    errors = {
        "mean": (draws.mean(0) - reference.mean(0)) / sd,
        "sd": (draws.std(0) / sd).log(),
        "tails": (tails(draws) - tails(reference)) / sd,
    }
    return max(float(errors[kind].abs().max()) / limit for kind, limit in LIMITS.items())

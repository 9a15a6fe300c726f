"""The draws behind `summary` and the forest plots, so that a table and its figure agree."""

from __future__ import annotations

import torch
from torch import Tensor

from pyrofed.gaussians.noise import balanced_normals
from pyrofed.model.priors.prior import Prior
from pyrofed.results.draws import from_weighted
from pyrofed.results.fit_record import FitRecord

SUMMARY_DRAWS = 20_000
#: A summary of a large model takes fewer draws, so as to hold no more numbers than this.
SUMMARY_NUMBERS = 20_000_000


def summary_draws(prior: Prior, fitted: FitRecord) -> tuple[list[dict[str, Tensor]], Tensor]:
    """The latents and then any deterministic sites, which may have fewer, and each draw's chain."""
    q = fitted.gaussian
    count = max(200, min(SUMMARY_DRAWS, SUMMARY_NUMBERS // q.dim))
    corrected = fitted.corrected
    chain = torch.arange(count)
    if corrected is None or corrected.draws is None or corrected.log_weights is None:
        theta = q.draws(balanced_normals(count, q.dim, 0))
    else:
        atoms = torch.arange(len(corrected.draws))
        picks = from_weighted(atoms, corrected.log_weights, count, seed=0)(torch.arange(count))
        theta = corrected.draws[picks]
        chain = picks if corrected.chain is None else corrected.chain[picks]
    parts = [prior.constrain(theta)]
    if size := prior.deterministics.size:
        parts.append(prior.deterministics.values(theta[: max(200, SUMMARY_NUMBERS // (4 * size))]))
    return parts, chain

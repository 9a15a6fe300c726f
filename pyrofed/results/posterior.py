"""The result of a method that finds a posterior."""

from __future__ import annotations

import itertools
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import SettingsError, require
from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import balanced_normals, derive_seed, normals, permutation, uniforms
from pyrofed.methods.correction import Corrected
from pyrofed.results.guides import FittedGaussian, Guide
from pyrofed.results.result import Result, require_count
from pyrofed.results.tables import noted, summarise

SUMMARY_DRAWS = 20_000
#: A summary of a large model takes fewer draws, so as to hold no more numbers than this.
SUMMARY_NUMBERS = 20_000_000


class Posterior(Result):
    """The posterior of the shared sites, given all clients' data."""

    def sample(self, n: int = 1000, given: Any = None, seed: int = 0) -> dict[str, Tensor]:
        """Site → (n, *shape), constrained."""
        require_count("n", n)
        with self._scope(seed):
            return self._in_dtype(self._prior.constrain(self._theta(n, seed)))

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """The mean, the standard deviation and a central interval of each scalar."""
        require(0 < prob < 1, f"`prob` must lie between 0 and 1, not {prob!r}.")
        q = self._findings.gaussian
        count = max(200, min(SUMMARY_DRAWS, SUMMARY_NUMBERS // q.dim))
        with self._scope():
            weighted = self._weighted[0] is not None
            theta = (
                self._theta(count, 0) if weighted else q.draws(balanced_normals(count, q.dim, 0))
            )
            return noted(summarise(self._prior.constrain(theta), prob), self.notes)

    @property
    def guide(self) -> Guide:
        """A Pyro guide that draws as `sample` does, for `Predictive`."""
        return Guide(self._prior, self._findings.gaussian, *self._weighted)

    @property
    def gaussian(self) -> FittedGaussian:
        q, layout = self._findings.gaussian, self._prior.shared
        ends = itertools.pairwise(itertools.accumulate(layout.sizes, initial=0))
        slices = {name: slice(*pair) for name, pair in zip(layout.shapes, ends, strict=True)}
        precision = q.precision if isinstance(q, FullGaussian) else q.entries(q.precision)
        return FittedGaussian(q.loc.clone(), precision.clone(), slices, Guide(self._prior, q))

    @property
    def log_evidence(self) -> float:
        """log p(all clients' data). Under a flat prior it has an arbitrary constant."""
        return self._correction().log_evidence

    @property
    def log_evidence_se(self) -> float:
        """The Monte Carlo standard error of `log_evidence`."""
        return self._correction().log_evidence_se

    @property
    def approximate(self) -> bool:
        """False only if the importance correction has verified this posterior. See `notes`."""
        corrected = self._findings.corrected
        return corrected is None or corrected.doubt is not None or not self.converged

    @property
    def notes(self) -> list[str]:
        notes, found = super().notes, self._findings
        if not isinstance(found.gaussian, FullGaussian):
            notes.append(
                f"Approximate: the guide is {found.gaussian.family}, so these intervals ignore "
                "correlation and can be much too narrow."
            )
        elif found.corrected is None:
            notes.append("Approximate: this is the Gaussian, without the importance correction.")
        elif found.corrected.doubt:
            notes.append(f"Approximate: {found.corrected.doubt}.")
        return notes

    def _correction(self) -> Corrected:
        if self._findings.corrected is None:
            raise SettingsError(
                "The log evidence comes from the importance correction, which needs a converged "
                "fit with a full guide and `correct=True`."
            )
        return self._findings.corrected

    @property
    def _weighted(self) -> tuple[Tensor | None, Tensor | None]:
        corrected = self._findings.corrected
        return (None, None) if corrected is None else (corrected.draws, corrected.log_weights)

    def _theta(self, count: int, seed: int) -> Tensor:
        q, (draws, log_weights) = self._findings.gaussian, self._weighted
        seed = derive_seed(seed, "sample")
        if draws is None or log_weights is None:
            return q.draws(normals((count, q.dim), seed))
        # Systematic resampling repeats no draw more often than its weight demands.
        order = permutation(len(draws), seed)
        marks = (uniforms((1,), seed) + permutation(count, seed + 1)) / count
        picks = torch.searchsorted(log_weights[order].softmax(0).cumsum(0), marks)
        return draws[order[picks.clamp(max=len(draws) - 1)]]

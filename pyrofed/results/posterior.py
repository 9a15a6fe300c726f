"""The result of a method that finds a posterior."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from torch import Tensor

from pyrofed.errors import SettingsError, require, require_count
from pyrofed.gaussians.families import FullGaussian
from pyrofed.methods.correction.diagnostics import Corrected
from pyrofed.model.inputs.data import Bound, Model, prepare_constants
from pyrofed.model.priors.prior import Prior
from pyrofed.results.asking import AsksClients
from pyrofed.results.context import Context
from pyrofed.results.draws import Source, from_gaussian, from_weighted
from pyrofed.results.estimate import Estimate
from pyrofed.results.export.inference_data import Variable, plate_axes, to_arviz
from pyrofed.results.export.row_groups import Settings, export_clients, export_data
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.guides import FittedGaussian, Guide
from pyrofed.results.ratios import Exp, chosen_sites, exponentiated, note_on_ratios
from pyrofed.results.sensitivity.other_prior import other_prior
from pyrofed.results.sensitivity.reweighting import reweighted
from pyrofed.results.summaries import noted, require_probability, summarise
from pyrofed.results.summary_draws import summary_draws
from pyrofed.results.survival_curves import Patients, cox_family, survival_curves
from pyrofed.survival.curves import Curves


class Posterior(AsksClients):
    """The posterior of the shared sites, given all clients' data."""

    def sample(self, n: int = 1000, given: Any = None, seed: int = 0) -> dict[str, Tensor]:
        """Site → (n, *shape), constrained. ``given`` a client's data, its local sites too.

        The `pyro.deterministic` sites that follow from those, without data, are included.
        """
        require_count("n", n)
        with self._scope(seed):
            context = self._context(n, seed)
            draws = context.reported()
            if given is not None:
                client = self._given(given)
                draws |= context.reported_local(client, context.local_draws(client))
            return self._in_dtype(draws)

    def with_prior(
        self, model: Model | Mapping[str, Any], constants: Mapping[str, Any] | None = None
    ) -> Posterior:
        """The posterior under a model that differs only in the prior of its shared sites.

        The draws are weighted by the ratio of the two priors, so no client is asked anything.

        Args:
            model: The model with the other prior. For a formula, new `priors` will do.
            constants: New values for some of the fit's `constants`.

        Raises:
            ModelError: The models differ in more than that prior.
            SettingsError: The answer would be inaccurate, as when the new prior moves the
                posterior far. The new model then needs a fit of its own.
        """
        require(
            not self.approximate,
            f"Only a verified posterior can be reweighted. {' '.join(self.notes)}",
        )
        with self._scope():
            prior = other_prior(self._prior, model, prepare_constants(constants))
            return Posterior(prior, reweighted(self._prior, self._record, prior))

    def survival(
        self,
        patients: Any = None,
        times: Sequence[float] | None = None,
        given: Any = None,
        prob: float = 0.95,
        draws: int = 2000,
        seed: int = 0,
    ) -> Curves:
        """Survival curves under a Cox formula: the posterior median, with a band.

        Args:
            patients: A DataFrame or a mapping of the covariates, with one row for each curve.
            times: Where to give the curves. The default runs through all the follow-up.
            given: A client's own rows, for the curves at that client. A formula with ``strata``
                needs them. Otherwise the curves are those at a new client.
            prob: The chance that the band covers, at each time alone.
            draws: The number of posterior draws.
            seed: The same seed gives the same curves.
        """
        rows = Patients.of(cox_family(self._prior), patients)
        with self._scope(seed):
            new, known = self._new_data(rows.with_time, given)
            return survival_curves(self._context(draws, seed), rows, new, known, times, prob)

    def to_arviz(
        self,
        draws: int = 4000,
        given: Any = None,
        data: Any = None,
        seed: int = 0,
        clients: Any = None,
    ) -> Any:
        """Draws for ArviZ, as one chain in which the repeats of a weighted draw stand together.

        Args:
            draws: The number of draws.
            given: A client's data, to include its local sites.
            data: Rows to predict. If they have outcomes, those and their log likelihood are
                included too.
            seed: The same seed gives the same draws.
            clients: The fitted clients, in place of ``given`` and ``data``. Each has its own
                local sites, and their rows follow one another.
        """
        require_count("draws", draws)
        require(
            clients is None or (given is None and data is None),
            "Pass either `clients`, or `given` and `data`.",
        )
        with self._scope(seed):
            context = Context(self._prior, draws, self._source(draws, seed, shuffled=False))
            sites = self._prior.sites | self._prior.deterministics.shared
            shared = self._in_dtype(context.reported())
            settings = Settings(self._dtype, self._record.temperature, seed)
            if clients is None:
                export = export_data(context, *self._rows(data, given), settings)
            else:
                export = export_clients(context, clients, self._labels, settings)
        posterior = {n: Variable(values, plate_axes(sites.get(n))) for n, values in shared.items()}
        groups = export.groups | {"posterior": posterior | export.groups.get("posterior", {})}
        return to_arviz(groups, self._labels | export.labels, self.notes + export.notes)

    def _rows(self, data: Any, given: Any) -> tuple[Bound | None, Bound | None]:
        if data is None:
            return None, None if given is None else self._given(given)
        return self._new_data(data, given)

    def summary(self, prob: float = 0.9, exp: Exp = False) -> pd.DataFrame:
        """The mean, the standard deviation and a central interval of each scalar of `sample`.

        ``mcse`` is the Monte Carlo error of the mean, and ``ess`` the number of independent draws
        that would have that error. Neither counts what `notes` warns of.

        Args:
            prob: The interval's probability.
            exp: True exponentiates the draws of the coefficients, for odds, rate or hazard
                ratios. Scales, cutpoints and the like stay as they are. It may name sites instead.
        """
        require_probability(prob)
        with self._scope():
            parts, chain = summary_draws(self._prior, self._record)
            sites = [name for part in parts for name in part]
            chosen = chosen_sites(exp, self._prior, sites)
            tables = [summarise(exponentiated(p, chosen), prob, self._labels, chain) for p in parts]
            notes = [note_on_ratios(chosen, sites)] if exp else []
            return noted(pd.concat(tables), notes + self.notes)

    def at_mean(self) -> Estimate:
        """The point at the mean of `gaussian`, such as one network in place of an ensemble.

        Saving it saves this whole posterior.
        """
        return Estimate(self._prior, self._record)

    @property
    def guide(self) -> Guide:
        """A Pyro guide that draws as `sample` does, for `Predictive`."""
        return Guide(self._prior, self._record.gaussian, *self._weighted)

    @property
    def gaussian(self) -> FittedGaussian:
        """The fitted Gaussian before the correction, over the unconstrained shared sites."""
        q = self._record.gaussian
        layout = self._prior.shared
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
        corrected = self._record.corrected
        return corrected is None or corrected.doubt is not None or not self.converged

    @property
    def notes(self) -> list[str]:
        notes = super().notes
        fitted = self._record
        if not isinstance(fitted.gaussian, FullGaussian):
            notes.append(
                f"Approximate: the guide is {fitted.gaussian.family}, so these intervals ignore "
                "correlation and can be much too narrow."
            )
        elif fitted.corrected is None:
            notes.append("Approximate: this is the Gaussian, without the importance correction.")
        elif fitted.corrected.doubt:
            notes.append(f"Approximate: {fitted.corrected.doubt}.")
        return notes

    def _correction(self) -> Corrected:
        if self._record.corrected is None:
            raise SettingsError(
                "The log evidence comes from the importance correction, which needs a converged "
                "fit with a full guide and `correct=True`."
            )
        return self._record.corrected

    @property
    def _weighted(self) -> tuple[Tensor | None, Tensor | None]:
        corrected = self._record.corrected
        return (None, None) if corrected is None else (corrected.draws, corrected.log_weights)

    def _source(self, count: int, seed: int, shuffled: bool = True) -> Source:
        draws, log_weights = self._weighted
        if draws is None or log_weights is None:
            return from_gaussian(self._record.gaussian, seed)
        return from_weighted(draws, log_weights, count, seed, shuffled)


def result_of(prior: Prior, fitted: FitRecord) -> Posterior | Estimate:
    return (Estimate if prior.program.point else Posterior)(prior, fitted)

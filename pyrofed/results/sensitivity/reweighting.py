"""The posterior under another prior: the old draws, weighted by the ratio of the two priors."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.errors import ModelError, SettingsError
from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.gaussians.noise import balanced_normals
from pyrofed.methods.correction.diagnostics import TRUST, Corrected
from pyrofed.model.priors.prior import Prior
from pyrofed.results.fit_record import FitRecord
from pyrofed.results.provenance import Provenance
from pyrofed.results.saved.storage import has_other_prepare
from pyrofed.results.sensitivity.other_prior import (
    COMPARED_POINTS,
    NEEDS_FIT,
    differing_term,
    unconstrained,
)
from pyrofed.solvers.monte_carlo import least_effective_size, standard_errors
from pyrofed.solvers.psis import effective_size, smooth

#: This many effective draws give a mean to within 0.05 sds. With a smaller share of them all, the
#: new posterior lies where the old one has few.
ENOUGH_DRAWS = 400
LEAST_SHARE = 0.04
#: Where the Gaussian stands it gives between so many draws, the more the fewer its dimensions.
FEWEST_DRAWS, MOST_DRAWS, MOST_NUMBERS = 4096, 16_384, 2**21
#: Above this Pareto k the weights have no variance, and no new draws can be had to make up for it.
FINITE_VARIANCE = 0.5
#: A posterior is near an edge of its support if, made so much wider, so much of it would cross.
STRETCH, CROSSING = 1.5, 0.001
#: In posterior sds: the most error that may come of trusting a Gaussian beyond its bulk.
TAIL_ERROR = 0.1
#: No check of a Gaussian rests on more pairs of draws.
MOST_PAIRS = 4096


def reweighted(old: Prior, fitted: FitRecord, new: Prior) -> FitRecord:
    """``fitted`` must be a verified posterior."""
    if has_other_prepare(new.model, fitted.provenance):
        raise ModelError(f"The new model's file prepares the data in another way. {NEEDS_FIT}")
    before = fitted.corrected
    assert before is not None
    theta, log_weights, chain = _draws(fitted.gaussian, before)
    values, jacobians = old.change_variables(theta)
    _require_covered(old, new, values, log_weights.exp())
    moved = unconstrained(new, values)
    inside = moved.isfinite().all(1)
    if inside.sum() < ENOUGH_DRAWS:
        raise _untrusted(f"only {int(inside.sum())} of its draws lie in the new prior's support")
    points = inside.nonzero()[:COMPARED_POINTS, 0]
    if site := differing_term(old, new, theta[points], moved[points]):
        raise ModelError(
            f"The new model differs in more than the prior of its shared sites: the density of "
            f"site {site!r}, which clients compute, is not the same. {NEEDS_FIT}"
        )
    log_ratios = torch.full_like(log_weights, -math.inf)
    log_ratios[inside] = (
        _log_prior(new, moved[inside], new.change_variables(moved[inside])[1])
        - _log_prior(old, theta, jacobians)[inside]
    )
    log_evidence, error = _evidence_ratio(log_ratios, log_weights, chain)
    raw = log_weights + log_ratios
    kept = raw > -math.inf
    smoothed, pareto_k = smooth(raw[kept])
    size = _trusted_size(moved[kept], raw[kept], smoothed, float(pareto_k), chain[kept])
    # A fit that only just had enough draws can still be moved a little.
    needed = (_draws_for_means(theta, log_weights, chain) / 2).clamp(max=ENOUGH_DRAWS)
    if (is_short := _draws_for_means(moved[kept], smoothed, chain[kept]) < needed).any():
        site = new.shared.site_at(int(is_short.nonzero()[0]))
        raise _untrusted(f"a few draws of {site!r} would carry too much of the weight")
    if before.draws is None:
        _require_in_bulk(fitted.gaussian, before, theta[kept], smoothed.exp())
    corrected = Corrected(
        moved[kept],
        smoothed,
        before.log_evidence + log_evidence,
        math.hypot(before.log_evidence_se, error),
        size,
        float(pareto_k),
        chain=chain[kept],
    )
    return replace(
        fitted,
        specification=new.specification,
        gaussian=_matching_gaussian(moved[kept], smoothed.exp()),
        corrected=corrected,
        provenance=Provenance.now(new, fitted.provenance.seed or 0),
    )


def _draws(q: Gaussian, corrected: Corrected) -> tuple[Tensor, Tensor, Tensor]:
    """The posterior's draws, their normalised log weights, and their chains."""
    if corrected.draws is None or corrected.log_weights is None:
        count = max(FEWEST_DRAWS, min(MOST_DRAWS, MOST_NUMBERS // (2 * q.dim) * 2))
        theta = q.draws(balanced_normals(count, q.dim, 0))
        return theta, torch.zeros(count).log_softmax(0), torch.arange(count)
    chain = torch.arange(len(corrected.draws)) if corrected.chain is None else corrected.chain
    return corrected.draws, corrected.log_weights.log_softmax(0), chain


def _log_prior(prior: Prior, theta: Tensor, jacobians: dict[str, Tensor]) -> Tensor:
    """Of the constrained values, since the two priors may map them differently."""
    return -prior.values(theta[None])[0] - torch.stack(list(jacobians.values())).sum(0)


def _require_covered(old: Prior, new: Prior, values: dict[str, Tensor], weights: Tensor) -> None:
    """No weight can show what lies beyond an edge that only the old prior has."""
    means = {name: torch.tensordot(weights, draws, 1) for name, draws in values.items()}
    stretched = {name: means[name].lerp(draws, STRETCH) for name, draws in values.items()}
    opened = unconstrained(old, stretched).isnan() & ~unconstrained(new, stretched).isnan()
    crossing = weights @ opened.double()
    if crossing.max() > CROSSING:
        site = old.shared.site_at(int(crossing.argmax()))
        raise _untrusted(f"the new prior allows values of {site!r} that the old one cut off")


def _evidence_ratio(log_ratios: Tensor, log_weights: Tensor, chain: Tensor) -> tuple[float, float]:
    """The log of the priors' mean ratio under the old posterior, and its standard error."""
    log_mean = (log_weights + log_ratios).logsumexp(0)
    if not log_mean.isfinite():
        raise _untrusted("the new prior's density is zero or undefined at its draws")
    relative = (log_ratios - log_mean).exp()
    return float(log_mean), float(standard_errors(relative[:, None], log_weights.exp(), chain))


def _trusted_size(
    theta: Tensor, raw: Tensor, smoothed: Tensor, pareto_k: float, chain: Tensor
) -> float:
    """The effective number of draws, if the weights can be trusted."""
    size = float(effective_size(smoothed))
    enough = max(ENOUGH_DRAWS, LEAST_SHARE * len(theta))
    if size < enough:
        raise _untrusted(
            f"the new prior moves it so far that {size:.0f} effective draws remain, where "
            f"{enough:.0f} are needed"
        )
    if pareto_k > FINITE_VARIANCE and raw.softmax(0).max() > TRUST.heavy_weight:
        raise _untrusted(
            f"the new prior lets it spread beyond the old draws (Pareto k {pareto_k:.2f})"
        )
    if len(chain.unique()) < len(chain):
        least = least_effective_size(theta, smoothed.exp(), chain)
        if least < ENOUGH_DRAWS:
            raise _untrusted(f"the new prior leaves one value only {least:.0f} effective draws")
    return size


def _draws_for_means(theta: Tensor, log_weights: Tensor, chain: Tensor) -> Tensor:
    """For each coordinate, the independent draws that would give its mean as well."""
    weights = log_weights.exp()
    variance = weights @ (theta - weights @ theta).square()
    return variance / standard_errors(theta, weights, chain).square()


def _require_in_bulk(q: Gaussian, corrected: Corrected, theta: Tensor, weights: Tensor) -> None:
    """A Gaussian that stands for the posterior was checked only where its own draws fall.

    At worst all of its misfit m is skewness along the move. A move of z sds then errs by
    3 m z² / √6 of them.
    """
    assert isinstance(q, FullGaussian)
    pairs = MOST_PAIRS if corrected.effective_size is None else corrected.effective_size / 2
    misfit = min(TRUST.negligible_misfit, corrected.log_evidence_se * math.sqrt(pairs))
    shift = float(((weights @ theta - q.loc) @ q.cholesky).norm())
    if 3 * misfit * shift**2 / math.sqrt(6) > TAIL_ERROR:
        raise _untrusted(
            f"the new prior moves it by {shift:.1f} standard deviations, to where the fit did not "
            "check its Gaussian"
        )


def _matching_gaussian(theta: Tensor, weights: Tensor) -> FullGaussian:
    loc = weights @ theta
    covariance = (theta - loc).T * weights @ (theta - loc)
    return FullGaussian(loc, torch.cholesky_inverse(torch.linalg.cholesky(covariance)))


def _untrusted(reason: str) -> SettingsError:
    return SettingsError(
        f"This posterior cannot be reweighted accurately: {reason}. Fit the new model instead. "
        "To try many priors, fit the widest of them, since narrowing a prior works best."
    )

"""The likelihood of made-up rows. From it the server learns a model's shape, without any data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.gaussians.noise import uniforms
from pyrofed.io.records import map_tensors
from pyrofed.model.inputs.data import Bound
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs import kernels
from pyrofed.model.runs.batch import EVALUATORS, OVER_DRAWS, Batch
from pyrofed.model.runs.fastest import fastest_agreeing
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Sites, at, free_values, near_centre, with_role
from pyrofed.model.runs.rows import rows_apart
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.runs.supports import base_support, declared_support
from pyrofed.model.runs.terms import log_terms
from pyrofed.model.validation.made_up import Form, wave

#: Enough for most combinations of zeros, ones and proportions in three columns.
ROWS = 96
#: Wide rows are costly, so there are fewer of them, down to a quarter, to stay within these cells.
CELLS = 2000
#: Outcomes are stretched or shrunk by up to this many powers of ten, and counts by those of two.
MAGNITUDES = 8
#: Torch clamps probabilities, so those this near to 0 or 1 say nothing.
CLAMPED = 1e-7
#: A parameter this small has lost digits, and its log would show false bends.
SUBNORMAL = torch.finfo(torch.float64).tiny


@dataclass(frozen=True)
class Terms:
    """Each has an axis of points, and then one of the terms of the likelihood."""

    #: NaN for an outcome that is outside its support.
    losses: Tensor
    #: Of each term's distribution. One that has no moments has its loss in place of a mean.
    means: Tensor
    log_variances: Tensor
    #: Whether the term is that of an outcome, and not of a local site.
    is_observed: Tensor


@dataclass(frozen=True, eq=False)
class StandIn:
    prior: Prior
    bound: Bound
    #: A run at the centre of the shared sites.
    sites: Sites

    @classmethod
    def of(cls, prior: Prior, local_radius: float) -> StandIn | None:
        """None if the model cannot be run so. Local sites lie this far off their centres."""
        choose = at(prior.shared.unpack(prior.centre), near_centre(local_radius, seed=0))

        def on(made_up: Callable[[], Bound], index: str | None) -> StandIn:
            filled = _filled(made_up(), _distant_ranges(prior))
            if index is not None:
                filled = filled.given({index: torch.zeros_like(filled.arguments[index])})
            return cls(prior, filled, prior.program.run(filled, choose))

        # A model may insist on its number of rows, or have an index into just one group.
        bounds = (lambda: _lengthened(prior), lambda: prior.made_up)
        indices = [k for k, tensor in prior.made_up.tensors.items() if tensor.dtype == torch.long]
        ways = (partial(on, bound, index) for index in (None, *indices) for bound in bounds)
        return fastest_agreeing(ways)[0]

    @property
    def latents(self) -> dict[str, Tensor]:
        """The unconstrained values of the shared sites in their layout's order, then the local."""
        return self.prior.shared.unpack(self.prior.centre) | free_values(self.sites, Role.LOCAL)

    def terms(self, points: Tensor) -> Terms | None:
        """At rows of all the `latents`, in a model that sums out no site. None if it fails."""

        def read(sites: Sites) -> tuple[Tensor, ...]:
            counted = with_role(self.likelihood(sites), Role.OBSERVED, Role.LOCAL).values()
            return tuple(map(torch.cat, zip(*map(_terms_of, counted), strict=True)))

        with rows_apart():  # far out, sums over risk sets underflow and would show false bends
            parts = self._at(points, read)
        return None if parts is None else Terms(*parts)

    def losses(self, theta: Tensor) -> Tensor | None:
        """(draws, terms) at draws of the shared sites, with discrete sites summed out."""

        def read(sites: Sites) -> Tensor:
            counted = with_role(self.likelihood(sites), Role.OBSERVED, Role.SUMMED)
            terms = log_terms(counted, self.prior.specification.program).values()
            return -torch.cat([part.flatten() for part in terms])

        latents = self.latents
        local = Layout.of(latents).pack(latents)[self.prior.shared.dim :]
        return self._at(torch.cat([theta, local.expand(len(theta), -1)], 1), read)

    def likelihood(self, sites: Sites) -> Sites:
        """Less the factors that are really priors."""
        return {n: site for n, site in sites.items() if n not in self.prior.specification.factors}

    def _at(self, points: Tensor, read: Any) -> Any:
        program = self.prior.specification.program
        layout = Layout.of(self.latents)

        def under(evaluator: Any) -> Any:
            batch = Batch(program, evaluator, [self.bound], layout, Layout({}), work=ROWS)
            return batch.over_draws(lambda x: read(batch.run(x, torch.zeros(0), {})), points)

        return fastest_agreeing(partial(under, e) for e in (*OVER_DRAWS, EVALUATORS[-1]))[0]


def _terms_of(site: ModelSite) -> tuple[Tensor, ...]:
    """The fields of `Terms`, for one site at one point."""
    fn = site.unwrapped()[0]
    support = declared_support(fn)
    is_scored = support is not None and site.value.numel() > 0
    if is_scored and site.role is Role.OBSERVED and not fn.event_shape:
        site = replace(site, message=site.message | {"value": _stretched(site.value, support)})
    losses = -site.log_prob()
    if is_scored:
        losses = losses.where(support.check(site.value), math.nan)
    if kernels.is_given_probs(fn):
        losses = losses.where((fn.probs - 0.5).abs() < 0.5 - CLAMPED, math.nan)
    for parameter in vars(fn).values():
        if isinstance(parameter, Tensor) and parameter.shape == losses.shape:
            losses = losses.where((parameter == 0) | (parameter.abs() > SUBNORMAL), math.nan)
    means, log_variances = losses, torch.zeros(0)
    with suppress(NotImplementedError, ModelError):  # it has no moments
        if not isinstance(fn, torch.distributions.Categorical):  # whose moments are NaN
            means, log_variances = fn.mean, fn.variance.log()
    is_observed = torch.full((losses.numel(),), site.role is Role.OBSERVED)
    return losses.flatten(), means.flatten(), log_variances.flatten(), is_observed


def _stretched(outcomes: Tensor, support: Any) -> Tensor:
    """Of any size and sign. A bend in a model's curve shows only to outcomes on one side."""
    size, direction, side = (_lots(outcomes.shape, stride) for stride in (1, 7, 11))
    powers = (1 + MAGNITUDES) ** size - 1
    if support.is_discrete:
        stretched = outcomes * (2**powers).long()
    else:
        stretched = outcomes * 10 ** torch.where(direction < 0.5, -powers, powers)
        stretched = stretched.where((side < 0.5) | ~support.check(-stretched), -stretched)
    return stretched.where(support.check(stretched), outcomes)


def _lots(shape: torch.Size, stride: int) -> Tensor:
    """Fixed numbers in (0, 1), which are the same at every point."""
    return wave(shape.numel() * stride, 0)[::stride].reshape(shape)


def columns_in(prior: Prior) -> int:
    """The numbers in one row of a client's data."""
    forms = prior.specification.forms.values()
    by_row = (f.shape[1:] for f in forms if isinstance(f, Form) and f.shape[:1] == (None,))
    return sum(math.prod(size or 1 for size in shape) for shape in by_row)


def _lengthened(prior: Prior) -> Bound:
    arguments = dict(prior.made_up.arguments)
    rows = max(ROWS // 4, min(ROWS, CELLS // max(1, columns_in(prior))))
    for key, form in prior.specification.forms.items():
        if form == Form("count"):
            arguments[key] = rows
        elif isinstance(form, Form) and form.shape[:1] == (None,):
            arguments[key] = arguments[key][:1].expand(rows, *form.shape[1:])
    return replace(prior.made_up, arguments=arguments)


def _distant_ranges(prior: Prior) -> list[tuple[float, float]]:
    """Where sites lie whose bounds keep them from the unit interval, as a year of change does."""
    ranges = []
    for name in prior.shared.shapes:
        site = prior.sites[name]
        support = base_support(declared_support(site.message["fn"]))
        lowest = torch.as_tensor(getattr(support, "lower_bound", -math.inf)).max()
        highest = torch.as_tensor(getattr(support, "upper_bound", math.inf)).min()
        if site.transform is not None and site.free is not None and (lowest >= 1 or highest <= 0):
            ends = (site.transform(site.free + side).mean() for side in (-2, 2))
            ranges.append((float(next(ends)), float(next(ends))))
    return ranges


def _filled(bound: Bound, ranges: list[tuple[float, float]]) -> Bound:
    """With zeros, ones and proportions at random, which suit outcomes, weights and exposures."""
    seeds = itertools.count()
    lows, highs = torch.tensor([(0.0, 0.0), (1.0, 1.0), (0.0, 1.0), *ranges]).T

    def fill(tensor: Tensor) -> Tensor:
        lot, share = uniforms((2, *tensor.shape), next(seeds))
        kind = (lot * (len(lows) if tensor.is_floating_point() else 2)).long()
        share = share.where(kind != 2, share**4)  # many proportions are tiny
        return torch.lerp(lows[kind], highs[kind], share).to(tensor.dtype)

    return replace(bound, arguments=map_tensors(fill, bound.arguments))

"""Proposals for a posterior that is near its Gaussian, or has few dimensions: Student-t mixtures.

Their densities are known, so the draws of all exchanges are pooled, and weighted as draws from the
mixture of all the proposals.
"""

from __future__ import annotations

import math
from dataclasses import replace
from enum import Enum, auto

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import record
from pyrofed.methods.correction import polynomial
from pyrofed.methods.correction.diagnostics import TRUST, Weighted
from pyrofed.methods.correction.effort import (
    COSTLY,
    ENOUGH,
    MAX_NUMBERS,
    SKEWED,
    SURPLUS,
    cost,
    direct_aim,
)
from pyrofed.methods.correction.proposals import Mixture, adapt
from pyrofed.methods.correction.requests import Draws, DrawsReply, log_joint_at
from pyrofed.methods.protocol import JointAtDraws, Progress, Server
from pyrofed.model.runs.supports import base_support, declared_support

#: A scale whose log has an sd above UNCERTAIN gets draws in its lower tail, up to this many scales.
UNCERTAIN = 0.2
MAX_LOWER_TAILS = 6
MAX_EXCHANGES = 7
#: If the draws are still not usable after this many exchanges, more will not help. In many
#: dimensions a mixture has too few draws to adapt to, and any doubt ends it after the second.
PATIENCE = 4
PATIENCE_IN_MANY_DIMENSIONS = 2
MAX_DRAWS = 8192
#: Above this Pareto k, heavy weights hint at a tail that the draws have only touched. It is
#: followed for up to this many exchanges, though there may be no cause for a flag.
FINITE_VARIANCE = 0.5
TAIL_EXCHANGES = 3
#: Where draws are costly, a polynomial is tried if its *pilot*, the draws that it is fitted to, is
#: at most this share of the draws that it would save.
PILOT_SHARE = 0.4
POLYNOMIAL_DRAWS = 6000
#: A mode with less of the weight gets no further draws.
NEGLIGIBLE_MASS = 1e-3


class Phase(Enum):
    #: A few draws are out, to which a polynomial will be fitted.
    PILOT = auto()
    #: Draws are added until enough of them are effective.
    SAMPLING = auto()


@record("Pool", added=["other_modes"])
class Pool:
    """The draws so far, and the proposals that they and the outstanding ones come from."""

    guide: FullGaussian
    proposals: Mixture
    theta: Tensor
    log_joint: Tensor
    exchanges: int
    #: In effective draws.
    aim: float
    #: During a pilot: the proposal to go on with if the polynomial fails.
    reserve: Mixture | None = None
    other_modes: tuple[FullGaussian, ...] = ()

    @property
    def phase(self) -> Phase:
        return Phase.SAMPLING if self.reserve is None else Phase.PILOT


def start(
    server: Server, modes: tuple[FullGaussian, ...], joint: JointAtDraws | None, misfit: float
) -> Progress:
    """``modes`` begins with the fitted Gaussian, which has this ``misfit`` at the joint's draws."""
    guide, *others = modes
    aim = direct_aim(server, math.inf if others else misfit)
    count = min(aim * SURPLUS * math.exp(min(misfit**2, 0.5)), _most_draws(server))
    share = 1 / 2 if others else 1
    proposal = _with_lower_tails(guide, _uncertain_scales(server, guide), count * share)
    for mode in others:
        scales = _uncertain_scales(server, mode)
        proposal += _with_lower_tails(mode, scales, count * share / len(others))
    if joint is not None and not server.integrates:
        proposal = _with_wide_draws(proposal, guide, joint.prior_precision)
    pool = Pool(
        guide, proposal, torch.zeros(0, guide.dim), torch.zeros(0), 0, aim, None, (*others,)
    )
    share = polynomial.draws_needed(guide.dim) / count
    if cost(server) >= COSTLY and share <= PILOT_SHARE and misfit < SKEWED and not others:
        counts = 2 * (proposal.counts * share / 2).ceil().long()
        pool = replace(pool, proposals=replace(proposal, counts=counts), reserve=proposal)
    return Progress(_request(server, pool.proposals, 0), None, pool, {})


def server_step(server: Server, progress: Progress, total: DrawsReply) -> Progress:
    pool: Pool = progress.memory
    fresh = progress.request.theta
    pool = replace(
        pool,
        theta=torch.cat([pool.theta, fresh]),
        log_joint=torch.cat([pool.log_joint, log_joint_at(server, fresh, total)]),
        exchanges=pool.exchanges + 1,
    )
    ratios = pool.log_joint - pool.proposals.log_prob(pool.theta)
    weighted = Weighted(pool.guide, pool.theta, pool.log_joint, ratios)
    step = _after_pilot if pool.phase is Phase.PILOT else _after_sampling
    figures = {"effective_size": weighted.size, "pareto_k": weighted.pareto_k}
    return replace(step(server, pool, weighted, total.error[0].tolist()), figures=figures)


def _after_pilot(server: Server, pool: Pool, weighted: Weighted, errors: list[float]) -> Progress:
    assert pool.reserve is not None
    proposal = Mixture.around(pool.guide, POLYNOMIAL_DRAWS, _df(pool.guide.dim))
    result = polynomial.corrected(weighted, proposal, derive_seed(server.seed, "surrogate"), errors)
    if result is not None:
        return Progress(None, result, None, {})
    request = _request(server, pool.reserve, pool.exchanges)
    pool = replace(pool, proposals=pool.proposals + pool.reserve, reserve=None)
    return Progress(request, None, pool, {})


def _after_sampling(
    server: Server, pool: Pool, weighted: Weighted, errors: list[float]
) -> Progress:
    result = weighted.corrected(*errors)
    size = weighted.size
    is_done = size >= ENOUGH * pool.aim and weighted.doubt is None
    if pool.exchanges < TAIL_EXCHANGES and weighted.signs.heaviest > TRUST.heavy_weight:
        is_done &= weighted.pareto_k < FINITE_VARIANCE
    is_hopeless = size == 0 or (pool.exchanges >= PATIENCE and size < TRUST.usable_draws)
    if pool.guide.dim > TRUST.few_dimensions and not pool.other_modes:
        is_hopeless |= pool.exchanges >= PATIENCE_IN_MANY_DIMENSIONS and result.doubt is not None
    if is_done or is_hopeless or pool.exchanges >= MAX_EXCHANGES:
        return Progress(None, result, None, {})
    count = _even(min(_most_draws(server), len(pool.theta) * max(1 / 2, pool.aim / size - 1)))
    seed = derive_seed(server.seed, "adapt", pool.exchanges)
    proposal = _adapted(pool, weighted.ratios, count, seed)
    pool = replace(pool, proposals=pool.proposals + proposal)
    return Progress(_request(server, proposal, pool.exchanges), result, pool, {})


def _adapted(pool: Pool, ratios: Tensor, count: int, seed: int) -> Mixture:
    """A proposal for each mode that holds weight, fitted to the draws that are nearest to it."""
    modes = (pool.guide, *pool.other_modes)
    noise = [(pool.theta - mode.loc) @ mode.cholesky for mode in modes]
    nearest = torch.stack(list(map(FullGaussian.log_prob_of_noise, modes, noise))).argmax(0)
    weights = ratios.softmax(0)
    proposals = []
    for number, mode in enumerate(modes):
        own = nearest == number
        if (mass := float(weights[own].sum())) > NEGLIGIBLE_MASS:
            draws = _even(count * mass)
            proposals.append(adapt(mode, pool.theta[own], ratios[own], draws, _df(mode.dim), seed))
    return sum(proposals[1:], proposals[0])


def _uncertain_scales(server: Server, guide: FullGaussian) -> list[int]:
    """The least certain coordinates that are the log of something positive, such as an sd."""
    layout = server.prior.shared
    sites = server.prior.sites
    supports = (base_support(declared_support(sites[name].message["fn"])) for name in layout.shapes)
    bounded = torch.tensor([hasattr(support, "lower_bound") for support in supports])
    widths = guide.scale * bounded.repeat_interleave(torch.tensor(layout.sizes))
    widths, positions = widths.topk(min(MAX_LOWER_TAILS, guide.dim))
    return positions[widths > UNCERTAIN].tolist()


def _with_lower_tails(guide: FullGaussian, scales: list[int], count: float) -> Mixture:
    """A Student-t around the guide, and a share of the draws far down each of these scales.

    A scale that may be near zero has a tail in its log that is long in that direction alone.
    """
    share = min(0.2, 0.08 * len(scales))
    proposal = Mixture.around(guide, _even(count * (1 - share)), _df(guide.dim))
    for j in scales:
        covariance = guide.root @ guide.root.mT
        down = -guide.scale[j] * (torch.arange(guide.dim) == j)
        # The other coordinates follow only part of the way: near zero, a scale no longer matters.
        loc = guide.loc - 2 * covariance[j] / guide.scale[j] + 2 * down
        tail = FullGaussian(loc, torch.linalg.inv(covariance + 6 * down.outer(down)))
        proposal += Mixture.around(tail, _even(count * share / len(scales)), _df(guide.dim))
    return proposal


def _with_wide_draws(proposal: Mixture, guide: FullGaussian, prior_precision: Tensor) -> Mixture:
    """Add a few far wider draws, which find nearby modes. In many dimensions they find nothing."""
    for width in (4, 16):
        if guide.dim * math.log(width) < 14:
            wide = FullGaussian(guide.loc, guide.precision / width**2 + prior_precision / 2)
            proposal += Mixture.around(wide, _even(0.04 * int(proposal.counts[0])), df=50)
    return proposal


def _most_draws(server: Server) -> int:
    return min(MAX_DRAWS, MAX_NUMBERS // server.dim)


def _df(dim: int) -> float:
    """Degrees of freedom. In many dimensions, heavy tails would put most draws too far out."""
    return max(6, dim)


def _even(count: float) -> int:
    return 2 * math.ceil(count / 2)


def _request(server: Server, proposal: Mixture, exchange: int) -> Draws:
    return Draws(proposal.draws(derive_seed(server.seed, "correction", exchange)), server.clients)

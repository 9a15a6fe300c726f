"""Proposals for a posterior that is far from Gaussian: the exact prior times a surrogate.

Each exchange brings the losses at the last surrogate's draws, and a new surrogate that is fitted
at some of them. While the surrogate still changes, a few draws go out. Once it has settled, many
do, and their weights correct for what it misses.
"""

from __future__ import annotations

import math
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.gaussians.noise import balanced_normals, derive_seed
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.correction.batches import Batch, pooled
from pyrofed.methods.correction.chart import Chart
from pyrofed.methods.correction.diagnostics import TRUST, Corrected, Weighted
from pyrofed.methods.correction.effort import (
    COSTLY,
    ENOUGH,
    MAX_EVALUATIONS,
    MAX_NUMBERS,
    SURPLUS,
    Spent,
    chain_aim,
    cost,
)
from pyrofed.methods.correction.fitted import Fitted, choose
from pyrofed.methods.correction.multipliers import Tails
from pyrofed.methods.correction.requests import Draws, DrawsReply, FitPoints, log_joint_at
from pyrofed.methods.correction.sampler import CHAINS, Sampler, StuckError, population
from pyrofed.methods.correction.structure import structure_of
from pyrofed.methods.correction.surrogate import Basis, Surrogate
from pyrofed.methods.protocol import Progress, Server

#: A step of the chains costs the square of the dimension.
MAX_DIM = 2048
#: In one exchange.
MAX_DRAWS = 16_384
POINTS_PER_COORDINATE = 4
LEAST_POINTS = 256
#: A surrogate has settled if its points cover all but this share of its draws, in each coordinate.
UNCOVERED = 0.05
#: A surrogate whose misfit stays above this, in nats, gives no usable weights.
HOPELESS = 3.0
#: Above this one, all the draws that are allowed would be too few to lift the flag.
FAR_OFF = math.sqrt(math.log(MAX_EVALUATIONS / TRUST.enough_draws))
#: Above this one, most draws would be wasted. So each of the first few surrogates is fitted again.
ROUGH = 0.9
EARLY_SURROGATES = 2
#: Where draws are costly, a surrogate that seems exact is tested at only this many.
PILOT = 4 * CHAINS
UNSETTLED = (
    "this is the Gaussian. The likelihood is too far from a quadratic, in too many values, for "
    "importance weights to verify or mend it"
)


@record("Chaining", added=["held"])
class Chaining:
    guide: FullGaussian
    spent: Spent
    #: The surrogate that is to get its shape from the reply.
    unshaped: Surrogate
    #: Where the draws that are out come from, unless that is the Gaussian.
    source: Fitted | None = None
    #: Theirs, as in `Batch`. None if they are only a few, to fit the next surrogate at.
    normaliser: tuple[float, float] | None = None
    batches: tuple[Batch, ...] = ()
    #: Of the surrogate after each exchange.
    misfits: tuple[float, ...] = ()
    #: Further draws from the source, which count if it proves exact at those that are out.
    held: Tensor | None = None


def start(server: Server, guide: FullGaussian, spent: Spent, earlier: Corrected | None) -> Progress:
    """The first surrogate is fitted at the Gaussian's draws. ``earlier`` is from direct draws."""
    seed = derive_seed(server.seed, "chains")
    theta = guide.draws(balanced_normals(_points(guide.dim), guide.dim, seed))
    unshaped, request = _request(server, theta, theta)
    result = earlier or Corrected(None, None, math.nan, math.inf, doubt=UNSETTLED)
    return Progress(request, result, Chaining(guide, spent, unshaped), {})


def server_step(server: Server, progress: Progress, total: DrawsReply) -> Progress:
    state: Chaining = progress.memory
    state = replace(state, spent=state.spent.after(progress.request.count))
    theta = progress.request.theta
    log_joint = log_joint_at(server, theta, total)
    losses = total.losses[0].masked_fill(log_joint == -math.inf, math.inf)
    if state.source is not None and state.normaliser is not None:
        batch = Batch(state.source.surrogate, theta, losses, log_joint, state.normaliser)
        if state.held is not None:
            batch = batch.extended_if_exact(server.prior, state.held)
        state = replace(state, batches=(*state.batches, batch))

    result = progress.outcome
    weighted = None
    figures = {}
    wanted = chain_aim(server)
    if state.batches:
        weighted = pooled(server.prior, state.guide, state.batches)
        result = _better(weighted.corrected(*total.error[0].tolist()), result)
        figures = {"effective_size": weighted.size, "pareto_k": weighted.pareto_k}
        if weighted.size >= ENOUGH * wanted and weighted.doubt is None:
            return Progress(None, result, None, figures)
        wanted = max(wanted - weighted.size, wanted / 4)

    assert total.shape is not None
    new = state.unshaped.with_shape(map_tensors(itemgetter(0), total.shape))
    last = slice(-population(server.dim), None)
    fitted = choose(server.prior, new, state.source, theta[last], losses[last])
    state = replace(state, source=fitted, misfits=(*state.misfits, fitted.misfit))
    room = state.spent.room - _points(server.dim)
    if room < population(server.dim) or _is_hopeless(server, state.misfits):
        return Progress(None, result, None, figures)

    wanted *= SURPLUS * math.exp(min(fitted.misfit, HOPELESS) ** 2)
    count = int(min(wanted, room, MAX_DRAWS, MAX_NUMBERS // server.dim))
    seed = derive_seed(server.seed, "chains", len(state.misfits))
    try:
        theta, normaliser = _draw(server, fitted, count if _is_usable(state.misfits) else 0, seed)
    except StuckError:
        return Progress(None, result, None, figures)
    unshaped, request = _request(server, theta, _where_to_fit(theta, weighted))
    held = None
    may_be_exact = fitted.misfit < TRUST.negligible_misfit and not state.batches
    if normaliser is not None and may_be_exact and cost(server) >= COSTLY and len(theta) > PILOT:
        request, held = replace(request, theta=theta[:PILOT]), theta[PILOT:]
    state = replace(state, unshaped=unshaped, normaliser=normaliser, held=held)
    return Progress(request, result, state, figures)


def _draw(
    server: Server, fitted: Fitted, count: int, seed: int
) -> tuple[Tensor, tuple[float, float] | None]:
    """``count`` draws and their normaliser if the surrogate has settled. Else, or for 0, a few."""
    sampler = Sampler(server.prior, fitted.surrogate, seed)
    theta = sampler.warm_up(fitted.theta)
    is_outside = fitted.surrogate.is_outside(sampler.chart.of_draws(theta))
    if count and is_outside.double().mean(0).max() < UNCOVERED:
        return sampler.sample(count // CHAINS * CHAINS)
    return theta, None


def _where_to_fit(theta: Tensor, weighted: Weighted | None) -> Tensor:
    """The new draws, and as many of the old by their weights, which show where mass was missed."""
    if weighted is None:
        return theta
    marks = (torch.arange(len(theta)) + 0.5) / len(theta)
    picks = torch.searchsorted(weighted.ratios.softmax(0).cumsum(0), marks)
    return torch.cat([theta, weighted.theta[picks.clamp(max=len(weighted.theta) - 1)]])


def _request(server: Server, theta: Tensor, candidates: Tensor) -> tuple[Surrogate, Draws]:
    """For the losses at the draws, and a surrogate that is fitted at some of the candidates."""
    chart = Chart(server.prior, candidates.median(0).values)
    count = min(len(candidates), _points(len(chart.directions)))
    y = chart.of_draws(candidates[torch.linspace(0, len(candidates) - 1, count).long()])
    warp = chart.warp_over(y)
    basis = Basis.over(y, warp, chart.rates)
    surrogate = Surrogate(
        chart.reference, basis, *basis(y).aminmax(dim=0), tails=Tails.over(y, warp)
    )
    points = FitPoints(chart.origin, chart.directions, y, basis)
    return surrogate, Draws(theta, server.clients, points)


def _points(coordinates: int) -> int:
    return max(LEAST_POINTS, POINTS_PER_COORDINATE * coordinates)


def _is_usable(misfits: tuple[float, ...]) -> bool:
    return misfits[-1] < (ROUGH if len(misfits) <= EARLY_SURROGATES else HOPELESS)


def _is_hopeless(server: Server, misfits: tuple[float, ...]) -> bool:
    """Whether three surrogates in a row are far off, and the last is little better.

    One alone says little, since a single draw far down a tail can spoil its misfit.
    """
    if not math.isfinite(misfits[-1]):
        return True
    # Without a hierarchy the Gaussian lies where the posterior does, so the first fit tells.
    if len(misfits) == 1 and not structure_of(server.prior).is_hierarchical:
        return misfits[0] > HOPELESS
    is_far = len(misfits) > 2 and min(misfits[-3:]) > FAR_OFF
    return is_far and misfits[-1] > 0.8 * max(misfits[-3:-1])


def _better(new: Corrected, old: Corrected) -> Corrected:
    """Of two doubtful results, one from direct draws can have more effective draws."""
    is_worse = (new.effective_size or 0) < (old.effective_size or 0)
    return old if is_worse and new.doubt and old.doubt else new

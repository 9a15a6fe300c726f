"""The importance correction: from the fitted Gaussian to the posterior itself.

The server names draws, clients return their losses there, and the sums give importance weights.
Draws from all exchanges are pooled, weighted as draws from the mixture of all the proposals.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import map_tensors, record
from pyrofed.methods.bayes_admm.rounds import INTEGRAL_TOLERANCE
from pyrofed.methods.correction import surrogate
from pyrofed.methods.correction.diagnostics import (
    TRUST,
    Corrected,
    Weighted,
    evidence,
    log_ratios_to_guide,
)
from pyrofed.methods.correction.proposals import Mixture, adapt
from pyrofed.methods.protocol import (
    BatchRequest,
    JointAtDraws,
    Party,
    Progress,
    Request,
    Server,
    require_due,
)
from pyrofed.methods.stages import CORRECTION, Figures, FitState, History, Stage
from pyrofed.model.runs.supports import base_support, declared_support

#: From this many rows on, draws are costly, and a Gaussian that fits well is trusted without any.
MANY_ROWS = 2500
#: A row under an integral over local sites costs about this many plain ones.
INTEGRAL_COST = 8
#: The aim is the effective sample size to reach: a budget divided by the rows, within bounds. The
#: second of each pair is for a misfit above SKEWED, since quantiles in a long tail need more draws.
SKEWED = 0.25
BUDGETS = (3_000_000, 4_500_000)
LEAST_AIMS = (1200, 2500)
GREATEST_AIMS = (3000, 6000)
#: The first exchange asks for this many times the aim, and this share of the aim is enough.
SURPLUS = 1.25
ENOUGH = 0.7
#: A scale whose log has an sd above UNCERTAIN gets draws in its lower tail, up to this many scales.
UNCERTAIN = 0.2
MAX_LOWER_TAILS = 6
MAX_EXCHANGES = 8
#: If the draws are still not usable after this many exchanges, more will not help.
PATIENCE = 4
MAX_DRAWS = 8192
#: From this cost in rows on, a surrogate is tried if its *pilot*, the draws that it is fitted to,
#: is at most this share of the draws that it would save.
COSTLY = 2500
PILOT_SHARE = 0.4


@record("Draws")
class Draws(BatchRequest):
    """Asks for the loss at each of these draws."""

    theta: Tensor
    clients: int

    def client_step(self, party: Party, state: None) -> tuple[None, DrawsReply]:
        loss = party.likelihood.losses(INTEGRAL_TOLERANCE / 2 / self.clients)
        losses = loss.values(self.theta[None]) / party.method.temperature
        return None, DrawsReply(losses, loss.errors())

    def reply_form(self, server: Server) -> DrawsReply:
        return DrawsReply(torch.zeros(1, len(self.theta)), torch.zeros(1, 2))

    def evaluations(self, server: Server) -> int:
        require_due(self.theta.dim() == 2 and self.theta.shape[1] == server.dim)
        return len(self.theta)

    def title(self, number: int) -> str:
        return f"exchange {number} (the correction)"


@record("DrawsReply")
class DrawsReply:
    losses: Tensor
    #: How much the error of the client's integrals varies between draws, and how large it is.
    error: Tensor


class Phase(Enum):
    #: A few draws are out, to which a surrogate will be fitted.
    PILOT = auto()
    #: Draws are added until enough of them are effective.
    SAMPLING = auto()


@record("Pool")
class Pool:
    """The draws so far, and the proposals that they and the outstanding ones come from."""

    guide: FullGaussian
    proposals: Mixture
    theta: Tensor
    log_joint: Tensor
    exchanges: int
    #: In effective draws.
    aim: float
    #: During a pilot: the proposal to go on with if the surrogate fails.
    reserve: Mixture | None = None

    @property
    def phase(self) -> Phase:
        return Phase.SAMPLING if self.reserve is None else Phase.PILOT


@dataclass(frozen=True)
class Correction(Stage):
    """It follows a fit that has converged on a full Gaussian."""

    #: The shared dimension → the method's family of guides.
    family: Callable[[int], type[Gaussian]]

    name = CORRECTION
    builds_on = (CORRECTION,)

    def begin(self, server: Server, state: FitState) -> FitState:
        outcome = state.rounds.outcome
        if state.correction or not outcome.converged or self.family(server.dim) is not FullGaussian:
            return state
        guide = map_tensors(itemgetter(0), outcome.gaussian)
        return replace(state, correction=self.start(server, guide, outcome.joint))

    def pending(self, server: Server, state: FitState, history: History) -> Progress | None:
        return state.correction if state.correction and state.correction.request else None

    def receive(
        self, server: Server, state: FitState, sent: Progress, total: Any, history: History
    ) -> tuple[FitState, Figures]:
        progress = self.server_step(server, sent, total)
        return replace(state, correction=progress), progress.figures

    def request_types(self) -> tuple[type[Request], ...]:
        return (Draws,)

    def most_exchanges(self) -> int:
        return MAX_EXCHANGES

    def most_evaluations(self, dim: int) -> int:
        return MAX_EXCHANGES * MAX_DRAWS if self.family(dim) is FullGaussian else 0

    def start(self, server: Server, guide: FullGaussian, joint: JointAtDraws | None) -> Progress:
        misfit = 1.0
        if joint is not None:
            log_ratios = log_ratios_to_guide(guide, joint.draws, joint.log_joint)
            misfit = float(log_ratios.std())
            fits_well = misfit < TRUST.negligible_misfit
            if fits_well and server.rows >= MANY_ROWS and not server.integrates:
                return Progress(None, Corrected(None, None, *evidence(log_ratios)), None, {})
        aim = _aim(server, misfit)
        count = aim * SURPLUS * math.exp(min(misfit**2, 0.5))
        proposal = _with_lower_tails(guide, _uncertain_scales(server, guide), min(count, MAX_DRAWS))
        if joint is not None and not server.integrates:
            proposal = _with_wide_draws(proposal, guide, joint.prior_precision)
        pool = Pool(guide, proposal, torch.zeros(0, guide.dim), torch.zeros(0), 0, aim)
        share = surrogate.draws_needed(guide.dim) / count
        if _cost(server) >= COSTLY and share <= PILOT_SHARE and misfit < SKEWED:
            counts = 2 * (proposal.counts * share / 2).ceil().long()
            pool = replace(pool, proposals=replace(proposal, counts=counts), reserve=proposal)
        return Progress(_request(server, pool.proposals, 0), None, pool, {})

    def server_step(self, server: Server, progress: Progress, total: DrawsReply) -> Progress:
        pool: Pool = progress.memory
        fresh = progress.request.theta
        log_joint = -(total.losses + server.prior.values(fresh[None]))[0]
        # Far in the tails a density can overflow. Such a draw has no weight.
        log_joint = log_joint.nan_to_num(-math.inf, -math.inf, -math.inf)
        pool = replace(
            pool,
            theta=torch.cat([pool.theta, fresh]),
            log_joint=torch.cat([pool.log_joint, log_joint]),
            exchanges=pool.exchanges + 1,
        )
        ratios = pool.log_joint - pool.proposals.log_prob(pool.theta)
        weighted = Weighted(pool.guide, pool.theta, pool.log_joint, ratios)
        step = _after_pilot if pool.phase is Phase.PILOT else _after_sampling
        figures = {"effective_size": weighted.size, "pareto_k": weighted.pareto_k}
        return replace(step(server, pool, weighted, total.error[0].tolist()), figures=figures)


def _after_pilot(server: Server, pool: Pool, weighted: Weighted, errors: list[float]) -> Progress:
    assert pool.reserve is not None
    proposal = Mixture.around(pool.guide, GREATEST_AIMS[-1], _df(pool.guide.dim))
    result = surrogate.corrected(weighted, proposal, derive_seed(server.seed, "surrogate"), errors)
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
    is_done = size >= ENOUGH * pool.aim and weighted.weights_doubt is None
    is_hopeless = size == 0 or (pool.exchanges >= PATIENCE and size < TRUST.usable_draws)
    if is_done or is_hopeless or pool.exchanges == MAX_EXCHANGES:
        return Progress(None, result, None, {})
    count = _even(min(MAX_DRAWS, len(pool.theta) * max(1, pool.aim / size - 1)))
    seed = derive_seed(server.seed, "adapt", pool.exchanges)
    proposal = adapt(pool.guide, pool.theta, weighted.ratios, count, _df(pool.guide.dim), seed)
    pool = replace(pool, proposals=pool.proposals + proposal)
    return Progress(_request(server, proposal, pool.exchanges), result, pool, {})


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
    covariance = guide.root @ guide.root.mT
    for j in scales:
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


def _cost(server: Server) -> int:
    return server.rows * (INTEGRAL_COST if server.integrates else 1)


def _aim(server: Server, misfit: float) -> float:
    skewed = misfit > SKEWED
    return min(max(BUDGETS[skewed] / _cost(server), LEAST_AIMS[skewed]), GREATEST_AIMS[skewed])


def _df(dim: int) -> float:
    """Degrees of freedom. In many dimensions, heavy tails would put most draws too far out."""
    return max(6, dim)


def _even(count: float) -> int:
    return 2 * math.ceil(count / 2)


def _request(server: Server, proposal: Mixture, exchange: int) -> Draws:
    return Draws(proposal.draws(derive_seed(server.seed, "correction", exchange)), server.clients)

"""The importance correction: from the fitted Gaussian to the posterior itself.

The server names draws, clients return their losses there, and the sums give importance weights.
Draws from all exchanges are pooled, weighted as draws from the mixture of all the proposals.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.density.likelihood import Likelihood
from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.gaussians.noise import derive_seed
from pyrofed.methods.base import Probe, Progress, Server
from pyrofed.methods.rounds import INTEGRAL_TOLERANCE
from pyrofed.records import record
from pyrofed.solvers.pareto import PARETO_LIMIT, effective_size, smooth
from pyrofed.solvers.proposals import Mixture, adapt

#: A Gaussian whose log density is off by less (as a standard deviation, in nats) has quantiles
#: within the Monte Carlo error that weighted draws would bring.
NEGLIGIBLE_MISFIT = 0.06
#: From this many rows on, draws are dear: a good Gaussian is trusted, and fewer are made.
MANY_ROWS = 2500
#: Effective draws: the aim for few rows and for many, and the least that count as right.
AIMS = (2500, 1200)
ENOUGH = 400
#: With fewer effective draws the Gaussian is the better answer.
USABLE = 50
MAX_EXCHANGES = 8
MAX_DRAWS = 8192
#: Integrals whose error varies by more nats than this can bias a posterior noticeably.
INTEGRAL_LIMIT = 0.3


@record
class Corrected:
    #: Weighted draws, or None where the Gaussian stands.
    draws: Tensor | None
    log_weights: Tensor | None
    log_evidence: float
    log_evidence_se: float
    #: None if the Gaussian was right without any weighting.
    effective_size: float | None = None
    pareto_k: float | None = None
    #: Why the result may be wrong, if there is a reason.
    doubt: str | None = None


@record
class Draws:
    theta: Tensor
    clients: int


@record
class DrawsReply:
    losses: Tensor
    #: The estimated error of the client's integrals.
    error: Tensor


@record
class Pool:
    guide: FullGaussian
    proposals: Mixture
    theta: Tensor
    log_joint: Tensor
    exchanges: int


@dataclass(frozen=True)
class Correction:
    temperature: float = 1.0

    def start(self, server: Server, guide: Gaussian, probe: Probe | None) -> Progress:
        assert isinstance(guide, FullGaussian)
        misfit = 1.0
        if probe is not None:
            gaps = probe.log_joint - _log_prob(guide, probe.draws)
            misfit = float(gaps.std())
            if misfit < NEGLIGIBLE_MISFIT and server.rows >= MANY_ROWS and not server.integrates:
                return Progress(None, Corrected(None, None, *_evidence(gaps)), None, {})
        count = _aim(server) * 1.25 * math.exp(min(misfit, 2) ** 2)
        proposal = Mixture.around(guide, _even(min(count, 4096)), _df(guide.dim))
        pool = Pool(guide, proposal, torch.zeros(0, guide.dim), torch.zeros(0), 0)
        return Progress(_request(server, proposal, 0), None, pool, {})

    def client_step(
        self, likelihood: Likelihood, state: None, request: Draws
    ) -> tuple[None, DrawsReply]:
        loss = likelihood.losses(INTEGRAL_TOLERANCE / 2 / request.clients)
        return None, DrawsReply(loss.values(request.theta[None]) / self.temperature, loss.errors())

    def server_step(self, server: Server, progress: Progress, total: DrawsReply) -> Progress:
        pool, fresh = progress.memory, progress.request.theta
        found = -(total.losses + server.prior.values(fresh[None]))[0]
        # Far in the tails a density can overflow. Such a draw has no weight.
        log_joint = torch.cat([pool.log_joint, found.nan_to_num(-math.inf, -math.inf, -math.inf)])
        theta, exchanges = torch.cat([pool.theta, fresh]), pool.exchanges + 1
        ratios = log_joint - pool.proposals.log_prob(theta)
        result = _judge(pool.guide, theta, log_joint, ratios, float(total.error))
        size, shape = result.effective_size or 0.0, result.pareto_k or 0.0
        figures = {"effective_size": size, "pareto_k": shape}
        done = size >= 0.7 * _aim(server) and _trusted(ratios, shape)
        hopeless = not ratios.isfinite().any() or (exchanges >= 4 and size < USABLE / 2)
        if done or hopeless or exchanges == MAX_EXCHANGES:
            return Progress(None, result, None, figures)
        count = _even(
            min(MAX_DRAWS, max(_aim(server), 1.5 * len(theta) * (_aim(server) / size - 1)))
        )
        seed = derive_seed(server.seed, "adapt", exchanges)
        proposal = adapt(pool.guide, theta, ratios, count, _df(pool.guide.dim), seed)
        pool = Pool(pool.guide, pool.proposals + proposal, theta, log_joint, exchanges)
        return Progress(_request(server, proposal, exchanges), result, pool, figures)


def _aim(server: Server) -> int:
    return AIMS[server.rows * (5 if server.integrates else 1) >= MANY_ROWS]


def _df(dim: int) -> float:
    """Heavy tails, but in high dimension not so heavy that draws miss the Gaussian's shell."""
    return max(6, dim)


def _even(count: float) -> int:
    return 2 * math.ceil(count / 2)


def _request(server: Server, proposal: Mixture, exchange: int) -> Draws:
    return Draws(proposal.draws(derive_seed(server.seed, "correction", exchange)), server.clients)


def _log_prob(guide: FullGaussian, theta: Tensor) -> Tensor:
    return guide.log_prob_of_noise((theta - guide.loc) @ guide.cholesky)


def _evidence(log_ratios: Tensor) -> tuple[float, float]:
    """The log of the ratios' mean, and its standard error. Antithetic pairs count as one draw."""
    relative = log_ratios.softmax(0) * len(log_ratios)
    error = relative.std() / math.sqrt(len(log_ratios) / 2)
    return float(log_ratios.logsumexp(0)) - math.log(len(log_ratios)), float(error)


def _trusted(ratios: Tensor, shape: float) -> bool:
    """Pareto k misfires on nearly equal weights, so a small largest weight overrules it."""
    return shape < PARETO_LIMIT or float(ratios.softmax(0).max()) < 0.004


def _judge(
    guide: FullGaussian, theta: Tensor, log_joint: Tensor, ratios: Tensor, error: float
) -> Corrected:
    if not ratios.isfinite().any():
        return Corrected(
            None,
            None,
            math.nan,
            math.nan,
            0.0,
            math.inf,
            "the log density was not finite at any draw",
        )
    log_weights, pareto_k = smooth(ratios)
    size, shape = float(effective_size(log_weights)), float(pareto_k)
    doubt = None
    if size < ENOUGH or not _trusted(ratios, shape):
        doubt = (
            f"the importance weights stayed poor ({size:.0f} effective draws, Pareto k "
            f"{shape:.2f}), so the posterior is far from Gaussian. Look for several modes, or "
            "for a funnel that a non-centred form or `local` would remove"
        )
    elif error > INTEGRAL_LIMIT:
        doubt = (
            f"the integrals over local sites did not settle (their error is about {error:.1f} "
            "nats), so those sites are far from Gaussian given the shared ones"
        )
    weights, kept = log_weights.exp(), log_weights.isfinite()
    gaps = (log_joint - _log_prob(guide, theta))[kept]
    mean = weights[kept] @ gaps
    misfit = (weights[kept] @ (gaps - mean).square()).sqrt()
    if misfit < NEGLIGIBLE_MISFIT / 3:
        # The gaps are then a far better estimate of the evidence than ratios to a Student-t.
        evidence = float(mean - misfit**2 / 2), float(misfit / math.sqrt(size / 2)) + 1e-9
        return Corrected(None, None, *evidence, size, shape, doubt)
    if size < USABLE:
        return Corrected(None, None, *_evidence(ratios), size, shape, doubt)
    return Corrected(theta[kept], log_weights[kept], *_evidence(ratios), size, shape, doubt)

"""The correction: from the fitted Gaussian to the posterior itself, by importance sampling.

The server names draws, clients return their losses there, and the sums give the weights. The draws
are `direct` ones from around the Gaussian where that is near enough, and else come from `chains`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.io.records import map_tensors
from pyrofed.methods.correction import chains, direct
from pyrofed.methods.correction.diagnostics import TRUST, Corrected, evidence, log_ratios_to_guide
from pyrofed.methods.correction.effort import MAX_EVALUATIONS, MAX_EXCHANGES, SKEWED, Spent
from pyrofed.methods.correction.requests import Draws, DrawsReply
from pyrofed.methods.correction.structure import structure_of
from pyrofed.methods.protocol import Outcome, Progress, Request, Server
from pyrofed.methods.stages import CORRECTION, Figures, FitState, History, Stage

#: A Gaussian that fits well is trusted without further draws if those would be costly, or if the
#: last round had as many as an exchange would bring.
MANY_ROWS = 2500
MANY_DRAWS = 1500
#: Above this misfit, most draws from around the Gaussian would have no weight.
FAR_FROM_GAUSSIAN = 1.5
TOO_WIDE = (
    f"this is the Gaussian, and in more than {chains.MAX_DIM:,} dimensions importance weights can "
    "verify only one that is nearly exact"
)


@dataclass(frozen=True)
class Correction(Stage):
    """It follows a fit that has converged on a full Gaussian."""

    #: The shared dimension → the method's family of guides.
    family: Callable[[int], type[Gaussian]]

    name = CORRECTION
    builds_on = (CORRECTION,)

    def begin(self, server: Server, state: FitState) -> FitState:
        outcome = state.rounds.outcome
        is_full = isinstance(outcome.gaussian, FullGaussian)
        if state.correction or not outcome.converged or not is_full:
            return state
        return _with(state, _start(server, outcome))

    def pending(self, server: Server, state: FitState, history: History) -> Progress | None:
        return state.correction if state.correction and state.correction.request else None

    def receive(
        self, server: Server, state: FitState, sent: Progress, total: Any, history: History
    ) -> tuple[FitState, Figures]:
        step = _after_direct if isinstance(sent.memory, direct.Pool) else chains.server_step
        progress = step(server, sent, total)
        return _with(state, progress), progress.figures

    def request_types(self) -> tuple[type[Request], ...]:
        return (Draws,)

    def most_exchanges(self) -> int:
        return MAX_EXCHANGES

    def most_evaluations(self, dim: int) -> int:
        return MAX_EVALUATIONS if self.family(dim) is FullGaussian else 0


def _with(state: FitState, correction: Progress) -> FitState:
    """No weight can lift the rounds' own doubt, which is about a mode that no draw came near."""
    doubt = state.rounds.outcome.doubt
    if correction.request is None and doubt is not None:
        correction = replace(correction, outcome=replace(correction.outcome, doubt=doubt))
    return replace(state, correction=correction)


def _start(server: Server, outcome: Outcome) -> Progress:
    modes: Any = map_tensors(itemgetter(0), (outcome.gaussian, *outcome.other_modes))
    joint = outcome.joint
    if joint is None:
        return direct.start(server, modes, None, misfit=1.0)
    log_ratios = log_ratios_to_guide(modes[0], joint.draws, joint.log_joint)
    misfit = float(log_ratios.std())
    if len(modes) > 1:
        return direct.start(server, modes, joint, misfit)
    has_many = server.rows >= MANY_ROWS or len(joint.draws) >= MANY_DRAWS
    if misfit < TRUST.negligible_misfit and has_many and not server.integrates:
        return Progress(None, Corrected(None, None, *evidence(log_ratios)), None, {})
    if server.dim > chains.MAX_DIM and misfit > FAR_FROM_GAUSSIAN:
        return Progress(None, Corrected(None, None, math.nan, math.inf, doubt=TOO_WIDE), None, {})
    if server.dim <= chains.MAX_DIM and misfit > SKEWED and _needs_chains(server, misfit):
        return chains.start(server, modes[0], Spent(), None)
    return direct.start(server, modes, joint, misfit)


def _needs_chains(server: Server, misfit: float) -> bool:
    """Direct draws can miss a funnel's neck without a sign, so a hierarchy does not try them."""
    is_far = server.dim > TRUST.few_dimensions and misfit > FAR_FROM_GAUSSIAN
    return is_far or structure_of(server.prior).is_hierarchical


def _after_direct(server: Server, sent: Progress, total: DrawsReply) -> Progress:
    """Chains take over if direct draws end in doubt. They cannot pass between modes."""
    progress = direct.server_step(server, sent, total)
    pool: direct.Pool = sent.memory
    has_failed = progress.request is None and progress.outcome.doubt
    if not has_failed or pool.other_modes or server.dim > chains.MAX_DIM:
        return progress
    spent = Spent(pool.exchanges, len(pool.theta)).after(sent.request.count)
    following = chains.start(server, pool.guide, spent, progress.outcome)
    return replace(following, figures=progress.figures)

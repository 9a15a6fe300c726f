"""The draws of several surrogates, weighted as draws from their mixture.

So a region that one surrogate slights is covered by the others, and no draw has to be discarded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian
from pyrofed.io.records import record
from pyrofed.methods.correction.chart import Chart
from pyrofed.methods.correction.diagnostics import TRUST, Weighted
from pyrofed.methods.correction.sampler import CHAINS
from pyrofed.methods.correction.surrogate import Surrogate
from pyrofed.model.priors.prior import Prior

BALANCING_STEPS = 30


@record("ChainDraws")
class Batch:
    """Draw i comes from chain i modulo `CHAINS`."""

    surrogate: Surrogate
    theta: Tensor
    losses: Tensor
    log_joint: Tensor
    #: Of the prior times the surrogate likelihood: the log of its integral, and the error of that.
    normaliser: tuple[float, float]

    def extended_if_exact(self, prior: Prior, theta: Tensor) -> Batch:
        """With further draws at their predicted losses, if predictions miss next to nothing."""
        excess = self.losses - predicted_losses(prior, self.surrogate.bare, self.theta)
        if not excess.std() < TRUST.negligible_misfit:
            return self
        losses = excess.mean() + predicted_losses(prior, self.surrogate.bare, theta)
        log_joint = -(losses + prior.values(theta[None])[0])
        log_joint = log_joint.nan_to_num(-math.inf, -math.inf, -math.inf)
        pairs = (self.theta, theta), (self.losses, losses), (self.log_joint, log_joint)
        theta, losses, log_joint = map(torch.cat, pairs)
        return replace(self, theta=theta, losses=losses, log_joint=log_joint)


def predicted_losses(prior: Prior, surrogate: Surrogate, theta: Tensor) -> Tensor:
    chart = Chart(prior, surrogate.reference)
    losses = torch.cat([surrogate.loss(chart.of_draws(p))[0] for p in theta.split(16 * CHAINS)])
    return losses.nan_to_num(math.inf, math.inf, math.inf)


def pooled(prior: Prior, guide: FullGaussian, batches: Sequence[Batch]) -> Weighted:
    theta = torch.cat([batch.theta for batch in batches])
    losses = torch.cat([batch.losses for batch in batches])
    log_joint = torch.cat([batch.log_joint for batch in batches])
    # The prior is a factor of every density here, and so cancels.
    log_densities = -torch.stack([predicted_losses(prior, b.surrogate, theta) for b in batches])
    log_shares = torch.tensor([len(batch.theta) / len(theta) for batch in batches]).log()[:, None]
    normalisers, errors = torch.tensor([batch.normaliser for batch in batches]).T
    trust = (-2 * (errors + 1e-9).log()).softmax(0)

    # The draws tell the ratios of the normalisers far more precisely than each one is known.
    balanced = normalisers
    for _ in range(BALANCING_STEPS if len(batches) > 1 else 1):
        mixture = (log_densities + log_shares - balanced[:, None]).logsumexp(0)
        balanced = (log_densities - mixture).logsumexp(1)
        balanced = balanced + trust @ (normalisers - balanced)
    ratios = (-losses - mixture).masked_fill(log_joint == -math.inf, -math.inf)
    chain = torch.arange(len(theta)) % CHAINS
    return Weighted(guide, theta, log_joint, ratios, chain, float((trust * errors).norm()))

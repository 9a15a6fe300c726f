"""The pooled posterior, by Hamiltonian Monte Carlo on the exact likelihood of all the rows.

It shares the server's sampler, but uses no surrogate and no weights, which are what is on trial.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import pyrofed
from inference.simulated import Data, Model, pool
from pyrofed.federation.in_process import InProcess
from pyrofed.federation.plan import Plan
from pyrofed.methods.correction.chart import Chart
from pyrofed.methods.correction.sampler import Sampler
from pyrofed.methods.protocol import Party
from pyrofed.model.inputs.clients import bind_clients
from pyrofed.model.runs.scope import isolated
from pyrofed.support.internals import UncheckedLinearAlgebra

DRAWS = 32_768
WARM_UPS = 3


@dataclass(frozen=True)
class _Exact:
    """Stands where a surrogate would."""

    chart: Chart
    losses: Any
    warp: Any

    @property
    def reference(self) -> Tensor:
        return self.chart.reference

    def loss(self, y: Tensor) -> tuple[Tensor, Tensor]:
        directions = self.chart.directions
        with UncheckedLinearAlgebra():
            values, gradients = self.losses.gradients((self.chart.origin + y @ directions)[None])
        return values[0], gradients[0] @ directions.T


def pooled_draws(model: Model, clients: list[Data], start: Tensor) -> Tensor:
    """Of the unconstrained sites, from chains that start at these draws."""
    with isolated():
        plan = Plan.checked(pyrofed.BayesADMM(), None, None, 0, False)
        pooled = InProcess(Party(bind_clients(model, {"all": pool(clients)}, {}), plan.method))
        prior = plan.server(model, pooled.set_up(plan.set_up)).prior
        pooled.party.likelihood.skip(prior.specification.factors)
        theta = start
        for seed in range(WARM_UPS):
            chart = Chart(prior, theta.median(0).values)
            warp = chart.warp_over(chart.of_draws(theta))
            exact: Any = _Exact(chart, pooled.party.likelihood.losses(), warp)
            sampler = Sampler(prior, exact, seed)
            theta = sampler.warm_up(theta)
        return sampler.sample(DRAWS)[0]

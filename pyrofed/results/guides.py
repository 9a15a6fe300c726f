"""Results as Pyro guides."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.gaussians.families import FullGaussian, Gaussian
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.scope import isolated


@dataclass(frozen=True, eq=False)
class Guide:
    """Draws the shared sites. Under `Predictive`, local sites then come from their prior."""

    prior: Prior
    gaussian: Gaussian
    #: Weighted draws to pick from, in place of the Gaussian.
    draws: Tensor | None = None
    log_weights: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        theta = self._auxiliary()
        with isolated(device=theta.device):
            values, jacobians = self.prior.change_variables(theta.reshape(-1, theta.shape[-1]))
        floats = (
            a for a in (*args, *kwargs.values()) if torch.is_tensor(a) and a.is_floating_point()
        )
        dtype = next((a.dtype for a in floats), getattr(torch, self.prior.specification.dtype))
        plates: dict[str, Any] = {}
        return {
            name: self._emit(
                name, values[name].to(dtype), jacobians[name].to(dtype), theta.shape[:-1], plates
            )
            for name in values
        }

    def _auxiliary(self) -> Tensor:
        def sample(fn: Any) -> Tensor:
            return pyro.sample("_pyrofed_latent", fn, infer={"is_auxiliary": True})

        if self.draws is not None:
            return self.draws[sample(dist.Categorical(logits=self.log_weights))]
        q = self.gaussian
        if isinstance(q, FullGaussian):
            return sample(dist.MultivariateNormal(q.loc, precision_matrix=q.precision))
        return sample(dist.Normal(q.loc, q.scale).to_event(1))

    def _emit(
        self, name: str, value: Tensor, jacobian: Tensor, outer: torch.Size, plates: dict[str, Any]
    ) -> Tensor:
        """A Delta site in the model's own plates. ``outer`` is the shape of the caller's plates."""
        message = self.prior.sites[name].message
        batch = message["fn"].batch_shape
        event = message["fn"].event_shape
        shape = (*outer[: max(0, len(outer) - len(batch))], *batch)
        if len(value) > torch.Size(shape).numel() // batch.numel():
            shape = (len(value), *batch)
        density = (-jacobian[:, None] / batch.numel()).expand(-1, batch.numel()).reshape(shape)
        with ExitStack() as stack:
            for frame in message["cond_indep_stack"]:
                if frame.vectorized:
                    if frame.name not in plates:
                        plates[frame.name] = pyro.plate(frame.name, frame.size, dim=frame.dim)
                    stack.enter_context(plates[frame.name])
            return pyro.sample(
                name, dist.Delta(value.reshape((*shape, *event)), density, len(event))
            )


@dataclass(frozen=True, eq=False)
class FittedGaussian:
    """The variational Gaussian over the unconstrained shared sites, before any correction."""

    #: (dim,)
    loc: Tensor
    #: (dim, dim) for a full guide, and the diagonal, (dim,), for the others.
    precision: Tensor
    #: Site → its coordinates.
    slices: dict[str, slice]
    #: A Pyro guide with a density, for Pyro's ELBOs.
    guide: Guide

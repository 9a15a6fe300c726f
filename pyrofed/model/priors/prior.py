"""The server's view of a model: the prior over the shared sites, evaluated without data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.errors import require
from pyrofed.gaussians.noise import normals
from pyrofed.io.records import T
from pyrofed.model.inputs.data import Arguments, accepts
from pyrofed.model.inputs.signature import Model
from pyrofed.model.inputs.tabular import tabular
from pyrofed.model.priors.agreement import agree_on_specification
from pyrofed.model.priors.deterministic import Deterministics
from pyrofed.model.priors.specification import DryRun, Specification
from pyrofed.model.runs.batch import EVALUATORS, OVER_DRAWS, Batch, Evaluator, gradient
from pyrofed.model.runs.fastest import equal_to_rounding, fastest_agreeing
from pyrofed.model.runs.handlers import Chooser, Message
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Sites, at, free_values, total, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.supports import base_support
from pyrofed.model.validation.first_runs import LATENT, reparametrised
from pyrofed.model.validation.report import Report
from pyrofed.support.slowdowns import note_slowdown

#: The standard deviations that replace a flat prior while a fit starts: on the real line, and on
#: the unconstrained scale of any other support.
FLAT_SCALE = 1e6
FLAT_LOG_SCALE = 10.0


@dataclass(frozen=True, eq=False)
class PriorLoss:
    """Minus a log prior of unconstrained shared values, at draws (1, draws, dim)."""

    batch: Batch

    def values(self, theta: Tensor) -> Tensor:
        with torch.no_grad():
            return -torch.cat([*map(self.batch, theta.split(self.batch.draws_per_call(), 1))], 1)

    def gradients(self, theta: Tensor, active: Tensor | None = None) -> tuple[Tensor, Tensor]:
        theta = theta.detach().requires_grad_()
        losses = -self.batch(theta)
        return losses.detach(), gradient(losses, theta)


class Prior:
    """The prior's loss, and the map from unconstrained shared values to the model's sites."""

    def __init__(self, model: Model, specification: Specification) -> None:
        self.model = model
        #: The model, if it is a formula. That names what it reports.
        self.formula = tabular(model)
        self.specification = specification
        self.program = specification.program.unsummed
        self.shared = specification.shared
        self._run = DryRun.of(model, specification)
        self.made_up = self._run.made_up
        self.sites = self._run.sites
        self.centre = self.shared.pack(free_values(self.sites, Role.SHARED))
        self.deterministics = Deterministics(self._run)
        #: What other parts have worked out from this prior, so that they do it only once.
        self.derived: dict[str, Any] = {}

    @property
    def not_outcomes(self) -> tuple[str, ...]:
        """The observed sites that are really priors, or that model a covariate."""
        return (
            *self.specification.factors,
            *(self.formula.covariate_sites if self.formula else ()),
        )

    @cached_property
    def reported(self) -> list[str]:
        """The shared sites in the model's order, under the names that the user gave them."""
        originals = {
            name: latents
            for name, latents in reparametrised(self.sites).items()
            if all(latent in self.shared.shapes for latent in latents)
        }
        hidden = {latent for latents in originals.values() for latent in latents}
        shown = originals.keys() | self.shared.shapes.keys() - hidden
        return [name for name in self.sites if name in shown]

    def values(self, theta: Tensor) -> Tensor:
        return self._loss.values(theta)

    def gradients(self, theta: Tensor, active: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._loss.gradients(theta)

    def map_draws(self, function: Callable[[Tensor], T]) -> Callable[[Tensor], T]:
        """A function that runs the prior at one draw, over a leading axis of draws."""
        return self._loss.batch.evaluator.map(function, (0,))

    def log_density_choosing(
        self, vector: Tensor, choose: Callable[[str, Any, Any], Tensor]
    ) -> Tensor:
        """At one draw, whose sites ``choose`` sets in turn, given their priors and bijections."""

        def chooser(values: dict[str, Tensor]) -> Chooser:
            def one(msg: Message, role: Role, transform: Any) -> Tensor | None:
                if msg["name"] in self.shared.shapes:
                    return choose(msg["name"], msg["fn"], transform)
                return at(values)(msg, role, transform)

            return one

        batch = replace(self._loss.batch, chooser=chooser)
        return total(batch.terms(vector, torch.zeros(0), {}, None).values())

    def proper(self) -> tuple[PriorLoss, Tensor]:
        """This prior less its flat sites, and the precision of a wide Gaussian in their place."""
        flat = [name for name in self.shared.shapes if self.sites[name].is_flat]
        precisions = {name: torch.zeros(shape) for name, shape in self.shared.shapes.items()}
        for name in flat:
            is_real = base_support(self.sites[name].message["fn"].support) is constraints.real
            precisions[name] += (FLAT_SCALE if is_real else FLAT_LOG_SCALE) ** -2
        return PriorLoss(replace(self._loss.batch, skipped=flat)), self.shared.pack(precisions)

    def constrain(self, theta: Tensor) -> dict[str, Tensor]:
        """Reported site → (draws, *shape). It runs the model: a support may depend on a latent."""
        values = self._read(theta, lambda sites: {n: sites[n].value for n in self.reported})
        return values if self.formula is None else self.formula.report(values)

    def change_variables(self, theta: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """For each shared latent, its values (draws, *shape) and its log Jacobians (draws,)."""
        names = [name for name in self.sites if name in self.shared.shapes]

        def both(sites: Sites) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
            values = {name: sites[name].value for name in names}
            return values, {name: torch.zeros(()) + sites[name].log_jacobian(0) for name in names}

        return self._read(theta, both)

    def fingerprint(self) -> dict[str, Tensor]:
        """What `Specification.fingerprint` holds, computed afresh from the model."""
        return self._run.fingerprint(self.specification.factors)

    def _read(self, theta: Tensor, pick: Callable[[Sites], T]) -> T:
        """What ``pick`` takes from a run of the model, for each draw."""
        batch = self._loss.batch
        return batch.over_draws(lambda point: pick(batch.run(point, torch.zeros(0), {})), theta)

    @cached_property
    def _loss(self) -> PriorLoss:
        """The prior's loss, under the fastest evaluator that agrees with plain Pyro."""
        point = self.centre + 0.01 * normals((1, 1, self.shared.dim), seed=0)

        def loss_under(evaluator: Evaluator) -> PriorLoss:
            return PriorLoss(self._batch(evaluator))

        def result(loss: PriorLoss) -> Tensor:
            return torch.cat([part.flatten() for part in loss.gradients(point)])

        plain = loss_under(EVALUATORS[-1])
        reference = result(plain)
        batched, reason = fastest_agreeing(
            (partial(loss_under, evaluator) for evaluator in OVER_DRAWS),
            lambda loss: equal_to_rounding(result(loss), reference),
        )
        if batched is None:
            note_slowdown("the prior one draw at a time", reason)
        return batched or plain

    def _batch(self, evaluator: Evaluator) -> Batch:
        names = {*self.shared.shapes, *self.specification.factors}
        until = {*names, *self.reported}
        # Other latents that come first in the model get fixed values, which the prior ignores.
        later = set(takewhile(lambda name: name not in until, reversed(self.sites)))
        fixed = {
            name: site.value if site.free is None else site.free
            for name, site in with_role(self.sites, *LATENT).items()
            if name not in names and name not in later
        }
        return Batch(
            self.program,
            evaluator,
            [self.made_up],
            self.shared,
            Layout({}),
            roles=(),
            names=names,
            until=until,
            fixed=fixed,
        )


def agree_on_prior(
    model: Model,
    constants: Arguments,
    reports: Mapping[str, Report],
    local: tuple[str, ...],
    coupled_rows: bool,
) -> Prior:
    """Build the server's prior from the clients' reports, and check that it is also theirs."""
    return Prior(model, agree_on_specification(model, constants, reports, local, coupled_rows))


def check_constants(models: list[Model], constants: Arguments) -> None:
    for key in constants:
        known = any(accepts(model, key) for model in models)
        require(known, f"`constants` has {key!r}, which is not an argument of the model.")

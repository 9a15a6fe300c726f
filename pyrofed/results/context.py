"""A result applied to data: the draws and simulations behind every prediction and check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pyro
import torch
from torch import Tensor

from pyrofed.model.forward.effects import Effects
from pyrofed.model.forward.factors import Experiment
from pyrofed.model.forward.observations import count_rows, is_factor
from pyrofed.model.forward.passes import Passes
from pyrofed.model.forward.simulation import Simulation, Values
from pyrofed.model.inputs.clients import named_clients
from pyrofed.model.inputs.data import Bound
from pyrofed.model.marginal.dense_codes import renumber, with_dense_codes
from pyrofed.model.marginal.likelihood import Likelihood
from pyrofed.model.marginal.local_draws import draw_local_sites
from pyrofed.model.priors.prior import Prior
from pyrofed.model.runs.initial import networks_of
from pyrofed.model.runs.program import Program, Sites, with_role
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation.checked_clients import check_clients
from pyrofed.model.validation.checks import check_parameters
from pyrofed.model.validation.made_up import rows_of
from pyrofed.model.validation.reference_runs import check_shapes
from pyrofed.results.draws import Source
from pyrofed.results.predictions.new_data import bind_new

KEPT_NUMBERS = 2**23


@dataclass(frozen=True, eq=False)
class Context:
    """Draws of the shared sites, and the model that they belong to."""

    prior: Prior
    draws: int
    source: Source

    @cached_property
    def theta(self) -> Tensor:
        return self.source(torch.arange(self.draws))

    @property
    def program(self) -> Program:
        return self.prior.specification.program

    @property
    def factors(self) -> tuple[str, ...]:
        """The observed sites that are neither predicted nor scored."""
        return self.prior.not_outcomes

    def bind_clients(
        self, clients: Any, like: Mapping[str, Bound] | None = None
    ) -> dict[str, Bound]:
        """A client that brings no model takes that of its namesake in ``like``."""
        models = {name: bound.model for name, bound in (like or {}).items()}
        return {
            name: bind_new(self.prior, f"client {name!r}", client, models.get(name))
            for name, client in named_clients(clients).items()
        }

    @cached_property
    def _constrained(self) -> Values:
        return self.prior.change_variables(self.theta)[0]

    @property
    def _keeps_draws(self) -> bool:
        return self.draws * self.prior.shared.dim <= KEPT_NUMBERS

    def shared(self, draws: Tensor) -> Values:
        """The shared latents in some of the draws. A small model's are worked out only once."""
        if self._networks.keys() == self.prior.shared.shapes.keys() and not self._keeps_draws:
            return self.prior.shared.unpack(self.source(draws))  # weights have no constraints
        if not self._keeps_draws:
            return self.prior.change_variables(self.source(draws))[0]
        return {name: values[draws] for name, values in self._constrained.items()}

    def without_later_covariates(self, clients: list[Bound]) -> list[Bound]:
        """These clients, without the terms of a formula's imputed covariates after the first.

        Those depend on a row's missing values, so they would enter its outcome's score.
        """
        formula = self.prior.formula
        if formula is None or len(formula.covariate_sites) < 2:
            return clients
        hide = partial(pyro.poutine.block, hide=list(formula.covariate_sites[1:]))
        models = {id(client.model): hide(client.model) for client in clients}
        return [replace(client, model=models[id(client.model)]) for client in clients]

    def likelihood(self, clients: list[Bound]) -> Likelihood:
        """The clients' likelihood, under the checks of a fit. Their groups may be renumbered."""
        return self._checked(with_dense_codes(clients, self._as_written))

    @property
    def _as_written(self) -> Program:
        return Program(self.program.local, self.program.point)

    def _checked(self, clients: list[Bound]) -> Likelihood:
        specification = self.prior.specification
        checked = check_clients(clients, self._as_written, specification.coupled_rows)
        check_shapes(checked.shared, specification.shared, clients[0].owner, "the fitted clients")
        likelihood = Likelihood(checked)
        likelihood.skip(specification.factors)
        return likelihood

    def reported(self) -> Values:
        """The shared sites as the user named them, and the deterministic sites that follow."""
        return self.prior.constrain(self.theta) | self.prior.deterministics.values(self.theta)

    def reported_local(self, client: Bound, local: Values) -> Values:
        """The same for a client's `local_draws`, without those that a reparametriser made."""
        if self.prior.formula is not None:
            return self.prior.formula.report_local(local)
        named = {name: values for name, values in local.items() if self.program.is_local(name)}
        if not local or not self.prior.deterministics.local:
            return named
        simulation = self._simulation(client, local, conditioned=True)
        names = [name for name in self.prior.deterministics.local if name in simulation.sites]
        return named | (simulation.values(names) if names else {})

    def experiment(self, data: Bound, sites: Sites) -> Experiment:
        """``sites`` is a run on ``data``, which supplies any outcomes that it lacks."""
        observed = with_role(sites, Role.OBSERVED)
        drawn = {n: site.value for n, site in observed.items() if not site.message["is_observed"]}
        point = self.prior.shared.unpack(self.source(torch.arange(1))[0])
        return Experiment(self.program, data, point, self.factors, drawn)

    def effects(self, simulation: Simulation) -> Effects:
        """What the factors do to the outcomes."""
        data = simulation.bound
        sites = simulation.sites
        present = self.likelihood_factors(sites)
        lacks_outcome = any(not s.message["is_observed"] for s in _observed(sites))
        # A model may skip a factor when it is given no outcome.
        if lacks_outcome and self.likelihood_factors(self.prior.sites) - present:
            return self.experiment(self.prior.made_up, {}).effects()
        return self.experiment(data, sites).effects() if present else Effects()

    def likelihood_factors(self, sites: Sites) -> set[str]:
        return {site.name for site in _observed(sites) if is_factor(site)} - {*self.factors}

    def local_draws(self, client: Bound | None) -> Values:
        """A client's local sites for each draw."""
        if client is None or not self.program.local:
            return {}
        (dense,) = renumber([client], self._as_written)
        draws = draw_local_sites(self._checked([dense.bound]).parts[0], dense.bound, self.theta)
        if not dense.cuts:
            return draws
        # No row bears on the effects between the codes, so they follow their prior.
        simulation = self._simulation(client, dense.at_users_codes(draws), conditioned=True)
        gaps = frozenset(name for name, *_ in dense.cuts)
        return replace(simulation, with_gaps=gaps).values(list(draws))

    def simulation(self, data: Bound, local: Values, conditioned: bool = False) -> Simulation:
        """A ``conditioned`` simulation keeps the outcomes that the data holds."""
        simulation = self._simulation(data, local, conditioned)
        # A new row has its own per-row latents, whichever client it belongs to.
        if simulation.per_row & local.keys():
            kept = {
                name: values for name, values in local.items() if name not in simulation.per_row
            }
            simulation = self._simulation(data, kept, conditioned)
        for site in with_role(simulation.sites, Role.OBSERVED).values():
            check_parameters(site, data)
        return simulation

    def with_own_latents(self, data: Bound, local: Values) -> Simulation:
        """Of the very rows from which ``local`` was drawn, so their per-row latents stay too."""
        return self._simulation(data, local, conditioned=True)

    def _simulation(self, data: Bound, local: Values, conditioned: bool) -> Simulation:
        def known(draws: Tensor) -> Values:
            return self.shared(draws) | {name: values[draws] for name, values in local.items()}

        names = tuple(self.prior.shared.shapes)
        rows = count_rows(data, self.prior.specification.forms)
        kept = None if conditioned else frozenset[str]()
        separate = self._separate_rows(data, rows)
        fitted = self.prior.specification
        networks = set(self._networks.values()) if fitted.dtype == "float32" else ()
        passes = Passes.if_large(networks, rows, fitted.coupled_rows)
        return Simulation(
            self.program, data, names, self.draws, known, rows, kept, separate, passes
        )

    @cached_property
    def _networks(self) -> dict[str, Any]:
        return networks_of(self.prior.sites)

    def _separate_rows(self, data: Bound, count: int) -> Rows | None:
        """The rows, if they may be predicted a chunk at a time.

        That is not worth it for a large model, whose draws would be made again for each chunk.
        """
        fitted = self.prior.specification
        if fitted.coupled_rows or self.program.local or not self._keeps_draws:
            return None
        rows = rows_of(data, fitted.forms)
        same = {len(data.arguments[key]) for key in rows.arguments} == {count}
        return rows if same and data.model is self.prior.model else None


def _observed(sites: Sites) -> list[ModelSite]:
    return list(with_role(sites, Role.OBSERVED).values())

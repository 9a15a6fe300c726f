"""A result applied to data: the draws and simulations behind every prediction and check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrofed.density.checks import check_parameters
from pyrofed.density.data import Bound, Client, accepts, bind, named_clients, required
from pyrofed.density.likelihood import Likelihood
from pyrofed.density.local_draws import draw_local_sites
from pyrofed.density.prior import Prior
from pyrofed.density.probe import check_shapes
from pyrofed.density.program import Program, with_role
from pyrofed.density.simulation import Simulation, Values, is_factor
from pyrofed.density.sites import Role
from pyrofed.density.survey import survey
from pyrofed.errors import DataError, ModelError
from pyrofed.results.draws import Source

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

    def bind(self, owner: str, data: Any, complete: bool = True) -> Bound:
        """Unless ``complete``, arguments that the data lacks are taken for outcomes, as None."""
        client = data if isinstance(data, Client) else Client(data)
        model, constants = client.model or self.prior.model, self.prior.specification.constants
        data = client.data
        if isinstance(data, Mapping) and not isinstance(data, pd.DataFrame):
            # Models that are compared may each use a part of the same data.
            known = self.prior.specification.forms
            lacking = any(key not in data for key in known)
            data = data if lacking else {k: v for k, v in data.items() if accepts(model, k)}
        if not complete:
            names = required(model)
            absent = (
                names[len(data) :]
                if isinstance(data, tuple)
                else [n for n in names if n not in data]
            )
            constants = dict.fromkeys(absent) | constants
        return bind(owner, model, data, constants)

    def bind_clients(self, clients: Any) -> dict[str, Bound]:
        return {
            name: self.bind(f"client {name!r}", c) for name, c in named_clients(clients).items()
        }

    @cached_property
    def _constrained(self) -> Values:
        return self.prior.change_variables(self.theta)[0]

    def shared(self, draws: Tensor) -> Values:
        """The shared latents in some of the draws. A small model's are worked out only once."""
        if self.draws * self.prior.shared.dim > KEPT_NUMBERS:
            return self.prior.change_variables(self.source(draws))[0]
        return {name: values[draws] for name, values in self._constrained.items()}

    def likelihood(self, clients: list[Bound]) -> Likelihood:
        """The clients' likelihood, under the checks of a fit."""
        specification = self.prior.specification
        found = survey(
            clients, Program(self.program.local, self.program.point), specification.coupled_rows
        )
        check_shapes(found.shared, specification.shared, clients[0].owner, "the fitted clients")
        likelihood = Likelihood(found)
        likelihood.skip(specification.factors)
        return likelihood

    def local_draws(self, client: Bound) -> tuple[Values, set[str]]:
        """A client's local sites for each draw, and those of them that belong to single rows."""
        if not self.program.local:
            return {}, set()
        part = self.likelihood([client]).parts[0]
        return draw_local_sites(part, client, self.theta), set(part.batch.axes)

    def simulation(self, data: Bound, given: Bound | None, conditioned: bool = False) -> Simulation:
        names = tuple(self.prior.shared.shapes)
        simulation = Simulation(self.program, data, names, self.draws, self.shared, conditioned)
        try:
            sites = simulation.sites
        except ModelError as error:
            absent = [name for name, value in data.constants.items() if value is None]
            if not absent:
                raise
            raise DataError(f"The model fails on {data.owner}, which lacks {absent}.") from error
        for site in with_role(sites, Role.OBSERVED).values():
            check_parameters(site, data)
        if given is None:
            return simulation
        local, per_row = self.local_draws(given)
        outcomes = [
            s.plates.keys()
            for s in with_role(sites, Role.OBSERVED).values()
            if s.plates and not is_factor(s)
        ]
        # A new row has its own per-row latents, whichever client it belongs to.
        kept = {
            name: values
            for name, values in local.items()
            if name in sites
            and name not in per_row
            and not any(plates <= sites[name].plates.keys() for plates in outcomes)
        }
        return replace(
            simulation,
            known=lambda draws: self.shared(draws) | {n: v[draws] for n, v in kept.items()},
        )

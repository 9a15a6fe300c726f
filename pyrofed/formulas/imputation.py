"""Joint imputation: a regression for each incomplete covariate, fitted with the outcome's.

Each is regressed on the complete covariates and on the incomplete ones before it. A missing value
is a local site, so its client integrates it out, and the outcome informs it too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.formulas.coefficients import STANDARD
from pyrofed.formulas.design import ONES
from pyrofed.formulas.expressions import Values, is_smooth
from pyrofed.formulas.priors import WIDTH, Priors, law
from pyrofed.formulas.spreads import INDICATOR
from pyrofed.formulas.syntax import Name, Node
from pyrofed.formulas.terms import Terms, columns_in
from pyrofed.formulas.variables import Variable, Variables, quantity_of

#: How much clients differ in a covariate, in its sds or in log odds. It keeps clear of zero, where
#: a few clients would leave a long tail that is costly to sample.
CLIENT_SD = law("Gamma", 2, 4)


def modelled(terms: Terms, imputed: Collection[str]) -> tuple[list[Node], list[Node]]:
    """The complete quantities and the incomplete ones, from which all variables follow.

    A column that the formula uses only as ``log(x)`` is imputed as that, and so stays positive.
    """
    used = list(dict.fromkeys(map(quantity_of, terms.variables)))
    reads = {node: [name for name in columns_in([node]) if name in imputed] for node in used}
    quantities: list[Node] = []
    for node, names in reads.items():
        is_alone = not any({*names} & {*own} for other, own in reads.items() if other != node)
        if is_alone or isinstance(node, Name):
            quantities.append(node)
            continue
        require(
            is_smooth(node),
            f"{names[0]!r} cannot be imputed, since the formula uses it in several ways, and "
            f"{node} has a step or is not defined for all numbers. Use it in one way only.",
        )
        quantities += map(Name, columns_in([node]))
    quantities = list(dict.fromkeys(quantities))
    incomplete = [node for node in quantities if {*columns_in([node])} & {*imputed}]
    return [node for node in quantities if node not in incomplete], incomplete


class Imputation:
    def __init__(
        self, terms: Terms, imputed: Collection[str], variables: Variables, priors: Priors
    ) -> None:
        self._variables = variables
        complete, incomplete = modelled(terms, imputed)
        # Discrete values are summed out more cheaply if no continuous one comes before them.
        incomplete.sort(key=lambda node: not _categories(node, variables))
        self._quantities = complete + incomplete
        self._known = len(complete)
        predictors = [variables.variable(node) for node in self._quantities]
        # Otherwise a client's effect would have to explain its covariate's level as well, and
        # only in the rows that lack it. That pulls the covariate's coefficient towards zero.
        by_client = any(group.is_local and not group.by for group in terms.groups)
        self._regressions = [
            _Regression(node, predictors[: self._known + place], variables, priors, by_client)
            for place, node in enumerate(incomplete)
        ]
        self.local = tuple(site for regression in self._regressions for site in regression.local)
        self.observed = tuple(regression.observed for regression in self._regressions)
        self.column_names = {
            "covariates": tuple(map(str, self._quantities)),
            "recorded": tuple(f"{node} is recorded" for node in incomplete),
        }

    def arguments(self, values: Values) -> dict[str, Tensor]:
        matrix = torch.stack([self._variables.values(n, values) for n in self._quantities], -1)
        is_recorded = torch.stack(
            [
                ~torch.stack([values[Name(name)] for name in columns_in([node])]).isnan().any(0)
                for node in self._quantities[self._known :]
            ],
            -1,
        )
        usual = matrix.new_tensor([regression.usual for regression in self._regressions])
        matrix[:, self._known :] = torch.where(is_recorded, matrix[:, self._known :], usual)
        return {"covariates": matrix, "recorded": is_recorded}

    def sample_shared(self) -> list[dict[str, Tensor]]:
        return [regression.sample_shared() for regression in self._regressions]

    def filled(
        self, shared: Sequence[dict[str, Tensor]], data: Mapping[str, Any], rows: Any
    ) -> Values:
        """Every quantity, with latent values in its gaps."""
        values = dict(zip(self._quantities, data["covariates"].unbind(-1), strict=True))
        values[ONES] = torch.ones_like(data["covariates"][:, 0])
        recorded = data["recorded"].unbind(-1)
        for regression, own, mask in zip(self._regressions, shared, recorded, strict=True):
            intercept = regression.intercept(own)
            with rows:
                values[regression.quantity] = regression.filled(own, intercept, values, mask)
        return values


def _categories(node: Node, variables: Variables) -> int:
    """Zero for a continuous quantity."""
    if variables.has_levels(node):
        return len(variables.levels(str(node)))
    return 2 if variables.spreads[node] is INDICATOR else 0


class _Regression:
    """Linear for a number, and multinomial logistic for levels. All columns are standardised."""

    def __init__(
        self,
        quantity: Node,
        predictors: list[Variable],
        variables: Variables,
        priors: Priors,
        by_client: bool,
    ) -> None:
        self.quantity = quantity
        self.latent = f"missing({quantity})"
        self.observed = f"recorded({quantity})"
        self._effect = f"effects({self.latent}|client)" if by_client else None
        self.local = (self.latent, self._effect) if self._effect else (self.latent,)
        self._predictors = predictors
        self._categories = _categories(quantity, variables)
        self._spread = INDICATOR if self._categories else variables.spreads[quantity]
        #: What stands in a gap until the model fills it.
        self.usual = 0.0 if self._categories else self._spread.mean
        atoms = [atom for variable in predictors for atom in variable.atoms]
        doubt = sum((atom.doubt / atom.sd) ** 2 for atom in atoms)
        doubt += (self._spread.doubt / self._spread.sd / WIDTH) ** 2
        self._level = (1 + doubt) ** 0.5
        self._shape = (1 + len(atoms), max(1, self._categories - 1))
        self._sigma = law("HalfNormal", WIDTH)
        kind = "logistic" if self._categories else "linear"
        others = "the other covariates" + " and the client" * by_client
        priors.note(self.latent, f"A {kind} regression on {others}")

    def sample_shared(self) -> dict[str, Tensor]:
        prior = STANDARD.distribution(*self._shape)
        shared = {"weights": WIDTH * pyro.sample(f"weights({self.latent})", prior)}
        if not self._categories:
            shared["sigma"] = pyro.sample(f"sigma({self.latent})", self._sigma.distribution())
        if self._effect:
            shared["sd"] = pyro.sample(f"sd({self.latent}|client)", CLIENT_SD.distribution())
        return shared

    def intercept(self, shared: Mapping[str, Tensor]) -> Tensor:
        """The client's own, if the outcome's regression lets clients differ too."""
        typical = self._level * shared["weights"][0]
        if not self._effect:
            return typical
        return pyro.sample(self._effect, dist.Normal(typical, shared["sd"]).to_event(1))

    def filled(
        self, shared: Mapping[str, Tensor], intercept: Tensor, values: Values, is_recorded: Tensor
    ) -> Tensor:
        weights = shared["weights"]
        predictor = intercept
        first = 1
        for variable in self._predictors:
            means, sds = weights.new_tensor([[a.mean, a.sd] for a in variable.atoms]).unbind(-1)
            own = weights[first : first + len(variable.atoms)]
            predictor = predictor + ((variable.columns(values) - means) / sds) @ own
            first += len(variable.atoms)
        given = values[self.quantity]
        if self._categories:
            logits = torch.nn.functional.pad(predictor, (1, 0))
            regression = dist.Categorical(logits=logits)
            pyro.sample(self.observed, regression.mask(is_recorded), obs=given.long())
            return torch.where(is_recorded, given, pyro.sample(self.latent, regression).double())
        mean = self._spread.mean + self._spread.sd * predictor.squeeze(-1)
        sd = self._spread.sd * shared["sigma"]
        pyro.sample(self.observed, dist.Normal(mean, sd).mask(is_recorded), obs=given)
        return torch.where(is_recorded, given, pyro.sample(self.latent, dist.Normal(mean, sd)))

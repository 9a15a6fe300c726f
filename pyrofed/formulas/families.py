"""The families of generalised linear models."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.formulas.expressions import Values
from pyrofed.formulas.family import Family, Refuse
from pyrofed.formulas.priors import WIDTH, Law, Scale, law
from pyrofed.formulas.syntax import Node
from pyrofed.formulas.terms import Terms
from pyrofed.formulas.variables import Variables

Shared = Mapping[str, Tensor]
Data = Mapping[str, Any]
#: For a shape or a precision. Its middle 95% runs from 0.05 to 140.
DISPERSION = law("LogNormal", 1, 2)


class _Measured(Family):
    """The outcome has units, which the default priors must follow."""

    def __init__(self, terms: Terms, variables: Variables) -> None:
        super().__init__(terms, variables)
        require(
            not variables.has_levels(terms.outcome),
            f"The outcome {self.outcome} has levels, which the {self.name} family cannot fit. "
            "Choose the family 'bernoulli', 'ordinal' or 'categorical'.",
        )
        self.spread = variables.spreads[terms.outcome]

    @classmethod
    def measures(cls, terms: Terms) -> list[Node]:
        return [terms.outcome]

    def scale(self) -> Scale:
        spread = self.spread
        if self.link == "identity":
            # For an outcome, the cautious guess at the sd is a large one.
            unit = max(spread.sd, spread.doubt / 2)
            return Scale(spread.mean, WIDTH * unit, unit)
        location = math.log(spread.mean) if spread.mean > 0 else 0.0
        if not spread.doubt:
            return Scale(location)
        # A range says little of how far below its top the mean lies.
        return Scale(location - WIDTH, 2 * WIDTH + abs(location) / 2)


class Gaussian(_Measured):
    name = "gaussian"
    link = "identity"

    def default_priors(self, level: float) -> dict[str, Law]:
        return {"sigma": law("HalfNormal", WIDTH * self.scale().unit)}

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        return dist.Normal(predictor, shared["sigma"])


class Student(Gaussian):
    name = "student"

    def default_priors(self, level: float) -> dict[str, Law]:
        return super().default_priors(level) | {"nu": law("Gamma", 2, 0.1)}

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        return dist.StudentT(shared["nu"], predictor, shared["sigma"])


class Bernoulli(Family):
    name = "bernoulli"
    link = "logit"

    def __init__(self, terms: Terms, variables: Variables) -> None:
        super().__init__(terms, variables)
        require(
            not variables.has_levels(terms.outcome) or len(self.levels()) == 2,
            f"The outcome {self.outcome} has over two levels. Choose the family 'ordinal' or "
            "'categorical', or declare it as `Binary`.",
        )

    def checked(self, outcome: Tensor, values: Values, refuse: Refuse) -> Tensor:
        refuse((outcome != 0) & (outcome != 1), f"The outcome {self.outcome} is not 0 or 1")
        return outcome

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        return dist.Bernoulli(logits=predictor)


def _counts(self: Family, outcome: Tensor, values: Values, refuse: Refuse) -> Tensor:
    refuse((outcome < 0) | (outcome != outcome.round()), f"The outcome {self.outcome} is no count")
    return outcome


class Binomial(Family):
    name = "binomial"
    link = "logit"
    counts = True
    additions = ("trials", "weights")

    def __init__(self, terms: Terms, variables: Variables) -> None:
        super().__init__(terms, variables)
        require(
            "trials" in terms.additions and not variables.has_levels(terms.outcome),
            "The binomial family needs two counts, as in 'cases | trials(patients) ~ arm'. For an "
            "outcome of yes or no, choose the family 'bernoulli'.",
        )

    def checked(self, outcome: Tensor, values: Values, refuse: Refuse) -> Tensor:
        trials = self.variables.values(self.terms.additions["trials"], values)
        refuse(outcome > trials, f"The outcome {self.outcome} is above its number of trials")
        return _counts(self, outcome, values, refuse)

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        return dist.Binomial(data["trials"], logits=predictor)


class Poisson(_Measured):
    name = "poisson"
    link = "log"
    counts = True
    checked = _counts

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        return dist.Poisson(predictor.exp())


class NegativeBinomial(Poisson):
    """Its variance is mean + mean² / shape."""

    name = "negative_binomial"

    def default_priors(self, level: float) -> dict[str, Law]:
        return {"shape": DISPERSION}

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        return dist.NegativeBinomial(shared["shape"], logits=predictor - shared["shape"].log())


class Gamma(_Measured):
    name = "gamma"
    link = "log"

    def default_priors(self, level: float) -> dict[str, Law]:
        return {"shape": DISPERSION}

    def checked(self, outcome: Tensor, values: Values, refuse: Refuse) -> Tensor:
        refuse(outcome <= 0, f"The outcome {self.outcome} is not above 0")
        return outcome

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        return dist.Gamma(shared["shape"], shared["shape"] * (-predictor).exp())


class Beta(Family):
    """Its variance is mean (1 − mean) / (1 + phi)."""

    name = "beta"
    link = "logit"

    def default_priors(self, level: float) -> dict[str, Law]:
        return {"phi": law("LogNormal", 2, 2)}

    def checked(self, outcome: Tensor, values: Values, refuse: Refuse) -> Tensor:
        problem = f"The outcome {self.outcome} is not above 0 and below 1"
        refuse((outcome <= 0) | (outcome >= 1), problem)
        return outcome

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        phi = shared["phi"]
        return dist.Beta(phi * predictor.sigmoid(), phi * (-predictor).sigmoid())


class _Discrete(Family):
    link = "logit"
    has_levels = True

    def checked(self, outcome: Tensor, values: Values, refuse: Refuse) -> Tensor:
        return outcome.long()


class Ordinal(_Discrete):
    """Proportional odds: logit P(outcome ≤ k) = cutpoint k − predictor."""

    name = "ordinal"
    has_intercept = False
    is_ordered = True

    def __init__(self, terms: Terms, variables: Variables) -> None:
        super().__init__(terms, variables)
        self._names = [f"cutpoint[{a}|{b}]" for a, b in pairwise(self.levels())]

    def default_priors(self, level: float) -> dict[str, Law]:
        return {"cutpoints": law("Normal", 0, math.hypot(level, WIDTH))}

    def sample_shared(self) -> dict[str, Tensor]:
        prior = _Sorted(self._priors["cutpoints"].distribution(), len(self._names))
        return {"cutpoints": pyro.sample("cutpoints", prior)}

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        return dist.OrderedLogistic(predictor, shared["cutpoints"])

    def report(self, shared: Shared, intercept: Tensor | float) -> dict[str, Tensor]:
        cutpoints = shared["cutpoints"].unbind(-1)
        return {name: own - intercept for name, own in zip(self._names, cutpoints, strict=True)}


class _Sorted(dist.TorchDistribution):
    """Independent values, put in rising order."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.ordered_vector

    def __init__(self, each: Any, size: int) -> None:
        self._each = each
        #: A typical value.
        self.loc = each.loc + torch.arange(size) - (size - 1) / 2
        super().__init__(event_shape=torch.Size([size]), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._each.log_prob(value).sum(-1) + math.lgamma(len(self.loc) + 1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._each.sample((*sample_shape, len(self.loc))).sort().values


class Categorical(_Discrete):
    """Each level but the first has a predictor: its log odds against the first."""

    name = "categorical"

    def __init__(self, terms: Terms, variables: Variables) -> None:
        super().__init__(terms, variables)
        self.prefixes = tuple(f"{level}: " for level in self.levels()[1:])

    def distribution(self, predictor: Tensor, shared: Shared, data: Data) -> Any:
        logits = predictor if len(self.prefixes) > 1 else predictor.unsqueeze(-1)
        return dist.Categorical(logits=torch.nn.functional.pad(logits, (1, 0)))

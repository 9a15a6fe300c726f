"""What a model's factors and masks do to its outcomes, found by varying outcomes and latents.

Drawing a site ignores every other term. That is right beside a prior, a Jacobian or the
likelihood of other data, and it gives the uncensored outcome beside censoring. It is wrong beside
a factor that is part of the outcome's own density, which shows in one of two ways:

- It moves with the outcome on rows where the outcome counts, as a tilt or a hurdle does.
- It is a normaliser, −log P(the outcome is in range). That is never negative and grows as the
  latents move away, whereas a log likelihood falls.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import pyro
import torch
from torch import Tensor

from pyrofed.gaussians.noise import derive_seed, uniforms
from pyrofed.model.forward.effects import Effects
from pyrofed.model.forward.observations import counted, is_factor, seen
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import Program, Sites, at, free_values, near_centre, with_role
from pyrofed.model.runs.scope import isolated
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation.fingerprint import agree

#: How far the unconstrained latents are moved, to see where a factor heads.
SHIFTS = (2.0, -2.0, 10.0, -10.0, 50.0, -50.0)
ROUNDING = 1e-9
#: A normaliser that lacks its constant still rises far more than it falls.
LOPSIDED = 10.0
#: About this many outcomes are drawn, to see if a mask would hide the most extreme.
TRIAL_DRAWS = 10_000


@dataclass(frozen=True, eq=False)
class Experiment:
    """A model on some data, run with other outcomes and at other latent values."""

    program: Program
    bound: Bound
    #: Unconstrained shared values from the posterior.
    point: Mapping[str, Tensor]
    #: The observed sites that are really priors.
    priors: Collection[str]
    #: Values for the outcomes that the data lacks.
    drawn: Mapping[str, Tensor] = field(default_factory=dict)
    _varied: dict[str, list[Sites]] = field(default_factory=dict, init=False)

    def effects(self) -> Effects:
        changed: dict[str, list[str]] = {}
        censored: dict[str, list[str]] = {}
        for outcome in self._outcomes if self._factors else ():
            variants = self._variants(outcome)
            for factor in self._factors:
                if self._censors(factor, outcome, variants):
                    censored.setdefault(outcome, []).append(factor)
                elif self._tilts(factor, outcome, variants) or self._normalises(factor, outcome):
                    changed.setdefault(outcome, []).append(factor)
        # Under competing risks, one cause's censoring moves with the other's time.
        censoring = {factor for factors in censored.values() for factor in factors}
        changed = {o: [f for f in factors if f not in censoring] for o, factors in changed.items()}
        return Effects({o: factors for o, factors in changed.items() if factors}, censored)

    def selects(self, outcome: str) -> bool:
        """Whether the model would hide some of the values that the outcome's site can draw."""
        site = self._base[outcome]
        kept = seen(site)
        if not kept.any() or site.unwrapped()[0].event_shape:
            return False
        with isolated(device=kept.device), torch.no_grad():
            draws = site.message["fn"].sample((1 + TRIAL_DRAWS // kept.numel(),))[:, kept]
        values = site.value.expand(kept.shape)[kept].double()
        for key in self._sources[outcome]:
            column = self.bound.arguments[key]
            untransformed = torch.isin(values, column.double()).all()
            for extreme in (draws.min(), draws.max()) if untransformed else ():
                run = self._run({key: torch.full_like(column, float(extreme))})
                if outcome in run and seen(run[outcome]).sum() < kept.sum():
                    return True
        return False

    def _run(
        self,
        arguments: Mapping[str, Tensor] | None = None,
        outcomes: Mapping[str, Tensor] | None = None,
        shift: float = 0.0,
    ) -> Sites:
        """The sites that the model reaches, which may be few for values so far out."""
        start = at(self.point, near_centre(0.1, 0))

        def choose(msg: dict[str, Any], role: Role, transform: Any) -> Tensor | None:
            free = start(msg, role, transform)
            if free is None or role is Role.SUMMED:
                return free
            if shift:
                noise = uniforms(free.shape, derive_seed(0, msg["name"], abs(shift))) - 0.5
                return free + shift * (noise + noise.sign() / 2)
            return free if arguments or outcomes else free.detach().requires_grad_()

        model = pyro.condition(self.bound.model, {**self.drawn, **(outcomes or {})})
        bound = replace(self.bound.given(dict(arguments or {})), model=model)
        return self.program.unsummed.run(bound, choose, partial=True)

    @cached_property
    def _base(self) -> Sites:
        return self._run()

    @cached_property
    def _outcomes(self) -> list[str]:
        observed = with_role(self._base, Role.OBSERVED)
        return [n for n, site in observed.items() if not is_factor(site) and n not in self.priors]

    @cached_property
    def _factors(self) -> dict[str, Tensor]:
        observed = with_role(self._base, Role.OBSERVED)
        return {
            name: site.log_density()
            for name, site in observed.items()
            if is_factor(site) and name not in self.priors
        }

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        """Outcome → the arguments that its value is made from."""
        sources = {}
        tensors = self.bound.tensors
        for name in self._outcomes:
            value = self._base[name].value
            same = [key for key, tensor in tensors.items() if tensor is value]
            if same or name in self.drawn:
                sources[name] = same
            else:
                sources[name] = [key for key in tensors if self._feeds(key, name)]
        return sources

    def _with_other(self, key: str) -> list[Sites]:
        """Runs in which only this argument differs."""
        if key not in self._varied:
            self._varied[key] = [
                self._run({key: v}) for v in _other_values(self.bound.tensors[key])
            ]
        return self._varied[key]

    def _feeds(self, key: str, outcome: str) -> bool:
        value = self._base[outcome].value
        others = (run[outcome].value for run in self._with_other(key) if outcome in run)
        return any(other.shape == value.shape and not agree(other, value) for other in others)

    def _variants(self, outcome: str) -> list[Sites]:
        """Runs in which only this outcome differs."""
        if outcome in self.drawn:
            runs = [self._run(outcomes={outcome: v}) for v in _other_values(self.drawn[outcome])]
        else:
            runs = [run for key in self._sources[outcome] for run in self._with_other(key)]
        return [run for run in runs if outcome in run]

    def _latents_of(self, tensor: Tensor) -> set[str]:
        free = free_values(self._base, Role.SHARED, Role.LOCAL)
        if not tensor.requires_grad:
            return set()
        slopes = torch.autograd.grad(
            tensor.sum(), list(free.values()), retain_graph=True, allow_unused=True
        )
        return {name for name, slope in zip(free, slopes, strict=True) if slope is not None}

    @cached_property
    def _latents(self) -> dict[str, set[str]]:
        """Site → the continuous latents that it depends on, directly or through local sites."""
        latents: dict[str, set[str]] = {}
        for name, site in with_role(self._base, Role.LOCAL, Role.OBSERVED).items():
            direct = self._latents_of(site.log_prob())
            latents[name] = direct.union(*(latents.get(parent, ()) for parent in direct))
        return latents

    @cached_property
    def _shifted(self) -> list[Sites]:
        return [self._run(shift=shift) for shift in SHIFTS]

    def _course(self, factor: str) -> Tensor:
        """A factor's terms at the point and at each shift from it, less those that overflow."""
        start = self._factors[factor].detach()
        terms = [run[factor].log_density().detach() for run in self._shifted if factor in run]
        stacked = torch.stack([start, *(t for t in terms if t.shape == start.shape)])
        return torch.where(stacked.isfinite(), stacked, start.nan_to_num(0.0, 0.0, 0.0))

    def _follows(self, factor: str, variants: list[Sites]) -> bool:
        terms = (run[factor].log_density() if factor in run else None for run in variants)
        return any(t is not None and not agree(t, self._factors[factor]) for t in terms)

    def _is_subset(self, outcome: str, run: Sites) -> bool:
        """Whether the outcome is picked from a longer argument, as in ``time[died]``."""
        columns = (self.bound.tensors[key] for key in self._sources[outcome])
        return any(column.shape[:1] > run[outcome].value.shape[:1] for column in columns)

    def _overlaps(self, factor: str, outcome: str, run: Sites) -> bool:
        """Whether the factor acts on a row in which the outcome counts."""
        active = run[factor].log_density().abs() > 0
        shown = counted(run[outcome])
        if self._is_subset(outcome, run):
            return False
        if active.shape == shown.shape:
            return bool((active & shown).any())
        return bool(active.any() and shown.all())

    def _censors(self, factor: str, outcome: str, variants: list[Sites]) -> bool:
        """Whether a factor is the log probability of an event, in place of the outcome."""
        own = self._latents[factor]
        site = self._base[outcome]
        runs = (run for run in (self._base, *variants) if factor in run)
        apart = not any(self._overlaps(factor, outcome, run) for run in runs)
        if self._follows(factor, variants):
            # A hurdle's factor has latents that no outcome has.
            known = set().union(*(self._latents[name] for name in self._outcomes))
            return apart and own <= known and self._is_probability(factor)
        if own != self._latents[outcome] or not self._is_probability(factor):
            return False
        hides = bool((~seen(site) & ~site.value.isnan()).any())
        return (apart and hides) or self._is_tail(factor, outcome)

    def _is_probability(self, factor: str) -> bool:
        return bool((self._course(factor) <= ROUNDING).all())

    def _is_tail(self, factor: str, outcome: str) -> bool:
        """Whether a factor is the outcome's log probability of lying beyond another argument."""
        total = self._factors[factor].sum()
        for source, column in product(self._sources[outcome], self.bound.tensors.values()):
            site = self._run({source: column}).get(outcome)
            # The family may have no `cdf`, or the argument may be of another shape.
            with suppress(NotImplementedError, RuntimeError):
                below = site.unwrapped()[0].cdf(site.value) if site else torch.zeros(())
                if any(total.isclose(tail.log().sum()) for tail in (below, 1 - below)):
                    return bool(total < 0)
        return False

    def _tilts(self, factor: str, outcome: str, variants: list[Sites]) -> bool:
        value = self._base[outcome].value
        transformed = outcome not in self.drawn and not any(
            agree(value.double(), self.bound.tensors[key].double())
            for key in self._sources[outcome]
        )
        is_jacobian = transformed and self._latents[factor] <= self._latents_of(value)
        return not is_jacobian and self._follows(factor, variants)

    def _normalises(self, factor: str, outcome: str) -> bool:
        own = self._latents[factor]
        explaining = [name for name in self._outcomes if own <= self._latents[name]]
        if not own & self._latents[outcome] or (explaining and outcome not in explaining):
            return False
        course = self._course(factor)
        shown = counted(self._base[outcome])
        # One factor may censor some rows and truncate them all.
        return _rises(course) or (course.shape[1:] == shown.shape and _rises(course[:, shown]))


def _rises(course: Tensor) -> bool:
    if not course.numel() or course.max() <= ROUNDING:
        return False
    change = course - course[0]
    bounded = course.min() >= -ROUNDING or change.max() > -LOPSIDED * change.min()
    return bool(bounded and change.abs().max() > ROUNDING)


def _other_values(values: Tensor) -> Iterator[Tensor]:
    """Values on both sides of any threshold near these."""
    if values.dtype == torch.bool:
        yield ~values
    elif values.numel():
        far = 100 + 2 * float(values.nan_to_num(0, 0, 0).abs().max())
        yield 2 * values
        yield from (torch.full_like(values, value) for value in (0, far, -far))

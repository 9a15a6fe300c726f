"""A model's log density over many draws and many clients at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrofed.io.records import T, map_tensors
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.handlers import Chooser
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, Sites, at, changing_sites, total
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.runs.terms import Padding, log_terms
from pyrofed.support.slowdowns import note_slowdown

#: Elements per call: enough to hide Python's overhead, few enough to stay in cache.
CHUNK = 2**19
LIKELIHOOD = (Role.OBSERVED, Role.LOCAL, Role.SUMMED)


@dataclass(frozen=True)
class Evaluator:
    """One way to run a model on many draws or clients: by `torch.vmap`, or in a loop."""

    name: str
    over_clients: bool
    over_draws: bool
    #: Whether buffers that the model assigns into are rewritten; see `Lenient`.
    rewrites: bool = False

    def map(
        self, function: Callable[..., T], in_dims: tuple[int | None, ...], randomness: str = "same"
    ) -> Callable[..., T]:
        """``function`` over a leading axis of the arguments whose ``in_dims`` entry is 0."""
        if self.over_draws:
            return torch.vmap(function, in_dims, randomness=randomness)

        def loop(*arguments: Any) -> T:
            pairs = list(zip(arguments, in_dims, strict=True))
            calls = (
                [map_tensors(itemgetter(i), a) if dim == 0 else a for a, dim in pairs]
                for i in range(_length(arguments[in_dims.index(0)]))
            )
            return map_tensors(lambda *draws: torch.stack(draws), *(function(*c) for c in calls))

        return loop


def _length(draws: Tensor | dict[str, Tensor]) -> int:
    return len(draws if isinstance(draws, Tensor) else next(iter(draws.values())))


#: Fastest first.
EVALUATORS = (
    Evaluator("batched over clients and draws", True, True),
    Evaluator("batched over clients and draws", True, True, rewrites=True),
    Evaluator("batched over draws", False, True),
    Evaluator("batched over draws", False, True, rewrites=True),
    Evaluator("one draw at a time", False, False),
)
#: Those that batch the draws of a single member.
OVER_DRAWS = tuple(e for e in EVALUATORS if e.over_draws and not e.over_clients)


@dataclass(frozen=True, eq=False)
class Batch:
    """The log densities of some members, whose arguments have equal shapes after any padding.

    A *member* is a client, or a stretch of a large client's rows. ``theta`` holds the shared sites'
    unconstrained values, and ``z`` the continuous local sites'.
    """

    program: Program
    evaluator: Evaluator
    members: Sequence[Bound]
    shared: Layout
    local: Layout
    #: Roughly the number of elements in one member's run.
    work: int = 1
    #: (members, rows): False where a row is padding.
    real: Tensor | None = None
    #: Site → the axis of its terms that runs over rows.
    axes: dict[str, int] = field(default_factory=dict)
    #: The terms to count are those of sites with these roles, or with these names.
    roles: tuple[Role, ...] = LIKELIHOOD
    names: Collection[str] = ()
    #: Terms that count as zero, because the server has them in its prior.
    skipped: Collection[str] = ()
    #: Sites whose terms are added up along their last axis, even where terms are kept apart.
    summed: Collection[str] = ()
    #: The sites after which a run may stop.
    until: Collection[str] | None = None
    #: Values of latent sites that are in neither layout.
    fixed: dict[str, Tensor] = field(default_factory=dict)
    #: The members' tensors along a leading axis, if there are several members.
    stacked: dict[str, Tensor] = field(default_factory=dict)
    #: How fast the density falls beyond a hard edge. None if the model has no such edge.
    steepness: float | None = None
    #: Whether the density could be computed at the prior's centre.
    is_central: bool = True
    #: What turns the values that a run is given into its latents' values.
    chooser: Callable[[dict[str, Tensor]], Chooser] = at

    def __len__(self) -> int:
        return len(self.members)

    def measured(self, theta: Tensor, z: Tensor) -> Batch:
        """This batch, with its ``work`` raised to the size of the largest tensor in a run."""
        with LargestTensor() as largest:
            self.terms(theta.clone().requires_grad_(), z.clone().requires_grad_(), {}, None)
        return replace(self, work=max(self.work, largest.size))

    def draws_per_call(self, nodes: int = 1) -> int:
        return max(1, CHUNK // (len(self) * (self.work + self.shared.dim) * nodes))

    def over_draws(self, function: Callable[..., T], theta: Tensor, *others: Any) -> T:
        """``function`` of each draw of its arguments, in stretches and without gradients."""
        mapped = self.evaluator.map(function, (0,) * (1 + len(others)))
        with torch.no_grad():
            parts = [
                mapped(*map_tensors(itemgetter(draws), (theta, *others)))
                for draws in torch.arange(len(theta)).split(self.draws_per_call())
            ]
        return map_tensors(lambda *stretches: torch.cat(stretches), *parts)

    def run(self, theta: Tensor, z: Tensor, data: dict[str, Tensor]) -> Sites:
        """Run the model at one point, with ``data`` in place of the first member's."""
        values = self.shared.unpack(theta) | self.local.unpack(z) | self.fixed
        batched = None
        if self.evaluator.rewrites:
            # A zero that has every axis over which vmap is running.
            inputs = [theta, z, *data.values()]
            batched = total(t.detach().flatten()[:1].isnan() * 0.0 for t in inputs)
        bound = self.members[0].given(data)
        sites = self.program.run(bound, self.chooser(values), until=self.until, batched=batched)
        if missing := [name for name in values if name not in sites]:
            raise changing_sites(missing[0], bound.owner)
        return sites

    def terms(
        self, theta: Tensor, z: Tensor, data: dict[str, Tensor], real: Tensor | None
    ) -> dict[str, Tensor]:
        sites = self.run(theta, z, data)
        counted = {name: site for name, site in sites.items() if self._counts(site)}
        if self.steepness is not None:
            counted = {n: replace(site, steepness=self.steepness) for n, site in counted.items()}
        padding = None if real is None else Padding(real, self.axes)
        terms = log_terms(counted, self.program, padding, tilts=self.local.unpack(z))
        terms |= {name: terms[name].sum(-1) for name in self.summed}
        return {n: torch.zeros_like(t) if n in self.skipped else t for n, t in terms.items()}

    def _counts(self, site: ModelSite) -> bool:
        return site.role in self.roles or site.name in self.names

    def __call__(self, theta: Tensor, z: Tensor | None = None, elementwise: bool = False) -> Tensor:
        """Log densities, differentiable in both arguments, and NaN where linear algebra fails.

        Args:
            theta: (members or 1, draws, shared dim).
            z: (members, draws, nodes, local dim), if there are local sites.
            elementwise: Whether to keep a last axis over terms instead of summing them.

        Returns:
            (members, draws), with an axis of nodes after it if ``z`` is given.
        """
        try:
            return self._evaluate(theta, z, elementwise)
        except torch.linalg.LinAlgError:
            count = theta.shape[1]
            if count == 1:
                shape = (len(self), 1) if z is None else z.shape[:3]
                return torch.full((*shape, 1) if elementwise else shape, math.nan)
        # One bad draw fails a whole call, so halve the draws until it is alone.
        halves = (slice(0, count // 2), slice(count // 2, count))
        parts = [self(theta[:, h], None if z is None else z[:, h], elementwise) for h in halves]
        width = max(part.shape[-1] for part in parts)
        return torch.cat([p.expand(*p.shape[:-1], width) if elementwise else p for p in parts], 1)

    def _evaluate(self, theta: Tensor, z: Tensor | None, elementwise: bool) -> Tensor:
        def member(
            theta: Tensor, z: Tensor | None, data: dict[str, Tensor], real: Tensor | None
        ) -> Tensor:
            def point(theta: Tensor, z: Tensor) -> Tensor:
                terms = self.terms(theta, z, data, real).values()
                return _joined([t.flatten() for t in terms]) if elementwise else total(terms)

            if z is None:
                return self.evaluator.map(point, (0, None))(theta, torch.zeros(0))
            return self.evaluator.map(self.evaluator.map(point, (None, 0)), (0, 0))(theta, z)

        if len(self) == 1:
            real = None if self.real is None else self.real[0]
            return member(theta[0], None if z is None else z[0], {}, real)[None]
        others = z, self.stacked, self.real
        in_dims = [None if other is None else 0 for other in others]
        if len(theta) == 1:
            try:
                return self.evaluator.map(member, (None, *in_dims))(theta[0], *others)
            except torch.linalg.LinAlgError:
                raise
            except RuntimeError:
                # The evaluator was verified with draws for each member, which is slower.
                note_slowdown("draws are copied for each client", "the model writes in place")
        theta = theta.expand(len(self), -1, -1)
        return self.evaluator.map(member, (0, *in_dims))(theta, *others)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class LargestTensor(TorchFunctionMode):
    """Finds the size of the largest result that tracks a gradient, such as a hidden layer."""

    size = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad:
            # Broadcast axes take no memory, such as the one a plate gives `pyro.deterministic`.
            strides = result.stride() if result.layout is torch.strided else [1] * result.dim()
            stored = (size for size, stride in zip(result.shape, strides, strict=True) if stride)
            self.size = max(self.size, math.prod(stored))
        return result


def gradient(outputs: Tensor, inputs: Tensor, *, keep: bool = False, again: bool = False) -> Tensor:
    """The gradient of a sum. ``keep`` retains the graph; ``again`` allows a second derivative."""
    if not outputs.requires_grad:
        return torch.zeros_like(inputs)
    (slope,) = torch.autograd.grad(
        outputs.sum(), inputs, retain_graph=keep or again, create_graph=again, allow_unused=True
    )
    return torch.zeros_like(inputs) if slope is None else slope

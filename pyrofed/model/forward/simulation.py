"""Running a model forwards from posterior draws, to simulate or to score its outcomes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrofed.errors import ModelError
from pyrofed.io.records import map_tensors
from pyrofed.model.forward.multinomials import with_row_totals
from pyrofed.model.forward.observations import depends_on, is_factor, per_row_latents
from pyrofed.model.forward.passes import Passes
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs import kernels
from pyrofed.model.runs.batch import CHUNK, EVALUATORS, Evaluator, LargestTensor
from pyrofed.model.runs.handlers import Finished, is_derived, names_of
from pyrofed.model.runs.lenient import ComparisonDetector, Lenient
from pyrofed.model.runs.program import Program, Sites, blamed_on, total, with_role
from pyrofed.model.runs.rows import Rows
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.support.slowdowns import note_slowdown

Values = dict[str, Tensor]

CHUNK_ROWS = 8192
_FILLERS = {"normal_", "uniform_", "exponential_", "cauchy_", "geometric_", "bernoulli_"}
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mv, Tensor.mv)


class _FreshNoise(TorchFunctionMode):
    """Lets samplers run under vmap. They fill a new buffer in place, so it must be batched too."""

    def __init__(self, batched: Tensor) -> None:
        super().__init__()
        self.batched = batched

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _FILLERS:
            args = (self.batched.new_empty(args[0].shape, dtype=args[0].dtype), *args[1:])
        elif func is torch.binomial:
            # Its buffer takes the shape of the counts.
            args = (args[0] + self.batched.new_zeros((), dtype=args[0].dtype), *args[1:])
        return func(*args, **(kwargs or {}))


class _DrawsFirst(TorchFunctionMode):
    """Under vmap, rows times a vector would put the draws last in memory, which slows all after."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _PRODUCTS and not kwargs and _is_matrix_and_vector(*args):
            return args[1] @ args[0].mT
        return func(*args, **(kwargs or {}))


def _is_matrix_and_vector(*factors: Any) -> bool:
    dims = [f.dim() for f in factors if isinstance(f, Tensor) and f.layout is torch.strided]
    return dims == [2, 1]


class _Forward(Messenger):
    """Sets the known latents, and draws every other site from the model."""

    def __init__(
        self,
        simulation: Simulation,
        known: Values,
        until: str | None,
        batched: Tensor | None,
        mode: Lenient | None,
    ) -> None:
        super().__init__()
        self.simulation = simulation
        self.known = known
        self.until = until
        self.batched = batched
        self.mode = mode
        self.sites: Sites = {}

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        msg["value"], msg["done"] = self.known[msg["name"]], True

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if site_is_subsample(msg):
            return
        name = msg["name"]
        role = self._role(msg)
        if role is Role.OBSERVED:
            msg["fn"] = with_row_totals(msg["fn"], msg["value"])
        self.sites[name] = site = ModelSite(msg, role, mode=self.mode)
        if name == self.until:
            raise Finished
        if role is Role.SHARED:
            msg["value"] = self.known[name]
        elif role is Role.LOCAL:
            value = self._local(site)
            # The trial run finds which terms depend on which local sites.
            tracks = self.batched is None and value.is_floating_point()
            msg["value"] = value.detach().requires_grad_() if tracks else value
        elif role is Role.OBSERVED and not self._keeps(site):
            msg["value"] = self._draw(site)
        msg["done"] = msg["value"] is not None

    def _keeps(self, site: ModelSite) -> bool:
        kept = self.simulation.kept
        return site.message["is_observed"] and (
            kept is None or site.name in kept or is_factor(site)
        )

    def _role(self, msg: dict[str, Any]) -> Role:
        if is_derived(msg):
            return Role.DERIVED
        if msg["is_observed"]:
            return Role.OBSERVED
        if msg["name"] in self.simulation.shared:
            return Role.SHARED
        local = any(map(self.simulation.program.is_local, names_of(msg)))
        return Role.LOCAL if local else Role.OBSERVED

    def _draw(self, site: ModelSite) -> Tensor:
        with torch.no_grad(), nullcontext() if self.batched is None else _FreshNoise(self.batched):
            return kernels.sample(site.message["fn"])

    def _local(self, site: ModelSite) -> Tensor:
        """A known client's effects. Groups that it has not had yet are drawn afresh."""
        fn = site.message["fn"]
        known = self.known.get(site.name)
        shape = (*fn.batch_shape, *fn.event_shape)
        if known is None:
            return self._draw(site)
        if known.dim() != len(shape):
            raise ModelError(f"Local site {site.name!r} has other axes than on the client given.")
        known = known[tuple(map(slice, shape))]
        if site.name in self.simulation.with_gaps:
            return torch.where(known.isnan(), self._draw(site), known)
        if known.shape == shape:
            return known
        pad = [
            n
            for have, want in zip(known.shape[::-1], shape[::-1], strict=True)
            for n in (0, want - have)
        ]
        is_known = torch.nn.functional.pad(torch.ones(known.shape, dtype=torch.bool), pad)
        return torch.where(is_known, torch.nn.functional.pad(known, pad), self._draw(site))


def _tilted(sites: Sites, fresh: set[str]) -> str | None:
    """A factor that is part of the prior of a local site in ``fresh``, which drawing would miss."""
    observed = with_role(sites, Role.OBSERVED).values()
    shapes = {site.log_prob().shape for site in observed if fresh and not is_factor(site)}
    for site in observed if shapes else ():
        lone = is_factor(site) and not site.plates and site.log_prob().shape not in shapes
        if lone and any(depends_on(site, sites[name]) for name in fresh):
            return site.name
    return None


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks the system for large pages, which are far quicker to write for the first time."""
    if torch.get_default_device().type != "cpu" or not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    raw = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(raw).view(dtype).view(shape)


@dataclass(frozen=True)
class _Trial:
    """What one plain run shows."""

    sites: Sites
    #: Whether the model needs `Lenient` on this data.
    lenient: bool
    #: The elements in the run's largest tensor.
    size: int
    fresh: set[str]
    per_row: set[str]
    moving: set[str]


@dataclass(frozen=True, eq=False)
class Simulation:
    """A model on some data, with constrained draws of the latents that are known."""

    program: Program
    bound: Bound
    shared: tuple[str, ...]
    draws: int
    #: The numbers of some draws → site → its values in those draws.
    known: Callable[[Tensor], Values]
    rows: int
    #: The outcomes that keep their values in the data, instead of being drawn. None is all.
    kept: frozenset[str] | None = frozenset()
    #: The arguments that hold rows, if a row's outcome should depend on that row alone.
    separate: Rows | None = None
    #: For a model with a large network, whose draws are then run one at a time.
    passes: Passes | None = None
    #: The known local sites whose NaNs are to be drawn.
    with_gaps: frozenset[str] = frozenset()
    #: The evaluators that have not failed yet.
    _evaluators: list[Evaluator] = field(
        default_factory=lambda: [e for e in EVALUATORS if not e.over_clients], init=False
    )

    @cached_property
    def _trial(self) -> _Trial:
        first = map_tensors(lambda tensor: tensor[0], self.known(torch.arange(1)))
        tracked = {k: v.clone().requires_grad_(v.is_floating_point()) for k, v in first.items()}
        lenient = self.program.lenient
        with blamed_on(self.bound.owner), LargestTensor() as largest:
            sites = None
            with suppress(RuntimeError), ComparisonDetector(self.bound.dtypes) as comparison:
                sites = self._run(tracked, None, None, lenient)
            if sites is None or comparison.seen:
                sites = self._run(tracked, None, None, True)
                lenient = True
        fresh = with_role(sites, Role.LOCAL).keys() - first.keys()
        try:
            per_row = per_row_latents(sites)
            tilted = _tilted(sites, fresh)
        except (RuntimeError, IndexError):  # bad data, which the checks name better
            per_row = set()
            tilted = None
        moving = {n for n, s in with_role(sites, Role.OBSERVED).items() if s.value.requires_grad}
        for site in sites.values():
            site.message["value"] = site.value.detach()
        size = max(largest.size, sum(site.value.numel() for site in sites.values()))
        if tilted:
            raise ModelError(
                f"The factor {tilted!r} is part of a local site's prior, which therefore cannot be "
                "drawn for a new client. Write that prior as a distribution, or pass `given`."
            )
        return _Trial(sites, lenient, size, fresh, per_row, moving)

    @property
    def sites(self) -> Sites:
        return self._trial.sites

    @property
    def fresh(self) -> set[str]:
        """The local sites that are drawn from their prior."""
        return self._trial.fresh

    @property
    def per_row(self) -> set[str]:
        return self._trial.per_row

    @property
    def moving(self) -> set[str]:
        """The kept outcomes whose values depend on a latent, as residuals do."""
        return self._trial.moving

    @property
    def evaluator(self) -> Evaluator:
        return self._evaluators[0 if self.passes is None else -1]

    def divided(self) -> list[Simulation]:
        """One simulation for each chunk of rows. There are none unless the rows are very many."""
        if self.separate is None or self.rows <= 2 * CHUNK_ROWS:
            return []
        chunks = (
            slice(first, min(first + CHUNK_ROWS, self.rows))
            for first in range(0, self.rows, CHUNK_ROWS)
        )
        return [
            replace(
                self,
                bound=self.separate.take(self.bound, s),
                rows=s.stop - s.start,
                passes=self.passes and Passes(s.stop - s.start, self.passes.chunk),
            )
            for s in chunks
        ]

    def _run(
        self, known: Values, until: str | None, batched: Tensor | None, lenient: bool
    ) -> Sites:
        mode = Lenient(batched) if lenient else None
        handler = _Forward(self, known, until, batched, mode)
        with ExitStack() as stack:
            stack.enter_context(suppress(Finished))
            stack.enter_context(handler)
            stack.enter_context(nullcontext() if batched is None else _DrawsFirst())
            stack.enter_context(mode or nullcontext())
            stack.enter_context(self.passes.in_use() if self.passes else nullcontext())
            self.bound.call()
        return handler.sites

    def map(
        self, read: Callable[[Sites], Values], until: str | None = None, size: int = 1
    ) -> Iterator[Values]:
        """``read`` of each draw's run, in chunks of draws that keep memory bounded.

        ``size`` is the most elements that ``read`` makes for one draw.
        """
        at_once = max(1, CHUNK // max(self._trial.size, size)) if self.passes is None else 1
        for draws in torch.arange(self.draws).split(at_once):
            known = self.known(draws)
            with blamed_on(self.bound.owner), torch.no_grad():
                values = self._chunk(read, known, until)
            yield values

    def values(self, names: Sequence[str], dtype: torch.dtype = torch.float64) -> Values:
        """Site → (draws, *shape)."""
        drawn = {}
        for name in names:
            value = self.sites[name].value
            kind = dtype if value.is_floating_point() else value.dtype
            drawn[name] = _empty((self.draws, *value.shape), kind)
        first = 0
        for part in self.map(lambda sites: {name: sites[name].value for name in names}):
            for name, values in part.items():
                drawn[name][first : first + len(values)] = values
            first += len(values)
        return drawn

    def _chunk(self, read: Callable[[Sites], Values], known: Values, until: str | None) -> Values:
        while True:
            evaluator = self.evaluator

            def one(values: Values, evaluator: Evaluator = evaluator) -> Values:
                batched = total([next(iter(values.values())).flatten()[:1].isnan() * 0.0])
                lenient = self._trial.lenient or evaluator.rewrites
                return read(self._run(values, until, batched, lenient))

            try:
                return evaluator.map(one, (0,), randomness="different")(known)
            except Exception as error:
                if not evaluator.over_draws:
                    raise
                note_slowdown("simulated with less batching", type(error).__name__)
                self._evaluators.pop(0)

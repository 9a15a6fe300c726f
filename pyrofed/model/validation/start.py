"""The search for latent values at which a model's density can be computed.

Where a density underflows or leaves its support, it has no gradient to follow. So the search moves
along one direction at a time, by steps of every size, and counts the terms that are at fault.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.distributions.transforms import Transform

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs import kernels
from pyrofed.model.runs.batch import gradient
from pyrofed.model.runs.handlers import Chooser, Message
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, total, with_role
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation import checks

#: The lengths of step that are tried, from 1e-12 to 1e15. They are densest around 1, which is the
#: range that suits the log of a scale.
STEPS = (
    *(8.0**power for power in range(-13, -1)),
    *(2.0**power for power in range(-4, 7)),
    *(4.0**power for power in range(4, 26)),
)
#: These two bound the cost of a search that cannot succeed.
MAX_MOVES = 8
MAX_DIRECTIONS = 64
#: What a gradient that is not finite counts for: less than any term that is not.
HIDDEN_FAULT = 0.5

#: Site → what to add to its unconstrained value. A local site moves as a whole, by one number.
Offsets = Mapping[str, Tensor]


def moved(base: Chooser, offsets: Offsets) -> Chooser:
    """A chooser of ``base``'s values plus the offsets."""

    def choose(msg: Message, role: Role, transform: Transform) -> Tensor | None:
        free = base(msg, role, transform)
        return free + offsets[msg["name"]] if free is not None and msg["name"] in offsets else free

    return choose if offsets else base


@dataclass(frozen=True, order=True)
class Score:
    """How bad a point is. Fewer faults come first, and then a lower loss."""

    #: The terms that are not finite or are saturated, and the parameters that are invalid.
    faults: float = 0.0
    #: Minus the log density of the other terms.
    loss: float = 0.0

    def __add__(self, other: Score) -> Score:
        return Score(self.faults + other.faults, self.loss + other.loss)


@torch.enable_grad()
def score(program: Program, bound: Bound, point: Chooser) -> Score:
    # Adding this to every latent shows, in one number, whether the gradient is finite.
    nudge = torch.zeros((), requires_grad=True)

    def tracked(msg: Message, role: Role, transform: Transform) -> Tensor | None:
        free = point(msg, role, transform)
        return free if free is None or role is Role.SUMMED else free + nudge

    try:
        run = program.unsummed.run(bound, tracked)
        sites = with_role(run, Role.SHARED, Role.LOCAL, Role.OBSERVED)
        terms = {name: site.log_density() for name, site in sites.items()}
        result = sum((_score_site(sites[name], terms[name].detach()) for name in sites), Score())
        # A term that a mask or a `torch.where` hides can still spoil the gradient.
        if result.faults or gradient(total(terms.values()), nudge).isfinite():
            return result
    except Exception:  # a model need not run so far out
        return Score(math.inf)
    return result + Score(HIDDEN_FAULT)


def _score_site(site: ModelSite, terms: Tensor) -> Score:
    faults = int((~terms.isfinite()).sum()) + checks.count_invalid(site) + count_saturated(site)
    # A local site is left out: at its centre, its density grows without limit as its scale shrinks.
    loss = 0.0 if site.role is Role.LOCAL else -float(terms.nan_to_num(0.0, 0.0, 0.0).sum())
    return Score(faults, loss)


def count_saturated(site: ModelSite) -> int:
    """The outcomes whose probability torch has rounded up from zero, which leaves no gradient."""
    fn, _, mask = site.unwrapped()
    if site.role is not Role.OBSERVED or not kernels.is_given_probs(fn):
        return 0
    successes = site.scored_value()
    tiny = torch.finfo(torch.float64).eps
    failures = getattr(fn, "total_count", 1) - successes
    stuck = ((fn.probs < tiny) & (successes > 0)) | ((fn.probs > 1 - tiny) & (failures > 0))
    return int((stuck & mask).sum())


def directions(shared: Layout, local: Sequence[str]) -> list[Offsets]:
    """Each site as a whole, and then single shared values. Small sites come first."""

    def candidates() -> Iterator[Offsets]:
        shapes = sorted(shared.shapes.items(), key=lambda item: math.prod(item[1]))
        yield from ({name: torch.ones(shape)} for name, shape in shapes)
        yield from ({name: torch.ones(())} for name in local)
        for name, shape in shapes:
            size = math.prod(shape)
            if size > 1:
                for index in range(size):
                    yield {name: (torch.arange(size) == index).double().view(shape)}

    return list(islice(candidates(), MAX_DIRECTIONS))


def search(
    score_at: Callable[[Offsets], Score], directions: Sequence[Offsets], climb: bool = True
) -> tuple[Offsets, Score]:
    """Offsets with no faults or, failing that, with the fewest that could be found.

    The shortest step that removes all faults is preferred. That tends to widen a scale rather than
    to shift a mean, and so suits other clients too. Such a step ends only just clear of a fault, so
    with ``climb`` the search goes on along the same line to the lowest loss.
    """
    offsets: Offsets = {}
    best = score_at(offsets)
    signed = [(direction, sign) for direction in directions for sign in (1, -1)]
    for _ in range(MAX_MOVES):
        if not best.faults or not signed:
            break
        tried: list[tuple[Score, Offsets]] = []
        for position, step in enumerate(STEPS):
            points = [_along(offsets, direction, sign * step) for direction, sign in signed]
            scores = list(map(score_at, points))
            tried += zip(scores, points, strict=True)
            faultless = [line for line, each in zip(signed, scores, strict=True) if not each.faults]
            if faultless:
                for direction, sign in faultless if climb else ():
                    line = (_along(offsets, direction, sign * far) for far in STEPS[position:])
                    tried.append(_lowest_along(line, score_at))
                break
        lowest, point = min(tried, key=lambda pair: pair[0])
        if lowest.faults >= best.faults:
            break
        best = lowest
        offsets = point
    return offsets, best


def _lowest_along(
    line: Iterator[Offsets], score_at: Callable[[Offsets], Score]
) -> tuple[Score, Offsets]:
    """The last point before the score rises."""
    scored = ((score_at(point), point) for point in line)
    lowest = next(scored)
    for further in scored:
        if further[0] > lowest[0]:
            break
        lowest = further
    return lowest


def _along(offsets: Offsets, direction: Offsets, step: float) -> Offsets:
    return added(offsets, {name: step * unit for name, unit in direction.items()})


def added(offsets: Offsets, more: Offsets) -> Offsets:
    return {**offsets, **{name: offsets.get(name, 0.0) + value for name, value in more.items()}}

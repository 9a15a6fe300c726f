"""Whether a model treats rows independently, tested by running it on other selections of them.

If rows are independent, adding some must change the log likelihood by the same amount whichever
other rows there are. A model that centres its inputs, or uses a lag, fails that test.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, tee

import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.gaussians.noise import permutation
from pyrofed.io.records import tensors_in
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.fastest import fastest_agreeing
from pyrofed.model.runs.program import Chooser, Program, Sites, with_role
from pyrofed.model.runs.rows import Rows, differ_only_in_rows
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation.selections import ByArgument, ByLength, Selection
from pyrofed.support.slowdowns import note_slowdown

#: The first test reads at most this many rows, since a coupled model can cost their cube.
TESTED_ROWS = 250
#: Small clients are tested together, in pools of up to this many rows.
POOLED_ROWS = 8192
#: One test adds many copies of a single row. Three for each row halve a standard deviation, which
#: exposes a model that uses one. In a large table, far fewer move a threshold past some row.
COPIES_PER_ROW = 3
MOST_COPIES = 2000
#: Rounding, as a share of the terms' size. Even one row's term varies with its place in a matrix.
ROUNDING = 1e-11

#: The rows before and after a change.
Trial = tuple[Tensor, Tensor]


def verify_rows(
    rows: Rows, clients: Sequence[Bound], program: Program, points: Sequence[Chooser]
) -> tuple[Rows, ModelError | None]:
    """Test the guess ``rows`` on a sample of the first client, and find each site's axis of rows.

    Also returns the error to raise if the rows are coupled. The result has no axes, so that rows
    are neither padded nor split, if they are coupled or the model fails on another number of them.
    """
    verified, coupling = verify_guess(rows, clients[0], program, points)
    if coupling is not None and rows.counts and len({*map(rows.count, clients)}) == 1:
        # With one number of rows everywhere, an integer may equal it by chance.
        other = verify_guess(replace(rows, counts=()), clients[0], program, points)
        if other[0].axes is not None:
            return other
    return verified, coupling


@torch.no_grad()
def verify_guess(
    rows: Rows, bound: Bound, program: Program, points: Sequence[Chooser]
) -> tuple[Rows, ModelError | None]:
    """`verify_rows` for exactly this guess."""
    if not rows.arguments:
        return rows, None
    test = _CouplingTest(ByArgument(_sample(bound, rows), rows), program.unsummed, points)
    try:
        verified = replace(rows, axes=test.axes())
    except ModelError:
        raise
    except Exception:  # the model needs this very number of rows
        return Rows(), None
    coupling = test.by_adding(verified.axes or {})
    return verified if coupling is None else replace(verified, axes=None), coupling


@torch.no_grad()
def find_coupling(
    rows: Rows, clients: Sequence[Bound], program: Program, points: Sequence[Chooser]
) -> ModelError | None:
    """Test every row of every client. ``rows`` is what `verify_rows` gave, without an error.

    A rare value, such as a missing one or an outlier, may be all that couples the rows.
    """
    program = program.unsummed
    for bound in _pooled(rows, clients, program, points[0]) if rows.arguments else ():
        test = _CouplingTest(ByArgument(bound, rows), program, points)
        if coupling := test.by_adding(rows.axes or {}):
            return coupling
    lengths_vary = len({*map(rows.count, clients)}) > 1
    for bound in clients:
        lengths = _other_lengths(bound, rows, lengths_vary, program.run(bound, points[0]))
        if not lengths and rows.arguments:
            return None  # the other clients have the same model, and arguments of the same kinds
        for length in lengths:
            test = _CouplingTest(ByLength(bound, length), program, points)
            # Beside known rows, these may be groups that the rows refer to by their position.
            coupling = test.by_swapping() or (None if rows.arguments else test.by_adding(()))
            if coupling:
                return coupling
    return None


def _sample(bound: Bound, rows: Rows) -> Bound:
    """The client with at least two rows, and at most `TESTED_ROWS`."""
    count = rows.count(bound)
    if count > TESTED_ROWS:
        return rows.take(bound, permutation(count, seed=0)[:TESTED_ROWS].sort().values)
    if count > 1:
        return bound
    # Copies of a lone row have the same mean, so the second row is a little different.
    pair = rows.take(bound, torch.zeros(2, dtype=torch.long))
    floats = {key: t for key in rows.arguments if (t := pair.arguments[key]).is_floating_point()}
    return pair.given({key: torch.stack([t[0], 0.99 * t[0]]) for key, t in floats.items()})


def _pooled(
    rows: Rows, clients: Sequence[Bound], program: Program, point: Chooser
) -> Iterator[Bound]:
    """Every client's rows, with those of small clients joined if the model can run on them so."""

    def join(pool: Sequence[Bound]) -> list[Bound]:
        joined = replace(rows.join(pool), owner="the clients")
        program.run(joined, point)
        return [joined]

    for positions in rows.pools(clients, POOLED_ROWS):
        pool = clients[positions.start : positions.stop]
        joined = None
        if len(pool) > 1 and differ_only_in_rows(pool, rows):
            joined, reason = fastest_agreeing([partial(join, pool)])
            if joined is None:
                note_slowdown("tested for coupled rows one client at a time", reason)
        yield from joined or pool


def _other_lengths(bound: Bound, rows: Rows, lengths_vary: bool, sites: Sites) -> list[int]:
    """The lengths of the outcomes' axes that may run over rows which ``rows`` does not cover."""
    shared = {size for site in with_role(sites, Role.SHARED).values() for size in site.value.shape}
    lengths: set[int] = set()
    for name, site in with_role(sites, Role.OBSERVED).items():
        shape = site.log_prob().shape
        if rows.arguments and (rows.axes is None or name in rows.axes):
            if lengths_vary:
                continue
        else:
            lengths.update(shape[:1])
        # A later axis is more likely to hold rows if it is longer, and has no parameters.
        longest = max(_batch_axes(site, shape), default=0)
        if longest > max(shape[:1], default=0) and longest not in shared:
            lengths.add(longest)
    if not lengths and not rows.arguments:  # the model sums over its rows by itself
        sizes = (size for tensor in tensors_in(bound.arguments) for size in tensor.shape)
        lengths.add(max(sizes, default=0))
    return sorted(length for length in lengths if length > 2)


def _batch_axes(site: ModelSite, shape: torch.Size) -> torch.Size:
    """The leading axes of a site's terms. The rest, under `to_event`, are one observation."""
    return shape[: len(shape) - site.unwrapped()[1]]


@dataclass(frozen=True)
class _Sums:
    """A number for each site, and the size of the terms that were added to make them."""

    by_site: dict[str, float]
    size: float

    def __sub__(self, other: _Sums) -> _Sums:
        names = self.by_site | other.by_site
        by_site = {n: self.by_site.get(n, 0.0) - other.by_site.get(n, 0.0) for n in names}
        return _Sums(by_site, self.size + other.size)

    @property
    def vanishes(self) -> bool:
        return abs(sum(self.by_site.values())) <= ROUNDING * (1 + self.size)


@dataclass(frozen=True, eq=False)
class _CouplingTest:
    selection: Selection
    program: Program
    points: Sequence[Chooser]

    @property
    def whole(self) -> Tensor:
        return torch.arange(self.selection.count)

    def axes(self) -> dict[str, int] | None:
        """Site → the one axis of its terms that grows with the rows, if all sites are so simple."""
        whole = self.whole
        before, after = (self._sites(index) for index in (whole, torch.cat([whole, whole])))
        for name, site in with_role(after, Role.SHARED).items():
            if name not in before or before[name].value.shape != site.value.shape:
                raise _per_row_error(name, self.selection.bound.owner)
        if before.keys() != after.keys():
            return None
        axes = {}
        for name, site in with_role(after, Role.OBSERVED, Role.LOCAL, Role.SUMMED).items():
            old = before[name].log_density().shape
            new = site.log_density().shape
            if len(old) != len(new):
                return None
            for axis in (axis for axis in range(-len(old), 0) if old[axis] != new[axis]):
                if name in axes or old[axis] != len(whole):
                    return None
                axes[name] = axis
        return axes

    def by_adding(self, per_row: Collection[str]) -> ModelError | None:
        """Test whether all the rows add the same amount to very different sets of other rows."""
        whole = self.whole
        shuffled = permutation(len(whole), seed=0)
        copies = shuffled[-1:].repeat(min(COPIES_PER_ROW * len(whole), MOST_COPIES))
        # The bases end in different rows, which shows a lag. The last two keep every group present.
        bases = [shuffled[-2:].flip(0), copies, torch.cat([whole, copies]), whole]
        return self._compare(((b, torch.cat([b, whole])) for b in bases), per_row, ())

    def by_swapping(self) -> ModelError | None:
        """For a model with a fixed number of rows: replace some of them with copies of one."""
        whole = self.whole
        head, tail = whole.tensor_split(2)
        bases = (head, torch.full_like(head, len(whole) - 1))
        trials = [(torch.cat([b, tail]), torch.cat([b, torch.zeros_like(tail)])) for b in bases]
        # For a site without a term for each of them, these are parts of one observation, not rows.
        observed = with_role(self.program.run(self.selection.bound, self.points[0]), Role.OBSERVED)
        joint = [name for name, site in observed.items() if len(whole) not in site.log_prob().shape]
        return self._compare(trials, (), joint)

    def _compare(
        self, trials: Iterable[Trial], also: Collection[str], but: Collection[str]
    ) -> ModelError | None:
        """An error for the site most to blame, if the first two trials that run disagree.

        The terms compared are the observed sites', with those in ``also`` and without ``but``.
        """
        gaps: list[_Sums] = []
        for point, own in zip(self.points, tee(trials, len(self.points)), strict=True):
            changes = list(islice(self._changes(own, point, also, but), 2))
            if len(changes) < 2:
                return None
            gap = changes[0] - changes[1]
            if gap.vanishes:
                return None
            gaps.append(gap)
        # A constant gap, such as a binomial coefficient makes, changes no posterior.
        moving = gaps[0] - gaps[1]
        if moving.vanishes:
            return None
        name = max(moving.by_site, key=lambda name: abs(moving.by_site[name]))
        error = _scaled_error if self._is_scaled_by_count(name) else _coupled_error
        return error(name, self.selection.bound.owner)

    def _changes(
        self, trials: Iterable[Trial], point: Chooser, also: Collection[str], but: Collection[str]
    ) -> Iterator[_Sums]:
        def sums(index: Tensor) -> _Sums:
            with self.selection.run(self.program, index, point) as sites:
                terms = {
                    # An impossible value of a discrete site says nothing about the other rows.
                    name: site.log_density().nan_to_num(0.0, 0.0, 0.0)
                    for name, site in sites.items()
                    if (site.role is Role.OBSERVED or name in also) and name not in but
                }
            size = sum(float(term.abs().sum()) for term in terms.values())
            return _Sums({name: float(term.sum()) for name, term in terms.items()}, size)

        for before, after in trials:
            with suppress(Exception):  # a model may fail on odd rows, and the next trial serves
                yield sums(after) - sums(before)

    def _is_scaled_by_count(self, name: str) -> bool:
        with suppress(Exception):  # this only chooses between two messages
            once, twice = (self._sites(self.whole.repeat(n))[name].scale() for n in (1, 2))
            return math.isclose(float(once), 2 * float(twice))
        return False

    def _sites(self, index: Tensor) -> Sites:
        with self.selection.run(self.program, index, self.points[0]) as sites:
            return sites


def _coupled_error(name: str, owner: str) -> ModelError:
    return ModelError(
        f"Site {name!r} on {owner} couples the rows: a row's likelihood depends on which other "
        "rows the client holds, so the fit would differ from the pooled one. If the model "
        "standardises, imputes or filters its inputs, do that with pooled figures from "
        "`pyrofed.describe`. If each client is meant to be one independent unit, such as one time "
        "series, pass `coupled_rows=True`."
    )


def _scaled_error(name: str, owner: str) -> ModelError:
    return ModelError(
        f"Site {name!r} on {owner} has a scale that is divided by the number of rows, which "
        "couples the rows: each client would count as much as all the pooled data. Remove that "
        "`poutine.scale`. Every row counts once, and pyrofed scales its own minibatches."
    )


def _per_row_error(name: str, owner: str) -> ModelError:
    return ModelError(
        f"Site {name!r} has a value for each row of {owner}, so it cannot be shared. If it is an "
        f"outcome, put it in the client's data. If it is a latent of each row, pass "
        f"`local=[{name!r}]`. If its size only happens to follow the data, pass that size in "
        "`constants`. A `PyroSample` first read inside a plate also gets a value for each row."
    )

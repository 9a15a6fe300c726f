"""Which rows of which clients are tested for coupling. `coupling_trials.py` is the test itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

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
from pyrofed.model.validation.coupling_trials import CouplingTrials, SiteSums
from pyrofed.model.validation.selections import ByArgument, ByLength
from pyrofed.support.slowdowns import note_slowdown

#: The first test reads at most this many rows, since a coupled model can cost their cube.
TESTED_ROWS = 250
#: Small clients are tested together, in pools of up to this many rows.
POOLED_ROWS = 8192


def verify_rows(
    rows: Rows, clients: Sequence[Bound], program: Program, points: Sequence[Chooser]
) -> tuple[Rows, ModelError | None]:
    """Test the guess ``rows`` on a sample of the first client, and find each site's axis of rows.

    Also returns the error to raise if the rows are coupled. The result has no axes, so that rows
    are neither padded nor split, if they are coupled or the model fails on another number of them.
    """
    verified, coupling = verify_guess(rows, clients[0], program, points)
    if coupling is not None and len({*map(rows.count, clients)}) == 1:
        for guess in _narrower_guesses(rows, clients):
            other = verify_guess(guess, clients[0], program, points)
            if other[0].axes is not None:
                return other
    return verified, coupling


def _narrower_guesses(rows: Rows, clients: Sequence[Bound]) -> Iterator[Rows]:
    """With one number of rows everywhere, an integer or a lookup table may match it by chance."""
    if rows.counts:
        yield replace(rows, counts=())
    first, *others = (bound.arguments for bound in clients)
    common = [k for k in rows.arguments if others and all(o[k].equal(first[k]) for o in others)]
    floats = tuple(key for key in common if first[key].is_floating_point())
    for tables in dict.fromkeys([*((key,) for key in common), floats]):
        if 0 < len(tables) < len(rows.arguments):
            yield replace(rows, arguments=tuple(k for k in rows.arguments if k not in tables))


@torch.no_grad()
def verify_guess(
    rows: Rows, bound: Bound, program: Program, points: Sequence[Chooser]
) -> tuple[Rows, ModelError | None]:
    """`verify_rows` for exactly this guess."""
    if not rows.arguments:
        return rows, None
    test = CouplingTrials(ByArgument(_sample(bound, rows), rows), program.unsummed, points)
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
    for search in (_within_clients, _between_clients) if rows.arguments else ():
        if coupling := search(rows, clients, program, points):
            return coupling
    lengths_vary = len({*map(rows.count, clients)}) > 1
    for bound in clients:
        lengths = _other_lengths(bound, rows, lengths_vary, program.run(bound, points[0]))
        if not lengths and rows.arguments:
            return None  # the other clients have the same model, and arguments of the same kinds
        for length in lengths:
            test = CouplingTrials(ByLength(bound, length), program, points)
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


def _within_clients(
    rows: Rows, clients: Sequence[Bound], program: Program, points: Sequence[Chooser]
) -> ModelError | None:
    """One test clears a pool of small clients. If it fails, each is tested on its own rows.

    Only those count, since `beds[0]` is right for a column that is constant within each client.
    """
    for span in rows.pools(clients, POOLED_ROWS):
        pool = clients[span.start : span.stop]
        together = _joined(rows, pool, program, points[0])
        if together is not None and _test(rows, together, program, points) is None:
            continue
        for bound in pool:
            if coupling := _test(rows, bound, program, points):
                return coupling
    return None


def _between_clients(
    rows: Rows, clients: Sequence[Bound], program: Program, points: Sequence[Chooser]
) -> ModelError | None:
    """As in `beds / beds.max()`, a value may cancel within a client and count among pooled rows."""
    for key, donor in _client_level_columns(rows, clients):
        first, other = (_sample(bound, rows) for bound in (clients[0], donor))
        pair = _joined(rows, [first, other], program, points[0])
        value = donor.arguments[key][0]
        if pair is None or _reads(first, key, value, program, points[0]):
            continue
        counts_when_pooled = _reads(pair, key, value, program, points[0])
        if counts_when_pooled and (coupling := _test(rows, pair, program, points)):
            return coupling
    return None


def _test(
    rows: Rows, bound: Bound, program: Program, points: Sequence[Chooser]
) -> ModelError | None:
    return CouplingTrials(ByArgument(bound, rows), program, points).by_adding(rows.axes or {})


def _joined(rows: Rows, pool: Sequence[Bound], program: Program, point: Chooser) -> Bound | None:
    """Several clients as one, if the model can run on them so."""
    if len(pool) == 1 or not differ_only_in_rows(pool, rows):
        return None

    def join() -> Bound:
        together = replace(rows.join(pool), owner="the clients")
        program.run(together, point)
        return together

    together, reason = fastest_agreeing([join])
    if together is None:
        note_slowdown("tested for coupled rows one client at a time", reason)
    return together


def _client_level_columns(rows: Rows, clients: Sequence[Bound]) -> Iterator[tuple[str, Bound]]:
    """Each argument that is constant within the first client, and a client with another value."""
    for key in rows.arguments:
        own = clients[0].arguments[key]
        if len(own) > 1 and own.layout is torch.strided and bool((own == own[0]).all()):
            differing = (b for b in clients if (b.arguments[key][:1] != own[0]).any())
            yield from ((key, donor) for donor in islice(differing, 1))


def _reads(bound: Bound, key: str, value: Tensor, program: Program, point: Chooser) -> bool:
    """Whether the likelihood changes if every row of an argument takes this value."""
    changed = bound.given({key: value.expand_as(bound.arguments[key])})
    try:
        before, after = (SiteSums.of(program.run(b, point)) for b in (bound, changed))
    except Exception:  # a model may reject the value in any way
        return True
    return not (after - before).vanishes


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

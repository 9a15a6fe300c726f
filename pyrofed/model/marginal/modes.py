"""The mode and curvature of local latents for each draw of the shared ones, by Newton's method.

Local values are held level by level, as (cells, draws, width).
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyrofed.io.records import T, choose, map_tensors, record
from pyrofed.model.marginal.forest import Forest
from pyrofed.model.runs.batch import Batch, gradient

Blocks = list[Tensor]

#: Newton's method stops at a step of this many standard deviations, since quadrature makes up for
#: a slightly wrong centre. The other two are for a rough integral, and for one near a kink.
LAST_STEP = 0.4
ROUGH_LAST_STEP = 1.5
CAREFUL_LAST_STEP = 0.02
#: At a kink the full step never gets short, and the line search ends with one this long.
SHORTEST_STEP = 0.004
MAX_STEPS = 40
#: The curvature that stands in where there is none at all, as exactly at a kink.
FLATTEST = 1e-8
#: The shifts that are tried on a start that may be far off, and how often in succession.
SHIFTS = (0.0, *(sign * 2.0**power for power in range(-4, 20) for sign in (1, -1)))
SHIFTINGS = 2


@record("Conditional")
class Conditional:
    """One level of a Gaussian on the forest: z = loc + root ε − gain (ancestors − their loc)."""

    loc: Tensor
    root: Tensor
    gain: Tensor


@record("Iterate")
class _Iterate:
    point: Blocks
    #: Conditionals whose ``loc`` is the full Newton step.
    newton: list[Conditional]
    #: Per tree: the log density, and the largest entry of the whitened step.
    value: Tensor
    distance: Tensor


class Joint:
    """The log joint density of a batch's data and local sites, cell by cell."""

    def __init__(self, batch: Batch, forest: Forest, start: Tensor) -> None:
        self.batch = replace(batch, summed=forest.summed)
        self.forest = forest
        self.rest = torch.cat([start.flatten(), torch.zeros(1)])
        # Gathering from the concatenated levels is cheaper than scattering into a vector.
        index = torch.cat([level.index.flatten() for level in forest.levels])
        self.order = torch.full(self.rest.shape, -1).index_put_((index,), torch.arange(len(index)))[
            :-1
        ]
        self.unused = (self.order < 0)[:, None, None] if (self.order < 0).any() else None

    def start(self, theta: Tensor) -> Blocks:
        draws = theta.shape[1]
        levels = self.forest.levels
        start = [self.rest[level.index][:, None].repeat(1, draws, 1) for level in levels]
        # Where a density underflows, its derivatives are rounding noise.
        for _ in range(0 if self.batch.is_central else SHIFTINGS):
            start = self._shifted(theta, start)
        return start

    @torch.no_grad()
    def _shifted(self, theta: Tensor, start: Blocks) -> Blocks:
        """Each tree moved as a whole, by the shift that gives it the highest density."""
        shifts = torch.tensor(SHIFTS)
        values = []
        for some in shifts.split(max(1, self.batch.draws_per_call() // theta.shape[1])):
            _, by_level = self(theta, [block[:, :, None] + some[:, None] for block in start])
            by_tree = self.forest.to_roots([cells.flatten(1) for cells in by_level])
            values.append(by_tree.unflatten(1, (-1, len(some))))
        best = shifts[torch.cat(values, -1).nan_to_num(-math.inf, -math.inf, -math.inf).argmax(-1)]
        return [z + s[..., None] for z, s in zip(start, self.forest.from_roots(best), strict=True)]

    def vector(self, nodes: Blocks) -> Tensor:
        """(members, draws, nodes, local dim), from levels of (cells, draws, nodes, width)."""
        flat = torch.cat([block.movedim(-1, 1).flatten(0, 1) for block in nodes])[self.order]
        if self.unused is not None:
            flat = torch.where(self.unused, self.rest[:-1, None, None], flat)
        return flat.unflatten(0, (len(self.batch), -1)).movedim(1, -1)

    def __call__(self, theta: Tensor, nodes: Blocks) -> tuple[Tensor, Blocks]:
        """The terms free of local sites, (members, draws), and by level (cells, draws, nodes)."""
        if self.forest.is_trivial:
            whole = self.batch(theta, self.vector(nodes))
            free = torch.zeros(whole.shape[:2])
            by_level = [whole[self.forest.levels[0].parent]]
        else:
            terms = self.batch(theta, self.vector(nodes), elementwise=True)
            free, by_level = self.collect(terms)
        for depth, (level, block) in enumerate(zip(self.forest.levels, nodes, strict=True)):
            if not level.real.all():  # filler is a standard normal, which integrates to one
                filler = (block.square() + math.log(2 * math.pi)) * ~level.real[:, None, None]
                by_level[depth] = by_level[depth] - filler.sum(-1) / 2
        return free, by_level

    def collect(self, terms: Tensor) -> tuple[Tensor, Blocks]:
        cells = self.forest.cell_of_sum
        terms = terms.expand(-1, -1, -1, len(cells) // len(terms)).movedim(-1, 1).flatten(0, 1)
        summed = torch.zeros(self.forest.cells, *terms.shape[1:]).index_add(0, cells, terms)
        free, *by_level = self.forest.split(summed)
        return free[..., 0], by_level

    def value(self, theta: Tensor, point: Blocks, blur: Blocks | None) -> Tensor:
        """(trees, draws), averaged over the offsets in ``blur`` if there are any."""
        nodes = [block[:, :, None] for block in point]
        by_level = self(theta, nodes if blur is None else list(map(torch.add, nodes, blur)))[1]
        return self.forest.to_roots([values.mean(-1) for values in by_level])

    def derivatives(
        self, theta: Tensor, point: Blocks, blur: Blocks | None
    ) -> tuple[Tensor, Blocks, Blocks]:
        """The value, the gradient, and minus each cell's Hessian with its ancestors and itself.

        No term joins two cells of a level, so one product per column serves all of them.
        """
        flat = torch.cat([block.flatten() for block in point]).requires_grad_()

        def blocks(vector: Tensor) -> Blocks:
            parts = vector.split([block.numel() for block in point])
            return [part.view(block.shape) for part, block in zip(parts, point, strict=True)]

        with torch.enable_grad():
            value = self.value(theta, blocks(flat), blur)
            slopes = blocks(gradient(value, flat, again=True))
            columns = [
                blocks(-gradient(slope[..., i], flat, keep=True))
                for slope in slopes
                for i in range(slope.shape[-1])
            ]
        reach = torch.tensor([level.width for level in self.forest.levels]).cumsum(0).tolist()
        rows = [
            torch.stack([c[depth] for c in columns[:end]], -1) for depth, end in enumerate(reach)
        ]
        return value.detach(), [slope.detach() for slope in slopes], rows


def of_draws(tree: T, draws: Tensor) -> T:
    return map_tensors(lambda tensor: tensor[:, draws], tree)


def set_draws(tree: T, draws: Tensor, new: T) -> None:
    map_tensors(lambda tensor, part: tensor.index_copy_(1, draws, part), tree, new)


def times(matrix: Tensor, other: Tensor) -> Tensor:
    """A batched product. For the usual tiny blocks, broadcasting is far faster than BLAS."""
    if matrix.shape[-1] == 1:
        return matrix * other
    if matrix.shape[-1] <= 3:
        return (matrix[..., None] * other[..., None, :, :]).sum(-2)
    return matrix @ other


def _root(precision: Tensor, slope: Tensor) -> Tensor:
    """R with R Rᵀ the inverse of a block. The squared slope is added to an indefinite one."""
    if precision.shape[-1] == 1:
        mended = precision.abs() + slope[..., None].square() + FLATTEST
        return torch.where(precision > 0, precision, mended).rsqrt()
    factor, failed = torch.linalg.cholesky_ex(precision)
    identity = torch.eye(precision.shape[-1])
    root = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
    if (bad := failed != 0).any():
        values, vectors = torch.linalg.eigh(
            precision[bad].nan_to_num(0.0, 0.0, 0.0).clamp(-1e150, 1e150)
        )
        along = times(vectors.mT, slope[bad][..., None])[..., 0]
        values = values.abs() + torch.where(values > 0, 0.0, along.square()) + FLATTEST
        root[bad] = vectors * values.rsqrt()[..., None, :]
    return root


def _newton(forest: Forest, slopes: Blocks, rows: Blocks) -> tuple[list[Conditional], Tensor]:
    """Eliminate the levels from the leaves up, then substitute back down."""
    eliminated = []
    lengths = []
    matrix = torch.zeros(())
    vector = torch.zeros(())
    for depth in reversed(range(len(forest.levels))):
        level = forest.levels[depth]
        row = rows[depth]
        slope = slopes[depth][..., None]
        above = row.shape[-1] - level.width
        if matrix.dim():
            row = row + matrix[..., above:, :]
            slope = slope + vector[..., above:, :]
            matrix = matrix[..., :above, :above]
            vector = vector[..., :above, :]
        root = _root(row[..., above:], slope[..., 0])
        white_slope = times(root.mT, slope)
        white_cross = times(root.mT, row[..., :above])
        eliminated.append(
            Conditional(times(root, white_slope)[..., 0], root, times(root, white_cross))
        )
        lengths.append(white_slope[..., 0].abs().amax(-1).nan_to_num(math.inf, math.inf))
        if depth:
            parents = len(forest.levels[depth - 1])
            matrix, vector = (
                torch.zeros(parents, *update.shape[1:]).index_add_(0, level.parent, update)
                for update in (
                    matrix - times(white_cross.mT, white_cross),
                    vector - times(white_cross.mT, white_slope),
                )
            )
    steps = []
    chain = torch.zeros(())
    for depth, (level, conditional) in enumerate(zip(forest.levels, eliminated[::-1], strict=True)):
        step = conditional.loc
        if depth:
            chain = chain[level.parent]
            step = step - times(conditional.gain, chain[..., None])[..., 0]
        chain = torch.cat([chain, step], -1) if depth else step
        steps.append(replace(conditional, loc=step))
    return steps, forest.to_roots(lengths[::-1], "amax")


def find_modes(
    joint: Joint,
    theta: Tensor,
    guess: Blocks | None,
    blur: Blocks | None = None,
    max_steps: int = MAX_STEPS,
    last_step: float = LAST_STEP,
) -> list[Conditional]:
    """A Gaussian at the mode of each tree, for each draw. Each tree has its own line search."""
    forest = joint.forest

    def examine(draws: Tensor, point: Blocks) -> _Iterate:
        value, slopes, rows = joint.derivatives(theta[:, draws], point, of_draws(blur, draws))
        newton, distance = _newton(forest, slopes, rows)
        return _Iterate(point, newton, value.nan_to_num(-math.inf, -math.inf, -math.inf), distance)

    def better(take: Tensor, new: _Iterate, old: _Iterate) -> _Iterate:
        masks = forest.from_roots(take)
        return _Iterate(
            list(map(choose, masks, new.point, old.point)),
            list(map(choose, masks, new.newton, old.newton)),
            *choose(take, (new.value, new.distance), (old.value, old.distance)),
        )

    best = examine(torch.arange(theta.shape[1]), guess or joint.start(theta))
    # A guess may come from far away.
    if guess and len(doubtful := (~(best.distance < 30)).any(0).nonzero()[:, 0]):
        old = of_draws(best, doubtful)
        fresh = examine(doubtful, joint.start(theta[:, doubtful]))
        set_draws(best, doubtful, better(fresh.value > old.value, fresh, old))
    fraction = torch.ones_like(best.value)
    for _ in range(max_steps):
        moving = (best.distance > last_step) & (best.distance * fraction > SHORTEST_STEP)
        moving &= (best.value + best.distance).isfinite()
        draws = moving.any(0).nonzero()[:, 0]
        if not len(draws):
            break
        old, part = of_draws((best, fraction), draws)
        moves = zip(old.point, old.newton, forest.from_roots(part), strict=True)
        new = examine(draws, [z + f[..., None] * step.loc for z, step, f in moves])
        gained = (new.value >= old.value - 1e-12 * old.value.abs()) & new.distance.isfinite()
        # Where the loss is exponential, Newton's steps stay equally short, so lengthen them.
        creeping = (old.distance > 5) & (new.distance > 0.4**part * old.distance)
        longer = torch.where(creeping, 2 * part, (4 * part).clamp(max=1))
        update = better(gained, new, old), torch.where(gained, longer, part / 5)
        set_draws((best, fraction), draws, update)
    if not max_steps:
        return [replace(newton, loc=z) for z, newton in zip(best.point, best.newton, strict=True)]
    arrived = forest.from_roots(best.distance <= last_step)
    return list(map(_finish, best.point, best.newton, arrived))


def _finish(point: Tensor, newton: Conditional, arrived: Tensor) -> Conditional:
    """Take the last step. At a kink, stay, and let the slope that is left narrow the Gaussian."""
    step = newton.loc.nan_to_num(0.0, 0.0, 0.0)
    if arrived.all():
        return replace(newton, loc=point + step)
    length = (step / newton.root.norm(dim=-1)).abs().amax(-1).clamp(max=1e4)
    stuck = replace(newton, loc=point, root=newton.root / (1 + length**2).sqrt()[..., None, None])
    return choose(arrived, replace(newton, loc=point + step), stuck)

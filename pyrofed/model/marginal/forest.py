"""The conditional independence among a batch's local latents, as a forest of small blocks.

A hospital's effect, its patients' effects and their visits' effects form a tree: given its
ancestors, each *cell* is independent of its siblings. Cells of one depth form a *level*. The
forest is read from derivatives, so it also sees groups that are joined by indexing.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import ModelError
from pyrofed.model.marginal.dependence import Units, find_dependence
from pyrofed.model.runs.batch import Batch
from pyrofed.support.limits import MAX_BLOCK

#: Nodes multiply from level to level, so deeper forests have their top levels merged.
MAX_LEVELS = 3


@dataclass(frozen=True, eq=False)
class Level:
    #: (cells, width): positions in the batch's flat local vector; one past its end for filler.
    index: Tensor
    #: (cells, width): False for the filler that makes cells equally wide.
    real: Tensor
    #: Each cell's cell on the level above. On the top level, its member of the batch.
    parent: Tensor

    @property
    def width(self) -> int:
        return self.index.shape[1]

    def __len__(self) -> int:
        return len(self.index)


@dataclass(frozen=True, eq=False)
class Forest:
    levels: list[Level]
    #: For each term, the deepest cell that it depends on, counting the members first and then
    #: the cells level by level. A term that depends on no local site belongs to its member.
    cell_of_term: Tensor
    members: int
    #: Sites whose terms share a cell along their last axis, as a person's answers do.
    summed: tuple[str, ...]
    #: `cell_of_term`, once those are added up.
    cell_of_sum: Tensor

    @property
    def is_trivial(self) -> bool:
        """Whether each member is one cell, so that terms need not be told apart."""
        return len(self.levels) == 1 and len(self.levels[0]) == self.members

    def split(self, by_cell: Tensor) -> tuple[Tensor, ...]:
        return by_cell.split([self.members, *map(len, self.levels)])

    @property
    def cells(self) -> int:
        return self.members + sum(map(len, self.levels))

    def to_roots(self, by_level: list[Tensor], reduce: str = "sum") -> Tensor:
        """Reduce (cells, draws) values over each tree."""
        carried = by_level[-1]
        for level, above in zip(self.levels[:0:-1], by_level[-2::-1], strict=True):
            carried = above.scatter_reduce(
                0, level.parent[:, None].expand_as(carried), carried, reduce
            )
        return carried

    def from_roots(self, by_root: Tensor) -> list[Tensor]:
        spread = [by_root]
        for level in self.levels[1:]:
            spread.append(spread[-1][level.parent])
        return spread


def trivial_forest(members: int, width: int) -> Forest:
    """Each member's local values as one cell, in their own order."""
    index = torch.arange(members * width).view(members, width)
    level = Level(index, torch.ones_like(index, dtype=torch.bool), torch.arange(members))
    no_terms = torch.zeros(0, dtype=torch.long)
    return Forest([level], no_terms, members, (), no_terms)


def find_forest(batch: Batch, theta: Tensor, start: Tensor) -> Forest:
    units, moving = find_dependence(batch, theta, start)
    sites = sorted((site for site in units if len(site.coordinates)), key=lambda site: site.count)
    # The trees below each site: what stays connected once the coarser sites are held fixed.
    partitions = [_components(sites[rank:]) for rank in range(len(sites))]
    counts = [len(np.unique(np.concatenate(partition))) for partition in partitions]
    ranks = [rank for rank in range(len(sites)) if rank == 0 or counts[rank] > counts[rank - 1]]
    ranks = ranks[:1] + ranks[1:][-(MAX_LEVELS - 1) :]
    terms = len(sites[0].of_term)
    cell_of_term = np.arange(terms) // (terms // len(batch))
    above = [site.coordinates // start.shape[1] for site in sites]
    levels = []
    offset = len(batch)
    for first, last in zip(ranks, [*ranks[1:], len(sites)], strict=True):
        cells = partitions[first]
        parent = np.zeros(counts[first], dtype=np.int64)
        parent[np.concatenate(cells)] = np.concatenate(above[-len(cells) :])
        own = list(zip(sites[first:last], cells, strict=False))
        levels.append(_level(own, parent, start.numel(), batch))
        for site, cell in own:
            cell_of_unit = np.full(site.span + 1, -1)
            cell_of_unit[site.of_coordinate] = cell + offset
            cell_of_term = np.maximum(cell_of_term, cell_of_unit[site.of_term])
        above = cells
        offset = offset + counts[first]
    by_term = torch.as_tensor(cell_of_term)
    with torch.no_grad():
        shapes = {name: t.shape for name, t in batch.terms(theta, start[0], {}, None).items()}
    forest = Forest(levels, by_term, len(batch), *_sums(by_term.view(len(batch), -1), shapes))
    if not forest.is_trivial and (moving & (forest.cell_of_term < len(batch))).any():
        raise ModelError(
            f"On {batch.members[0].owner}, a term changes with the local sites "
            f"{list(batch.local.shapes)[:5]} but has no gradient in them, as at a step. Write "
            "`torch.sigmoid((t - z) / width)` in place of `t > z`."
        )
    return forest


def _sums(cell_of_term: Tensor, shapes: dict[str, torch.Size]) -> tuple[tuple[str, ...], Tensor]:
    """`Forest.summed` and `Forest.cell_of_sum`, given the cells as (members, terms)."""
    summed = []
    kept = []
    by_site = cell_of_term.split([shape.numel() for shape in shapes.values()], 1)
    for (name, shape), cells in zip(shapes.items(), by_site, strict=True):
        if len(shape) > 1 and shape.numel():
            runs = cells.unflatten(1, (-1, shape[-1]))
            if (runs == runs[..., :1]).all():
                summed.append(name)
                cells = runs[..., 0]
        kept.append(cells)
    return tuple(summed), torch.cat(kept, 1).flatten()


def _components(sites: list[Units]) -> list[np.ndarray]:
    """For each site, the connected component of each coordinate, numbered from zero."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and most models never need it

    offsets = np.cumsum([len(sites[0].of_term), *(site.span for site in sites)])
    terms = [np.flatnonzero(site.of_term >= 0) for site in sites]
    units = [s.of_term[t] + offset for s, t, offset in zip(sites, terms, offsets, strict=False)]
    edges = np.concatenate(terms), np.concatenate(units)
    graph = coo_array((np.ones(len(edges[0]), dtype=bool), edges), shape=(offsets[-1],) * 2)
    labels = csgraph.connected_components(graph, directed=False)[1]
    by_site = [
        labels[site.of_coordinate + offset] for site, offset in zip(sites, offsets, strict=False)
    ]
    used = np.unique(np.concatenate(by_site))
    return [np.searchsorted(used, labels) for labels in by_site]


def _level(
    own: list[tuple[Units, np.ndarray]], parent: np.ndarray, filler: int, batch: Batch
) -> Level:
    cells = np.concatenate([cell for _, cell in own])
    order = np.argsort(cells, kind="stable")
    cells = cells[order]
    place = np.arange(len(cells)) - np.searchsorted(cells, cells)
    if place.max() >= MAX_BLOCK:
        raise ModelError(
            f"Local site {own[0][0].name!r} on {batch.members[0].owner} is part of "
            f"{place.max() + 1} values that all depend on one another; the limit is {MAX_BLOCK}. "
            "Effects that are independent given the other sites have no such limit."
        )
    index = np.full((len(parent), place.max() + 1), filler)
    index[cells, place] = np.concatenate([site.coordinates for site, _ in own])[order]
    return Level(torch.as_tensor(index), torch.as_tensor(index != filler), torch.as_tensor(parent))

"""Nested adaptive quadrature over a forest of local latents."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.io.records import choose
from pyrofed.model.marginal.forest import Forest
from pyrofed.model.marginal.modes import Blocks, Conditional, Joint, times
from pyrofed.model.marginal.quadrature_rules import Rule


@dataclass(frozen=True, eq=False)
class Integral:
    #: (members, draws): the log marginal likelihood.
    value: Tensor
    #: By level, (cells, draws, ancestors' nodes, own nodes): each node's log share of its subtree.
    shares: Blocks
    #: By level, (cells, draws, ancestors' nodes): the log integral of each subtree.
    subtrees: Blocks


def place_nodes(forest: Forest, gaussian: list[Conditional], rules: list[Rule]) -> Blocks:
    """By level, (cells, draws, nodes, width), over every combination of the levels' nodes.

    Cells of a level take their k-th node together, so the count does not grow with the cells.
    """
    count = math.prod(map(len, rules))
    nodes = []
    chain = torch.zeros(())
    for depth, (level, conditional, rule) in enumerate(
        zip(forest.levels, gaussian, rules, strict=True)
    ):
        offset = times(rule.nodes, conditional.root.mT)
        if depth:
            chain = chain[level.parent]
            offset = (
                offset[:, :, None] - times(chain, conditional.gain.mT)[:, :, :, None]
            ).flatten(2, 3)
        if depth + 1 < len(rules):
            chain = (
                torch.cat([chain.repeat_interleave(len(rule), 2), offset], -1) if depth else offset
            )
        block = conditional.loc[:, :, None] + offset
        repeats = count // block.shape[2]
        nodes.append(block.repeat_interleave(repeats, 2) if repeats > 1 else block)
    return nodes


def integrate(
    joint: Joint, theta: Tensor, gaussian: list[Conditional], rules: list[Rule]
) -> Integral:
    """The nodes are constants, so the gradient in ``theta`` is a posterior mean of scores."""
    free, by_level = joint(theta, place_nodes(joint.forest, gaussian, rules))
    return sum_upwards(joint.forest, free, by_level, gaussian, rules)


def sum_upwards(
    forest: Forest, free: Tensor, by_level: Blocks, gaussian: list[Conditional], rules: list[Rule]
) -> Integral:
    shares = []
    subtrees = []
    below = None
    stride = 1
    for depth in reversed(range(len(rules))):
        level = forest.levels[depth]
        rule = rules[depth]
        values = by_level[depth][..., ::stride]
        values = values if below is None else values + below
        volume = log_det(gaussian[depth].root) + level.width * math.log(2 * math.pi) / 2
        weights = (rule.log_weights + volume[..., None])[:, :, None]
        # A node far in a tail may overflow. It then has no weight.
        share = (values.unflatten(-1, (-1, len(rule))) + weights).nan_to_num(
            -math.inf, -math.inf, -math.inf
        )
        subtree = share.logsumexp(-1)
        parents = len(forest.levels[depth - 1]) if depth else forest.members
        below = torch.zeros(parents, *subtree.shape[1:]).index_add(0, level.parent, subtree)
        shares.append(share.detach())
        subtrees.append(subtree.detach())
        stride *= len(rule)
    return Integral(free + below[..., 0], shares[::-1], subtrees[::-1])  # type: ignore[index]


def log_det(root: Tensor) -> Tensor:
    return root[..., 0, 0].log() if root.shape[-1] == 1 else torch.linalg.slogdet(root)[1]


def recentre(
    forest: Forest,
    gaussian: list[Conditional],
    rules: list[Rule],
    integral: Integral,
    thorough: bool,
) -> tuple[list[Conditional], Tensor]:
    """Move each Gaussian that misses the mass that its own nodes found, and say for which draws.

    A joint mode can be many standard deviations from a parent's marginal mass, and the
    curvature at a kink says little about the spread around it. Unless ``thorough``, only
    Gaussians that are far too wide are mended.
    """
    moved = []
    reach = torch.ones(())
    chain = torch.zeros(())
    changed = torch.zeros(integral.value.shape[1], dtype=torch.bool)
    for depth, (level, old, rule, share) in enumerate(
        zip(forest.levels, gaussian, rules, integral.shares, strict=True)
    ):
        above = reach[level.parent].flatten(2) if depth else 0
        reach = share + (above - integral.subtrees[depth])[..., None]
        mean, stretch, misses = _misfit(rule, share, reach.exp().sum(2), thorough)
        shift = times(old.root, mean[..., None])[..., 0].nan_to_num() * misses[..., None]
        if depth:
            chain = chain[level.parent]
            shift = shift - times(old.gain, chain[..., None])[..., 0]
        chain = torch.cat([chain, shift], -1) if depth else shift
        root = choose(misses, old.root * stretch[..., None, :], old.root)
        moved.append(replace(old, loc=old.loc + shift, root=root))
        changed |= misses.any(0)
    return moved, changed


def _misfit(
    rule: Rule, share: Tensor, weights: Tensor, thorough: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The whitened mean of each cell's mass, the factor for its width, and if either matters."""
    mean = weights @ rule.nodes
    variance = (weights @ rule.nodes.square() - mean.square()).clamp(min=0)
    noise = 0 if rule.nodes.shape[-1] <= 2 else 3 * weights.square().sum(-1, keepdim=True).sqrt()
    # Weight piled on an outer node shows where to go, but not how wide to be.
    off = mean.abs() > 0.7 + noise
    collapsed = (variance < (0.4 if thorough else 0.1)) & ~off
    stretch = variance.clamp(0.1, 4).sqrt()
    if collapsed.any():  # the variance may have underflowed, but the fall to the next node has not
        first, second = share.topk(2).values.unbind(-1)
        fall = (first - second).nan_to_num(1e4, 1e4).amin(2)[..., None]
        stretch = torch.where(collapsed, torch.minimum(stretch, 2 * fall.rsqrt()), stretch)
    if rule.far_reaching or not thorough:
        return mean * collapsed, torch.where(collapsed, stretch, 1.0), collapsed.any(-1)
    spread = (variance.log().abs() > 0.7 + 2 * noise) & ~off
    return mean, torch.where(spread, stretch, 1.0), (off | spread).any(-1)

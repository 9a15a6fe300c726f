"""A batch's log likelihood with its continuous local sites integrated out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from pyrofed.density.batch import Batch, gradient
from pyrofed.density.forest import Forest
from pyrofed.density.modes import (
    CAREFUL_LAST_STEP,
    LAST_STEP,
    ROUGH_LAST_STEP,
    Blocks,
    Conditional,
    Joint,
    find_modes,
    of_draws,
    set_draws,
)
from pyrofed.density.quadrature import Integral, integrate, place_nodes, recentre
from pyrofed.density.rules import Rule, ladder
from pyrofed.records import T, map_tensors

#: The draws on which rules are compared.
PILOT_DRAWS = 12
MAX_NODES = 5000
MAX_RECENTRINGS = 6
#: A parent whose nodes find its mean this many standard deviations away is off centre.
OFF_CENTRE = 1.1

#: For each level, the place of its rule on its ladder.
Rungs = tuple[int, ...]


class Marginal:
    """Calls share warm starts, and the rules that the first call found accurate enough."""

    def __init__(self, batch: Batch, forest: Forest, start: Tensor, tolerance: float) -> None:
        self.batch, self.forest, self.tolerance = batch, forest, tolerance
        self.joint = Joint(batch, forest, start)
        self.ladders = [ladder(level.width, start.device) for level in forest.levels]
        self.rules: list[Rule] = []
        #: In nats: how much the integral's error varies between draws, and how large it is.
        self.error = torch.zeros(2)
        self._offset = torch.zeros(len(batch), 1)
        self._modes: Blocks | None = None
        self._blurs = False
        self._last_step = LAST_STEP if math.isfinite(tolerance) else ROUGH_LAST_STEP

    def __call__(self, theta: Tensor, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        parts = [
            self.evaluate(part, gaussian, self.rules, differentiate)
            for part, gaussian in self.gaussians(theta, differentiate)
        ]
        values, slopes = _concatenate(parts)
        return values + self._offset, slopes

    def gaussians(
        self, theta: Tensor, differentiate: bool = False
    ) -> Iterator[tuple[Tensor, list[Conditional]]]:
        """Stretches of draws, with the Gaussian at each one's mode. The first sets the rules."""
        head = theta if differentiate else theta[:, : max(64, 4 * theta.shape[2])]
        gaussian = self._find_modes(head, self._modes)
        if not self.rules:
            gaussian = self._calibrate(head, gaussian, differentiate)
        self._modes = [conditional.loc.clone() for conditional in gaussian]
        yield head, gaussian
        if head.shape[1] < theta.shape[1]:
            predict = _linear_predictor(head[0], self._modes)
            for part in theta[:, head.shape[1] :].split(self._step, 1):
                yield part, self._find_modes(part, predict(part[0]))

    def _calibrate(
        self, theta: Tensor, gaussian: list[Conditional], differentiate: bool
    ) -> list[Conditional]:
        """Settle how to find modes and which rules to use, and give the Gaussians found so."""
        pilot = torch.arange(min(PILOT_DRAWS, theta.shape[1]))
        if len(self.ladders) > 1 and self._is_off_centre(*of_draws((theta, gaussian), pilot)):
            self._blurs = True
            gaussian = self._find_modes(theta, None)
        middle = theta.mean(1, keepdim=True) if differentiate else None
        self._choose_rules(*of_draws((theta, gaussian), pilot), middle)
        if self._last_step == LAST_STEP and any(rule.far_reaching for rule in self.rules):
            # There may be a kink, which an unchecked last step would cross.
            self._last_step = CAREFUL_LAST_STEP
            modes = [conditional.loc for conditional in gaussian]
            return self._calibrate(theta, self._find_modes(theta, modes), differentiate)
        return gaussian

    @property
    def _step(self) -> int:
        """A second derivative keeps several copies of each intermediate value alive."""
        return max(1, self.batch.draws_per_call() // 2)

    def _find_modes(self, theta: Tensor, guess: Blocks | None) -> list[Conditional]:
        stretches = torch.arange(theta.shape[1]).split(self._step)
        plain = partial(find_modes, self.joint, last_step=self._last_step)
        find = self._find_blurred_modes if self._blurs else plain
        return _concatenate([find(*of_draws((theta, guess), draws)) for draws in stretches])

    def _is_off_centre(self, theta: Tensor, gaussian: list[Conditional]) -> bool:
        """Whether some parent's mass is often far from the joint mode, as in a funnel."""
        rules = [rules[1] for rules in self.ladders]
        with torch.no_grad():
            shares = integrate(self.joint, theta, gaussian, rules).shares
        means = [
            s.softmax(-1).mean(2) @ rule.nodes for s, rule in zip(shares[:-1], rules, strict=False)
        ]
        return any(
            (~(mean.abs() < OFF_CENTRE)).any(-1).double().mean(1).max() > 0.5 for mean in means
        )

    def _find_blurred_modes(self, theta: Tensor, guess: Blocks | None) -> list[Conditional]:
        """Average the density over the children's spread, so that parents follow their mass.

        This is variational inference on the tree, alternating between its means and its widths.
        """
        top = Rule(torch.zeros(1, self.forest.levels[0].width), torch.zeros(1))
        rules = [top, *(rules[0] for rules in self.ladders[1:])]
        gaussian = find_modes(self.joint, theta, guess, max_steps=0)
        for _ in range(MAX_RECENTRINGS):
            centred = [replace(level, loc=torch.zeros_like(level.loc)) for level in gaussian]
            old, blur = gaussian, place_nodes(self.forest, centred, rules)
            gaussian = find_modes(self.joint, theta, [level.loc for level in old], blur)
            widths = [
                new.root.norm(dim=-1) / was.root.norm(dim=-1)
                for new, was in zip(gaussian[1:], old[1:], strict=True)
            ]
            if not any((ratio.log().abs() > 0.15).any() for ratio in widths):
                break
        return gaussian

    def evaluate(
        self, theta: Tensor, gaussian: list[Conditional], rules: list[Rule], differentiate: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Integrate in chunks of draws. ``gaussian`` is recentred in place where it misses."""
        values = torch.empty(len(self.batch), theta.shape[1])
        slopes = torch.empty(theta.shape) if differentiate else None
        step = self.batch.draws_per_call(math.prod(map(len, rules)))
        pending = torch.arange(theta.shape[1])
        for attempt in range(MAX_RECENTRINGS + 1):
            missed = []
            for draws in pending.split(step):
                point, part = of_draws((theta, gaussian), draws)
                with torch.set_grad_enabled(differentiate):
                    integral = integrate(
                        self.joint, point.requires_grad_(differentiate), part, rules
                    )
                    if slopes is not None:
                        slopes[:, draws] = gradient(integral.value, point)
                values[:, draws] = integral.value.detach()
                # The smallest rule cannot measure a spread.
                if attempt < MAX_RECENTRINGS and rules[0] is not self.ladders[0][0]:
                    missed.append(self._recentre(gaussian, part, draws, rules, integral))
            if not missed or not len(pending := torch.cat(missed)):
                break
        return values, slopes

    def _recentre(
        self,
        gaussian: list[Conditional],
        part: list[Conditional],
        draws: Tensor,
        rules: list[Rule],
        integral: Integral,
    ) -> Tensor:
        moved, changed = recentre(self.forest, part, rules, integral, math.isfinite(self.tolerance))
        set_draws(gaussian, draws, moved)
        return draws[changed]

    def _choose_rules(
        self, theta: Tensor, gaussian: list[Conditional], middle: Tensor | None
    ) -> None:
        """Raise each level's rule until the next one changes the result by under the tolerance.

        Only variation between draws can bias a posterior, so the mean change is added back.
        Given the draws' ``middle``, gradients are compared as well.
        """
        if math.isinf(self.tolerance):
            self.rules = [rules[1] for rules in self.ladders]
            return

        @cache
        def result(rungs: Rungs) -> Tensor:
            fresh = map_tensors(torch.clone, gaussian)  # as the other draws will find theirs
            values, slopes = self.evaluate(theta, fresh, self._rules(rungs), middle is not None)
            along = (
                torch.zeros_like(values)
                if slopes is None or middle is None
                else (slopes * (theta - middle)).sum(-1)
            )
            return torch.stack([values, along])

        self.error, self._offset = torch.zeros(2), torch.zeros(len(self.batch), 1)
        # Parents need more than the smallest rule in order to be recentred.
        rungs = (1,) * (len(self.ladders) - 1) + (0,)
        for depth in reversed(range(len(rungs))):
            change, level = 0.0, 0.0

            while (finer := self._raised(rungs, depth, 1)) is not None:
                # The two smallest rules make errors of one order, and can agree by chance.
                judge = (rungs[depth] == 0 and self._raised(rungs, depth, 2)) or finer
                values, slopes = result(judge) - result(rungs)
                change = _typical(values.sum(0) - values.sum(0).nanmedian()) + _typical(
                    slopes.sum(0)
                )
                if change <= self.tolerance:
                    self._offset += self._shortfall(result, rungs, judge, depth)
                    level = 0.0
                    break
                rungs, level = finer, _typical(values.sum(0))
            # If the rules ran out, the last change is all that is known of the error.
            self.error += torch.tensor([change, level])
        self.rules = self._rules(rungs)

    def _shortfall(
        self, result: Callable[[Rungs], Tensor], rungs: Rungs, judge: Rungs, depth: int
    ) -> Tensor:
        """What a rule misses at every draw alike, as of heavy tails. Only the evidence sees it."""

        def gap(fine: Rungs, coarse: Rungs) -> Tensor:
            return (
                (result(fine) - result(coarse))[0]
                .nanmedian(1, keepdim=True)[0]
                .nan_to_num(0.0, 0.0, 0.0)
            )

        changes = [float(gap(judge, rungs).sum().abs())]
        # Once the rules have disagreed, one agreement between neighbours may be chance.
        while max(changes[-2:]) > 2 * self.tolerance and (finer := self._raised(judge, depth, 1)):
            changes.append(float(gap(finer, judge).sum().abs()))
            judge = finer
        self.error[1] += changes[-1]
        return gap(judge, rungs)

    def _rules(self, rungs: Rungs) -> list[Rule]:
        return [rules[rung] for rules, rung in zip(self.ladders, rungs, strict=True)]

    def _raised(self, rungs: Rungs, depth: int, by: int) -> Rungs | None:
        """None if there is no such rule, or if it would cost too much."""
        raised = (*rungs[:depth], rungs[depth] + by, *rungs[depth + 1 :])
        exists = raised[depth] < len(self.ladders[depth])
        return raised if exists and math.prod(map(len, self._rules(raised))) <= MAX_NODES else None


def _typical(differences: Tensor) -> float:
    finite = differences[differences.isfinite()]
    return float(finite.abs().mean()) if len(finite) else 0.0


def _concatenate(parts: list[T]) -> T:
    return map_tensors(lambda *tensors: torch.cat(tensors, 1), *parts)


def _linear_predictor(theta: Tensor, modes: Blocks) -> Callable[[Tensor], Blocks]:
    """The least-squares map from draws of the shared sites to the local sites' modes."""
    centre, scale = theta.mean(0), theta.std(0) + 1e-300

    def design(draws: Tensor) -> Tensor:
        return torch.nn.functional.pad((draws - centre) / scale, (0, 1), value=1.0)

    solve = torch.linalg.pinv(design(theta), rtol=1e-9)
    slopes = [torch.einsum("ps,csw->cpw", solve, mode) for mode in modes]
    return lambda draws: [torch.einsum("sp,cpw->csw", design(draws), slope) for slope in slopes]

"""A batch's log likelihood with its continuous local sites integrated out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyrofed.io.records import T, map_tensors
from pyrofed.model.marginal.forecast import Forecast, forecast, least_squares
from pyrofed.model.marginal.forest import Forest
from pyrofed.model.marginal.modes import (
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
from pyrofed.model.marginal.quadrature import Integral, integrate, place_nodes, recentre
from pyrofed.model.marginal.quadrature_rules import Rule, rules_by_size
from pyrofed.model.marginal.rule_choice import Choice, RuleSearch, nodes
from pyrofed.model.runs.batch import Batch, gradient

#: The draws on which rules are compared.
PILOT_DRAWS = 12
#: Finding a draw's modes costs about as much as this many nodes.
MODE_NODES = 6
#: A forecast of the modes is used only if it holds at this share of the draws.
LEAST_HITS = 2 / 3

MAX_RECENTRINGS = 6
#: A parent is off centre if its mean is this many standard deviations from the joint mode.
OFF_CENTRE = 1.1


class Marginal:
    """The integral over a batch's local sites, by adaptive quadrature around their modes.

    The first call chooses rules that are accurate enough. Later calls reuse them, and start their
    search for modes where the last one ended.
    """

    def __init__(self, batch: Batch, forest: Forest, start: Tensor, tolerance: float) -> None:
        self.batch = batch
        self.forest = forest
        self.tolerance = tolerance
        self.joint = Joint(batch, forest, start)
        self.candidates = [rules_by_size(level.width, start.device) for level in forest.levels]
        self._choice = Choice([])
        self._modes: Blocks | None = None
        self._blurs = False
        self._last_step = LAST_STEP if math.isfinite(tolerance) else ROUGH_LAST_STEP

    @property
    def rules(self) -> list[Rule]:
        return self._choice.rules

    @property
    def error(self) -> Tensor:
        """In nats: how much the integral's error varies between draws, and how large it is."""
        return torch.tensor(self._choice.error)

    def __call__(self, theta: Tensor, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        head, gaussian = next(self.gaussians(theta, differentiate))
        values, slopes = self.evaluate(head, gaussian, self.rules, differentiate)
        if (rest := theta[:, head.shape[1] :]).shape[1]:
            values = torch.cat([values, self._further(head, gaussian, values, rest)], 1)
        return values + self._choice.offset, slopes

    def _further(
        self, head: Tensor, gaussian: list[Conditional], accurate: Tensor, theta: Tensor
    ) -> Tensor:
        """The values at further draws. Modes are sought only where a forecast of them misses."""
        predict = forecast(head[0], gaussian)
        values = torch.full((len(self.batch), theta.shape[1]), math.nan)
        if shortcut := self._shortcut(head, predict, accurate):
            rules, error = shortcut
            values = self._at_forecast(theta, predict, rules) + error(theta[0])[0]
        for draws in values.isnan().any(0).nonzero()[:, 0].split(self._step):
            if len(draws):
                part = theta[:, draws]
                found = self._find_modes(part, [level.loc for level in predict(part[0])])
                values[:, draws] = self.evaluate(part, found, self.rules, False)[0]
        return values

    @torch.no_grad()
    def _at_forecast(self, theta: Tensor, predict: Forecast, rules: list[Rule]) -> Tensor:
        """NaN at a draw whose nodes show that some forecast misses the mass."""
        values = torch.empty(len(self.batch), theta.shape[1])
        for draws in torch.arange(theta.shape[1]).split(self.batch.draws_per_call(nodes(rules))):
            gaussian = predict(theta[0, draws])
            integral = integrate(self.joint, theta[:, draws], gaussian, rules)
            _, misses = recentre(self.forest, gaussian, rules, integral, thorough=True)
            misses = misses | ~integral.value.isfinite()
            values[:, draws] = integral.value.masked_fill(misses, math.nan)
        return values

    def _shortcut(
        self, theta: Tensor, predict: Forecast, accurate: Tensor
    ) -> tuple[list[Rule], Callable[[Tensor], Blocks]] | None:
        """The smallest rules whose error at a forecast is nearly linear in the draws, and that."""
        if any(rule.far_reaching for rule in self.rules):  # there may be a kink or a second mode
            return None
        # The smallest rule cannot measure a spread, and so cannot tell a miss.
        for leaves in self.candidates[-1][1:]:
            rules = [*(parent[1] for parent in self.candidates[:-1]), leaves]
            if nodes(rules) > nodes(self.rules) + MODE_NODES:
                break
            missed = accurate - self._at_forecast(theta, predict, rules)
            hits = missed.isfinite().all(0)
            if hits.sum() < LEAST_HITS * len(hits):
                break
            error = least_squares(theta[0, hits], [missed[:, hits]])
            if (missed - error(theta[0])[0])[:, hits].sum(0).std() <= self.tolerance:
                return rules, error
        return None

    def gaussians(
        self, theta: Tensor, differentiate: bool = False
    ) -> Iterator[tuple[Tensor, list[Conditional]]]:
        """Stretches of draws, with the Gaussian at each one's mode. The first sets the rules."""
        head = theta if differentiate else theta[:, : max(64, 4 * theta.shape[2])]
        gaussian = self._find_modes(head, self._guess(head))
        if not self.rules:
            gaussian = self._calibrate(head, gaussian, differentiate)
        self._modes = [conditional.loc.clone() for conditional in gaussian]
        yield head, gaussian
        if head.shape[1] < theta.shape[1]:
            predict = least_squares(head[0], self._modes)
            for part in theta[:, head.shape[1] :].split(self._step, 1):
                yield part, self._find_modes(part, predict(part[0]))

    def _guess(self, theta: Tensor) -> Blocks | None:
        """Where to start: the last call's modes or, for many draws, those at the draws' mean."""
        draws = theta.shape[1]
        if self._modes and self._modes[0].shape[1] == draws:
            return self._modes
        if draws == 1 or 4 * draws < self.batch.draws_per_call():
            return None
        middle = self._find_modes(theta.mean(1, keepdim=True), None)
        return [conditional.loc.repeat(1, draws, 1) for conditional in middle]

    def _calibrate(
        self, theta: Tensor, gaussian: list[Conditional], differentiate: bool
    ) -> list[Conditional]:
        """Settle how to find modes and which rules to use, and give the Gaussians found so."""
        pilot = torch.arange(min(PILOT_DRAWS, theta.shape[1]))
        if len(self.candidates) > 1 and self._is_off_centre(*of_draws((theta, gaussian), pilot)):
            self._blurs = True
            gaussian = self._find_modes(theta, None)
        if not differentiate and theta.shape[1] > theta.shape[2] + 1:
            # A small rule's error depends on how the modes were found: do as later draws will.
            predict = least_squares(theta[0], [conditional.loc for conditional in gaussian])
            gaussian = self._find_modes(theta, predict(theta[0]))
        middle = theta.mean(1, keepdim=True) if differentiate else None
        self._choice = self._choose_rules(*of_draws((theta, gaussian), pilot), middle)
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
        rules = [rules[1] for rules in self.candidates]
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
        rules = [top, *(rules[0] for rules in self.candidates[1:])]
        gaussian = find_modes(self.joint, theta, guess, max_steps=0)
        for _ in range(MAX_RECENTRINGS):
            centred = [replace(level, loc=torch.zeros_like(level.loc)) for level in gaussian]
            old = gaussian
            blur = place_nodes(self.forest, centred, rules)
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
        step = self.batch.draws_per_call(nodes(rules))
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
                if attempt < MAX_RECENTRINGS and rules[0] is not self.candidates[0][0]:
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
    ) -> Choice:
        """Given the draws' ``middle``, gradients are compared as well as values."""
        if math.isinf(self.tolerance):
            return Choice([rules[1] for rules in self.candidates])

        def trial(rules: list[Rule]) -> Tensor:
            fresh = map_tensors(torch.clone, gaussian)  # as the other draws will find theirs
            values, slopes = self.evaluate(theta, fresh, rules, middle is not None)
            if slopes is None or middle is None:
                return torch.stack([values, torch.zeros_like(values)])
            return torch.stack([values, (slopes * (theta - middle)).sum(-1)])

        return RuleSearch(self.candidates, trial, self.tolerance, middle is not None).choose()


def _concatenate(parts: list[T]) -> T:
    return map_tensors(lambda *tensors: torch.cat(tensors, 1), *parts)

"""Finding a start when the density cannot be computed at the prior's centre.

The checks need one start that suits all similar clients. In a fit, each client instead proposes its
own move. `start` has the search itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program, at, at_centre, near_centre, total, with_role
from pyrofed.model.runs.sites import Role
from pyrofed.model.validation import checks
from pyrofed.model.validation.reference_runs import Start
from pyrofed.model.validation.start import Offsets, Score, added, directions, moved, score, search

#: A parameter that is invalid until the log prior has fallen this far, as a Normal's does in ten
#: standard deviations, is a slip in the model and not a bad start.
IMPLAUSIBLE = 50.0
#: Points are moved this much before they are scored: an exact zero can cause or hide a fault.
JITTER = 1e-8


@dataclass(frozen=True)
class StartFinder:
    program: Program
    shared: Layout
    #: The names of the continuous local sites.
    local: tuple[str, ...]

    def after(self, fault: checks.BadPoint, clients: Sequence[Bound]) -> Start:
        """The best start, which may still have faults. Raises ``fault`` if moving cannot help."""
        if any(map(self._has_missing_data, clients)):
            raise fault
        if isinstance(fault, checks.InvalidParameter):
            nearest, _ = self._search(clients, climb=False)
            fall = self._log_prior(clients[0], Start()) - self._log_prior(clients[0], nearest)
            if fall > IMPLAUSIBLE:
                raise fault
        start, _ = self._search(clients)
        if start.is_centre:
            raise fault
        return start

    def faultless(self, clients: Sequence[Bound]) -> Start | None:
        """A start at which no client has a fault, if the search finds one."""
        start, is_faultless = self._search(clients)
        return start if is_faultless else None

    def move_from(self, theta: Tensor, bound: Bound) -> Tensor:
        """How the shared values must change to suit one client. NaN if no change was found."""
        base = at(self.shared.unpack(theta), at_centre)

        def score_at(offsets: Offsets) -> Score:
            return score(self.program, bound, moved(base, offsets))

        offsets, best = search(score_at, directions(self.shared, ()))
        if best.faults and self.local:
            offsets, best = search(score_at, directions(self.shared, self.local))
        zeros = self.shared.unpack(torch.zeros_like(theta))
        move = self.shared.pack(added(zeros, offsets))
        return move * math.nan if best.faults and not move.any() else move

    def _score(self, bound: Bound, offsets: Offsets) -> Score:
        return score(self.program, bound, moved(near_centre(JITTER, 0), offsets))

    def _search(self, clients: Sequence[Bound], climb: bool = True) -> tuple[Start, bool]:
        """Remove one client's faults after another's, without giving any back to earlier ones."""
        start = Start()
        repaired: list[Bound] = []
        while True:
            faulty = (b for b in clients if self._score(b, start.offsets(b)).faults)
            bound = next(faulty, None)
            if bound is None:
                return start, True
            start, best = self._repair(start, bound, repaired, climb)
            if best.faults:
                return start, False
            repaired.append(bound)

    def _repair(
        self, start: Start, bound: Bound, others: Sequence[Bound], climb: bool
    ) -> tuple[Start, Score]:
        def shifted(offsets: Offsets) -> Start:
            shared = {name: value for name, value in offsets.items() if name not in self.local}
            local = {name: value for name, value in offsets.items() if name in self.local}
            own = added(start.local.get(bound.owner, {}), local)
            return Start(added(start.shared, shared), {**start.local, bound.owner: own})

        def score_at(offsets: Offsets) -> Score:
            point = shifted(offsets)
            own = self._score(bound, point.offsets(bound))
            affected = others if offsets.keys() - set(self.local) else ()
            faults = sum(self._score(other, point.offsets(other)).faults for other in affected)
            return own + Score(faults)

        offsets, best = search(score_at, directions(self.shared, self.local), climb)
        return shifted(offsets), best

    def _has_missing_data(self, bound: Bound) -> bool:
        """Whether a client's faults go once its NaNs and infinities are filled in."""
        filled = {
            key: tensor.where(tensor.isfinite(), tensor[tensor.isfinite()].median().nan_to_num(1.0))
            for key, tensor in bound.tensors.items()
            if not tensor.isfinite().all()
        }
        if not filled or self._score(bound.given(filled), {}).faults:
            return False
        return self._score(bound, {}).faults > 0

    @torch.no_grad()
    def _log_prior(self, bound: Bound, start: Start) -> float:
        sites = self.program.unsummed.run(bound, moved(at_centre, start.shared), partial=True)
        return float(total(site.log_density() for site in with_role(sites, Role.SHARED).values()))

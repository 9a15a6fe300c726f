"""One exchange carries a job for each of many fits. The server gets the sum for each job."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyrofed.io.records import record
from pyrofed.methods.fedcef.iteration import FedCEFIteration
from pyrofed.methods.fedcef.path.folds import Folds
from pyrofed.methods.fedcef.settings import FedCEF
from pyrofed.methods.fedcef.workers import INTEGRAL_TOLERANCE
from pyrofed.methods.memory_estimate import MemoryEstimate
from pyrofed.methods.protocol import BatchRequest, Party, Request, Server

#: The strengths that are fitted side by side on each fold. More take fewer exchanges, but each
#: fit then starts further from its end, and all of them together take longer.
ABREAST = 2


@dataclass(frozen=True, kw_only=True)
class PathFedCEF(FedCEF):
    """FedCEF by line search, with its regulariser multiplied by ``strength``."""

    folds: Folds = field(repr=False)
    strength: float = 1.0
    #: An entry that stays as it is, and its value.
    held: tuple[int, float] | None = None

    def iteration(self, is_noisy: bool) -> FedCEFIteration:
        return replace(super().iteration(is_noisy), strength=self.strength, held=self.held)

    @property
    def memory(self) -> MemoryEstimate:
        fits = ABREAST * (self.folds.count + 1)
        one = super().memory
        return MemoryEstimate(
            client_bytes=lambda dim: (fits * one.client_bytes(dim)[0], 0),
            data_copies=self.folds.count * one.data_copies,
        )


@record("PathJob")
class Job:
    """A request to the rows outside a fold."""

    #: None in the pattern from which a fit makes each round's job.
    request: Any
    fold: int | None = None
    #: The settings that differ between fits.
    strength: float = 1.0
    held: tuple[int, float] | None = None
    is_compressed: bool = False
    #: Whether clients are to forget this fit's last round.
    undo: bool = False

    def method(self, common: PathFedCEF) -> PathFedCEF:
        compressor = common.compressor if self.is_compressed else None
        return replace(common, strength=self.strength, held=self.held, compressor=compressor)  # type: ignore[arg-type]

    def answer(self, party: Party, states: Any) -> tuple[Any, dict[int, Any]]:
        """The states before and after this round, and the messages by their clients' positions."""
        training = party.method.folds.training(party, self.fold)
        if training.likelihood is None:
            return None, {}
        strength, state = (self.strength, None) if states is None else states[not self.undo]
        if state is not None and strength != self.strength:
            state = state[0].strengthened(self.strength / strength), state[1]
        own = Party(method=self.method(party.method), likelihood=training.likelihood)
        new, messages = self.request.answer(own, state)
        # A reply that is already a sum is a single message.
        sent = dict(zip(training.positions, messages, strict=False))
        return ((self.strength, state), (self.strength, new)), sent


#: Name → job. A job builds on the clients' state from the last one of the same name.
Jobs = dict[str, Job]
#: Makes one exchange, and gives the total for each job.
Exchange = Callable[[Jobs], dict[str, Any]]


@record("PathJobs")
class JobsRequest(Request):
    jobs: Jobs

    def answer(self, party: Party, state: Any) -> tuple[Any, list[dict[str, Any]]]:
        states = {}
        messages: list[dict[str, Any]] = [{} for _ in range(len(party))]
        for name, job in self.jobs.items():
            states[name], sent = job.answer(party, (state or {}).get(name))
            for position, message in sent.items():
                messages[position][name] = message
        return states, messages

    def expand(self, method: PathFedCEF, message: dict[str, Any]) -> dict[str, Any]:
        jobs = {name: self.jobs[name] for name in message}
        return {n: job.request.expand(job.method(method), message[n]) for n, job in jobs.items()}

    def reply_form(self, server: Server) -> None:
        """A client has no part in a job that leaves out all its rows."""

    def evaluations(self, server: Server) -> int:
        return sum(job.request.evaluations(server) for job in self.jobs.values())


@record("PathSizes")
class SizeRequest(BatchRequest):
    """Asks for the numbers of rows and of clients."""

    def client_step(self, party: Party, state: Any) -> tuple[None, Tensor]:
        return None, torch.tensor([[report.rows, 1] for report in party.likelihood.reports])

    def reply_form(self, server: Server) -> Tensor:
        return torch.zeros(1, 2, dtype=torch.long)

    def evaluations(self, server: Server) -> int:
        return 0


@record("PathLosses")
class LossRequest(BatchRequest):
    """Asks for the loss at some points (count, dim)."""

    points: Tensor
    #: An entry, and (count, trials) values that it takes in turn in each point.
    varied: tuple[int, Tensor] | None = None

    @property
    def trials(self) -> Tensor:
        """All the points, as (count × trials, dim)."""
        if self.varied is None:
            return self.points
        entry, values = self.varied
        trials = self.points.repeat_interleave(values.shape[1], 0)
        trials[:, entry] = values.flatten()
        return trials

    def client_step(self, party: Party, state: Any) -> tuple[None, Tensor]:
        return None, party.likelihood.losses(INTEGRAL_TOLERANCE).values(self.trials[None])

    def reply_form(self, server: Server) -> Tensor:
        return torch.zeros(1, len(self.trials))

    def evaluations(self, server: Server) -> int:
        return len(self.trials)

"""FedCEF (Qiu et al., 2026) and its baselines, as settings."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from pyrofed.errors import require, require_count, require_positive
from pyrofed.io.records import encodable
from pyrofed.methods.fedcef import client, curvature
from pyrofed.methods.fedcef.annealing import Annealing
from pyrofed.methods.fedcef.compressors import Compressor, NoCompression, TopK, require_compressor
from pyrofed.methods.fedcef.iteration import FedCEFIteration
from pyrofed.methods.fedcef.line_search import LineSearch
from pyrofed.methods.fedcef.messages import Reply, RoundRequest
from pyrofed.methods.fedcef.migration import Handover
from pyrofed.methods.fedcef.penalties import Penalties, pairs
from pyrofed.methods.fedcef.separation import LineRequest
from pyrofed.methods.fedcef.server import FedCEFServer, failed_start
from pyrofed.methods.fedcef.step_control import StepControl
from pyrofed.methods.memory_estimate import MemoryEstimate
from pyrofed.methods.protocol import Progress, Server, require_due
from pyrofed.methods.stages import FinalCheck, Method, Rounds, Stage
from pyrofed.methods.start_search import StartProposal, StartSearch
from pyrofed.training.minibatch.minibatches import Batching, Minibatches

MAX_ROUNDS = 20_000
NETWORK_BATCH_SIZE = 32
LOCAL_STEPS = 10
MOMENTUM = 0.3


@dataclass(frozen=True, kw_only=True)
class Proximal(Method):
    """A method that finds the mode by local proximal steps. `FedCEF` describes the settings."""

    penalties: Penalties | None = None
    batch_size: int | Literal["auto", "all"] = "auto"
    lr: float | None = None
    server_lr: float | None = None
    local_steps: int | None = None
    tolerance: float = 1e-7

    point: ClassVar[bool] = True
    request_types: ClassVar = (RoundRequest, LineRequest, Handover, StartProposal)

    def __post_init__(self) -> None:
        list(pairs(self.penalties))
        if self.penalties is not None:
            object.__setattr__(self, "penalties", dict(self.penalties))
        if self.batch_size not in ("auto", "all"):
            is_count = type(self.batch_size) is not bool and hasattr(self.batch_size, "__index__")
            require(
                is_count and int(self.batch_size) > 0,
                '`batch_size` must be "auto", "all" or a positive integer, '
                f"not {self.batch_size!r}.",
            )
        for name in ("lr", "server_lr", "tolerance"):
            if name == "tolerance" or getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        require(self.server_lr is None or self.lr is not None, "`server_lr` needs an `lr` as well.")
        if self.local_steps is not None:
            require_count("local_steps", self.local_steps)

    @property
    def batching(self) -> Batching | None:
        if self.batch_size == "all":
            return None
        size = NETWORK_BATCH_SIZE if self.batch_size == "auto" else int(self.batch_size)
        return Batching(size, True, with_kinks=False, networks_only=self.batch_size == "auto")

    def iteration(self, is_noisy: bool) -> FedCEFIteration:
        """The iteration with its defaults filled in, on minibatches or on all rows."""
        steps = int(self.local_steps or LOCAL_STEPS)
        has_line_search = steps == 1 and not is_noisy and self.lr is None
        return FedCEFIteration(NoCompression(), self.penalties, steps, 1.0, has_line_search)

    @property
    def memory(self) -> MemoryEstimate:
        iteration = self.iteration(is_noisy=False)
        # `linear_blocks` may keep the rows' columns a third time, beside the usual two.
        copies = 1.5 if iteration.has_line_search else 1
        return MemoryEstimate(data_copies=copies, rereads_rows=iteration.local_steps > 1)

    def rounds_on(self, server: Server) -> FedCEFServer:
        model = server.prior.shared, server.prior.program
        is_noisy = self.batching is not None and self.batching.applies_to(*model)
        is_network = Batching(1, networks_only=True).applies_to(*model)
        iteration = self.iteration(is_noisy)
        control: StepControl = LineSearch(server.seed, self.tolerance)
        if not iteration.has_line_search:
            control = Annealing(
                server.seed,
                lr=self.lr and float(self.lr),
                server_lr=self.server_lr and float(self.server_lr),
                local_steps=iteration.local_steps,
                is_noisy=is_noisy,
                preconditions=self.lr is None and not is_network,
                tolerance=self.tolerance,
            )
        return FedCEFServer(server, iteration, control, is_noisy, is_network)

    def max_rounds(self, server: Server) -> int:
        return MAX_ROUNDS

    def start(self, server: Server) -> Progress:
        return self.rounds_on(server).start()

    def stages(self, rounds: int | None) -> list[Stage]:
        return [Rounds(rounds), FinalCheck(self.check, is_rare=True)]

    def evaluations_per_round(self, dim: int) -> int:
        return dim + 2

    def evaluations(self, server: Server, request: RoundRequest) -> int:
        """Apart from those of the client's own steps."""
        tasks = self.rounds_on(server).step_control.tasks
        require_due(request.task in tasks and request.dim == server.dim)
        return curvature.evaluations(request)

    def client_step(
        self, likelihood: Any, state: Any, request: RoundRequest
    ) -> tuple[Any, list[bytes]]:
        iteration = self.iteration(isinstance(likelihood, Minibatches))
        return client.answer(iteration, likelihood, state, request)

    @property
    def uplink_compressor(self) -> Compressor:
        return NoCompression()

    def server_step(self, server: Server, progress: Progress, total: Reply) -> Progress:
        own = self.rounds_on(server)
        if isinstance(progress.request, Handover):
            return own.start_at(progress.outcome.gaussian.loc)
        if isinstance(progress.request, LineRequest):
            return own.after_test(progress, total)
        step = StartSearch(
            step=lambda _, progress, total: own.step(progress, total),
            failed_start=failed_start,
            start_at=lambda _, first, point: own.start_at(point),
        )
        return step(server, progress, total)

    def check(self, server: Server, progress: Progress) -> Progress | None:
        return self.rounds_on(server).test_for_separation(progress)


@encodable("FedCEF")
@dataclass(frozen=True, kw_only=True)
class FedCEF(Proximal):
    """FedCEF (Qiu et al., 2026): the posterior mode, with exact zeros, from compressed messages.

    Laplace priors are met by soft-thresholding, and all other priors are differentiated. As in
    `AutoDelta`, there is no Jacobian. Local sites are integrated out.

    Args:
        compressor: `TopK`, `RandomK`, `Sign`, `Quantise`, `NoCompression` or your own `Compressor`.
        penalties: Sites' names or patterns, each with a penalty or a list of them, such as
            ``{"beta": GroupLasso(5.0)}``. They are added to the priors.
        batch_size: The most rows in a minibatch, or "all". "auto" is 32 for a network, and all of
            a client's rows for any other model.
        lr: The local step a, on a client's mean loss. With it, the iteration is the paper's and
            has no preconditioner. None chooses all steps from the curvature.
        server_lr: The server step b. None is ``lr * local_steps``.
        local_steps: J, the steps that a client takes in a round. None is 1 on all rows, and 10
            with minibatches, an `lr` or a `momentum` below 1.
        momentum: The weight w of a round's gradients in a client's running mean. None is 1 on all
            rows, and 0.3 with minibatches, an `lr` or several `local_steps`.
        downlink: "auto" sends the mean of the clients' messages, sparse whenever that is shorter.
            "dense" sends one dense vector, as in the paper. The iterates are the same.
        tolerance: Stop at this proximal-gradient residual, in about the units of a standard error.

    Example:
        >>> estimate = fit(model, clients, method=FedCEF(compressor=TopK(0.01)))
        >>> estimate.values["beta"]
    """

    compressor: Compressor = field(default=TopK(0.01), kw_only=False)
    momentum: float | None = None
    downlink: Literal["auto", "dense"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compressor is None:
            object.__setattr__(self, "compressor", NoCompression())
        require_compressor(self.compressor)
        if self.momentum is not None:
            require_positive("momentum", self.momentum, most=1)
        require(
            self.downlink in ("auto", "dense"),
            f'`downlink` must be "auto" or "dense", not {self.downlink!r}.',
        )

    @property
    def uplink_compressor(self) -> Compressor:
        return self.compressor

    def iteration(self, is_noisy: bool) -> FedCEFIteration:
        is_exact = not is_noisy and (self.local_steps or 1) == 1 and (self.momentum or 1) == 1
        has_line_search = is_exact and self.lr is None
        steps = int(self.local_steps or (1 if has_line_search else LOCAL_STEPS))
        momentum = float(self.momentum or (1 if has_line_search else MOMENTUM))
        return FedCEFIteration(self.compressor, self.penalties, steps, momentum, has_line_search)

    def rounds_on(self, server: Server) -> FedCEFServer:
        return replace(super().rounds_on(server), sends_dense=self.downlink == "dense")


@encodable("UncompressedFedCEF")
@dataclass(frozen=True, kw_only=True)
class UncompressedFedCEF(Proximal):
    """The paper's FedCEF without compression or momentum.

    Its settings are ``penalties``, ``batch_size``, ``lr``, ``server_lr``, ``local_steps`` and
    ``tolerance``, as for `FedCEF`, except that ``local_steps`` is 10 unless it is given.
    """


@encodable("FedCanon")
@dataclass(frozen=True, kw_only=True)
class FedCanon(Proximal):
    """FedCanon: local gradient steps with control variates, and one proximal step on the server.

    Its local steps ignore the regulariser, so with more than one it settles beside the mode. Its
    settings are those of `UncompressedFedCEF`.
    """

    def iteration(self, is_noisy: bool) -> FedCEFIteration:
        return replace(super().iteration(is_noisy), local_prox=False)


@encodable("FedDA")
@dataclass(frozen=True, kw_only=True)
class FedDA(Proximal):
    """Federated dual averaging (Yuan, Zaheer and Reddi, 2021), which averages before thresholding.

    It does not correct clients' drift, so with more than one local step it settles beside the
    mode. Its settings are those of `UncompressedFedCEF`.
    """

    def iteration(self, is_noisy: bool) -> FedCEFIteration:
        return replace(super().iteration(is_noisy), dual_averaging=True, has_line_search=False)

"""FedCEF (Qiu et al., 2026) and its baselines, as settings."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import torch

from pyrofed.density.minibatch.minibatches import Batching
from pyrofed.errors import require, require_count, require_positive
from pyrofed.methods.base import Progress, Server
from pyrofed.methods.sparse.compressors import Compressor, NoCompression, TopK, require_compressor
from pyrofed.methods.sparse.exact_server import ExactServer
from pyrofed.methods.sparse.exact_steps import ExactSteps
from pyrofed.methods.sparse.local_server import LocalServer
from pyrofed.methods.sparse.local_steps import LocalSteps
from pyrofed.methods.sparse.penalties import Penalties, pairs
from pyrofed.methods.sparse.position import Move
from pyrofed.methods.sparse.replies import Reply
from pyrofed.methods.sparse.separation import LineRequest, Trajectory, diagnose, lines_to_test
from pyrofed.methods.sparse.wire import check
from pyrofed.records import encodable

MAX_ROUNDS = 20_000
NETWORK_BATCH_SIZE = 32
LOCAL_STEPS = 10
MOMENTUM = 0.3
#: A fit on all rows is tested for an infinite estimate after so many rounds, and at each doubling.
FIRST_LINE_TEST = 128


@dataclass(frozen=True, kw_only=True)
class Proximal:
    """A method that finds the mode by local proximal steps. `FedCEF` describes the settings."""

    penalties: Penalties | None = None
    batch_size: int | Literal["auto", "all"] = "auto"
    lr: float | None = None
    server_lr: float | None = None
    local_steps: int | None = None
    tolerance: float = 1e-7

    point: ClassVar[bool] = True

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

    def _iteration(self, **variant: Any) -> LocalSteps:
        settings = {"compressor": NoCompression(), "momentum": 1.0, **variant}
        steps = int(self.local_steps or LOCAL_STEPS)
        return LocalSteps(penalties=self.penalties, steps=steps, **settings)

    def _server(self, server: Server) -> Any:
        model, batching = (server.prior.shared, server.prior.program), self.batching
        is_noisy = batching is not None and batching.applies_to(*model)
        is_network = Batching(1, networks_only=True).applies_to(*model)
        lr, server_lr = (step and float(step) for step in (self.lr, self.server_lr))
        preconditions = self.lr is None and not is_network
        return LocalServer(
            self._iteration(), lr, server_lr, self.tolerance, is_noisy, preconditions
        )

    def _clients(self, request: Any) -> Any:
        return self._iteration()

    def max_rounds(self, server: Server) -> int:
        return MAX_ROUNDS

    def start(self, server: Server) -> Progress:
        return self._server(server).start(server)

    def evaluations(self, server: Server, request: Any) -> int:
        """The points at which a request has a client's likelihood evaluated, apart from its steps.

        Raises:
            ValueError: These settings would not send such a request.
        """
        if isinstance(request, LineRequest):
            check(request.dim == server.prior.shared.dim, "it is not due")
            return request.evaluations
        schedule = self._server(server)
        check(schedule.sends(request) and request.dim == server.prior.shared.dim, "it is not due")
        return self._clients(request).evaluations(request)

    def client_step(self, likelihood: Any, state: Any, request: Any) -> tuple[Any, list[bytes]]:
        if isinstance(request, LineRequest):
            return state, request.answer(likelihood)
        return self._clients(request).client_step(likelihood, state, request)

    def expand(self, request: Any, message: Any) -> Reply:
        if isinstance(request, LineRequest):
            return request.expand(message)
        return self._clients(request).expand(request, message)

    def reply_form(self, server: Server, request: Any) -> Reply:
        if isinstance(request, LineRequest):
            return request.reply_form()
        return self._clients(request).blank(request)

    def server_step(self, server: Server, progress: Progress, total: Reply) -> Progress:
        if isinstance(progress.request, LineRequest):
            return self._after_lines(server, progress, total)
        after = self._server(server).step(server, progress, total)
        path = progress.memory.trajectory or Trajectory(progress.outcome.gaussian.loc)
        path = path.extended(after.outcome.gaussian.loc, after.memory.geometry[1])
        after = replace(after, memory=replace(after.memory, trajectory=path))
        is_due = path.rounds >= FIRST_LINE_TEST and path.rounds.bit_count() == 1
        if is_due and after.request is not None and not self._is_noisy(server):
            return self.check(server, after) or after
        return after

    def _is_noisy(self, server: Server) -> bool:
        model = server.prior.shared, server.prior.program
        return self.batching is not None and self.batching.applies_to(*model)

    def check(self, server: Server, progress: Progress) -> Progress | None:
        """An exchange that tests whether the estimate is infinite, if it may be."""
        memory, prior = progress.memory, server.prior
        if isinstance(progress.request, LineRequest):
            return progress
        is_network = Batching(1, networks_only=True).applies_to(prior.shared, prior.program)
        if memory.trajectory is None or is_network:
            return None
        regulariser, _ = memory.geometry
        point = progress.outcome.gaussian.loc
        lines = lines_to_test(prior, regulariser, memory.trajectory, point)
        if lines is None:
            return None
        return replace(progress, request=lines, memory=replace(memory, paused=progress.request))

    def _after_lines(self, server: Server, progress: Progress, total: Reply) -> Progress:
        dtype = server.prior.specification.dtype if self._is_noisy(server) else "float64"
        failure = diagnose(server, progress.request, total[0], getattr(torch, dtype))
        memory = replace(progress.memory, paused=None)
        if failure is None:
            return replace(progress, request=progress.memory.paused, memory=memory, undo=0)
        outcome = replace(progress.outcome, converged=False, failure=failure)
        return Progress(None, outcome, replace(memory, trajectory=None), progress.figures)


@encodable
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
        local_steps: J, the steps that a client takes in a round. None is 10, or 1 on all rows
            with self-chosen steps.
        momentum: The weight w of a round's gradients in a client's running mean. None is 0.3, or
            1 on all rows with self-chosen steps.
        downlink: "auto" sends the sum of the clients' messages, sparse whenever that is shorter.
            "dense" sends the paper's one dense vector. The iterates are the same.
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

    def _server(self, server: Server) -> Any:
        local = super()._server(server)
        if local.is_noisy or (self.lr, self.local_steps, self.momentum) != (None, None, None):
            return local
        steps = ExactSteps(self.compressor, self.penalties)
        return ExactServer(steps, self.tolerance, self.downlink == "dense")

    def _clients(self, request: Any) -> Any:
        is_exact = isinstance(request, Move)
        return ExactSteps(self.compressor, self.penalties) if is_exact else self._iteration()

    def _iteration(self, **variant: Any) -> LocalSteps:
        momentum, is_dense = float(self.momentum or MOMENTUM), self.downlink == "dense"
        return super()._iteration(
            compressor=self.compressor, momentum=momentum, sends_point=is_dense
        )


@encodable
@dataclass(frozen=True, kw_only=True)
class UncompressedFedCEF(Proximal):
    """The paper's FedCEF without compression or momentum.

    Its settings are ``penalties``, ``batch_size``, ``lr``, ``server_lr``, ``local_steps`` and
    ``tolerance``, as for `FedCEF`.
    """


@encodable
@dataclass(frozen=True, kw_only=True)
class FedCanon(Proximal):
    """FedCanon: local gradient steps with control variates, and one proximal step on the server.

    Its local steps ignore the regulariser, so with more than one it settles beside the mode. Its
    settings are those of `UncompressedFedCEF`.
    """

    def _iteration(self, **variant: Any) -> LocalSteps:
        return super()._iteration(local_prox=False)


@encodable
@dataclass(frozen=True, kw_only=True)
class FedDA(Proximal):
    """Federated dual averaging (Yuan, Zaheer and Reddi, 2021), which averages before thresholding.

    It does not correct clients' drift, so with more than one local step it settles beside the
    mode. Its settings are those of `UncompressedFedCEF`.
    """

    def _iteration(self, **variant: Any) -> LocalSteps:
        return super()._iteration(averages_duals=True)

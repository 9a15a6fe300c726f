"""FedCEF's iteration (Qiu et al., 2026), of which its baselines are variants.

It minimises (1/K) Σ f_k + h. Client k's f_k is its mean loss, weighted by K N_k / N for its N_k of
the N rows, and h is the regulariser over N. Everyone holds the estimate z and the control variate
c. Client k also holds its own control variate c_k and its momentum v_k.

    client   x̂ = x = z
             for j = 1..J:   x̂ ← x̂ − a (∇f_k(x) + c − c_k),   x ← prox_{j a h}(x̂)
             v_k ← (1 − w) v_k + w × (the mean of those J gradients)
             Δ_k = C(v_k − c_k),   c_k ← c_k + Δ_k,   send Δ_k
    server   send Δ = (1/K) Σ Δ_k
    all      c ← c + Δ,   z ← prox_{b h}(z − b c)

What the compressor C drops stays in v_k − c_k and is sent later. That is the error feedback.
Where clients differ in size, each divides its local step a by its weight K N_k / N. All then step
on a mean loss, and the fixed point is the same.

We add a preconditioner M, which is the identity in the paper. Steps and proximal maps are taken
in its metric, and Δ_k is compressed and sent in units of M^½.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrofed.io.records import for_each
from pyrofed.methods.fedcef.compressors import Compressor
from pyrofed.methods.fedcef.error_feedback import catch_up
from pyrofed.methods.fedcef.penalties import Penalties
from pyrofed.methods.fedcef.state import ClientState, SharedState
from pyrofed.methods.fedcef.workers import Worker
from pyrofed.solvers.regulariser import Regulariser
from pyrofed.training.proximal_sgd import ProximalSGD


@dataclass(frozen=True)
class FedCEFIteration:
    """The steps a and b are not among its settings, since they may change from round to round."""

    compressor: Compressor
    penalties: Penalties | None
    #: J and w.
    local_steps: int
    momentum: float
    #: Whether v_k is the exact gradient at z, and b is ours to choose by a line search.
    has_line_search: bool
    #: False is FedCanon, whose local steps leave h out.
    local_prox: bool = True
    #: True is FedDA, which has no control variates and averages z before its proximal map.
    dual_averaging: bool = False
    #: For a path of penalties: what h is multiplied by, and an entry that keeps a given value.
    strength: float = 1.0
    held: tuple[int, float] | None = None

    def local_gradient(
        self, worker: Worker, shared: SharedState, own_control: Tensor, lr: float
    ) -> Tensor:
        """The mean of the gradients along J local steps, for each of a worker's clients."""
        weight = shared.totals.clients * (worker.rows / shared.totals.rows)
        correction = shared.control - own_control / weight
        count = len(correction)
        like = shared.point
        steps = ProximalSGD(
            mean=shared.point.repeat(count, 1),
            origin=for_each(
                shared.point if shared.before_prox is None else shared.before_prox, count
            ),
            total=torch.zeros_like(correction),
            correction=correction.zero_() if self.dual_averaging else correction,
            lr=for_each(lr / shared.preconditioner.diagonal, count),
            lead=like.new_full((count, 1), shared.elapsed / lr),
            share=like.new_full((count, 1), 1 / shared.totals.rows),
            regulariser=for_each(shared.regulariser if self.local_prox else Regulariser(), count),
        )
        return weight * worker.mean_gradient(steps)

    def client_step(
        self, shared: SharedState, own: ClientState, gradient: Tensor, seeds: Sequence[int]
    ) -> tuple[ClientState, list[bytes | None]]:
        """Each client's new v_k and c_k, and its message Δ_k."""
        velocity = own.velocity.lerp(gradient, self.momentum)
        matters = None
        if self.has_line_search and self.compressor.selects:
            matters = shared.effect_on_step(velocity - own.control) != 0
        messages, control = catch_up(
            self.compressor, own.control, velocity, shared.preconditioner, seeds, matters
        )
        return replace(own, control=control, velocity=velocity), messages

    def server_step(self, shared: SharedState, change: Tensor) -> SharedState:
        """c ← c + Δ. Clients do the same when the server's message arrives."""
        root = shared.preconditioner.diagonal.sqrt()
        return replace(shared, control=shared.control + change * root)

    def move(self, shared: SharedState, step: float) -> SharedState:
        """z ← prox_{b h}(z − b c), under the preconditioner's diagonal."""
        if shared.before_prox is None:
            return replace(shared, point=shared.proximal_step(shared.control, step))
        before_prox = shared.before_prox - step / shared.preconditioner.diagonal * shared.control
        elapsed = shared.elapsed + step
        return replace(
            shared,
            point=shared.prox(before_prox, elapsed),
            before_prox=before_prox,
            elapsed=elapsed,
        )

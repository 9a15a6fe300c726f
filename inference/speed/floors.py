"""Floors: what a fit's log-density evaluations alone would take in plain torch."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from inference.simulated import pool
from inference.speed.jobs import timed
from inference.speed.workloads import Classification, Workload
from pyrofed.methods.fedcef.recording import Replayed
from pyrofed.model.runs.batch import Batch

#: Plain torch gets blocks of rows × draws that stay in cache.
BLOCK_ROWS, BLOCK_DRAWS = 4096, 64
TIMED_STEPS = 200


@contextmanager
def counting(counts: Counter[bool]) -> Iterator[None]:
    """Count rows × draws × nodes that pyrofed evaluates, by whether it takes their gradient."""
    evaluate = Batch._evaluate

    replay = Replayed._replay

    def count(batch: Batch, points: int, differentiates: bool) -> None:
        if batch.roles:  # the server's prior has none
            padded = sum(len(member.arguments["x"]) for member in batch.members)
            rows = padded if batch.real is None else int(batch.real.sum())
            counts[differentiates] += rows * points

    def counted(batch: Batch, theta: Tensor, z: Tensor | None, elementwise: bool) -> Tensor:
        count(batch, theta.shape[1] * (1 if z is None else z.shape[2]), torch.is_grad_enabled())
        return evaluate(batch, theta, z, elementwise)

    def replayed(evaluator: Replayed, theta: Tensor) -> tuple[Tensor, Tensor]:
        count(evaluator.batch, theta.shape[1], True)
        return replay(evaluator, theta)

    counts.clear()
    with (
        mock.patch.object(Batch, "_evaluate", counted),
        mock.patch.object(Replayed, "_replay", replayed),
    ):
        yield


def evaluations(workload: Workload, counts: Counter[bool]) -> float:
    needed = math.ceil(BLOCK_ROWS / len(workload.clients[0]["x"]))
    block = {key: rows[:BLOCK_ROWS] for key, rows in pool(workload.clients[:needed]).items()}

    def evaluate(differentiate: bool) -> None:
        theta = torch.full((BLOCK_DRAWS, workload.dim), 0.01, dtype=torch.float64)
        total = workload.plain(theta.requires_grad_(differentiate), block).sum()
        if differentiate:
            total.backward()

    seconds = {kind: timed(lambda kind=kind: evaluate(kind))[0] for kind in counts}  # type: ignore[misc]
    return sum(counts[kind] * seconds[kind] for kind in counts) / (BLOCK_DRAWS * len(block["x"]))


def minibatch_gradients(task: Classification, steps: int, batch_size: int) -> float:
    """Without any optimiser's step."""
    x, y = task.clients[0].values()

    def run() -> None:
        for rows in torch.randint(len(x), (TIMED_STEPS, batch_size)):
            loss = torch.nn.functional.cross_entropy(task.module(x[rows]), y[rows])
            torch.autograd.grad(loss, list(task.module.parameters()))

    return timed(run)[0] * steps / TIMED_STEPS

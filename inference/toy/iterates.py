"""The server's answer after each round, for any method."""

import torch
from torch import Tensor

import pyrofed
from inference.simulated import Data, Model

Method = pyrofed.BayesADMM | pyrofed.baselines.ADMM | pyrofed.baselines.BregmanADMM


def iterates(model: Model, clients: list[Data], method: Method, rounds: int) -> Tensor:
    """The estimate or mean of the model's one site, flat, with one row for each round."""
    path: list[Tensor] = []

    def record(result: pyrofed.Posterior | pyrofed.Estimate) -> None:
        if isinstance(result, pyrofed.Estimate):
            (value,) = result.values.values()
        else:
            value = result.gaussian.loc
        path.append(value.flatten().clone())

    last = pyrofed.fit(
        model, clients, method=method, rounds=rounds, progress=False, callback=record
    )
    if len(path) < rounds and not last.converged:
        raise RuntimeError(f"{method} broke down within {rounds} rounds.")
    # A method that converged early stays where it is.
    return torch.stack(path + path[-1:] * (rounds - len(path)))


def rounds_until(good: Tensor) -> int | None:
    """The round from which `good` holds to the end, counting from one; None if there is none."""
    streak = int(good.flip(0).cumprod(0).sum())
    return len(good) - streak + 1 if streak else None

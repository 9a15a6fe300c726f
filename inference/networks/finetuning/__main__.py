"""Fine-tune on four skewed clients without tuning: accuracy, time and memory, beside pooled Adam.

Times are CPU seconds.
"""

import argparse
import copy
import resource
from collections.abc import Iterable, Sequence
from statistics import median
from time import process_time
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyrofed
from inference.networks.finetuning.memory import ClientMemory
from inference.networks.finetuning.tasks import TASKS, Task
from inference.networks.metrics import figures

CLIENTS = 4
DRAWS = 4


def fit(task: Task, parts: list[torch.Tensor], epochs: int, **options: Any) -> Any:
    network = pyrofed.bayesian(task.module, prior_mean="current")

    def model(inputs: Any, labels: torch.Tensor | None = None) -> None:
        logits = task.logits(network, inputs)
        with pyro.plate("rows", len(logits)):
            pyro.sample("label", dist.Categorical(logits=logits), obs=labels)

    clients = [task.loader(rows) for rows in parts]
    method = pyrofed.IVONADMM(epochs=epochs)
    return pyrofed.fit(model, clients, method=method, progress=False, **options)


def train(task: Task, module: nn.Module, adam: torch.optim.Adam, batches: Iterable[Any]) -> None:
    for inputs, labels in batches:
        adam.zero_grad()
        nn.functional.cross_entropy(task.logits(module, inputs), labels).backward()
        adam.step()


def with_adam(task: Task, lr: float) -> tuple[nn.Module, torch.optim.Adam]:
    module = copy.deepcopy(task.module)
    return module, torch.optim.Adam([p for p in module.parameters() if p.requires_grad], lr)


@torch.no_grad()
def plain_pass(task: Task, module: nn.Module, test: Any) -> dict[str, float]:
    pairs = [(task.logits(module, inputs).softmax(1), labels) for inputs, labels in test]
    return figures(*map(torch.cat, zip(*pairs, strict=True)))


def federated(
    task: Task, parts: list[torch.Tensor], options: argparse.Namespace, seed: int
) -> None:
    test = task.loader(torch.arange(task.training, len(task.labels)))
    times = [process_time()]
    result = fit(
        task,
        parts,
        options.epochs,
        rounds=options.rounds,
        seed=seed,
        callback=lambda _: times.append(process_time()),
    )
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    start = process_time()
    score = result.score([test], draws=DRAWS)
    scoring = process_time() - start
    ours = {"accuracy": 100 * score.accuracy, "NLL": -score.log_density}
    show("IVON-ADMM", ours | {"ECE": score.calibration_error})

    module, adam = with_adam(task, options.lr)
    start = process_time()
    for own in parts * options.epochs:
        train(task, module, adam, task.loader(own))
    plain_round = process_time() - start
    start = process_time()
    plain_pass(task, module, test)
    plain_passes = DRAWS * (process_time() - start)
    round_seconds = median(pd.Series(times).diff()[2:])
    print(f"Set-up and round 1: {times[1] - times[0]:.1f} s. The process took {memory:.1f} GB.")
    print(f"A later round: {round_seconds:.2f} s, {round_seconds / plain_round:.2f} times Adam's.")
    print(f"Scoring: {scoring:.2f} s, {scoring / plain_passes:.2f} times its passes.", flush=True)


def pooled(task: Task, options: argparse.Namespace) -> None:
    test = task.loader(torch.arange(task.training, len(task.labels)))
    module, adam = with_adam(task, options.lr)
    for epoch in range(1, max(options.adam_epochs) + 1):
        train(task, module, adam, task.loader(torch.arange(task.training)))
        if epoch in options.adam_epochs:
            show(f"Pooled Adam, {epoch} epochs", plain_pass(task, module, test))


def show(name: str, found: dict[str, float]) -> None:
    print(f"{name}:", ", ".join(f"{key} {value:.3f}" for key, value in found.items()), flush=True)


def measure_memory(task: Task, parts: list[torch.Tensor]) -> None:
    memory = ClientMemory()
    with memory.watching():
        fit(task, parts[:1], epochs=1, rounds=2)
    weights = sum(p.numel() for p in task.module.parameters() if p.requires_grad)
    for stage, peak in zip(["set-up", "round 1", "round 2", "check"], memory.peaks, strict=True):
        print(f"One client, {stage}: {peak / 1e6:.0f} MB, or {peak / weights:.0f} bytes a weight.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m inference.networks.finetuning", description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of the rows and split")
    parser.add_argument("--lr", type=float, default=1e-3, help="Adam's")
    parser.add_argument("--adam-epochs", type=int, nargs="+", default=[15, 30])
    parts = ["federated", "pooled", "memory"]
    parser.add_argument("--run", nargs="+", choices=parts, default=parts)
    options = parser.parse_args(arguments)
    for seed in options.seeds:
        torch.manual_seed(seed)
        task = TASKS[options.task](seed)
        split = pyrofed.partition.dirichlet(task.labels[: task.training], CLIENTS, seed=seed)
        if "federated" in options.run:
            federated(task, split, options, seed)
        if "pooled" in options.run:
            pooled(task, options)
        if "memory" in options.run:
            measure_memory(task, split)


if __name__ == "__main__":
    main()

"""Time sparse regressions under FedCEF, beside pooled scikit-learn and Pyro's AutoDelta."""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from sklearn.linear_model import Lasso, LogisticRegression
from torch import Tensor

import pyrofed
from inference.output import markdown

CLIENTS, SIGNALS = 10, 20
SVI_STEPS = 2000
#: Iterations that scikit-learn may take.
MOST_EPOCHS = 1000


@dataclass(frozen=True)
class Problem:
    """Each client's predictors have their own mean. Raw ones are correlated and off centre too."""

    is_logistic: bool
    rows: int
    dim: int
    is_raw: bool = False

    def __str__(self) -> str:
        kind = ("raw " if self.is_raw else "") + ("logistic" if self.is_logistic else "lasso")
        return f"{kind}, {self.rows:,} × {self.dim:,}"

    @property
    def weight(self) -> float:
        return (0.8 if self.is_logistic else 2.5) * self.rows**0.5

    @cached_property
    def data(self) -> tuple[Tensor, Tensor]:
        rng = np.random.default_rng(0)
        shifts = rng.normal(0, 0.5, (CLIENTS, self.dim)).repeat(self.rows // CLIENTS, 0)
        x = rng.normal(size=shifts.shape) + shifts
        signal = x[:, :SIGNALS] @ rng.normal(0, 0.7, SIGNALS)
        noisy = signal + (rng.logistic if self.is_logistic else rng.normal)(size=self.rows)
        if self.is_raw:
            x = (x + 0.9 * np.roll(x, 1, 1) + 10) * 10 ** rng.uniform(-1, 2, self.dim)
        return torch.tensor(x), torch.tensor(noisy > 0 if self.is_logistic else noisy).double()

    def model(self, x: Tensor, y: Tensor | None = None) -> None:
        level = pyro.param("level", x.new_zeros(()))
        prior = dist.Laplace(x.new_zeros(self.dim), 1 / self.weight).to_event(1)
        mean = level + x @ pyro.sample("beta", prior)
        likelihood = dist.Bernoulli(logits=mean) if self.is_logistic else dist.Normal(mean, 1.0)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood, obs=y)

    def federated(self, method: Any) -> pyrofed.Estimate:
        clients = list(zip(*(column.chunk(CLIENTS) for column in self.data), strict=True))
        return pyrofed.fit(self.model, clients, method=method, progress=False)

    def by_scikit_learn(self) -> Tensor:
        options = {"tol": 1e-6, "max_iter": MOST_EPOCHS, "random_state": 0}
        solver = Lasso(self.weight / self.rows, **options)
        if self.is_logistic:
            # Its fastest solver penalises the intercept, unless that is scaled up.
            options |= {"solver": "liblinear", "intercept_scaling": 1e3, "max_iter": 100}  # type: ignore[dict-item]
            solver = LogisticRegression(C=1 / self.weight, l1_ratio=1, **options)
        return torch.tensor(solver.fit(*self.data).coef_.ravel())

    def by_auto_delta(self) -> Tensor:
        with pyro.get_param_store().scope():
            start = pyro.infer.autoguide.init_to_mean
            guide = pyro.infer.autoguide.AutoDelta(self.model, init_loc_fn=start)
            adam = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 1e-3 ** (1 / SVI_STEPS)})
            svi = pyro.infer.SVI(self.model, guide, adam, pyro.infer.Trace_ELBO())
            for _ in range(SVI_STEPS):
                svi.step(*self.data)
            return guide(*self.data)["beta"].detach()


PROBLEMS = (
    Problem(False, 2000, 500),
    Problem(True, 2000, 500),
    Problem(True, 2000, 50, is_raw=True),
    Problem(False, 1000, 5000),
)


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def compare(problem: Problem) -> Iterator[dict[str, Any]]:
    """Errors are the largest in any coefficient, against FedCEF at a tighter tolerance."""
    exact = problem.federated(pyrofed.FedCEF(pyrofed.NoCompression(), tolerance=1e-9))

    def row(name: str, beta: Tensor, seconds: float) -> dict[str, Any]:
        error = f"{(beta - exact.values['beta']).abs().max():.0e}"
        figures = {"seconds": seconds, "error": error, "nonzero": int(beta.count_nonzero())}
        return {"problem": str(problem), "solver": name, **figures}

    for fraction in (0.01, 0.1, 1.0):
        estimate, seconds = timed(problem.federated, pyrofed.FedCEF(pyrofed.TopK(fraction)))
        sent = estimate.history[["bytes_up", "bytes_down"]].sum() / CLIENTS / 1000
        traffic = dict(zip(("kB up", "kB down"), sent, strict=True))
        figures = row(f"FedCEF, Top-{100 * fraction:g}%", estimate.values["beta"], seconds)
        yield figures | {"rounds": estimate.rounds, **traffic}
    yield row("scikit-learn, pooled", *timed(problem.by_scikit_learn))
    yield row("AutoDelta, pooled", *timed(problem.by_auto_delta))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m inference.compression.speed", description=__doc__
    )
    parser.parse_args(arguments)
    print(markdown(pd.DataFrame([row for problem in PROBLEMS for row in compare(problem)])))


if __name__ == "__main__":
    main()

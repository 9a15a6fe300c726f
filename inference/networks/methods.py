"""The methods that the study compares, and the settings that tuning tries for each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pyrofed import IVONADMM, Sign
from pyrofed.baselines import FedAvg, FedDyn, FedLap, FedLapCov, FedProx


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any] = field(default_factory=dict)
    prior_scale: float | None = None
    #: The value of a white pixel.
    white: float = 1.0

    def __str__(self) -> str:
        named = {**self.settings, "prior_scale": self.prior_scale, "white": self.white}
        shown = {k: v for k, v in named.items() if k in self.settings or v not in (None, 1)}
        return ", ".join(f"{key}={value:g}" for key, value in shown.items()) or "defaults"


@dataclass(frozen=True)
class Entry:
    method: Callable[..., Any]
    #: Split → the settings to try, in order. The first are used without tuning.
    trials: Callable[[str], list[Trial]]


def _grid(*trials: Trial) -> Callable[[str], list[Trial]]:
    return lambda split: list(trials)


def _published(*values: float, prior_precision: float, white: float) -> Trial:
    names = "lr", "cosine_rounds", "initial_hessian", "beta2", "temperature", "rho", "damping"
    return Trial(dict(zip(names, values, strict=True)), prior_precision**-0.5, white)


#: The authors' settings. Those for shards100 were tuned on MNIST digits.
PUBLISHED = {
    "dir10": _published(5e-5, 50, 1e-3, 0.9998, 1e-3, 0.2, 1e-3, prior_precision=1, white=255),
    "dir100": _published(5e-5, 50, 5e-4, 0.9999, 1e-3, 0.1, 1e-3, prior_precision=0.1, white=255),
    "shards100": _published(0.02, 100, 5e-3, 0.9998, 0.01, 5, 0.1, prior_precision=0.01, white=1),
}


def _around_published(split: str) -> list[Trial]:
    trial = PUBLISHED[split]
    rates = [trial.settings["lr"] * factor for factor in (1, 3, 1 / 3)]
    return [Trial(trial.settings | {"lr": lr}, trial.prior_scale, trial.white) for lr in rates]


#: Each method has this many trials on offer, over the setting that matters most to it.
MOST_TRIALS = 3
_PRIOR_SCALES = _grid(*(Trial(prior_scale=scale) for scale in (None, 0.3, 3.0)))
METHODS = {
    "ivon-admm": Entry(IVONADMM, _PRIOR_SCALES),
    "ivon-admm-paper": Entry(IVONADMM, _around_published),
    "ivon-admm-sign": Entry(partial(IVONADMM, compressor=Sign()), _PRIOR_SCALES),
    "fedavg": Entry(FedAvg, _grid(*(Trial({"lr": lr}) for lr in (1e-3, 3e-3, 3e-4)))),
    "fedprox": Entry(FedProx, _grid(*(Trial({"mu": mu}) for mu in (1e-2, 1e-3, 1e-1)))),
    "feddyn": Entry(FedDyn, _grid(*(Trial({"alpha": a}) for a in (1e-2, 1e-3, 1e-1)))),
    "fedlap": Entry(FedLap, _grid(*(Trial(prior_scale=s) for s in (1.0, 0.3, 3.0)))),
    "fedlap-cov": Entry(FedLapCov, _grid(*(Trial(prior_scale=s) for s in (1.0, 0.3, 3.0)))),
}

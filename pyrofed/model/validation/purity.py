"""Checks that a model is a function of its data and latent values, and of nothing else."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pyrofed.errors import ModelError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.program import Chooser, Program
from pyrofed.model.runs.sites import Role
from pyrofed.support import internals


def check_repeatable(program: Program, bound: Bound, point: Chooser) -> None:
    """Refuse a model that gives two densities at one point."""
    first, second = (program.unsummed.run(bound, point) for _ in range(2))
    for name, site in first.items():
        if site.role is Role.DERIVED:
            continue
        again = second[name].log_density() if name in second else torch.tensor(math.inf)
        if not torch.allclose(site.log_density().sum(), again.sum(), 1e-12, 0, equal_nan=True):
            raise ModelError(
                f"Site {name!r} on {bound.owner} changes between two runs at the same latent "
                "values. Draw random numbers only through `pyro.sample`, and read a `PyroSample` "
                "only inside a call of its module (`module(x)`, not `module.forward(x)`)."
            )


@contextmanager
def refusing_impure(bound: Bound) -> Iterator[None]:
    """Refuse a model that writes to its arguments, or whose layers are in training mode."""

    def check_layer(module: torch.nn.Module, _: Any) -> None:
        name = type(module).__name__
        if "BatchNorm" in name and (module.training or module.running_mean is None):
            raise ModelError(
                f"{name} on {bound.owner} normalises by batch statistics, which couples the rows. "
                "Use LayerNorm or GroupNorm, or call `.eval()` to freeze its running statistics."
            )
        if module.training and _drop_rate(module):
            raise ModelError(f"{name} on {bound.owner} makes the model random. Call `.eval()`.")

    tensors = {k: v for k, v in (bound.arguments | bound.constants).items() if torch.is_tensor(v)}
    versions = {key: internals.write_count(tensor) for key, tensor in tensors.items()}
    with torch.nn.modules.module.register_module_forward_pre_hook(check_layer):
        yield
    for key, tensor in tensors.items():
        if internals.write_count(tensor) != versions[key]:
            raise ModelError(
                f"The model changes its argument {key!r} in place on {bound.owner}, so each run "
                f"would see other data. Write `{key} = {key} * c` instead of `{key} *= c`."
            )


def _drop_rate(layer: torch.nn.Module) -> float:
    if isinstance(layer, torch.nn.RNNBase | torch.nn.MultiheadAttention):
        return layer.dropout if getattr(layer, "num_layers", 2) > 1 else 0
    drops = any(kind in type(layer).__name__ for kind in ("Dropout", "StochasticDepth"))
    return getattr(layer, "p", 1) if drops else 0

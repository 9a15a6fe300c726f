"""Checks of one run of a model on one client's data. No message quotes the data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrofed.density.data import Bound
from pyrofed.density.program import Chooser, Program, Sites, with_role
from pyrofed.density.sites import Role, Site
from pyrofed.errors import DataError, ModelError


def check_not_empty(bound: Bound) -> None:
    tensors = [tensor for tensor in bound.tensors.values() if tensor.dim()]
    if tensors and not any(len(tensor) for tensor in tensors):
        raise empty_error(bound)


def empty_error(bound: Bound) -> DataError:
    return DataError(f"The data of {bound.owner} has no rows. Leave that client out.")


def check_sites(sites: Sites, bound: Bound) -> None:
    """Refuse what Pyro would score without complaint, but wrongly."""
    for site in with_role(sites, Role.OBSERVED).values():
        _check_broadcast(site, bound.owner)
        _check_support(site, bound.owner)
    for site in with_role(sites, Role.OBSERVED, Role.SHARED, Role.LOCAL, Role.SUMMED).values():
        _check_parameters(site, bound)


def _check_broadcast(site: Site, owner: str) -> None:
    fn, freed, _ = site.unwrapped()
    value = tuple(site.value.shape[: site.value.dim() - len(fn.event_shape)])
    batch = tuple(fn.batch_shape)
    width = max(len(value), len(batch))
    pairs = list(zip(*((1,) * (width - len(s)) + s for s in (value, batch)), strict=True))
    plates = {dim - freed for dim in site.plates.values()}
    repeated = [axis - width for axis, (v, b) in enumerate(pairs) if v == 1 < b]
    clash = any(1 != v != b != 1 for v, b in pairs)
    outer = any(b == 1 < v for v, b in pairs) or not plates.issuperset(repeated)
    if clash or (repeated and math.prod(value) > 1 and outer):
        raise DataError(
            f"Site {site.name!r} on {owner} observes a value of shape {value} under a distribution "
            f"of shape {batch}, so the rows do not line up. If one of them is a column, (N, 1), "
            "use `.squeeze(-1)`."
        )


def _violated(holds: Tensor, mask: Tensor | bool) -> bool:
    if holds.all():
        return False
    try:
        return bool((~holds & mask).any())
    except RuntimeError:  # a component's parameter, which the mask does not line up with
        return True


def _check_support(site: Site, owner: str) -> None:
    fn, _, mask = site.unwrapped()
    if isinstance(fn, dist.Unit):
        return
    if not _violated(fn.support.check(site.value.double()), mask):
        return
    if type(fn).__name__.startswith("NanMasked"):
        return
    if site.value.isnan().any():
        raise DataError(
            f"Site {site.name!r} on {owner} observes NaN. Drop those rows, or hide them with "
            "`pyro.poutine.mask(mask=~y.isnan())`."
        )
    kind = type(fn.support).__name__.strip("_")
    raise DataError(
        f"Site {site.name!r} on {owner} observes a value outside the support of "
        f"{type(fn).__name__} ({kind}). Check how the outcome is coded."
    )


def _components(fn: Any) -> Iterator[Any]:
    yield fn
    for inner in ("base_dist", "_component_distribution", "_mixture_distribution"):
        if inner in vars(fn):
            yield from _components(vars(fn)[inner])


def _check_parameters(site: Site, bound: Bound) -> None:
    outer, _, mask = site.unwrapped()
    for fn in _components(outer):
        try:
            declared = fn.arg_constraints
        except NotImplementedError:
            continue
        for name, constraint in declared.items():
            value = vars(fn).get(name)
            if not isinstance(value, Tensor) or constraints.is_dependent(constraint):
                continue
            if _violated(constraint.check(value), mask):
                if not value.isfinite().all():
                    raise NotFinite(site.name, bound)
                raise DataError(
                    f"Site {site.name!r} on {bound.owner} gives {type(fn).__name__} an invalid "
                    f"`{name}`: it must satisfy {constraint}."
                )


class NotFinite(DataError):
    """A log density or its gradient is NaN or infinite, at least at the point tried."""

    def __init__(self, site: str, bound: Bound) -> None:
        floats = {k: t for k, t in bound.tensors.items() if t.is_floating_point()}
        spoilt = [key for key, tensor in floats.items() if not tensor.isfinite().all()]
        cause = (
            f"There is NaN or infinity in {' and '.join(map(repr, spoilt))}. Impute or drop those "
            "rows: a mask hides a missing outcome, but not a missing covariate."
            if spoilt
            else "Look for a log of zero, a division by zero or an overflow in the model."
        )
        super().__init__(
            f"The log density of site {site!r}, or its gradient, is not finite on {bound.owner}. "
            + cause
        )


def check_discrete(sites: Sites, program: Program, owner: str) -> None:
    for name, site in with_role(sites, Role.SUMMED).items():
        fn = site.message["fn"]
        if name.endswith("_unobserved") and not fn.has_enumerate_support:
            raise ModelError(
                f"Site {name!r} on {owner} comes from `obs_mask`, and cannot be summed out. Hide "
                "missing outcomes with `.mask(...)` or `pyro.poutine.mask` instead."
            )
        if site.message["infer"].get("enumerate") != "parallel" or not fn.has_enumerate_support:
            raise ModelError(
                f"Site {name!r} on {owner} is discrete and not observed. If it is an outcome, put "
                "it in the client's data. If it is a latent with finitely many values, give it "
                '`infer={"enumerate": "parallel"}` and name it in `local`.'
            )
        if not program.is_local(name):
            raise ModelError(
                f"Discrete site {name!r} on {owner} is not in `local`. Only a client's own discrete "
                f"sites can be summed out: pass `local=[{name!r}]` if that is what it is."
            )
        undeclared = [
            dim
            for dim, size in enumerate(fn.batch_shape, -len(fn.batch_shape))
            if size > 1 and dim not in site.plates.values()
        ]
        if undeclared:
            raise ModelError(
                f"Discrete site {name!r} on {owner} needs a plate for each batch axis."
            )


def check_repeatable(program: Program, bound: Bound, point: Chooser) -> None:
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
def watching(bound: Bound) -> Iterator[None]:
    """Refuse a model that writes to its arguments, or whose layers are in training mode."""

    def check_layer(module: torch.nn.Module, _: Any) -> None:
        name = type(module).__name__
        if "BatchNorm" in name and (module.training or module.running_mean is None):
            raise ModelError(
                f"{name} on {bound.owner} normalises by batch statistics, which couples the rows. "
                "Use LayerNorm or GroupNorm, or call `.eval()` to freeze its running statistics."
            )
        if "Dropout" in name and module.training and getattr(module, "p", 1) != 0:
            raise ModelError(f"{name} on {bound.owner} makes the model random. Call `.eval()`.")

    tensors = {k: v for k, v in (bound.arguments | bound.constants).items() if torch.is_tensor(v)}
    versions = {key: tensor._version for key, tensor in tensors.items()}
    with torch.nn.modules.module.register_module_forward_pre_hook(check_layer):
        yield
    for key, tensor in tensors.items():
        if tensor._version != versions[key]:
            raise ModelError(
                f"The model changes its argument {key!r} in place on {bound.owner}, so each run "
                f"would see other data. Write `{key} = {key} * c` instead of `{key} *= c`."
            )

"""The handlers that set a model's latent sites and record its statements."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints, transforms

from pyrofed.errors import ModelError
from pyrofed.model.runs.lenient import Lenient
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.runs.supports import (
    bijection,
    declared_support,
    is_discrete,
    is_enumerable,
    trials,
)
from pyrofed.support import internals

Message = dict[str, Any]
#: (site's message, its role, its bijection) → its unconstrained value, or None to draw it.
Chooser = Callable[[Message, Role, transforms.Transform], Tensor | None]
Sites = dict[str, ModelSite]

#: The most values of one discrete site, over all its rows. A gradient keeps several copies of them.
MAX_LISTED = 50_000_000


class Finished(BaseException):
    """Ends a run early. It is no `Exception`, so that a model's own `except` cannot catch it."""


class Enumerate(EnumMessenger):
    """Gives each discrete local site all its values at once, whether or not the model asks."""

    def __init__(
        self, first_available_dim: int, is_local: Callable[[str], bool], owner: str
    ) -> None:
        super().__init__(first_available_dim)
        self.is_local = is_local
        self.owner = owner

    def _pyro_sample(self, msg: Message) -> None:
        if self.is_local(msg["name"]) and not site_is_subsample(msg) and is_enumerable(msg["fn"]):
            _check_listable(msg, self.owner)
            msg["infer"]["enumerate"] = "parallel"
        super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        # Pyro reads a value's shape through `.data`, which `torch.vmap` forbids.
        if isinstance(msg["value"], Tensor):
            blank = torch.empty((), dtype=torch.bool)  # `Lenient` gives vmap's axes to floats
            super()._pyro_post_sample({**msg, "value": blank.expand(msg["value"].shape)})


def _check_listable(msg: Message, owner: str) -> None:
    totals = trials(msg["fn"])
    if not msg["is_observed"] and totals is not None and totals.numel():
        most = float(totals.max())
        if (most + 1) * totals.numel() > MAX_LISTED or totals.min() != most:
            raise ModelError(
                f"Discrete site {msg['name']!r} on {owner} is not observed, and cannot be summed "
                f"out: that needs equal totals, and at most {MAX_LISTED:,} values over all rows. "
                "If it is an outcome, put it in the client's data. If it is a latent, sum it out "
                "in the model or make it continuous."
            )


class Replay(Messenger):
    """Sets each latent from an unconstrained value, and records every site."""

    def __init__(
        self,
        owner: str,
        choose: Chooser,
        is_local: Callable[[str], bool],
        allow_params: bool,
        until: Collection[str] | None,
        mode: Lenient | None,
    ) -> None:
        super().__init__()
        self.owner = owner
        self.choose = choose
        self.is_local = is_local
        self.allow_params = allow_params
        self.mode = mode
        self.awaited = None if until is None else set(until)
        self.sites: Sites = {}

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return
        name = msg["name"]
        msg["owner"] = self.owner
        if name in self.sites:
            raise ModelError(
                f"The model has two sites named {name!r} on {self.owner}. If they are weights, "
                "give each network its own `bayesian(module, name=...)`, or call `network.draw()` "
                "once and reuse what it returns."
            )
        if msg["is_observed"]:
            msg["value"] = torch.as_tensor(msg["value"])
        if is_derived(msg):
            self._record(msg, Role.DERIVED)
        elif msg["is_observed"]:
            self._record(msg, Role.OBSERVED)
        elif is_discrete(msg["fn"]):
            if msg["value"] is None:  # it is not being enumerated
                msg["value"] = self.choose(msg, Role.SUMMED, transforms.identity_transform)
            self._record(msg, Role.SUMMED)
        else:
            local = any(map(self.is_local, names_of(msg)))
            self._continuous(msg, Role.LOCAL if local else Role.SHARED)

    def _pyro_post_sample(self, msg: Message) -> None:
        if self.awaited is not None:
            self.awaited.discard(msg["name"])
            if not self.awaited:
                raise Finished

    def _pyro_param(self, msg: Message) -> None:
        name = msg["name"]
        if name not in self.sites:
            self._continuous(self._as_flat_site(msg), Role.SHARED)
        msg["value"] = self.sites[name].value
        msg["done"] = True

    def _pyro_post_param(self, msg: Message) -> None:
        self._pyro_post_sample(msg)

    def _record(self, msg: Message, role: Role, free: Any = None, transform: Any = None) -> None:
        self.sites[msg["name"]] = ModelSite(msg, role, free, transform, self.mode)

    def _continuous(self, msg: Message, role: Role) -> None:
        try:
            transform = bijection(declared_support(msg["fn"]))
        except NotImplementedError:
            raise ModelError(
                f"Site {msg['name']!r} on {self.owner} has no support that a smooth map from "
                "unconstrained values covers. Sample an unconstrained site and transform it in "
                "the model, or give your distribution a `support`."
            ) from None
        free = self.choose(msg, role, transform)
        if free is not None:
            msg["value"] = transform(free)
            msg["done"] = True
        self._record(msg, role, free, transform)

    def _as_flat_site(self, msg: Message) -> Message:
        """A `pyro.param` statement as a latent site with a flat prior."""
        name = msg["name"]
        if not self.allow_params or self.is_local(name):
            raise ModelError(
                f"The model has the parameter {name!r} on {self.owner}. A parameter has no "
                f"posterior and cannot be local. Give it a prior, with `pyro.sample({name!r}, "
                "...)` or `PyroSample`. If a reparametriser made it, fix its setting: "
                "`LocScaleReparam(centered=0.0)`. For a point estimate instead, pass "
                "`method=pyrofed.FedCEF()`."
            )
        initial, support = _initial_value(msg)
        if not isinstance(initial, Tensor) or isinstance(initial, torch.nn.Parameter):
            raise ModelError(
                f"Parameter {name!r} on {self.owner} belongs to a module or has no initial value, "
                "so it cannot be set from outside. Use `PyroSample`, `PyroParam` or "
                "`pyro.param(name, value)`."
            )
        fn = dist.ImproperUniform(support, (), initial.shape)
        fn.loc = initial.to(torch.get_default_device())  # where `centre` looks for a start
        plain: Message = {"mask": None, "scale": 1.0, "cond_indep_stack": (), "infer": {}}
        return {**msg, **plain, "fn": fn, "owner": self.owner}


def names_of(msg: Message) -> tuple[str, str]:
    """A site's name, and the name that the user gave it before any reparametrisation."""
    return msg["name"], msg["infer"].get(internals.STANDS_FOR, msg["name"])


def is_derived(msg: Message) -> bool:
    """Whether a site is a `Delta` at its own value, and so only names a function of others."""
    fn, _, mask = ModelSite(msg, Role.OBSERVED).unwrapped()
    if not isinstance(fn, dist.Delta):
        return False
    own_value = not msg["is_observed"] or fn.v is msg["value"]
    return own_value or mask is False or internals.is_deterministic(msg)


def _initial_value(msg: Message) -> tuple[Any, Any]:
    """A parameter's initial value and support. A `PyroParam` leaves them in the store."""
    initial = (*msg["args"], msg["kwargs"].get("init_tensor"))[1]
    if initial is None and msg["name"] in pyro.get_param_store():
        return internals.stored_parameter(msg["name"])
    support = (*msg["args"][2:], msg["kwargs"].get("constraint", constraints.real))[0]
    return initial() if callable(initial) else initial, support

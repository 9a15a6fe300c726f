"""Running a model at chosen values of its latent sites."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import constraints, transforms

from pyrofed.density.data import Bound
from pyrofed.density.scope import Lenient
from pyrofed.density.sites import Role, Site, bijection, centre
from pyrofed.errors import ModelError, PyrofedError
from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.records import record

#: (site's message, its role, its bijection) → its unconstrained value, or None to draw it.
Chooser = Callable[[dict[str, Any], Role, transforms.Transform], Tensor | None]
Sites = dict[str, Site]


@record
class Program:
    """How to read a model's statements."""

    #: Names or glob patterns of the local sites.
    local: tuple[str, ...] = ()
    #: Whether the fit is a point estimate, which may have `pyro.param` and has no Jacobian.
    point: bool = False
    #: Whether the model needs `Lenient` to run in float64.
    lenient: bool = False
    #: The batch dims to leave for plates while enumerating, or None to enumerate nothing.
    nesting: int | None = None

    def is_local(self, name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in self.local)

    @property
    def unsummed(self) -> Program:
        """The same reading, with each discrete site at one chosen value."""
        return replace(self, nesting=None)

    def run(
        self,
        bound: Bound,
        choose: Chooser,
        *,
        until: Collection[str] | None = None,
        batched: Tensor | None = None,
        partial: bool = False,
    ) -> Sites:
        """Run the model, stopping once every site in ``until`` has been seen.

        ``batched`` switches on the rewriting of buffers that `Lenient` describes. With
        ``partial``, a model that fails gives the sites that it reached.
        """
        handler = Replay(self, bound.owner, choose, until)
        with ExitStack() as stack:
            stack.enter_context(suppress(_Finished, Exception if partial else _Finished))
            stack.enter_context(handler)
            if self.nesting is not None:
                stack.enter_context(_Enumerate(-1 - self.nesting))
            if self.lenient or batched is not None:
                stack.enter_context(Lenient(batched))
            bound.call()
        return handler.sites


class _Finished(BaseException):
    """Not an `Exception`, so that a model's own `except` cannot swallow it."""


class _Enumerate(EnumMessenger):
    """Pyro reads a value's shape through `.data`, which `torch.vmap` forbids."""

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        if isinstance(msg["value"], Tensor):
            super()._pyro_post_sample({**msg, "value": torch.empty(()).expand(msg["value"].shape)})


class Replay(Messenger):
    """Sets each latent from an unconstrained value, and records every site."""

    def __init__(
        self, program: Program, owner: str, choose: Chooser, until: Collection[str] | None
    ) -> None:
        super().__init__()
        self.program, self.owner, self.choose = program, owner, choose
        self.awaited = None if until is None else set(until)
        self.sites: Sites = {}

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if site_is_subsample(msg):
            return
        if msg["name"] in self.sites:
            raise ModelError(f"The model has two sites named {msg['name']!r} on {self.owner}.")
        if msg["is_observed"]:
            msg["value"] = torch.as_tensor(msg["value"])
            site = Site(msg, Role.OBSERVED)
            derived = isinstance(site.unwrapped()[0], dist.Delta) and _is_own_value(site)
            self.sites[site.name] = Site(msg, Role.DERIVED) if derived else site
        elif getattr(msg["fn"].support, "is_discrete", False):
            self._discrete(msg)
        else:
            role = Role.LOCAL if self.program.is_local(msg["name"]) else Role.SHARED
            self._continuous(msg, role)

    def _pyro_post_sample(self, msg: dict[str, Any]) -> None:
        if self.awaited is not None:
            self.awaited.discard(msg["name"])
            if not self.awaited:
                raise _Finished

    def _continuous(self, msg: dict[str, Any], role: Role) -> None:
        transform = bijection(msg["name"], msg["fn"].support)
        free = self.choose(msg, role, transform)
        if free is not None:
            msg["value"], msg["done"] = transform(free), True
        self.sites[msg["name"]] = Site(msg, role, free, transform)

    def _discrete(self, msg: dict[str, Any]) -> None:
        """Unless it is being enumerated, a discrete site takes what the chooser gives it."""
        if msg["value"] is None:
            msg["value"] = self.choose(msg, Role.SUMMED, transforms.identity_transform)
        self.sites[msg["name"]] = Site(msg, Role.SUMMED)

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        name = msg["name"]
        if name not in self.sites:
            self._continuous(self._as_flat_site(msg), Role.SHARED)
        msg["value"], msg["done"] = self.sites[name].value, True

    def _pyro_post_param(self, msg: dict[str, Any]) -> None:
        self._pyro_post_sample(msg)

    def _as_flat_site(self, msg: dict[str, Any]) -> dict[str, Any]:
        name, initial = msg["name"], (*msg["args"], msg["kwargs"].get("init_tensor"))[1]
        if not self.program.point:
            raise ModelError(
                f"The model has the parameter {name!r} on {self.owner}, and a parameter has no "
                f"posterior. Give it a prior, with `pyro.sample({name!r}, ...)` or `PyroSample`. "
                "If a reparametriser made it, fix its setting: `LocScaleReparam(centered=0)`."
            )
        initial = initial() if callable(initial) else initial
        if not isinstance(initial, Tensor) or isinstance(initial, torch.nn.Parameter):
            raise ModelError(
                f"Parameter {name!r} on {self.owner} belongs to a module or has no initial value, "
                "so it cannot be set from outside. Use `PyroSample` or `pyro.param(name, value)`."
            )
        support = msg["kwargs"].get("constraint", constraints.real)
        fn = dist.ImproperUniform(support, (), initial.shape)
        fn.loc = initial  # where `centre` looks for a start
        return {"name": name, "fn": fn, "mask": None, "scale": 1.0, "cond_indep_stack": ()}


def _is_own_value(site: Site) -> bool:
    fn, _, mask = site.unwrapped()
    return mask is False or fn.v is site.value or bool(site.message["infer"].get("_deterministic"))


def at_centre(msg: dict[str, Any], role: Role, transform: transforms.Transform) -> Tensor:
    """A chooser of typical values."""
    fn = msg["fn"]
    if role is not Role.SUMMED:
        return centre(fn, transform)
    if fn.has_enumerate_support:
        return fn.enumerate_support(expand=True)[-1]
    return torch.zeros(fn.batch_shape + fn.event_shape)


def near_centre(radius: float, seed: int, alike: bool = False) -> Chooser:
    """A chooser of seeded points near typical values. ``alike`` moves a site's elements as one."""

    def choose(msg: dict[str, Any], role: Role, transform: transforms.Transform) -> Tensor:
        if role is Role.SUMMED and msg["fn"].has_enumerate_support:
            support = msg["fn"].enumerate_support(expand=True)
            return support[-1 - seed % len(support)]
        middle = at_centre(msg, role, transform)
        if role is Role.SUMMED:
            return middle
        return middle + radius * normals(
            () if alike else middle.shape, derive_seed(seed, msg["name"])
        )

    return choose


def at(values: Mapping[str, Tensor], otherwise: Chooser | None = None) -> Chooser:
    """A chooser of given values. Without ``otherwise`` the model may have no other latent."""

    def choose(msg: dict[str, Any], role: Role, transform: transforms.Transform) -> Tensor | None:
        if msg["name"] in values:
            return values[msg["name"]]
        if otherwise is None:
            raise changing_sites(msg["name"])
        return otherwise(msg, role, transform)

    return choose


def changing_sites(name: str) -> ModelError:
    return ModelError(
        f"Site {name!r} exists for some values of the latent sites and not for others. Sample it "
        "on every run, and choose between branches with `torch.where`."
    )


def with_role(sites: Sites, *roles: Role) -> Sites:
    return {name: site for name, site in sites.items() if site.role in roles}


def free_values(sites: Sites, *roles: Role) -> dict[str, Tensor]:
    return {name: site.free for name, site in with_role(sites, *roles).items()}  # type: ignore[misc]


def total(terms: Iterable[Tensor]) -> Tensor:
    sums = [term.sum() for term in terms]
    return sum(sums[1:], sums[0]) if sums else torch.zeros(())


@contextmanager
def blamed_on(owner: str) -> Iterator[None]:
    """Name whose data a model failed on. Its own message may quote data, so is only chained."""
    try:
        yield
    except PyrofedError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model raised {type(error).__name__} on {owner}; its traceback is above."
        ) from error

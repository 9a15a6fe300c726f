"""Running a model at chosen values of its latent sites."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.distributions import transforms

from pyrofed.errors import ModelError, PyrofedError
from pyrofed.gaussians.noise import derive_seed, normals
from pyrofed.io.records import record
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.failures import explained
from pyrofed.model.runs.handlers import Chooser, Enumerate, Finished, Message, Replay, Sites
from pyrofed.model.runs.lenient import Lenient
from pyrofed.model.runs.sites import Role
from pyrofed.model.runs.supports import centre, from_last


@record("Program")
class Program:
    """How to interpret a model's statements: which sites are local, and how it must be run."""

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
        """The same program, but with each discrete site at one chosen value instead of all."""
        return self if self.nesting is None else replace(self, nesting=None)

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
        mode = Lenient(batched) if self.lenient or batched is not None else None
        handler = Replay(bound.owner, choose, self.is_local, self.point, until, mode)
        with ExitStack() as stack:
            stack.enter_context(suppress(Finished))
            if partial:
                stack.enter_context(suppress(Exception))
            stack.enter_context(handler)
            if self.nesting is not None:
                stack.enter_context(Enumerate(-1 - self.nesting, self.is_local, bound.owner))
            if mode is not None:
                stack.enter_context(mode)
            bound.call()
        return handler.sites


def at_centre(msg: Message, role: Role, transform: transforms.Transform) -> Tensor:
    """A chooser of typical values."""
    fn = msg["fn"]
    if role is not Role.SUMMED:
        return centre(fn, transform)
    if fn.has_enumerate_support:
        return from_last(fn, 0)
    return torch.zeros(fn.batch_shape + fn.event_shape)


def near_centre(radius: float, seed: int, alike: bool = False) -> Chooser:
    """A chooser of seeded points near typical values. ``alike`` moves every value equally."""

    def choose(msg: Message, role: Role, transform: transforms.Transform) -> Tensor:
        if role is Role.SUMMED and msg["fn"].has_enumerate_support:
            return from_last(msg["fn"], seed)
        middle = at_centre(msg, role, transform)
        if role is Role.SUMMED:
            return middle
        shape, key = ((), "") if alike else (middle.shape, msg["name"])
        return middle + radius * normals(shape, derive_seed(seed, key))

    return choose


def at(values: Mapping[str, Tensor], otherwise: Chooser | None = None) -> Chooser:
    """A chooser of given values. Without ``otherwise`` the model may have no other latent."""

    def choose(msg: Message, role: Role, transform: transforms.Transform) -> Tensor | None:
        if msg["name"] in values:
            return values[msg["name"]]
        if otherwise is None:
            raise changing_sites(msg["name"], msg["owner"])
        return otherwise(msg, role, transform)

    return choose


def changing_sites(name: str, owner: str = "a client") -> ModelError:
    return ModelError(
        f"Site {name!r} on {owner} exists for some values of the latent sites and not for others. "
        "Sample it on every run, and choose between branches with `torch.where`."
    )


def with_role(sites: Sites, *roles: Role) -> Sites:
    return {name: site for name, site in sites.items() if site.role in roles}


def free_values(sites: Sites, *roles: Role) -> dict[str, Tensor]:
    """The unconstrained values of the continuous latents with these roles."""
    return {n: site.free for n, site in with_role(sites, *roles).items() if site.free is not None}


def total(terms: Iterable[Tensor]) -> Tensor:
    sums = [term.sum() for term in terms]
    return sum(sums[1:], sums[0]) if sums else torch.zeros(())


@contextmanager
def blamed_on(owner: str) -> Iterator[None]:
    """Turn a model's exception into one of ours, which names the client and quotes no data."""
    try:
        yield
    except PyrofedError:
        raise
    except Exception as error:
        raise explained(error, owner) from error

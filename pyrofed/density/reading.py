"""The first runs of a model, which settle how to read it."""

from __future__ import annotations

import difflib
from dataclasses import replace

import torch

from pyrofed.density import checks
from pyrofed.density.batch import LIKELIHOOD
from pyrofed.density.data import Bound
from pyrofed.density.program import Program, Sites, at_centre, with_role
from pyrofed.density.sites import Role
from pyrofed.errors import DataError, ModelError, SettingsError


def read(bound: Bound, program: Program) -> tuple[Program, Sites, tuple[str, ...]]:
    """Complete a program for this model.

    Returns it, a run at the prior's centre, and the entries of ``local`` that name a site.
    """
    with checks.watching(bound), torch.no_grad():
        program, sites = _first_run(bound, program)
    originals = reparametrised(sites)
    latents = with_role(sites, Role.SHARED, Role.LOCAL, Role.SUMMED)
    matched = tuple(
        pattern
        for pattern in program.local
        if any(Program((pattern,)).is_local(name) for name in (*latents, *originals))
    )
    if renamed := [n for name, names in originals.items() if program.is_local(name) for n in names]:
        program = replace(program, local=(*program.local, *renamed))
        sites = program.run(bound, at_centre)
    if program.local and not matched:
        raise unknown_local(program.local[0], list(latents))
    _check_roles(sites, program, bound.owner)
    if with_role(sites, Role.SUMMED):
        scored = with_role(sites, Role.SHARED, *LIKELIHOOD).values()
        nesting = max(site.log_prob().dim() - site.unwrapped()[1] for site in scored)
        program = replace(program, nesting=nesting)
    return program, sites, matched


def _first_run(bound: Bound, program: Program) -> tuple[Program, Sites]:
    try:
        return program, program.run(bound, at_centre)
    except (RuntimeError, IndexError):
        # Types may clash, as when a float32 layer meets our float64 values.
        lenient = replace(program, lenient=True)
        sites = lenient.run(bound, at_centre, partial=True)
        checks.check_sites(sites, bound)  # bad data is a likelier cause, and a clearer one
        return lenient, lenient.run(bound, at_centre)


def _check_roles(sites: Sites, program: Program, owner: str) -> None:
    checks.check_discrete(sites, program, owner)
    if not with_role(sites, Role.OBSERVED):
        raise DataError(
            f"The model observes nothing on {owner}: its sites {list(sites)} are all latent. "
            "Put the outcome in the client's data, under the name of the model's argument."
        )
    if not with_role(sites, Role.SHARED):
        raise ModelError(
            f"The model has no shared latent site on {owner}, so there is nothing to learn "
            "together. A `PyroSample` is a site only inside a call of its module: `module(x)`."
        )


def reparametrised(sites: Sites) -> dict[str, list[str]]:
    """Each site that a reparametriser replaced → the latents that stand for it."""
    latents = with_role(sites, Role.SHARED, Role.LOCAL)
    found = {
        name: [latent for latent in latents if latent.startswith(f"{name}_")]
        for name, site in with_role(sites, Role.DERIVED).items()
        if not site.message["infer"].get("_deterministic")
    }
    return {name: names for name, names in found.items() if names}


def unknown_local(name: str, sites: list[str]) -> SettingsError:
    near = difflib.get_close_matches(name, sites, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"The model has {sites[:20]}."
    return SettingsError(f"`local` names {name!r}, which is not a latent site. {hint}")

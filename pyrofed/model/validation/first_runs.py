"""The first runs of a model, which settle how to read it."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch

from pyrofed.errors import DataError, ModelError, SettingsError
from pyrofed.model.inputs.data import Bound
from pyrofed.model.runs.handlers import names_of
from pyrofed.model.runs.lenient import ComparisonDetector, Float32Detector
from pyrofed.model.runs.program import Program, Sites, at_centre, with_role
from pyrofed.model.runs.sites import ModelSite, Role
from pyrofed.model.validation.checks import check_sites
from pyrofed.model.validation.enumeration import check_discrete
from pyrofed.model.validation.purity import refusing_impure
from pyrofed.model.validation.size import check_few_rows_first

LATENT = (Role.SHARED, Role.LOCAL, Role.SUMMED)
SCORED = (*LATENT, Role.OBSERVED)


def complete_program(bound: Bound, program: Program) -> tuple[Program, Sites]:
    """Find out whether the model needs `Lenient`, and how deeply its plates nest.

    Also returns a run at the prior's centre.
    """
    with refusing_impure(bound), torch.no_grad():
        check_few_rows_first(bound, program, at_centre)
        program = replace(program, lenient=not _runs_in_float64(bound, program))
        try:
            sites = program.run(bound, at_centre)
        except (RuntimeError, IndexError):
            # Bad data is the likeliest cause, and can be named.
            check_sites(program.run(bound, at_centre, partial=True), bound)
            raise
    # A reparametriser renames a local site. Listing the new name lets later code go by names.
    renamed = [name for name in with_role(sites, Role.LOCAL) if not program.is_local(name)]
    program = replace(program, local=(*program.local, *renamed))
    if with_role(sites, Role.SUMMED):
        scored = with_role(sites, *SCORED).values()
        program = replace(program, nesting=max(map(_batch_dims, scored)))
    return program, sites


def _runs_in_float64(bound: Bound, program: Program) -> bool:
    try:
        with Float32Detector() as float32, ComparisonDetector(bound.dtypes) as comparison:
            for site in with_role(program.run(bound, at_centre), *SCORED).values():
                site.log_prob()
    except Exception:  # types may clash, as when a float32 layer meets float64 values
        return False
    return not (float32.seen or comparison.seen)


def _batch_dims(site: ModelSite) -> int:
    fn = site.message["fn"]
    mask = site.message["mask"]
    return max(
        len(fn.batch_shape), site.value.dim() - len(fn.event_shape), getattr(mask, "ndim", 0)
    )


def check_roles(sites: Sites, program: Program, owner: str) -> None:
    for site in with_role(sites, Role.SUMMED).values():
        check_discrete(site, program, owner)
    if not with_role(sites, Role.OBSERVED):
        raise DataError(
            f"The model observes nothing on {owner}: its sites {list(sites)[:20]} are all latent. "
            "Put the outcome in the client's data, under the name of the model's argument."
        )
    if not with_role(sites, Role.SHARED):
        raise ModelError(
            f"The model has no shared latent site on {owner}, so there is nothing to learn "
            "together. A `PyroSample` is a site only inside a call of its module: `module(x)`."
        )


def latent_names(sites: Sites, *roles: Role) -> list[str]:
    """What ``local`` may call these sites."""
    latents = with_role(sites, *(roles or LATENT)).values()
    return list(dict.fromkeys(name for site in latents for name in names_of(site.message)))


def matched_patterns(patterns: Iterable[str], sites: Sites) -> tuple[str, ...]:
    """The entries of ``local`` that name a latent site."""
    names = latent_names(sites)
    return tuple(p for p in patterns if any(map(Program((p,)).is_local, names)))


def check_spelling(program: Program, sites: Sites) -> None:
    """Refuse an entry of ``local`` that names no site here, but is close to a shared one's name."""
    others = [name for name in latent_names(sites) if not program.is_local(name)]
    for pattern in program.local:
        if not matched_patterns([pattern], sites) and difflib.get_close_matches(pattern, others):
            raise unknown_local(pattern, others)


def unknown_local(name: str, sites: list[str]) -> SettingsError:
    near = difflib.get_close_matches(name, sites, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"The model has {sites[:20]}."
    return SettingsError(f"`local` names {name!r}, which is not a latent site. {hint}")


def reparametrised(sites: Sites) -> dict[str, list[str]]:
    """Each site that a reparametriser replaced → the latents that stand for it."""
    replacements = defaultdict(list)
    derived = with_role(sites, Role.DERIVED)
    for site in with_role(sites, Role.SHARED, Role.LOCAL).values():
        name, original = names_of(site.message)
        if original in derived:
            replacements[original].append(name)
    return dict(replacements)

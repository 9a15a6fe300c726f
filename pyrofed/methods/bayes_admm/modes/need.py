"""Whether a model is searched for modes. The server and a study's sites judge that alike."""

from __future__ import annotations

from pyrofed.methods.correction.structure import structure_of
from pyrofed.model.priors.convexity import may_have_several_modes
from pyrofed.model.priors.prior import Prior


def needs_search(prior: Prior) -> bool:
    if "needs_search" not in prior.derived:
        is_suspect = may_have_several_modes(prior)
        # Sites that only shape effects are left to the server's chains, which pass between modes
        # of theirs more easily than a Gaussian does.
        if is_suspect and (structure := structure_of(prior)).effects:
            logs = {effect.raw for effect in structure.effects} & structure.multipliers.keys()
            is_suspect = may_have_several_modes(prior, exempt=structure.absorbed | logs)
        prior.derived["needs_search"] = is_suspect
    return prior.derived["needs_search"]

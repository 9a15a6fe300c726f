"""How many starts and candidates a model can afford."""

from __future__ import annotations

import math

from torch import Tensor

from pyrofed.gaussians.noise import balanced_normals, derive_seed
from pyrofed.io.records import record
from pyrofed.methods.protocol import Server
from pyrofed.model.validation.made_up import Form

#: The steps that each candidate tries in an exchange.
TRIALS = 3
#: At most so many points in an exchange for candidates, and for screening. Over the longest
#: search, they take less than half of the evaluations that a study allows.
DRAWS = 3072
POINTS = 2000
#: The sizes are greatest up to this cost, in rows times values, and then fall in proportion.
CHEAP = 1000
#: A row under an integral over local sites costs about this many plain ones.
INTEGRAL_COST = 30
#: The most numbers in a client's estimates of curvature, unless it has the fewest starts.
CURVATURE_NUMBERS = 2**14


def noise_of(dim: int, seed: int) -> Tensor:
    """The fewest draws that give the exact expectations of a quadratic, or eight."""
    return balanced_normals(2 * max(dim, 4), dim, derive_seed(seed, "modes"))


@record("SearchSize")
class SearchSize:
    #: Of each client's own search.
    starts: int
    #: That move at once.
    candidates: int
    #: That are screened in an exchange.
    points: int

    @classmethod
    def of(cls, server: Server) -> SearchSize:
        forms = server.prior.specification.forms.values()
        by_row = (f.shape[1:] for f in forms if isinstance(f, Form) and f.shape[:1] == (None,))
        columns = sum(math.prod(size or 1 for size in shape) for shape in by_row)
        cost = server.rows * (server.dim + columns) * (INTEGRAL_COST if server.integrates else 1)
        return cls.at(server.dim, min(1.0, CHEAP / max(cost, 1)))

    @classmethod
    def at(cls, dim: int, share: float = 1.0) -> SearchSize:
        """With this share of the greatest effort. Clients' own searches are cut first."""
        starts = min(int(128 * share**2), CURVATURE_NUMBERS // dim**2)
        later = min(1.0, 3 * share)
        candidates = min(max(8, int(32 * later)), DRAWS // (TRIALS * len(noise_of(dim, 0))))
        return cls(max(12, starts), candidates, max(200, int(POINTS * later)))

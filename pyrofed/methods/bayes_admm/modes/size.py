"""How many starts and candidates a model can afford."""

from __future__ import annotations

from torch import Tensor

from pyrofed.gaussians.noise import balanced_normals, derive_seed
from pyrofed.io.records import record
from pyrofed.methods.protocol import Server
from pyrofed.model.priors.convexity import declares_mixture
from pyrofed.model.priors.stand_in import columns_in

#: The steps that each candidate tries in an exchange.
TRIALS = 3
#: The least and the greatest of each size.
STARTS = (12, 128)
CANDIDATES = (8, 32)
POINTS = (200, 2000)
#: The most draws for all candidates in an exchange. With the points, the longest search then takes
#: less than half of the evaluations that a study allows.
DRAWS = 3072
#: The sizes are greatest up to this cost, in rows times values, and then fall in proportion.
CHEAP = 4000
#: A row of a mixture, and one under an integral over local sites, cost about so many plain ones.
MIXTURE_COST = 4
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
        cost = server.rows * (server.dim + columns_in(server.prior))
        cost *= MIXTURE_COST if declares_mixture(server.prior) else 1
        cost *= INTEGRAL_COST if server.integrates else 1
        return cls.at(server.dim, min(1.0, CHEAP / max(cost, 1)))

    @classmethod
    def at(cls, dim: int, share: float = 1.0) -> SearchSize:
        """With this share of the greatest effort. Clients' own searches are cut first."""
        later = min(1.0, 3 * share)
        starts = min(int(STARTS[1] * share), CURVATURE_NUMBERS // dim**2)
        candidates = max(CANDIDATES[0], int(CANDIDATES[1] * later))
        return cls(
            max(STARTS[0], starts),
            min(candidates, DRAWS // (TRIALS * len(noise_of(dim, 0)))),
            max(POINTS[0], int(POINTS[1] * later)),
        )

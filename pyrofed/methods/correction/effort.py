"""How many effective draws the correction aims for, given what a draw costs the clients."""

from __future__ import annotations

from pyrofed.io.records import record
from pyrofed.methods.protocol import Server
from pyrofed.model.priors.stand_in import columns_in

#: A row under an integral over local sites costs about this many plain ones.
INTEGRAL_COST = 8
#: A plain row has up to this many columns.
PLAIN_COLUMNS = 20
#: From this cost of a draw on, in rows, it pays to predict losses in place of asking for them.
COSTLY = 2500
#: Above this misfit a posterior is skewed, and quantiles in its long tail need more draws.
SKEWED = 0.25
#: An exchange asks for this many times the aim, and this share of the aim is enough.
SURPLUS = 1.25
ENOUGH = 0.7
#: Of the whole correction, so that a study stays within its sites' default rules.
MAX_EXCHANGES = 12
MAX_EVALUATIONS = 75_000
#: The most numbers in the draws of one exchange.
MAX_NUMBERS = 2**23


@record("Spent")
class Spent:
    """By the correction so far."""

    exchanges: int = 0
    evaluations: int = 0

    def after(self, evaluations: int) -> Spent:
        return Spent(self.exchanges + 1, self.evaluations + evaluations)

    @property
    def room(self) -> int:
        """The evaluations that a further exchange may have."""
        return MAX_EVALUATIONS - self.evaluations if self.exchanges < MAX_EXCHANGES else 0


def cost(server: Server) -> float:
    """Of one draw, in rows."""
    # Columns beyond one for each value are seldom just a matrix product, as a series' lags are not.
    width = max(1, columns_in(server.prior) / max(server.dim, PLAIN_COLUMNS))
    return server.rows * width * (INTEGRAL_COST if server.integrates else 1)


def direct_aim(server: Server, misfit: float) -> float:
    if misfit > SKEWED:
        return _within(4_500_000 / cost(server), 2500, 6000)
    return _within(3_000_000 / cost(server), 1200, 3000)


def chain_aim(server: Server) -> float:
    """More, since a chain's draws are not independent, and shrunken effects have long tails."""
    return _within(6_000_000 / cost(server), 5000, 12_000)


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)

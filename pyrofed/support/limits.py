"""The sizes beyond which pyrofed refuses to work. docs/limits.md explains each."""

from dataclasses import dataclass

from pyrofed.errors import require

#: One encoded request or reply.
MAX_MESSAGE_BYTES = 2**30
#: Local values that all depend on one another.
MAX_BLOCK = 400
#: The greatest `min_cell`. Sites count the rows of a cell no further.
MOST_CELL = 30
#: A model with more shared values is *wide*: a matrix of them is too large to keep for each client.
WIDE = 1024


@dataclass(frozen=True)
class Limit:
    """The most shared values that something takes, and what to do with more."""

    subject: str
    most: int
    advice: str

    def check(self, dim: int) -> None:
        require(
            dim <= self.most,
            f"{self.subject} takes at most {self.most:,} shared values, and this model has at "
            f"least {dim:,}. {self.advice}",
        )


#: A message holds at most four vectors of shared values in float64, and so fits.
ANY_METHOD = Limit("A fit", 30_000_000, "Give a prior to fewer of the weights.")
#: Each client holds a hundred or so draws of the shared values, and a gradient for each.
ALL_ROWS = Limit("A method without minibatches", 500_000, "Use IVONADMM.")
#: A message holds at most two matrices of shared values in float64, and so fits.
FULL_GUIDE = Limit(
    "A full guide",
    6144,
    'Ask for BayesADMM(guide="diagonal"), whose intervals are too narrow where values are '
    "correlated, or for a network IVONADMM.",
)

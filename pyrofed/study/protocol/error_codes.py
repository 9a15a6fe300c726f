"""All that a site can tell the coordinator about a failure: one of these codes, and for a rare
cell the names of its columns, which were in the site's report at set-up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyrofed.errors import DataError, ModelError, SiteError
from pyrofed.tables.messages import TableError

ERROR_CODES = {
    "other-model": "its model file is not the one that the invitation names",
    "other-terms": "its invitation is not the one that this study wrote",
    "too-few-rows": "it has fewer rows, in all or in a minibatch, than its rules require",
    "too-many-parameters": "the model has more shared parameters than its rules allow for its rows",
    "too-many-exchanges": "the study needs more exchanges than its rules allow",
    "too-many-evaluations": "the study needs more evaluations than its rules allow",
    "too-few-sites": "a total would be over fewer sites than its rule `min_sites` requires",
    "subsets-not-allowed": "its rule `subsets` does not allow a total over only some of the sites",
    "unmasked-not-allowed": "its rule `unmasked` does not let such replies leave without a mask",
    "other-keys": "the sites' keys are not those that it knows, or its rule `fingerprint` pins",
    "rare-cell": "a sum would rest on fewer rows than its rule `min_cell` allows",
    "few-rows-in-question": "its answer would turn on fewer rows than its rule `min_cell` allows",
    "other-counts": "it was not passed the counts that the sites sent",
    "far-points": "the points that it was sent fit worse than its rule `max_misfit` allows",
    "question-not-allowed": "its rules do not allow this question",
    "data-changed": "its data is not what it began the study with",
    "state-changed": "its state is damaged, lost or out of step with the coordinator's",
    "wrongly-shaped-request": "it refused a wrongly shaped request",
    "non-finite-request": "it refused a non-finite request",
    "bad-data": "its data cannot be read, or does not fit the model",
    "bad-model": "the model failed on its data, or cannot be fitted across sites",
    "failed": "it met an unexpected error",
}
#: A failure names at most this many columns, each with at most this many characters.
MOST_NAMES, LONGEST_NAME = 8, 100
RARE_CELL_ADVICE = (
    "Merge the rare level with another, or drop that column or those rows, and create a new study. "
    "For dummies or an interaction, look at the reference level and at each combination too. "
    "To go on as it is, each site must put this in its rules:\nmin_cell = 0"
)


class RareCellError(SiteError):
    def __init__(self, message: str, names: Sequence[str]) -> None:
        super().__init__(message, "rare-cell")
        self.names = names


class FarPointsError(SiteError):
    def __init__(self, message: str, misfit: float) -> None:
        super().__init__(message, "far-points")
        self.misfit = misfit


@dataclass(frozen=True)
class Notice:
    """The content of a message of failure."""

    code: str
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, error: Exception) -> Notice:
        names = error.names[:MOST_NAMES] if isinstance(error, RareCellError) else ()
        return cls(code_of(error), tuple(name[:LONGEST_NAME] for name in names))

    @classmethod
    def read(cls, payload: bytes) -> Notice:
        code, *names = payload.decode(errors="replace").split("\n")
        return cls(code, tuple(name[:LONGEST_NAME] for name in names[:MOST_NAMES]))

    @property
    def payload(self) -> bytes:
        return "\n".join([self.code, *self.names]).encode()

    @property
    def words(self) -> str:
        cause = ERROR_CODES.get(self.code, "no known cause")
        return f"{cause}, in {listed(self.names)}" if self.names else cause


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:MOST_NAMES]))
    return shown if len(names) <= MOST_NAMES else f"{shown} and {len(names) - MOST_NAMES} more"


def code_of(error: Exception) -> str:
    if isinstance(error, SiteError):
        return error.code
    if isinstance(error, DataError | TableError):
        return "bad-data"
    return "bad-model" if isinstance(error, ModelError) else "failed"

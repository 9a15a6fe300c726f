"""All that a site can tell the coordinator about a failure: one of these codes, the model
that it concerns, and for a rare cell the names of its columns, which were in the site's report.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pyrofed.errors import DataError, ModelError, PyrofedError, SiteError
from pyrofed.tables.messages import TableError

ERROR_CODES = {
    "other-model": "its model file is not the one that the invitation names",
    "other-terms": "its invitation is not the latest that this study wrote for it",
    "other-set-up": "the answer to its set-up that the coordinator holds is not its own",
    "withdrawn": "it has withdrawn from the study",
    "expired": "the study has passed the last day that its plan gives",
    "too-many-models": "the plan has more models than its rules allow",
    "few-sites-differ": "the totals would differ from earlier ones by too few sites for its rules",
    "few-rows-differ": "two totals would differ by fewer rows than its rule `min_cell` allows",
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
    "question-not-allowed": "its rules or the plan do not allow a question",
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
    "Merge the rare level with another, or drop that column or those rows, and amend the study. "
    "For dummies or an interaction, look at the reference level and at each combination too. "
    "To go on as it is, each site must put this in its rules:\nmin_cell = 0"
)

#: What the coordinator can do, where that is more than to run the study again.
REMEDIES = {
    "rare-cell": RARE_CELL_ADVICE,
    "withdrawn": "To go on without it, use `pyrofed study amend --drop`.",
    "expired": "To go on, amend the study with a plan whose `expires` is later.",
    "other-terms": "Once it runs with its latest invitation, run the study again.",
    "other-set-up": "Someone else may have been sent its invitation, or it answered from another "
    "file or folder. Give it a new invitation with `pyrofed study amend --reinvite`.",
}


class RareCellError(SiteError):
    def __init__(self, message: str, names: Sequence[str], code: str = "rare-cell") -> None:
        super().__init__(message, code)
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
    #: The place of the model that it concerns, in a plan of several.
    model: int | None = None

    @classmethod
    def of(cls, error: Exception) -> Notice:
        names = error.names[:MOST_NAMES] if isinstance(error, RareCellError) else ()
        shown = tuple(name[:LONGEST_NAME] for name in names)
        return cls(code_of(error), shown, getattr(error, "model_place", None))

    @classmethod
    def read(cls, payload: bytes) -> Notice:
        head, *names = payload.decode(errors="replace").split("\n")
        code, _, place = head.partition(" ")
        shown = tuple(name[:LONGEST_NAME] for name in names[:MOST_NAMES])
        return cls(code, shown, int(place) if re.fullmatch("[0-9]{1,6}", place) else None)

    @property
    def payload(self) -> bytes:
        head = self.code if self.model is None else f"{self.code} {self.model}"
        return "\n".join([head, *self.names]).encode()

    @property
    def words(self) -> str:
        cause = ERROR_CODES.get(self.code, "no known cause")
        return f"{cause}, in {listed(self.names)}" if self.names else cause


@contextmanager
def concerning(place: int, names: Sequence[str]) -> Iterator[None]:
    """Mark an error with the model that it arose in, if the plan has several ``names``."""
    try:
        yield
    except Exception as error:
        if len(names) > 1 and not hasattr(error, "model_place"):
            error.model_place = place  # type: ignore[attr-defined]
            if isinstance(error, PyrofedError):
                error.args = (f"In the fit {names[place]!r}: {error}",)
        raise


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:MOST_NAMES]))
    return shown if len(names) <= MOST_NAMES else f"{shown} and {len(names) - MOST_NAMES} more"


def code_of(error: Exception) -> str:
    if isinstance(error, SiteError):
        return error.code
    if isinstance(error, DataError | TableError):
        return "bad-data"
    return "bad-model" if isinstance(error, ModelError) else "failed"

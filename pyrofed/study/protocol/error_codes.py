"""All that a site can tell the coordinator about a failure: one of these codes."""

from __future__ import annotations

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
    "question-not-allowed": "its rules do not allow this question",
    "data-changed": "its data is not what it began the study with",
    "state-changed": "its state is damaged, lost or out of step with the coordinator's",
    "wrongly-shaped-request": "it refused a wrongly shaped request",
    "non-finite-request": "it refused a non-finite request",
    "bad-data": "its data cannot be read, or does not fit the model",
    "bad-model": "the model failed on its data, or cannot be fitted across sites",
    "failed": "it met an unexpected error",
}


def code_of(error: Exception) -> str:
    if isinstance(error, SiteError):
        return error.code
    if isinstance(error, DataError | TableError):
        return "bad-data"
    return "bad-model" if isinstance(error, ModelError) else "failed"

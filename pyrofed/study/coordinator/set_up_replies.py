"""The checks of a site's reply to the set-up, before anything is built on it."""

from __future__ import annotations

import math
import re
from typing import Any

from torch import Tensor

from pyrofed.model.runs.layout import Layout
from pyrofed.model.runs.program import Program
from pyrofed.model.validation.made_up import Form
from pyrofed.model.validation.report import Report
from pyrofed.study.protocol.checksums import SetUpReply
from pyrofed.study.protocol.pair_keys import PUBLIC_KEY
from pyrofed.study.protocol.payloads import require_shape
from pyrofed.support.limits import MAX_MESSAGE_BYTES

#: What a report may make the server allocate.
MOST_NUMBERS = MAX_MESSAGE_BYTES // 8


def checked_set_up_reply(answer: Any, has_key: bool, models: int) -> SetUpReply:
    if not isinstance(answer, SetUpReply):
        answer = SetUpReply(answer, ())
    require_shape(type(answer.checksums) is tuple and all(type(c) is str for c in answer.checksums))
    key = checked_key(answer.key) if has_key else None
    require_shape(len(answer.further) == models - 1)
    further = tuple(checked_set_up_reply(reply, False, 1) for reply in answer.further)
    return SetUpReply(_report(answer.report), answer.checksums, key, further)


def checked_key(key: Any) -> str:
    require_shape(re.fullmatch(PUBLIC_KEY, key) is not None)
    return key


def _report(report: Any) -> Report:
    kinds = {"rows": int, "program": Program, "shared": Layout, "evaluator": str, "matched": tuple}
    require_shape(
        isinstance(report, Report)
        and all(isinstance(getattr(report, name), kind) for name, kind in kinds.items())
        and report.rows >= 0
        and 0 < report.shared.dim <= MOST_NUMBERS
        and all(isinstance(report.prior[site], Tensor) for site in report.shared.shapes)
        and all(isinstance(values, Tensor | None) for values in report.factors.values())
        and _made_up_numbers(report.forms) <= MOST_NUMBERS
    )
    return report


def _made_up_numbers(form: Any) -> int:
    """What the server would allocate for arguments of these forms."""
    if isinstance(form, Form):
        require_shape(all(type(name) is str for name in form.columns))
        require_shape(not form.columns or form.shape[1:] == (len(form.columns),))
        return math.prod(abs(size or 1) for size in form.shape)
    return sum(map(_made_up_numbers, form.values() if isinstance(form, dict) else tuple(form)))

"""What a plan's analyses have found."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pyrofed.plans.analysis_plan import AnalysisPlan
from pyrofed.plans.document import Fit
from pyrofed.results.posterior import Posterior
from pyrofed.results.result import Result


@dataclass(frozen=True)
class Finding:
    """How one analysis of a plan ended."""

    name: str
    #: "fit", or the name of the call that it stands for, such as "table1".
    kind: str
    #: What that call returns. An "average" gives a table of its draws. None after an ``error``.
    result: Any = None
    #: Why it has no result.
    error: str | None = None
    #: For a fit, the rows that it includes.
    rows: int | None = None
    #: For a fit, the least and the most rows left out as incomplete. None if that is not known.
    left_out: tuple[int, int] | None = None
    #: For a fit, the length of its `history`.
    exchanges: int | None = None


class Findings(Mapping[str, Any]):
    """The name of each finished analysis → its result, in the order of the plan.

    Attributes:
        plan: The `AnalysisPlan`.
        details: Name → its `Finding`, for each analysis that has finished or failed.
    """

    def __init__(self, plan: AnalysisPlan, details: Mapping[str, Finding]) -> None:
        self.plan = plan
        self.details = {name: details[name] for name in plan.analyses if name in details}

    def __getitem__(self, name: str) -> Any:
        finding = self.details[name]
        if finding.error is not None:
            raise KeyError(f"{name} has no result. {finding.error}")
        return finding.result

    def __iter__(self) -> Iterator[str]:
        return (name for name, finding in self.details.items() if finding.error is None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def shown(self, name: str) -> Any:
        """A result as the plan would show it: a fit's summary at its `prob`, and with `exp`."""
        result = self[name]
        analysis = self.plan.analyses[name]
        if isinstance(result, Posterior) and isinstance(analysis, Fit):
            return result.summary(self.plan.document.prob, analysis.exp)
        return result.summary() if isinstance(result, Result) else result

    def __repr__(self) -> str:
        return "\n\n".join(f"{heading}\n{_text(content)}" for heading, content in self._sections())

    def _repr_html_(self) -> str:
        return "".join(
            f"<h4>{html.escape(heading)}</h4>{_html(content)}"
            for heading, content in self._sections()
        )

    def _sections(self) -> Iterator[tuple[str, Any]]:
        for name, finding in self.details.items():
            title = self.plan.analyses[name].title
            rows = "" if finding.rows is None else f", {finding.rows:,} rows"
            heading = f"{name} ({finding.kind}{rows})" + (f": {title}" if title else "")
            yield heading, f"Failed. {finding.error}" if finding.error else self.shown(name)


def _text(content: Any) -> str:
    if isinstance(content, pd.DataFrame):
        return content.to_string(float_format="{:.4g}".format)
    return str(content)


def _html(content: Any) -> str:
    if isinstance(content, pd.DataFrame):
        return content._repr_html_() or ""
    return f"<pre>{html.escape(str(content))}</pre>"

"""Tables that carry their caveats with them."""

from __future__ import annotations

import html
import itertools
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrofed.errors import require
from pyrofed.results.labels import Labels
from pyrofed.solvers.monte_carlo import standard_errors


class NotedFrame(pd.DataFrame):
    """A DataFrame that prints ``attrs["notes"]`` below itself."""

    @property
    def _constructor(self) -> type[NotedFrame]:
        return NotedFrame

    def to_string(self, *args: Any, **kwargs: Any) -> Any:
        text = super().to_string(*args, **kwargs)
        return text and "\n".join([text, *self.attrs.get("notes", ())])

    def __repr__(self) -> str:
        """With all its columns. In a narrow terminal, pandas would leave out the intervals."""
        return self.to_string(
            max_rows=pd.get_option("display.max_rows"), min_rows=pd.get_option("display.min_rows")
        )

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        return table and table + paragraphs(self.attrs.get("notes", ()))


def noted(table: pd.DataFrame, notes: Sequence[str]) -> pd.DataFrame:
    frame = NotedFrame(table)
    frame.attrs["notes"] = list(notes)
    return frame


def paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines)


def require_probability(prob: float) -> None:
    is_valid = isinstance(prob, Real) and 0 < prob < 1
    require(is_valid, f"`prob` must lie between 0 and 1, not {prob!r}.")


def quantile_levels(prob: float) -> tuple[float, ...]:
    """The ends of a central interval, those of a narrower one within it, and the median."""
    require_probability(prob)
    inner = 0.5 if prob > 0.5 else prob / 2
    return tuple((1 + width) / 2 for width in (-prob, -inner, 0, inner, prob))


def scalars(draws: Mapping[str, Tensor], labels: Labels) -> tuple[list[str], np.ndarray]:
    """A name such as ``beta[0]`` or ``beta[age]`` for every scalar, and (draws, scalars)."""
    names = []
    for site, values in draws.items():
        named = labels.get(site, {})
        axes = [
            named[axis] if len(named.get(axis, ())) == size > 0 else range(size)
            for axis, size in enumerate(values.shape[1:])
        ]
        for index in itertools.product(*axes):
            names.append(f"{site}[{','.join(map(str, index))}]" if index else site)
    columns = [values.reshape(len(values), -1).double().cpu().numpy() for values in draws.values()]
    return names, np.concatenate(columns, axis=1)


def summarise(
    draws: Mapping[str, Tensor], prob: float, labels: Labels, chain: Tensor
) -> pd.DataFrame:
    """Draws that are not independent, such as the repeats of a weighted one, share a ``chain``."""
    names, values = scalars(draws, labels)
    levels = (1 - prob) / 2, (1 + prob) / 2
    bounds = {
        f"{100 * p:.4g}%": q
        for p, q in zip(levels, np.quantile(values, levels, axis=0), strict=True)
    }
    columns = torch.from_numpy(values - values[0])  # so that a constant has no error at all
    equal = columns.new_full((len(values),), 1 / len(values))
    mcse = standard_errors(columns, equal, chain[: len(values)].cpu())
    ess = (columns.var(0) / mcse.square()).clamp(max=len(values)).nan_to_num(len(values)).round()
    figures = {"mean": values.mean(0), "sd": values.std(0), **bounds}
    return pd.DataFrame(figures | {"mcse": mcse.numpy(), "ess": ess.long().numpy()}, index=names)

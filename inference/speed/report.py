"""Errors against a reference, and the tables that put them next to times."""

from dataclasses import dataclass
from statistics import geometric_mean

import pandas as pd
import torch

from inference.simulated import Data
from inference.speed.problems import Reference


@dataclass(frozen=True)
class Row:
    """One fit. It has no errors if it was stopped at the time limit."""

    problem: str
    fitter: str
    seconds: float
    mean_error: float | None = None
    sd_error: float | None = None

    @property
    def stopped(self) -> bool:
        return self.mean_error is None

    def __str__(self) -> str:
        if self.stopped:
            return f"over {self.seconds:.0f} s"
        return f"{self.seconds:.2f} s ({self.mean_error:.2f}, {self.sd_error:.2f})"


def moments(draws: Data) -> Reference:
    return {site: {"mean": x.mean(0), "sd": x.std(0)} for site, x in draws.items()}


def errors(draws: Data, reference: Reference) -> tuple[float, float]:
    """The largest error of a mean, in reference sds, and of an sd, as |log ratio|."""

    def flat(summary: Reference, key: str) -> torch.Tensor:
        return torch.cat([summary[site][key].flatten() for site in reference])

    found, sd = moments(draws), flat(reference, "sd")
    shift = (flat(found, "mean") - flat(reference, "mean")) / sd
    stretch = (flat(found, "sd") / sd).log()
    # A correlation matrix's Cholesky factor has constant entries.
    free = sd > 1e-12
    return shift[free].abs().max().item(), stretch[free].abs().max().item()


def times(rows: list[Row]) -> pd.DataFrame:
    table: dict[str, dict[str, str]] = {}
    for row in rows:
        table.setdefault(row.problem, {"problem": row.problem})[row.fitter] = str(row)
    return pd.DataFrame(table.values())


def speed_ups(rows: list[Row]) -> pd.DataFrame:
    """Each peer's time over pyrofed's, on the problems that the peer ran."""
    ours = {row.problem: row.seconds for row in rows if row.fitter == "pyrofed"}
    table = []
    for peer in dict.fromkeys(row.fitter for row in rows if row.fitter != "pyrofed"):
        theirs = [row for row in rows if row.fitter == peer]
        ratios = {row.problem: row.seconds / ours[row.problem] for row in theirs}
        worst = min(ratios, key=ratios.__getitem__)
        bound = "at least " if any(row.stopped for row in theirs) else ""
        table.append(
            {
                "peer": peer,
                "problems": len(ratios),
                "geometric mean": f"{bound}{geometric_mean(ratios.values()):.1f}x",
                "worst": f"{ratios[worst]:.1f}x ({worst})",
            }
        )
    return pd.DataFrame(table)

"""How the studies show their results: Markdown tables, and figures under out/."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

OUT = Path("out")


def markdown(table: pd.DataFrame) -> str:
    """The table's columns, padded so that they also line up in a terminal."""
    cells = [list(table.columns), *([_cell(x) for x in row] for row in table.itertuples(False))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _cell(value: object) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def save(figure: Figure, name: str) -> None:
    OUT.mkdir(exist_ok=True)
    path = OUT / f"{name}.png"
    figure.savefig(path, dpi=130)
    print(f"\nWrote {path}")

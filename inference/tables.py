"""What reading a table costs beside bare pandas: `python -m inference.tables`."""

import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyreadstat

from pyrofed.tables.model_file import ModelFile

PLAIN = "def model(treated, age, risk, cost, y): ...\n"
PREPARED = """
def model(x, male, year, y): ...
def prepare(table):
    x = table[["treated", "age", "risk", "cost"]]
    return {"x": x, "male": table.sex == "m", "year": table.seen.dt.year, "y": table.y}
"""


def patients(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    days = pd.to_timedelta(rng.integers(900, size=rows), "D")
    return pd.DataFrame(
        {
            "id": [f"P{k:07}" for k in range(rows)],
            "hospital": rng.choice([f"H{k}" for k in range(50)], rows),
            "treated": rng.integers(2, size=rows),
            "age": rng.integers(20, 90, rows),
            "risk": rng.normal(size=rows).round(4),
            "cost": rng.gamma(2, 999, rows).round(2),
            "sex": rng.choice(["m", "f"], rows),
            "seen": (pd.Timestamp("2024-01-01") + days).astype(str),
            "y": rng.integers(2, size=rows),
        }
    )


def write_files(folder: Path) -> dict[str, Callable[[Path], pd.DataFrame]]:
    """File name → how pandas reads it, once it is told all about the file."""
    table = patients(10**6)
    table.head(1000).to_csv(folder / "thousand.csv", index=False)
    table.to_csv(folder / "million.csv", index=False)
    table.to_parquet(folder / "million.parquet")
    table.head(20_000).to_excel(folder / "twenty-thousand.xlsx", index=False)
    table.to_csv(
        folder / "million.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1}
    )
    table.replace("H1", "Tromsø").to_csv(
        folder / "million-cp1252.csv", index=False, encoding="cp1252"
    )
    part = table.head(10**5)
    pyreadstat.write_sav(part, folder / "hundred-thousand.sav")
    pyreadstat.write_dta(part, folder / "hundred-thousand.dta")
    pyreadstat.write_xport(part, folder / "hundred-thousand.xpt", file_format_version=5)
    total = f"Total;;{table.treated.sum()};{table.age.sum()};;;;;{table.y.sum()}\n"
    rows = table.to_csv(index=False, sep=";", decimal=",")
    (folder / "million-export.csv").write_text(f"Report\n\n{rows}\n{total}")
    return {
        "thousand.csv": pd.read_csv,
        "million.csv": pd.read_csv,
        "million-export.csv": partial(pd.read_csv, sep=";", decimal=",", skiprows=2),
        "million.csv.gz": pd.read_csv,
        "million-cp1252.csv": partial(pd.read_csv, encoding="cp1252"),
        "hundred-thousand.sav": pd.read_spss,
        "hundred-thousand.dta": pd.read_stata,
        "hundred-thousand.xpt": pd.read_sas,
        "million.parquet": pd.read_parquet,
        "twenty-thousand.xlsx": pd.read_excel,
    }


def seconds(call: Callable[..., Any], *arguments: Any) -> float:
    """Processor time, the better of two runs."""
    times = []
    for _ in range(2):
        start = time.process_time()
        call(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def split(read: Callable[[Path], pd.DataFrame], path: Path) -> list[Any]:
    return list(read(path).groupby("hospital"))


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as root:
        folder, models = Path(root), []
        for source in (PLAIN, PREPARED):
            (folder / "model.py").write_text(source)
            models.append(ModelFile.load(folder / "model.py"))
        print("| File | pandas | pyrofed | with `prepare` |\n|---|---|---|---|")
        for name, read in write_files(folder).items():
            times = [seconds(split, read, folder / name)]
            times += [seconds(file.read_clients, [folder / name], "hospital") for file in models]
            print(f"| {name} |", " | ".join(f"{value:.2f} s" for value in times), "|")


if __name__ == "__main__":
    main()

"""Time pyrofed, in six tables.

features  everything that a user can call, small and large, beside a peer or a floor
memory    what a fit adds just below each limit, beside the state that it needs
newton    large regressions beside plain Newton steps
targets   many clients, many rows, two ranks, and a process's first fit
tenfold   the cost of ten times the rows or clients, for each method
samplers  the default fit beside SVI, NUTS and nutpie on pooled data, with its errors
"""

import argparse
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from inference.output import markdown
from inference.speed import (
    features,
    limits,
    problems,
    regressions,
    report,
    samplers,
    targets,
    tenfold,
)
from inference.speed.fitters import Effort
from inference.speed.jobs import Job, measure

Row = dict[str, Any]


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern is some whole parts of a name such as "features/loo/large"."""
    return fnmatchcase(f"/{name}/", f"*/{pattern}/*")


def job_row(prepare: Callable[[], Job]) -> Row:
    found = measure(prepare)
    return {
        "seconds": found.seconds,
        "peak MB": round(found.peak_megabytes),
        "beside": found.peer,
        "its seconds": found.peer_seconds,
        "ratio": found.peer_seconds and found.seconds / found.peer_seconds,
        "note": found.note,
    }


TABLES: dict[str, tuple[Iterable[str], Callable[[str], Row]]] = {
    "features": (features.JOBS, lambda name: job_row(features.JOBS[name])),
    "memory": (limits.CASES, limits.row),
    "newton": (regressions.JOBS, lambda name: job_row(regressions.JOBS[name])),
    "targets": (targets.JOBS, lambda name: job_row(targets.JOBS[name])),
    "tenfold": (tenfold.NAMES, tenfold.row),
}


def parse() -> tuple[argparse.Namespace, list[str], list[problems.Problem]]:
    parser = argparse.ArgumentParser(
        prog="python -m inference.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("patterns", nargs="*", help="tables or rows, such as targets, loo/large or 'predict*'")
    add("--list", action="store_true", help="print the rows' names instead")
    add("--json", type=Path, metavar="FILE", help="write each row as it finishes")
    add("--cases", type=Path, nargs="+", metavar="FILE", help="only the samplers, on these cases")
    add("--peers", nargs="*", choices=samplers.PEERS, default=samplers.PEERS)
    add("--limit", type=float, default=Effort.limit, help="stop Pyro's NUTS after so many seconds")
    add("--seed", type=int, default=0, help="of the samplers' table")
    args = parser.parse_args()
    if missing := [path for path in args.cases or () if not path.is_file()]:
        parser.error(f"{missing[0]} is no file")
    own_cases = [problem for path in args.cases or () for problem in problems.from_file(path)]
    suite = own_cases or problems.built_in()
    own = [f"{table}/{name}" for table, (names, _) in TABLES.items() for name in names]
    known = [*([] if args.cases else own), *(f"samplers/{problem.name}" for problem in suite)]
    if unknown := [p for p in args.patterns if not any(matches(name, p) for name in known)]:
        parser.error(f"no row matches {unknown[0]!r}; see --list")
    names = [name for name in known if any(matches(name, p) for p in args.patterns or ["*"])]
    chosen = [problem for problem in suite if f"samplers/{problem.name}" in names]
    needs_numpyro = chosen and not args.list and ("numpyro-nuts" in args.peers or not args.cases)
    if needs_numpyro and not find_spec("numpyro"):
        parser.error('the samplers need NumPyro: pip install -e ".[bench]"')
    return args, names, chosen


def main() -> None:
    args, names, chosen = parse()
    if args.list:
        print(*names, sep="\n")
        return
    done: list[Row] = []

    def keep(row: Row) -> None:
        done.append(row)
        if args.json:
            args.json.write_text(json.dumps(done, indent=1))

    for table, (_, measured) in TABLES.items():
        first = len(done)
        for name in (n.removeprefix(f"{table}/") for n in names if n.startswith(f"{table}/")):
            keep({table: name, **measured(name)})
            print(markdown(pd.DataFrame(done[-1:])).splitlines()[-1], flush=True)
        if done[first:]:
            print(f"\n{markdown(pd.DataFrame(done[first:]))}\n")
    if chosen:
        rows = []
        for row in samplers.rows(chosen, args.peers, Effort(limit=args.limit, seed=args.seed)):
            rows.append(row)
            keep(asdict(row))
        print("\nTime (largest error of a mean in posterior sds, and of an sd as |log ratio|)\n")
        print(markdown(report.times(rows)))
        if args.peers:
            print(f"\nEach peer's time over pyrofed's\n\n{markdown(report.speed_ups(rows))}")


if __name__ == "__main__":
    main()

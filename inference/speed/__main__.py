"""Time pyrofed's default fit beside Pyro's SVI, Pyro's NUTS and NumPyro's NUTS on pooled data.

SVI takes 5,000 steps with a full-covariance guide, on the models without local sites. NUTS takes
500 + 1,000 draws in one chain, and NumPyro's time includes compiling. Every library first fits one
tiny problem, untimed, so that no time includes loading its code.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from inference.output import markdown
from inference.speed import problems, report
from inference.speed.fitters import FITTERS, Effort, numpyro_nuts
from inference.speed.problems import Problem

PEERS = [name for name in FITTERS if name != "pyrofed"]
REFERENCE_EFFORT = Effort(warmup=1_000, draws=10_000, seed=1_000)


def with_reference(problem: Problem) -> Problem:
    """A problem that brings no reference gets one from a longer, separate NUTS run."""
    if problem.reference is not None:
        return problem
    print(f"{'reference':13} {problem.name}", flush=True)
    draws = numpyro_nuts(problem, REFERENCE_EFFORT).draws or {}
    shared = {site: x for site, x in draws.items() if site not in problem.local}
    return replace(problem, reference=report.moments(shared))


def measure(fitter: str, chosen: list[Problem], effort: Effort) -> Iterator[report.Row]:
    first = FITTERS[fitter](problems.warm_up(), Effort(steps=10, warmup=10, draws=10))
    print(f"{fitter:13} {'(warm-up, not counted)':26} {first.seconds:.2f} s", flush=True)
    for problem in chosen:
        # A Gaussian over local sites as well would be a different and poorer approximation.
        if fitter == "pyro-svi" and problem.local:
            continue
        fit = FITTERS[fitter](problem, effort)
        errors = report.errors(fit.draws, problem.reference or {}) if fit.draws else ()
        yield report.Row(problem.name, fitter, fit.seconds, *errors)


def parse() -> tuple[argparse.Namespace, list[Problem]]:
    parser = argparse.ArgumentParser(prog="python -m inference.speed", description=__doc__)
    parser.add_argument("names", nargs="*", help="problems to run (default: all)")
    parser.add_argument("--cases", type=Path, metavar="FOLDER", help="run FOLDER/cases.py's cases")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write each row as it finishes")
    parser.add_argument(
        "--limit", type=float, default=Effort.limit, help="stop Pyro's NUTS after so many seconds"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.cases and not (args.cases / "cases.py").is_file():
        parser.error(f"{args.cases} has no cases.py")
    if ("numpyro-nuts" in args.peers or not args.cases) and not find_spec("numpyro"):
        parser.error('this needs NumPyro: pip install -e ".[bench]"')
    suite = problems.from_folder(args.cases) if args.cases else problems.built_in()
    known = {problem.name: problem for problem in suite}
    if unknown := set(args.names) - set(known):
        parser.error(f"unknown {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    return args, [known[name] for name in args.names or known]


def main() -> None:
    args, chosen = parse()
    chosen = [with_reference(problem) for problem in chosen]
    rows = []
    for fitter in ("pyrofed", *args.peers):
        for row in measure(fitter, chosen, Effort(limit=args.limit, seed=args.seed)):
            print(f"{row.fitter:13} {row.problem:26} {row}", flush=True)
            rows.append(row)
            if args.json:
                args.json.write_text(json.dumps([asdict(done) for done in rows], indent=1))
    print("\nTime (largest error of a mean in posterior sds, and of an sd as |log ratio|)\n")
    print(markdown(report.times(rows)))
    if args.peers:
        print(f"\nEach peer's time over pyrofed's\n\n{markdown(report.speed_ups(rows))}")


if __name__ == "__main__":
    main()

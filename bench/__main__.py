"""Measure jobs and ops on a GPU, store them in bench/results and rewrite the performance page."""

from __future__ import annotations

import argparse
import fnmatch
import sys

import torch

from . import report, workers
from .jobs.job import Job
from .suites import BENCHMARKS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["*"], help="benchmarks to run; * is a wildcard"
    )
    parser.add_argument("--stale", action="store_true", help="only those whose code has changed")
    parser.add_argument("--list", action="store_true", help="name them and stop")
    parser.add_argument("--show", action="store_true", help="print what is stored of them and stop")
    parser.add_argument("--best", action="store_true", help="race a job's best peer and Liger only")
    parser.add_argument(
        "--limit", type=float, default=240, help="seconds that a job's peer may take to compile"
    )
    parser.add_argument("--report", action="store_true", help="only rewrite the page; needs no GPU")
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile at once")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.names if not fnmatch.filter(BENCHMARKS, pattern)]:
        parser.error(f"no benchmark matches {', '.join(unknown)}; see --list")
    names = [
        n
        for n, b in BENCHMARKS.items()
        if any(fnmatch.fnmatch(n, p) for p in args.names) and (not args.stale or b.stale())
    ]
    if args.list or args.show:
        print(*(map(report.details, names) if args.show else names), sep="\n")
        return 0
    worked = True
    if names and not args.report:
        if not torch.cuda.is_available() and any(BENCHMARKS[n].needs_gpu for n in names):
            parser.error("measuring needs a CUDA GPU")
        jobs = {n: b for n in names if isinstance(b := BENCHMARKS[n], Job)}
        if ops := [n for n in names if n not in jobs]:
            worked &= workers.run(ops, args.jobs)
        if jobs:
            worked &= workers.race(list(jobs.values()), args.best, args.limit)
    report.write()
    return int(not worked)


if __name__ == "__main__":
    sys.exit(main())

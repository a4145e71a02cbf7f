"""Runs benchmarks in processes that compile side by side, then measure one at a time.

This can't live in `__main__.py`, which a spawned process does not import.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import json
import multiprocessing
import os
import platform
import subprocess
import time
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, cast

import torch

from . import fingerprint, report
from .benchmark import Benchmark, Result
from .jobs.job import Job, Race
from .suites import BENCHMARKS

_PACKAGES = (
    "torch",
    "triton",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "liger-kernel",
    "flashinfer-python",
    "fla-core",
    "cut-cross-entropy",
    "transformers",
    "peft",
    "torchao",
)
_SOME_FAILED = 3
"""The exit code of a worker that did all its work, though a benchmark failed."""


def _environment() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    versions = {p: metadata.version(p) for p in _PACKAGES if any(metadata.distributions(name=p))}
    if not torch.cuda.is_available():
        return {"card": f"{platform.machine()} CPU", "versions": versions}
    driver = subprocess.check_output(query, text=True).split()[0]
    return {
        "card": torch.cuda.get_device_name(),
        "versions": {"driver": driver, "CUDA": torch.version.cuda, **versions},
    }


def _stamp(calls: list[str], code: str | None = None) -> dict[str, Any]:
    """`code` is their hash, where another process has made it."""
    return {"code": code or fingerprint.of(calls), "calls": calls}


def _measure(benchmark: Benchmark, measure: Callable[[], Result], about: dict[str, Any]) -> bool:
    started = time.monotonic()
    try:
        result = dataclasses.asdict(measure())
    except Exception:
        print(f"{benchmark.name} FAILED\n{traceback.format_exc(-4)}", flush=True)
        return False
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    stored = result | about
    rounded = json.loads(json.dumps(stored), parse_float=lambda text: float(f"{float(text):.4g}"))
    rounded["goals"] = result["goals"]  # whose verdicts no rounding may change
    seconds = time.monotonic() - started
    # Printed first, so that the figures survive a folder that can't be written.
    print(f"{report.summary(benchmark.name, rounded)} [{seconds:.0f} s]", flush=True)
    benchmark.store(rounded)
    return True


def _work(names: list[str], prepared: Any, turn: Any) -> None:
    """Compile beside the other workers, then measure alone."""
    benchmarks = [BENCHMARKS[name] for name in names]
    about, made = dict.fromkeys(names, _environment()), {}
    for benchmark in benchmarks:
        try:
            with fingerprint.recording() as calls:
                benchmark.prepare()
            made[benchmark.name] = calls
        except Exception:
            traceback.print_exc(-2)
    for name, code in fingerprint.apart(made).items():
        about[name] = about[name] | _stamp(made[name], code)
    gc.collect()
    try:
        torch.cuda.empty_cache()
    finally:
        prepared.wait()
    with turn:
        worked = [_measure(b, b.measure, about[b.name]) for b in benchmarks]
    # At once: tearing torch down would disturb the next worker.
    os._exit(0 if all(worked) else _SOME_FAILED)


def _join(workers: Sequence[BaseProcess]) -> None:
    """Wait for all. One that dies would leave the rest waiting for it, so they are stopped."""
    running = {worker.sentinel: worker for worker in workers}
    while running:
        ended = running.pop(cast(int, connection.wait(running)[0]))
        ended.join()
        if ended.exitcode not in (0, _SOME_FAILED):
            print(f"A worker died with exit code {ended.exitcode}. The rest were stopped.")
            for worker in running.values():
                worker.kill()
                worker.join()
            return


def race(jobs: Sequence[Job], best: bool, limit: float) -> bool:
    """Measure and store these jobs, and say whether all of them ran."""
    environment, contest = _environment(), Race(jobs, best, limit)
    try:
        contest.compile(torch.cuda.mem_get_info()[0])
        worked = [
            _measure(
                job,
                functools.partial(contest.measure, job, environment["card"]),
                environment | _stamp(contest.calls(job)),
            )
            for job in jobs
        ]
    finally:
        contest.close()
    return all(worked)


def run(names: list[str], jobs: int) -> bool:
    """Measure and store these benchmarks of ops, and say whether all of them ran."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, jobs = multiprocessing.get_context("spawn"), max(1, min(jobs, len(names)))
    shared = (context.Barrier(jobs), context.Lock())
    workers = [context.Process(target=_work, args=(names[i::jobs], *shared)) for i in range(jobs)]
    for worker in workers:
        worker.start()
    _join(workers)
    return not any(worker.exitcode for worker in workers)

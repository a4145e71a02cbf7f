"""Races a whole job's contenders, and scores them."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from bench.benchmark import OURS, Benchmark, Result

from .contenders import COMPILED, CONTENDERS, DEFAULTS, LIGER, STOCK, UNSLOTH
from .processes import Failed, Process, Room
from .trainee import KINDS, Trainee, kind_of
from .workloads import Workload

STEP, TOKENS, SHARE = "ms a step", "tokens a second", "% of the peak"
MEMORY, FIRST = "peak GiB", "first step, s"
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-3, 2e-2  # relative

_PEAKS = {"NVIDIA H100 80GB HBM3": 989.4e12, "NVIDIA H200": 989.4e12}
"""Dense bfloat16 operations a second, by NVIDIA's data sheets."""
_CONTEXT_BYTES = 1 << 30  # what an idle process keeps on the card
_SHOWN_KERNELS = 25

Runs = Mapping[str, Mapping[str, Any]]
"""What `Trainee.train` found, by contender."""


@dataclass(kw_only=True)
class Job(Benchmark):
    workload: Workload
    speed: float
    """The goal for our speed over the best peer's."""
    memory: float
    """The goal for our peak over that peer's."""
    section: str = "Whole jobs"

    def trainee(self, contender: str) -> Trainee:
        return Trainee(self.workload, contender)

    def stored_best(self) -> str:
        stored = self.stored()
        return best_peer(stored["figures"][STEP]) if stored else LIGER

    def score(self, runs: Runs, failed: dict[str, str], card: str) -> Result:
        """Raises if ours does not agree with the stock model, or in its absence with a peer."""
        result, judge = Result(failed=failed), next(n for n in (STOCK, *runs) if n in runs)
        for name, run in runs.items():
            pairs = zip(run["losses"], runs[judge]["losses"], strict=True)
            loss = torch.tensor([abs(a / b - 1) for a, b in pairs]).max().item()  # keeps a NaN
            norm = abs(run["gradient norm"] / runs[judge]["gradient norm"] - 1)
            gaps = result.details.setdefault(f"gap from {judge}", {})
            gaps[name] = {"loss": loss, "gradient norm": norm}
            if not (loss <= LOSS_TOLERANCE and norm <= NORM_TOLERANCE):
                failed[name] = f"off {judge}'s loss by {loss:.2g} and gradient norm by {norm:.2g}"
                if name == OURS:
                    raise ArithmeticError(f"ours is {failed[name]}")
                continue
            for quantity, value in _figures(run, _PEAKS.get(card)).items():
                result.figures.setdefault(quantity, {})[name] = value
        result.details |= longest_kernels(runs[OURS])
        best, first = best_peer(result.figures[STEP]), result.figures[FIRST]
        result.against(STEP, best, 1 / self.speed, f"time vs {best}")
        result.against(MEMORY, best, self.memory, f"memory vs {best}")
        result.goal("first step beyond Liger's, s", first[OURS] - first.get(LIGER, math.nan), 3)
        if UNSLOTH in result.figures[STEP]:
            result.against(STEP, UNSLOTH, 1)
        return result


def longest_kernels(run: Mapping[str, Any], count: int = _SHOWN_KERNELS) -> dict[str, Any]:
    """For a result's details."""
    ranked = sorted(run["kernels"].items(), key=lambda item: -item[1])
    return {"our longest kernels, ms": {name[:80]: ms for name, ms in ranked[:count]}}


def best_peer(times: Mapping[str, float]) -> str:
    """Of those that the goals for speed and memory are set against."""
    return min(
        (name for name in times if name in (STOCK, COMPILED, LIGER)),
        key=times.__getitem__,
        default=LIGER,
    )


def _figures(run: Mapping[str, Any], peak: float | None) -> dict[str, float]:
    kinds = dict.fromkeys(KINDS, 0.0)
    for kernel, ms in run["kernels"].items():
        kinds[kind_of(kernel)] += ms
    kinds["idle"] = max(run["ms"] - sum(kinds.values()), 0)
    rate = 1e3 / run["ms"]
    return {
        STEP: run["ms"],
        TOKENS: run["tokens"] * rate,
        **({SHARE: 100 * run["operations"] * rate / peak} if peak else {}),
        MEMORY: run["GiB"],
        FIRST: run["seconds"],
        **{f"{kind}, ms": ms for kind, ms in kinds.items()},
    }


class Race:
    """The contenders of some jobs. They compile side by side, then train one at a time.

    Args:
        best: Whether to leave out stock and torch.compile, unless one is the stored best peer.
        limit: The seconds that a peer may take to compile and tune, and again to train.
    """

    def __init__(self, jobs: Sequence[Job], best: bool, limit: float) -> None:
        self._jobs, self._limit = {job.name: job for job in jobs}, limit
        self._processes = {
            (job.name, name): Process(job.name, name)
            for job in reversed(jobs)  # the last ones take longest
            for name, contender in CONTENDERS.items()
            if contender.enters(job.workload)
            and (not best or name in (OURS, DEFAULTS, LIGER, UNSLOTH, job.stored_best()))
        }
        self._compiled: dict[tuple[str, str], Any] = {}

    def _ask(self, key: tuple[str, str], method: str) -> Any:
        try:
            return self._processes[key].ask(method, None if key[1] == OURS else self._limit)
        except Failed as failure:
            return failure

    def compile(self, free_bytes: int) -> None:
        room = Room(free_bytes - _CONTEXT_BYTES * len(self._processes))
        sizes = {name: job.workload.cut().most_bytes() for name, job in self._jobs.items()}

        def one(key: tuple[str, str]) -> None:
            lean = key[1] in (LIGER, COMPILED)  # they hold no float32 logits
            with room.taking(sizes[key[0]] * (2 if lean else 3) // 3):
                started = time.monotonic()
                self._compiled[key] = self._ask(key, "compile")
            print(f"{', '.join(key)}: compiled [{time.monotonic() - started:.0f} s]", flush=True)

        with ThreadPoolExecutor(len(self._processes)) as pool:
            try:
                list(pool.map(one, self._processes))
            except BaseException:
                self.close()
                raise

    def measure(self, job: Job, card: str) -> Result:
        runs, failed = {}, {}
        for key in [key for key in self._processes if key[0] == job.name]:
            compiled = self._compiled[key]
            run = compiled if isinstance(compiled, Failed) else self._ask(key, "train")
            self._processes[key].close()
            if isinstance(run, Failed):
                failed[key[1]] = str(run)
            else:
                runs[key[1]] = run | {"seconds": compiled["seconds"] + run["seconds"]}
        if OURS in failed:
            raise Failed(failed[OURS])
        return job.score(runs, failed, card)

    def calls(self, job: Job) -> list[str]:
        compiled = self._compiled[job.name, OURS]
        return [] if isinstance(compiled, Failed) else compiled["calls"]

    def close(self) -> None:
        for process in self._processes.values():
            process.close()

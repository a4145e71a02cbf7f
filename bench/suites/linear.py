"""The products of Llama 3.2 1B while it decodes, beside cuBLAS."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import corekernels.adapters.torch as ck
from bench import timing
from bench.benchmark import OURS, PEER_MARGIN, Benchmark, Result
from bench.op_benchmark import TOLERANCE, Function, randn

_WEIGHTS = {
    "qkv": (3072, 2048),
    "o": (2048, 2048),
    "gate and up": (16384, 2048),
    "down": (2048, 8192),
    "head": (128256, 2048),
}
_CONTENDERS: dict[str, Function] = {OURS: ck.linear, "cuBLAS": F.linear}
_ROTATED_BYTES = 2**28  # five times L2


def copy_bandwidth() -> float:
    """Bytes a second that a large copy on the device reads and writes."""
    copy = timing.large_copy()
    return 1e3 * timing.COPY_BYTES / timing.gpu_ms({"copy": copy}, 5)[0]["copy"]


def _step(linear: Function, x: torch.Tensor, weights: Iterator[torch.Tensor]) -> None:
    linear(x, next(weights))


@dataclass(kw_only=True)
class _Linear(Benchmark):
    rows: int

    def _inputs(self, outs: int, ins: int, copies: int) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.device("cuda"):
            return randn(self.rows, ins), randn(copies, outs, ins)

    def prepare(self) -> None:
        for shape in _WEIGHTS.values():
            x, weights = self._inputs(*shape, 1)
            ck.linear(x, weights[0])

    def measure(self) -> Result:
        result, bytes_per_us = Result(), copy_bandwidth() / 1e6
        for name, (outs, ins) in _WEIGHTS.items():
            copies = -(-_ROTATED_BYTES // (2 * outs * ins))
            x, weights = self._inputs(outs, ins, copies)
            expected = x.float() @ weights[0].float().T
            if not (ck.linear(x, weights[0]) - expected).norm() <= TOLERANCE * expected.norm():
                raise ArithmeticError(f"{name} differs from the float32 product")
            steps = {
                who: functools.partial(_step, linear, x, itertools.cycle(weights))
                for who, linear in _CONTENDERS.items()
            }
            quantity = f"{name}, {outs} x {ins}, µs in a graph"
            result.figures[quantity] = timing.graph_us(steps, 4 * copies)
            result.figures[quantity]["copy"] = weights[0].nbytes / bytes_per_us
            result.against(quantity, "cuBLAS", PEER_MARGIN, f"{name} vs cuBLAS")
        return result


BENCHMARKS = [
    _Linear(name=f"linear_{rows}", shape=f"{rows} x Llama 3.2 1B's weights", rows=rows)
    for rows in (1, 16)
]

"""AdamW beside torch's fused one."""

from __future__ import annotations

import functools
from typing import Any

import torch

from bench import timing
from bench.benchmark import COPY, OURS, Benchmark, Result
from bench.op_benchmark import TOLERANCE, randn
from corekernels.adapters.torch.optim import AdamW

_TORCH, _ARRAYS = "torch, fused", 64
_VARIANTS: dict[str, tuple[dict[str, Any], int]] = {
    "plain": ({}, 14),
    "clipped": ({"max_grad_norm": 1.0}, 16),
    "stochastic rounding": ({"stochastic_rounding": True}, 14),
}
"""Our options, and the bytes moved for a weight. Clipping must read the gradients twice."""


def _clip_and_step(weights: list[Any], step: timing.Step) -> None:
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    step()


def _steps(size: int, options: dict[str, Any]) -> dict[str, timing.Step]:
    """Each takes a first step, after which they must agree."""
    made: dict[str, Any] = {}
    found = []
    for name, kind, given in ((OURS, AdamW, options), (_TORCH, torch.optim.AdamW, {"fused": True})):
        torch.manual_seed(0)
        with torch.device("cuda"):
            weights = [torch.nn.Parameter(randn(size // _ARRAYS)) for _ in range(_ARRAYS)]
            for weight in weights:
                weight.grad = randn(*weight.shape)
        step = kind(weights, lr=0.5, **given).step
        if name == _TORCH and "max_grad_norm" in options:
            step = functools.partial(_clip_and_step, weights, step)
        step()
        made[name] = step
        found.append(weights[-1].detach().float())
    if not (found[0] - found[1]).norm() <= TOLERANCE * found[1].norm():
        raise ArithmeticError("our step differs from torch's")
    return made


class _AdamW(Benchmark):
    def prepare(self) -> None:
        for options, _ in _VARIANTS.values():
            _steps(2**20, options)

    def measure(self) -> Result:
        result, copy = Result(), timing.large_copy()
        for name, (options, moved) in _VARIANTS.items():
            times = timing.gpu_ms(_steps(2**30, options) | {COPY: copy}, 3)[0]
            times[COPY] *= moved * 2**30 / timing.COPY_BYTES
            result.figures[f"{name}, ms"] = times
            result.against(f"{name}, ms", COPY, 1.05, f"{name} vs copy")
        return result


BENCHMARKS = [_AdamW(name="adamw", shape=f"2^30 weights in {_ARRAYS} arrays")]

"""Neighborhood attention and multi-token attention."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import timing
from bench.benchmark import OURS, Result
from bench.op_benchmark import BOTH, OpBenchmark, Tensors, randn
from bench.peers import liger

_WINDOW = 7
_HEADS_BYTES = 2 * 4 * 8 * 4096 * 64
_SCORES_BYTES = 2 * 4 * 8 * 2048 * 2048


def _heads(tokens: int) -> Tensors:
    return {name: randn(4, 8, tokens, 64) for name in ("query", "key", "value")}


def _neighborhood(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    tokens, radius = query.shape[2], _WINDOW // 2

    def shifted(x: Tensor) -> list[Tensor]:
        padded = F.pad(x, (0, 0, radius, radius))
        return [padded[..., i : i + tokens, :] for i in range(_WINDOW)]

    exists = torch.cat(shifted(query.new_ones(tokens, 1)), -1) > 0
    scores = torch.stack([(query * k).sum(-1) for k in shifted(key)], -1) / query.shape[3] ** 0.5
    p = scores.masked_fill(~exists, -torch.inf).softmax(-1)
    return functools.reduce(torch.add, (p[..., i, None] * v for i, v in enumerate(shifted(value))))


def _multi_token(scores: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    future = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
    return F.conv2d(scores.masked_fill(future, -1e9).softmax(-1), weight, bias, padding=1).tril()


@dataclass(kw_only=True)
class _Linear(OpBenchmark):
    """Also runs ours on ten times the tokens."""

    def measure(self) -> Result:
        result, steps = super().measure(), {}
        for tokens in (4096, 40960):
            with torch.device("cuda"):
                steps[f"{tokens} tokens"] = functools.partial(
                    self._step, self.ours, _heads(tokens), []
                )
        times = timing.gpu_ms(steps, self.calls)[0]
        peaks = {name: timing.extra_mib(step) for name, step in steps.items()}
        result.details[f"{OURS}, {BOTH}"], result.details[f"{OURS}, peak MiB"] = times, peaks
        for what, (short, long) in (("time", times.values()), ("memory", peaks.values())):
            result.goal(f"{what} at 10x the tokens", long / short, 10.5)
        return result


BENCHMARKS = [
    _Linear(
        name="fused_neighborhood_attention",
        op="fused_neighborhood_attention",
        shape="4 x 8 x 4096 x 64, window 7",
        inputs=lambda: _heads(4096),
        formula=_neighborhood,
        peers={"Liger": lambda **heads: liger("fused_neighborhood_attention")(**heads)},
        forward_bytes=4 * _HEADS_BYTES,
        total_bytes=11 * _HEADS_BYTES,
        limits={"copy": 2.5},
    ),
    OpBenchmark(
        name="multi_token_attention",
        op="multi_token_attention",
        shape="4 x 8 x 2048 x 2048, 3 x 3, 8 to 8 channels",
        inputs=lambda: {
            "scores": randn(4, 8, 2048, 2048),
            "weight": randn(8, 8, 3, 3),
            "bias": randn(8, std=0.01),
        },
        options={"padding": 1},
        formula=_multi_token,
        peers={"Liger": lambda **arrays: liger("multi_token_attention")(**arrays, padding=1)},
        forward_bytes=3 * _SCORES_BYTES // 2,
        total_bytes=7 * _SCORES_BYTES // 2,
        limits={"copy": 8},
        scratch_mib=2 * _SCORES_BYTES / 2**20 + 1,  # the result, one more array, and partial sums
        calls=3,
    ),
]

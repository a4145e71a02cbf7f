"""The distillation losses."""

from __future__ import annotations

import torch
from torch import Tensor

from bench.op_benchmark import Function, OpBenchmark, Tensors, randn
from bench.peers import liger

TOKENS, CLASSES = 4096, 128256
PASS = 4 * TOKENS * CLASSES


def kl_div(x: Tensor, target: Tensor) -> Tensor:
    return (target * (target.clamp(min=1e-10).log() - x)).sum() / len(x)


def jsd(x: Tensor, target: Tensor) -> Tensor:
    q, p = x.exp(), target.exp()
    log_mixture = ((p + q) / 2).log()
    return (p * (target - log_mixture) + q * (x - log_mixture)).sum() / (2 * len(x))


def tvd(x: Tensor, target: Tensor) -> Tensor:
    return (x - target).abs().sum() / (2 * len(x))


def fused_linear_jsd(
    x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor
) -> Tensor:
    heads = ((x, weight), (teacher_x, teacher_weight))
    return jsd(*((h @ w.T).float().log_softmax(-1) for h, w in heads))


def _plain(
    formula: Function, logs: tuple[bool, bool], passes: int, limit: float, **options: str
) -> OpBenchmark:
    name = formula.__name__

    def distribution(log: bool) -> Tensor:
        logits = randn(TOKENS, CLASSES, dtype=torch.float32)
        return logits.log_softmax(-1) if log else logits.softmax(-1)

    return OpBenchmark(
        name=name,
        op=name,
        shape=f"{TOKENS} x {CLASSES}, float32",
        inputs=lambda: {"x": distribution(logs[0]), "target": distribution(logs[1])},
        formula=formula,
        peers={"Liger": lambda x, target: liger(name)(x, target, **options)},
        forward_bytes=2 * PASS,
        total_bytes=passes * PASS,
        limits={"copy": limit},
        calls=3,
    )


def _heads() -> Tensors:
    return {
        "x": randn(TOKENS, 2048),
        "weight": randn(CLASSES, 2048, std=0.02),
        "teacher_x": randn(TOKENS, 4096),
        "teacher_weight": randn(CLASSES, 4096, std=0.02),
    }


BENCHMARKS = [
    _plain(kl_div, (True, False), 4, 1.05, reduction="batchmean"),
    _plain(jsd, (True, True), 5, 1.05),
    _plain(tvd, (False, False), 3, 1.15, reduction="batchmean"),
    OpBenchmark(
        name="fused_linear_jsd",
        op="fused_linear_jsd",
        section="Bound by arithmetic",
        shape=f"{TOKENS} tokens, 2048 and 4096 wide, {CLASSES}",
        inputs=_heads,
        formula=fused_linear_jsd,
        peers={"Liger": lambda **heads: liger("fused_linear_jsd")(*heads.values())},
        limits={"torch.compile": 1},
        beat_peers=False,
        scratch_mib=600,
        calls=2,
    ),
]

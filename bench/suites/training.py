"""The norms, activations and rotary embeddings of a Llama's training step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.op_benchmark import Function, OpBenchmark, Tensors, randn
from bench.peers import liger

_SECTIONS = [16, 24, 24]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    s = x + residual
    return rms_norm(s, weight), s


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    turned = (torch.cat([-x[..., 64:], x[..., :64]], -1) for x in (q, k))
    return tuple(x * cos[:, None] + t * sin[:, None] for x, t in zip((q, k), turned, strict=True))


def _mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin = (
        torch.cat([part[i % 3] for i, part in enumerate(table.split(_SECTIONS * 2, -1))], -1)
        for table in (cos, sin)
    )
    return _rope(q, k, cos, sin)


def norm(name: str, rows: int, cols: int) -> OpBenchmark:
    return OpBenchmark(
        name=name,
        op="rms_norm",
        shape=f"{rows} x {cols}",
        inputs=lambda: {"x": randn(rows, cols), "weight": randn(cols)},
        formula=rms_norm,
        peers={"Liger": lambda x, weight: liger("rms_norm")(x, weight, 1e-6)},
        forward_bytes=2 * 2 * rows * cols,
        total_bytes=5 * 2 * rows * cols,
        limits={"copy": 1.15},
    )


def _gated(name: str, formula: Function) -> OpBenchmark:
    return OpBenchmark(
        name=name,
        op=name,
        shape="8192 x 14336",
        inputs=lambda: {"gate": randn(8192, 14336), "up": randn(8192, 14336)},
        formula=formula,
        peers={"Liger": lambda gate, up: liger(name)(gate, up)},
        forward_bytes=3 * 2 * 8192 * 14336,
        total_bytes=8 * 2 * 8192 * 14336,
        limits={"copy": 1.05},
    )


def _rotary(
    name: str, formula: Function, table: Sequence[int], **options: list[int]
) -> OpBenchmark:
    def inputs() -> Tensors:
        q, k = (randn(4, 4096, heads, 128).transpose(1, 2) for heads in (32, 8))
        angles = randn(*table, 4096, 64, std=3).tile(2)
        return {"q": q, "k": k, "cos": angles.cos(), "sin": angles.sin()}

    return OpBenchmark(
        name=name,
        op=name,
        shape="4 x 4096, 32 + 8 heads of 128",
        inputs=inputs,
        options=options,
        formula=formula,
        peers={"Liger": lambda q, k, cos, sin: liger(name)(q, k, cos, sin, *options.values())},
        forward_bytes=2 * 2 * 4 * 4096 * 40 * 128,
        total_bytes=4 * 2 * 4 * 4096 * 40 * 128,
        limits={"copy": 1.1},
    )


BENCHMARKS = [
    norm("rms_norm", 16384, 4096),
    norm("rms_norm_per_head", 524288, 128),
    OpBenchmark(
        name="fused_add_rms_norm",
        op="fused_add_rms_norm",
        shape="16384 x 4096",
        inputs=lambda: {
            "x": randn(16384, 4096),
            "residual": randn(16384, 4096),
            "weight": randn(4096),
        },
        formula=_add_rms_norm,
        peers={
            "Liger": lambda x, residual, weight: liger("fused_add_rms_norm")(
                x, residual, weight, 1e-6
            )
        },
        forward_bytes=4 * 2 * 16384 * 4096,
        total_bytes=8 * 2 * 16384 * 4096,
        limits={"copy": 1.15},
    ),
    _gated("swiglu", lambda gate, up: F.silu(gate) * up),
    _gated("geglu", lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    _rotary("rope", _rope, (1,)),
    _rotary("qwen2vl_mrope", _mrope, (3, 4), sections=_SECTIONS),
]

"""The serving ops at prefill sizes."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import corekernels.adapters.torch as ck
from bench.benchmark import OURS, Result
from bench.op_benchmark import TOLERANCE, Function, OpBenchmark, Tensors, randn
from bench.peers import liger
from corekernels.adapters import sglang

from .training import rms_norm

_TOKENS, _HIDDEN, _MLP = 16384, 4096, 14336
_EXPERTS, _SLOTS = 64, 512


def flashinfer() -> Any:
    return importlib.import_module("flashinfer")


@dataclass(kw_only=True)
class Serving(OpBenchmark):
    """Forward only. `through` calls ours as an engine would, if the array API is not that."""

    through: Function | None = None
    backward: bool = False

    def ours(self, **tensors: Any) -> Any:
        return self.through(**tensors) if self.through else super().ours(**tensors)


def _in_place(function: Function) -> Function:
    """For a function that overwrites its first two arguments."""

    def run(**tensors: Tensor) -> tuple[Tensor, ...]:
        function(*tensors.values())
        return tuple(tensors.values())[:2]

    return run


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return rms_norm(x + residual, weight), x + residual


def flashinfer_qk_norm(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> None:
    """It has no fused form, so an engine calls its norm twice."""
    norm = flashinfer().rmsnorm
    norm(q, q_weight, out=q)
    norm(k, k_weight, out=k)


def qkv_slices(tokens: int) -> Tensors:
    q, k, _ = randn(tokens, 48, 128).split([32, 8, 8], 1)
    return {"q": q, "k": k, "q_weight": randn(128), "k_weight": randn(128)}


def _qk_norm(name: str, shape: str, inputs: Function, ours: Function, width: int) -> Serving:
    return Serving(
        name=name,
        op="qk_norm",
        shape=shape,
        inputs=inputs,
        through=_in_place(ours),
        formula=lambda q, k, q_weight, k_weight: (rms_norm(q, q_weight), rms_norm(k, k_weight)),
        peers={"FlashInfer": _in_place(flashinfer_qk_norm)},
        forward_bytes=2 * 2 * _TOKENS * width,
        limits={"copy": 1.05},
    )


def _packed(name: str, activation: Function, limit: float) -> Serving:
    return Serving(
        name=name,
        op=name,
        shape=f"8192 x {2 * _MLP}",
        inputs=lambda: {"x": randn(8192, 2 * _MLP)},
        formula=lambda x: activation(x[:, :_MLP]) * x[:, _MLP:],
        peers={"FlashInfer": lambda x: getattr(flashinfer(), name)(x)},
        forward_bytes=3 * 2 * 8192 * _MLP,
        limits={"copy": limit},
    )


def _nvfp4(x: Tensor, global_scale: Tensor, row_counts: Tensor) -> tuple[Tensor, Tensor]:
    """For full tiles of live rows."""
    gate, up = x.float().chunk(2, -1)
    y = (F.silu(gate) * up).bfloat16().float().unflatten(-1, (-1, 16))
    g = global_scale[:, None, None, None]
    s = (g * (y.abs().amax(-1, keepdim=True) * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn)
    scaled = y * torch.where(s.float() > 0, 1 / (s.float() * (1 / g)), 0)
    m = scaled.abs()
    codes = (2 * m).round().minimum(m.round() + 2).minimum((m / 2).round() + 4).clamp(max=7)
    codes = (codes + 8 * scaled.signbit()).to(torch.uint8).flatten(-2)
    tiles = s.view(torch.uint8).view(len(x), x.shape[1] // 128, 4, 32, -1, 4)
    return (
        (codes[..., ::2] + 16 * codes[..., 1::2]).permute(1, 2, 0),
        tiles.transpose(2, 4).contiguous().permute(3, 4, 1, 5, 2, 0),
    )


@dataclass(kw_only=True)
class Quantizing(Serving):
    """Its results are bytes, so they are compared by the values that they stand for."""

    def _checked(self, result: Result) -> tuple[dict[str, Function], list[Tensor]]:
        tensors, working = self._make(), {}

        def values(function: Function) -> Tensor:
            codes, scales = function(**tensors)
            return ck.dequantize_nvfp4(codes, scales, tensors["global_scale"])

        expected, errors = values(self.formula), result.details.setdefault("relative error", {})
        for name, function in self.contenders.items():
            try:
                errors[name] = ((values(function) - expected).norm() / expected.norm()).item()
                working[name] = function
            except Exception as error:
                result.fail(name, error)
        if not errors.get(OURS, 1) <= TOLERANCE:
            raise ArithmeticError(f"ours is wrong: {errors}, {result.failed}")
        return working, []


BENCHMARKS = [
    Serving(
        name="rmsnorm",
        op="rms_norm",
        shape=f"{_TOKENS} x {_HIDDEN}, forward",
        inputs=lambda: {"x": randn(_TOKENS, _HIDDEN), "weight": randn(_HIDDEN)},
        formula=rms_norm,
        peers={
            "FlashInfer": lambda x, weight: flashinfer().rmsnorm(x, weight),
            "Liger": lambda x, weight: liger("rms_norm")(x, weight, 1e-6),
        },
        forward_bytes=2 * 2 * _TOKENS * _HIDDEN,
        limits={"copy": 1.05},
    ),
    Serving(
        name="fused_add_rmsnorm",
        op="fused_add_rms_norm",
        shape=f"{_TOKENS} x {_HIDDEN}, in place",
        inputs=lambda: {
            "x": randn(_TOKENS, _HIDDEN),
            "residual": randn(_TOKENS, _HIDDEN),
            "weight": randn(_HIDDEN),
        },
        options={"round_before_mean": False},
        through=_in_place(sglang.fused_add_rmsnorm),
        formula=_add_norm,
        peers={"FlashInfer": _in_place(lambda *tensors: flashinfer().fused_add_rmsnorm(*tensors))},
        forward_bytes=4 * 2 * _TOKENS * _HIDDEN,
        limits={"copy": 1.05},
    ),
    _qk_norm(
        "qk_norm",
        f"{_TOKENS} tokens, 32 + 8 heads of 128, in place in qkv",
        lambda: qkv_slices(_TOKENS),
        sglang.fused_inplace_qknorm,
        40 * 128,
    ),
    _qk_norm(
        "qk_norm_across_heads",
        f"twice {_TOKENS} x {_HIDDEN}, in place",
        lambda: (
            {name: randn(_TOKENS, _HIDDEN) for name in ("q", "k")}
            | {name: randn(_HIDDEN) for name in ("q_weight", "k_weight")}
        ),
        sglang.fused_inplace_qknorm_across_heads,
        2 * _HIDDEN,
    ),
    _packed("silu_and_mul", F.silu, 1.05),
    _packed("gelu_and_mul", F.gelu, 1.1),
    _packed("gelu_tanh_and_mul", lambda gate: F.gelu(gate, approximate="tanh"), 1.1),
    Quantizing(
        name="silu_and_mul_nvfp4",
        op="silu_and_mul_nvfp4",
        shape=f"{_EXPERTS} x {_SLOTS} x {2 * _HIDDEN}, all rows live",
        inputs=lambda: {
            "x": randn(_EXPERTS, _SLOTS, 2 * _HIDDEN),
            "global_scale": torch.full((_EXPERTS,), 448 * 6 / 20),
            "row_counts": torch.full((_EXPERTS,), _SLOTS, dtype=torch.int32),
        },
        options={"zero_masked_rows": False},
        formula=_nvfp4,
        formula_peers=("torch.compile",),
        forward_bytes=_EXPERTS * _SLOTS * _HIDDEN * (64 + 8 + 1) // 16,
        limits={"copy": 1.4},
    ),
]

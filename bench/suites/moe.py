"""A mixture of experts at the sizes of Qwen3-30B-A3B."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.op_benchmark import OpBenchmark, Tensors, randn

_EXPERTS, _TOP_K, _HIDDEN, _INNER = 128, 8, 2048, 768
_GROUPED = "torch._grouped_mm"


@functools.cache
def _ids(tokens: int) -> Tensor:
    scores = torch.rand(tokens, _EXPERTS, generator=torch.Generator().manual_seed(0), device="cpu")
    return scores.topk(_TOP_K).indices.int()


def _inputs(tokens: int) -> Tensors:
    x = randn(tokens, _HIDDEN)
    w_gate, w_up = randn(_EXPERTS, 2 * _INNER, _HIDDEN, std=_HIDDEN**-0.5).chunk(2, 1)
    return {
        "x": x,
        "routing_weights": randn(tokens, _TOP_K).softmax(-1),
        "expert_ids": _ids(tokens).to(x.device),
        "w_gate": w_gate,
        "w_up": w_up,
        "w_down": randn(_EXPERTS, _HIDDEN, _INNER, std=_INNER**-0.5),
    }


def _by_expert(x: Tensor, routing_weights: Tensor, expert_ids: Tensor, **w: Tensor) -> Tensor:
    y = torch.zeros_like(x)
    for e in range(_EXPERTS):
        tokens, choices = torch.where(expert_ids == e)
        h = F.silu(x[tokens] @ w["w_gate"][e].T) * (x[tokens] @ w["w_up"][e].T)
        y.index_add_(0, tokens, h @ w["w_down"][e].T * routing_weights[tokens, choices, None])
    return y


def _grouped(x: Tensor, routing_weights: Tensor, expert_ids: Tensor, **w: Tensor) -> Tensor:
    """Sort, gather, one product for gate and up together, one for down, and a weighted sum."""
    gate_up = w["w_gate"].as_strided((_EXPERTS, 2 * _INNER, _HIDDEN), w["w_gate"].stride())
    ids, order = expert_ids.flatten().sort()
    experts = torch.arange(_EXPERTS, device=x.device, dtype=ids.dtype)
    ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // _TOP_K], gate_up.mT, ends).chunk(2, -1)
    parts = torch._grouped_mm(F.silu(gate) * up, w["w_down"].mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (routing_weights[:, None] @ parts[places.view_as(expert_ids)])[:, 0]


def _moe(name: str, tokens: int, **more: Any) -> OpBenchmark:
    return OpBenchmark(
        name=name,
        op="moe",
        shape=f"{tokens} tokens, top {_TOP_K} of {_EXPERTS} experts, {_HIDDEN} x {_INNER}",
        inputs=functools.partial(_inputs, tokens),
        formula=_by_expert,
        formula_peers=(),
        peers={_GROUPED: _grouped},
        backward=False,
        **more,
    )


BENCHMARKS = [
    _moe(
        "moe_decode",
        16,
        forward_bytes=2 * 3 * _HIDDEN * _INNER * len(_ids(16).unique()),
        limits={"copy": 1.25},
    ),
    _moe("moe_prefill", 4096, section="Bound by arithmetic", limits={_GROUPED: 0.6}),
]

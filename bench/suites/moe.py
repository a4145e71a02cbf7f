"""A mixture of experts at the sizes of Qwen3-30B-A3B."""

from __future__ import annotations

import functools
import importlib
import logging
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
    gate_up = w["w_gate"]
    if "w_up" in w:  # they are the halves of one array
        gate_up = gate_up.as_strided((_EXPERTS, 2 * _INNER, _HIDDEN), gate_up.stride())
    ids, order = expert_ids.flatten().sort()
    experts = torch.arange(_EXPERTS, device=x.device, dtype=ids.dtype)
    ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // _TOP_K], gate_up.mT, ends).chunk(2, -1)
    parts = torch._grouped_mm(F.silu(gate) * up, w["w_down"].mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (routing_weights[:, None] @ parts[places.view_as(expert_ids)])[:, 0]


@functools.cache
def _uneven_ids() -> Tensor:
    """As in the later layers of the job `moe`, half of the experts get under 150 tokens."""
    scores = torch.randn(8193, _EXPERTS, generator=torch.Generator().manual_seed(0), device="cpu")
    return (scores[1:] + 0.9 * scores[0]).topk(_TOP_K).indices.int()


def _fused_inputs(uneven: bool) -> Tensors:
    tensors = _inputs(8192)
    if uneven:
        tensors["expert_ids"] = _uneven_ids().to(tensors["x"].device)
    return tensors | {"w_gate": torch.cat([tensors["w_gate"], tensors.pop("w_up")], 1)}


def _unfused(w_gate: Tensor, w_down: Tensor, **tensors: Tensor) -> Tensor:
    gate, up = w_gate.chunk(2, 1)
    lists: Any = {"w_gate": gate.unbind(), "w_up": up.unbind(), "w_down": w_down.unbind()}
    return _by_expert(**tensors, **lists)


def _sonic(x: Tensor, routing_weights: Tensor, expert_ids: Tensor, **w: Tensor) -> Tensor:
    # Its cache of kernels stops on a key that holds a logger.
    logging.Logger.__quack_semantic_key__ = lambda self: self.name  # type: ignore[attr-defined]
    sonic = importlib.import_module("sonicmoe.functional")
    tokens = torch.arange(len(x), device=x.device, dtype=torch.int32).repeat_interleave(_TOP_K)
    weights = (w["w_gate"].permute(1, 2, 0), None, w["w_down"].permute(1, 2, 0), None)
    routing = (routing_weights.flatten(), tokens, expert_ids.flatten())
    rest = (_EXPERTS, torch.cuda.current_stream().cuda_stream, sonic.ActivationType.SWIGLU)
    return sonic.moe_general_routing_inputs(x, *routing, *weights, *rest, concat_layout=True)[0]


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


def _training(name: str, limits: dict[str, float], uneven: bool = False) -> OpBenchmark:
    shape = f"8192 tokens, top {_TOP_K} of {_EXPERTS} experts, {_HIDDEN} x {_INNER}"
    return OpBenchmark(
        name=name,
        op="moe",
        section="Bound by arithmetic",
        shape=shape + ", unevenly routed" * uneven,
        inputs=functools.partial(_fused_inputs, uneven),
        options={"w_up": None},
        formula=_unfused,
        formula_peers=(),
        peers={_GROUPED: _grouped, "SonicMoE": _sonic},
        limits=limits,
        beat_peers=False,
        calls=4,
    )


BENCHMARKS = [
    _moe(
        "moe_decode",
        16,
        forward_bytes=2 * 3 * _HIDDEN * _INNER * len(_ids(16).unique()),
        limits={"copy": 1.25},
    ),
    _moe("moe_prefill", 4096, section="Bound by arithmetic", limits={_GROUPED: 0.6}),
    _training("moe_training", {_GROUPED: 0.55, "SonicMoE": 1.0}),
    _training("moe_training_uneven", {"SonicMoE": 1.0}, uneven=True),
]

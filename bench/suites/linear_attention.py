"""Linear attention beside FLA's kernel for each variant, and the convolutions before it."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.op_benchmark import Function, OpBenchmark, Tensors, randn

HEADS, DIM = 32, 128
DELTA = "gated_delta_rule"


def _recurrence(
    kind: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None = None,
    beta: Tensor | None = None,
    bonus: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Token by token. It is the reference, and far too slow to be a peer."""
    if gate is None:
        gate = torch.log1p(-(2.0 ** (-5.0 - torch.arange(HEADS, device=q.device))))
        gate = gate.expand(v.shape[:3])
    decay = (gate if gate.ndim == 4 else gate[..., None]).exp()
    key = k if beta is None else k * beta[..., None]
    s = v.new_zeros(len(v) * HEADS, DIM, DIM) if state is None else state.flatten(0, 1).clone()
    rows = [x.transpose(0, 1).flatten(1, 2)[:, :, None] for x in (q, k, v)]
    columns = [x.transpose(0, 1).flatten(1, 2)[..., None] for x in (key, decay)]
    outputs = []
    for q_t, k_t, v_t, key_t, decay_t in zip(*rows, *columns, strict=True):
        if kind == "rwkv":
            outputs.append(q_t.bmm(s))
        s.mul_(decay_t)
        s.addcmul_(key_t, v_t.baddbmm(k_t, s, alpha=-1) if kind == DELTA else v_t)
        if kind != "rwkv":
            outputs.append(q_t.bmm(s))
    y = torch.cat(outputs, 1).unflatten(0, (-1, HEADS)).transpose(1, 2)
    if bonus is not None:
        y = y + (q * bonus * k).sum(-1, keepdim=True) * v
    return y * (1 if kind in ("mamba", "rwkv") else DIM**-0.5), s.unflatten(0, (-1, HEADS))


def _fla(module: str, *arrays: Tensor, route: str = "chunk", **options: Any) -> Any:
    function = getattr(importlib.import_module(f"fla.ops.{module}"), f"{route}_{module}")
    return function(*arrays, output_final_state=True, **options)


def _inputs(batch: int, length: int, *more: str) -> Tensors:
    """Keys have unit length on average, so that no contender has to normalise them."""
    tokens = (batch, length, HEADS)
    makers = {
        "head gate": lambda: F.logsigmoid(randn(*tokens, dtype=torch.float32)) / 16,
        "channel gate": lambda: F.logsigmoid(randn(*tokens, DIM)) / 16,
        "beta": lambda: randn(*tokens).sigmoid(),
        "bonus": lambda: randn(HEADS, DIM),
        "state": lambda: randn(batch, HEADS, DIM, DIM, dtype=torch.float32),
    }
    qkv = {name: randn(*tokens, DIM, std=DIM**-0.5 if name == "k" else 1) for name in "qkv"}
    return qkv | {name.split()[-1]: makers[name]() for name in more}


def _prefill(name: str, kind: str, peer: Function, *more: str, limit: float = 1.0) -> OpBenchmark:
    return OpBenchmark(
        name=f"{name}_prefill",
        op="linear_attention",
        section="Bound by arithmetic",
        shape=", ".join(["2 x 8192, 32 heads of 128", *more]),
        inputs=lambda: _inputs(2, 8192, *more),
        options={"attn_type": kind},
        formula=functools.partial(_recurrence, kind),
        formula_peers=(),
        peers={"FLA": peer},
        forward_bytes=(4 + ("channel gate" in more)) * 2 * 2 * 8192 * HEADS * DIM,
        limits={"FLA": limit},
        backward=False,
        beat_peers=False,
    )


def _causal_conv(x: Tensor, weight: Tensor) -> Tensor:
    padded = F.pad(x, (0, 0, 3, 0))
    first, *rest = (padded[:, j : j + x.shape[1]] * weight[:, j] for j in range(4))
    return F.silu(sum(rest, first))


class _Training(OpBenchmark):
    """Nothing reads the final state."""

    def ours(self, **tensors: Any) -> Any:
        return super().ours(**tensors)[0]


def _training_inputs() -> Tensors:
    tokens = (2, 4096, 16)
    gate = F.logsigmoid(randn(*tokens, dtype=torch.float32)) / 16
    return {n: randn(*tokens, DIM) for n in "qkv"} | {
        "gate": gate,
        "beta": randn(*tokens).sigmoid(),
    }


def _in_chunks(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
    """transformers' own version in plain torch."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    from corekernels.adapters.transformers._watch import function_of

    plain = inspect.unwrap(function_of(torch_chunk_gated_delta_rule))
    return plain(q, k, v, gate, beta, use_qk_l2norm_in_kernel=True)[0]


def _fla_training(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
    # FLA refuses its backward under some Tritons. The gradients are compared in any case.
    vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return rule(q, k, v, gate, beta, use_qk_l2norm_in_kernel=True)[0]


def _flash_qla(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
    rule = importlib.import_module("flash_qla").chunk_gated_delta_rule
    return rule(q, k, v, gate, beta, use_qk_l2norm_in_kernel=True)[0]


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return (F.rms_norm(x.float(), (DIM,), eps=1e-6) * weight * F.silu(gate.float())).to(x.dtype)


_ROWS = 2 * 8192 * HEADS
BENCHMARKS = [
    _Training(
        name="gated_delta_rule_training",
        op="linear_attention",
        section="Bound by arithmetic",
        shape="2 x 4096, 16 heads of 128, L2 norm",
        inputs=_training_inputs,
        options={"qk_l2norm": True},
        formula=_in_chunks,
        formula_peers=(),
        peers={"FLA": _fla_training, "FlashQLA": _flash_qla},
        limits={"FLA": 0.6, "FlashQLA": 0.6},
        beat_peers=False,
    ),
    _Training(
        name="causal_conv_training",
        op="causal_conv",
        shape="2 x 8192 x 8192, 4 taps",
        inputs=lambda: {"x": randn(2, 8192, 8192), "weight": randn(8192, 4)},
        formula=_causal_conv,
        formula_peers=("torch.compile",),
        forward_bytes=2 * 2 * 2 * 8192 * 8192,
        total_bytes=5 * 2 * 2 * 8192 * 8192,
        limits={"copy": 1.15},
    ),
    OpBenchmark(
        name="gated_rms_norm",
        op="gated_rms_norm",
        shape="2 x 8192, 32 heads of 128",
        inputs=lambda: {"x": randn(_ROWS, DIM), "gate": randn(_ROWS, DIM), "weight": randn(DIM)},
        formula=_gated_norm,
        formula_peers=("torch.compile",),
        forward_bytes=3 * 2 * _ROWS * DIM,
        total_bytes=8 * 2 * _ROWS * DIM,
        limits={"copy": 1.15},
    ),
    OpBenchmark(
        name="gated_delta_rule_decode",
        op="linear_attention",
        shape="batch 64, 32 heads of 128 x 128, float32 state",
        inputs=lambda: _inputs(64, 1, "head gate", "beta", "state"),
        formula=functools.partial(_recurrence, DELTA),
        formula_peers=(),
        peers={
            "FLA": lambda q, k, v, gate, beta, state: _fla(
                DELTA, q, k, v, route="fused_recurrent", g=gate, beta=beta, initial_state=state
            )
        },
        forward_bytes=64 * HEADS * DIM * (2 * 4 * DIM + 4 * 2),
        limits={"copy": 1.1},
        backward=False,
    ),
    _prefill(
        DELTA,
        DELTA,
        lambda q, k, v, gate, beta: _fla(DELTA, q, k, v, gate, beta),
        "head gate",
        "beta",
        limit=0.6,
    ),
    _prefill(
        "mamba",
        "mamba",
        # FLA's kernel takes no beta. The next row has it without this extra pass over v.
        lambda q, k, v, gate, beta: _fla("simple_gla", q, k, v * beta[..., None], gate, scale=1.0),
        "head gate",
        "beta",
    ),
    _prefill("gla", "gla", lambda q, k, v, gate: _fla("simple_gla", q, k, v, gate), "head gate"),
    _prefill(
        "gla_per_channel", "gla", lambda q, k, v, gate: _fla("gla", q, k, v, gate), "channel gate"
    ),
    _prefill("retnet", "retnet", lambda q, k, v: _fla("retention", q, k, v)),
    _prefill(
        "rwkv",
        "rwkv",
        lambda q, k, v, gate, bonus: _fla("rwkv6", q, k, v, gate, bonus, scale=1.0),
        "channel gate",
        "bonus",
    ),
    OpBenchmark(
        name="causal_conv",
        op="causal_conv",
        shape="2 x 8192 x 8192, 4 taps",
        inputs=lambda: {"x": randn(2, 8192, 8192), "weight": randn(8192, 4)},
        formula=_causal_conv,
        formula_peers=("torch.compile",),
        forward_bytes=2 * 2 * 2 * 8192 * 8192,
        backward=False,
    ),
]

"""The five `LlmExporter` nodes. `apply` takes the inputs, then the attributes, in their order."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

import corekernels.adapters.torch as ck
from corekernels.ops.linear_attention.recurrence import ATTN_TYPES
from corekernels.runtime import checks

from ._export import Arguments, Node, Shape, floats, require_shape

_MNN_TYPES = ("gated_delta_rule", "short_conv")


class FakeLinearOp(Node):
    """The node of `FakeLinear`."""

    kind = "FakeLinear"
    inputs = ("x",)
    attributes = {"in_features": int, "out_features": int, "has_bias": int, "name": str}

    @classmethod
    def shapes(cls, a: Arguments) -> list[Shape]:
        require_shape(cls.kind, "x", a.x, "...", a.in_features)
        return [(*a.x[:-1], a.out_features)]


def attention_options(a: Arguments) -> dict[str, Any]:
    """The options of `attention`. MNN's mask means causal if it has no axes, and only then."""
    mask, options = a.attention_mask, {"softcap": a.softcap or None}
    return options if mask is None or mask.ndim == 0 else options | {"mask": mask, "causal": False}


class FusedAttentionOp(Node):
    """The node of `FusedAttention`. Without a cache it also computes."""

    kind = "FusedAttention"
    inputs = ("query", "key", "value", "attention_mask")
    optional = ("key", "value", "attention_mask")
    attributes = {
        "output_dim": int,
        "kv_cache": int,
        "name": str,
        "layer_index": int,
        "kv_shared_layer_index": int,
        "head_dim": int,
        "softcap": float,
    }
    later = (("head_dim",), ("softcap",))

    @classmethod
    def shapes(cls, a: Arguments) -> list[Shape]:
        checks.number(f"{cls.kind}: softcap", a.softcap, least=0, most=3e38)
        require_shape(cls.kind, "query", a.query, "batch", "tokens", "heads", a.head_dim or "dim")
        batch, tokens, heads, dim = a.query
        if type(heads) is type(dim) is int and heads * dim != a.output_dim:
            raise ValueError(
                f"{cls.kind}: query must have heads * dim = {a.output_dim}, got {heads} * {dim}"
            )
        if a.kv_shared_layer_index < 0 and a.key is not None:
            require_shape(cls.kind, "key", a.key, "batch", "tokens", "kv_heads", "dim")
            if type(heads) is type(a.key[2]) is int and (not a.key[2] or heads % a.key[2]):
                raise ValueError(
                    f"{cls.kind}: the heads of key must divide the {heads} of query, got {a.key[2]}"
                )
        return [(batch, tokens, a.output_dim)]

    @classmethod
    def compute(cls, a: Arguments) -> Tensor:
        if a.kv_cache or a.kv_shared_layer_index >= 0:
            return super().compute(a)
        found: Any = ck.attention(a.query, a.key, a.value, **attention_options(a))
        return found.flatten(2)

    @classmethod
    def prepare_export(cls, a: Arguments) -> None:
        if a.attention_mask is None:
            a.attention_mask = torch.zeros((), dtype=a.query.dtype, device=a.query.device)


class FusedRoPEOp(Node):
    """The node of `FusedRoPE`. It also computes."""

    kind = "FusedRoPE"
    inputs = ("query", "key", "cos", "sin", "q_norm_weight", "k_norm_weight")
    optional = ("q_norm_weight", "k_norm_weight")
    fixed_axes = 2
    attributes = {
        "rope_cut_head_dim": int,
        "num_head": int,
        "kv_num_head": int,
        "head_dim": int,
        "q_norm_eps": float,
        "k_norm_eps": float,
        "q_norm": int,
        "k_norm": int,
        "name": str,
    }
    later = (("num_head", "kv_num_head", "head_dim"),)

    @classmethod
    def shapes(cls, a: Arguments) -> list[Shape]:
        for name, heads in (("query", a.num_head), ("key", a.kv_num_head)):
            sizes = ("batch", "tokens", heads or "heads", a.head_dim or "dim")
            require_shape(cls.kind, name, getattr(a, name), *sizes)
        dim, cut = a.query[3], a.rope_cut_head_dim
        if type(dim) is int:
            width = (cut if 0 < cut <= dim else dim) // 2 * 2
            require_shape(cls.kind, "cos", a.cos, "batch or 1", "tokens", 1, width)
            require_shape(cls.kind, "sin", a.sin, "batch or 1", "tokens", 1, width)
        return [a.query, a.key]

    @classmethod
    def compute(cls, a: Arguments) -> tuple[Tensor, Tensor]:
        weights = (a.q_norm_weight if a.q_norm else None, a.k_norm_weight if a.k_norm else None)
        tables = (a.cos[:, :, 0], a.sin[:, :, 0])
        options = {"q_eps": a.q_norm_eps, "k_eps": a.k_norm_eps, "rotary_dim": a.cos.shape[-1]}
        return ck.qk_norm_rope(a.query, a.key, *tables, *weights, **options)

    @classmethod
    def prepare_export(cls, a: Arguments) -> None:
        for name in cls.optional:
            if getattr(a, name) is None:
                setattr(a, name, torch.zeros(0, dtype=a.query.dtype, device=a.query.device))


class MoEOp(Node):
    """The node of `MoE`."""

    kind = "MoE"
    inputs = ("hidden_states", "routing_weights", "selected_experts")
    attributes = {"num_experts": int, "top_k": int, "layer_id": int}

    @classmethod
    def shapes(cls, a: Arguments) -> list[Shape]:
        require_shape(cls.kind, "routing_weights", a.routing_weights, "...", a.top_k)
        require_shape(cls.kind, "selected_experts", a.selected_experts, "...", a.top_k)
        return [a.hidden_states]


class FusedLinearAttentionOp(Node):
    """The node of `FusedLinearAttention`."""

    kind = "FusedLinearAttention"
    inputs = ("qkv", "gate", "beta", "conv_weight")
    optional = ("gate", "beta", "conv_weight")
    attributes = {
        "name": str,
        "attn_type": str,
        "num_k_heads": int,
        "num_v_heads": int,
        "head_k_dim": int,
        "head_v_dim": int,
        "use_qk_l2norm": int,
        "gate_fold": int,
        "gate_coef": floats,
        "gate_bias": floats,
    }
    later = (("gate_fold", "gate_coef", "gate_bias"),)

    @classmethod
    def folds(cls, a: Any) -> bool:
        """Whether gate and beta come as raw projections. A short convolution reads neither."""
        return bool(a.gate_fold) and a.attn_type != "short_conv"

    @classmethod
    def widths(cls, a: Any) -> list[int]:
        """Check the attributes, and give the channels of q, k and v."""
        checks.one_of(f"{cls.kind}: attn_type", a.attn_type, (*ATTN_TYPES, "short_conv"))
        for name in ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"):
            checks.number(f"{cls.kind}: {name}", getattr(a, name), least=1)
        if a.num_v_heads % a.num_k_heads:
            raise ValueError(
                f"{cls.kind}: num_k_heads must divide num_v_heads ({a.num_v_heads}), "
                f"got {a.num_k_heads}"
            )
        if a.attn_type == "short_conv" and (a.num_v_heads, a.head_k_dim) != (1, a.head_v_dim):
            raise ValueError(
                f"{cls.kind}: short_conv needs one head and head_k_dim = head_v_dim, "
                f"got {a.num_v_heads} heads, {a.head_k_dim} and {a.head_v_dim}"
            )
        return [a.num_k_heads * a.head_k_dim] * 2 + [a.num_v_heads * a.head_v_dim]

    @classmethod
    def shapes(cls, a: Arguments) -> list[Shape]:
        widths = cls.widths(a)
        require_shape(cls.kind, "qkv", a.qkv, "batch", sum(widths), "tokens")
        channels = widths[0] if a.attn_type == "short_conv" else sum(widths)
        require_shape(cls.kind, "conv_weight", a.conv_weight, channels, 1, "taps")
        if cls.folds(a):
            for name in ("gate_coef", "gate_bias"):
                if len(getattr(a, name)) != a.num_v_heads:
                    raise ValueError(
                        f"{cls.kind}: with gate_fold, {name} must have a number for each of the "
                        f"{a.num_v_heads} heads, got {len(getattr(a, name))}"
                    )
            for name in ("gate", "beta"):
                if getattr(a, name) is None:
                    raise TypeError(
                        f"{cls.kind}: with gate_fold, {name} must be a tensor, got None"
                    )
                require_shape(cls.kind, name, getattr(a, name), "batch", "tokens", a.num_v_heads)
        return [(a.qkv[0], a.qkv[2], a.num_v_heads, a.head_v_dim)]

    @classmethod
    def prepare_export(cls, a: Arguments) -> None:
        if a.attn_type != "short_conv" and a.gate is not None and a.gate.ndim != 3:
            raise ValueError(
                f"{cls.kind}: to be exported, gate must have shape (batch, tokens, heads), "
                f"got {a.gate.ndim} axes"
            )
        if a.attn_type in ATTN_TYPES and a.attn_type not in _MNN_TYPES:
            warnings.warn(
                f"{cls.kind}: MNN's runtime has no attn_type {a.attn_type!r}, and may crash on "
                f"this graph; it runs {' and '.join(_MNN_TYPES)}",
                stacklevel=3,
            )

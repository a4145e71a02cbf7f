"""Liger's neighborhood attention and multi-token attention."""

from __future__ import annotations

import torch
from torch import Tensor

import corekernels.adapters.torch as ck
from corekernels.ops.local_attention.multi_token import Pair, pair

from ._function import function_class

__all__ = [
    "LigerFusedNeighborhoodAttention",
    "LigerFusedNeighborhoodAttentionFunction",
    "LigerFusedNeighborhoodAttentionLayer",
    "LigerMultiTokenAttention",
    "LigerMultiTokenAttentionFunction",
    "liger_fused_neighborhood_attention",
    "liger_multi_token_attention",
]


def liger_fused_neighborhood_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int = 7,
    dilation: int = 1,
    scale: float | None = None,
) -> Tensor:
    """`fused_neighborhood_attention`."""
    return ck.fused_neighborhood_attention(
        query, key, value, kernel_size=kernel_size, dilation=dilation, scale=scale
    )


def liger_multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    sparse: bool = False,
) -> Tensor:
    """`multi_token_attention`."""
    return ck.multi_token_attention(
        scores,
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        sparse=sparse,
    )


LigerFusedNeighborhoodAttentionFunction = function_class(
    "LigerFusedNeighborhoodAttentionFunction", liger_fused_neighborhood_attention
)
LigerMultiTokenAttentionFunction = function_class(
    "LigerMultiTokenAttentionFunction", liger_multi_token_attention
)


class LigerMultiTokenAttention(ck.nn.MultiTokenAttention):
    """`multi_token_attention` with a learned weight and bias."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        sparse: bool = False,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            bias=bias,
            sparse=sparse,
        )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = pair(kernel_size)
        vars(self).update(self.options)

    def forward(self, scores: Tensor) -> Tensor:
        options = {name: getattr(self, name) for name in self.options}
        return ck.multi_token_attention(scores, self.weight, self.bias, **options)


def _dropout(rate: float) -> torch.nn.Module:
    return torch.nn.Dropout(rate) if rate else torch.nn.Identity()


class LigerFusedNeighborhoodAttention(torch.nn.Module):
    """Self-attention over a window, with its four projections, on (batch, tokens, hidden_size)."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        kernel_size: int = 7,
        dilation: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        for name, value, valid, needed in (
            ("hidden_size", hidden_size, num_heads > 0 and hidden_size % num_heads == 0,
             f"divisible by num_heads ({num_heads})"),
            ("kernel_size", kernel_size, kernel_size > 0, "positive"),
            ("kernel_size", kernel_size, kernel_size % 2, "odd"),
            ("dilation", dilation, dilation > 0, "positive"),
        ):  # fmt: skip
            if not valid:
                raise ValueError(
                    f"fused_neighborhood_attention: {name} must be {needed}, got {value}"
                )
        self.hidden_size, self.num_heads = hidden_size, num_heads
        self.head_dim = hidden_size // num_heads
        self.kernel_size, self.dilation, self.dropout_p = kernel_size, dilation, dropout
        self.scale = self.head_dim**-0.5 if scale is None else scale
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            torch.nn.Linear(hidden_size, hidden_size, bias) for _ in range(4)
        )
        self.dropout = _dropout(dropout)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if attention_mask is not None:
            raise NotImplementedError("fused_neighborhood_attention: attention_mask must be None")
        q, k, v = (
            project(hidden_states).unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        y = liger_fused_neighborhood_attention(q, k, v, self.kernel_size, self.dilation, self.scale)
        return self.out_proj(self.dropout(y.transpose(1, 2).flatten(2)))


class LigerFusedNeighborhoodAttentionLayer(torch.nn.Module):
    """x + dropout(attention(layer_norm(x)))."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        kernel_size: int = 7,
        dilation: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        layer_norm_eps: float = 1e-5,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.attention = LigerFusedNeighborhoodAttention(
            hidden_size, num_heads, kernel_size, dilation, bias, dropout, scale
        )
        self.layer_norm = torch.nn.LayerNorm(hidden_size, layer_norm_eps)
        self.dropout = _dropout(dropout)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        attended = self.attention(self.layer_norm(hidden_states), attention_mask)
        return hidden_states + self.dropout(attended)

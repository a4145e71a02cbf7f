"""Attention layers that look at a token's neighbours."""

from __future__ import annotations

import math
from typing import Any

import torch

import corekernels as ck
from corekernels.ops.local_attention.multi_token import Pair, pair

from ._base import OpModule

__all__ = ["FusedNeighborhoodAttention", "MultiTokenAttention"]


class FusedNeighborhoodAttention(OpModule):
    """`fused_neighborhood_attention` on query, key and value. It has no parameters."""

    def __init__(
        self, *, kernel_size: int = 7, dilation: int = 1, scale: float | None = None
    ) -> None:
        super().__init__(
            ck.fused_neighborhood_attention, kernel_size=kernel_size, dilation=dilation, scale=scale
        )

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return ck.fused_neighborhood_attention(query, key, value, **self.options)


class MultiTokenAttention(OpModule):
    """`multi_token_attention` with a weight that starts as `Conv2d`'s and a bias of zeros."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        *,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        sparse: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        spacing = {"stride": pair(stride), "padding": pair(padding), "dilation": pair(dilation)}
        super().__init__(ck.multi_token_attention, **spacing, groups=groups, sparse=sparse)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"multi_token_attention: groups must divide in_channels ({in_channels}) and "
                f"out_channels ({out_channels}), got {groups}"
            )

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(out_channels, in_channels // groups, *pair(kernel_size))
        self.bias = parameter(out_channels) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return ck.multi_token_attention(scores, self.weight, self.bias, **self.options)

"""Linear attention and causal convolutions. The caller holds their state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import corekernels as ck

from ._base import OpModule

__all__ = ["CausalConv", "LinearAttention", "ShortConv"]


class LinearAttention(OpModule):
    """`linear_attention` as a module. `forward` takes its arrays and `out`."""

    def __init__(
        self,
        attn_type: str = "gated_delta_rule",
        *,
        qk_l2norm: bool = False,
        scale: float | None = None,
    ) -> None:
        super().__init__(ck.linear_attention, attn_type=attn_type, qk_l2norm=qk_l2norm, scale=scale)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gate: Tensor | None = None,
        beta: Tensor | None = None,
        **arrays: Any,
    ) -> tuple[Tensor, Tensor]:
        return ck.linear_attention(q, k, v, gate, beta, **arrays, **self.options)


class _Convolution(OpModule):
    def _make_parameters(self, channels: int, taps: int, bias: bool, **where: Any) -> None:
        """They start as torch's Conv1d does, and take no gradient: the ops have no backward."""

        def drawn(*shape: int) -> torch.nn.Parameter:
            values = torch.empty(shape, **where).uniform_(-(taps**-0.5), taps**-0.5)
            return torch.nn.Parameter(values, requires_grad=False)

        self.weight = drawn(channels, taps)
        self.bias = drawn(channels) if bias else None


class CausalConv(_Convolution):
    """`causal_conv` with its weights. `forward` takes its other arrays and `out`."""

    def __init__(
        self,
        channels: int,
        taps: int,
        *,
        bias: bool = False,
        activation: str | None = "silu",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(ck.causal_conv, activation=activation)
        self._make_parameters(channels, taps, bias, device=device, dtype=dtype)

    def forward(self, x: Tensor, **arrays: Any) -> tuple[Tensor, Tensor]:
        return ck.causal_conv(x, self.weight, self.bias, **arrays, **self.options)


class ShortConv(_Convolution):
    """`short_conv` with its weights. `forward` takes its other arrays and `out`."""

    def __init__(
        self, channels: int, taps: int, *, bias: bool = False, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(ck.short_conv)
        self._make_parameters(channels, taps, bias, device=device, dtype=dtype)

    def forward(self, b: Tensor, c: Tensor, x: Tensor, **arrays: Any) -> tuple[Tensor, Tensor]:
        return ck.short_conv(b, c, x, self.weight, self.bias, **arrays)

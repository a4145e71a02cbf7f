"""Attention, and the norm and rotation that come before it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import corekernels as ck

from ._base import OpModule, filled

__all__ = ["Attention", "QKNormRoPE"]


class Attention(OpModule):
    """`attention` as a module. With a `KVCache`, a call is that cache's `attend`.

    A call also takes the op's other arrays by name, such as `cu_seqlens` and `sinks`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(ck.attention, **options)

    def forward(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        cache: ck.KVCache | None = None,
        **arrays: Any,
    ) -> Any:
        attend = ck.attention if cache is None else cache.attend
        return attend(q, k, v, mask=mask, **arrays, **self.options)


class QKNormRoPE(OpModule):
    """`qk_norm_rope` as a module, with weights that start as ones."""

    def __init__(
        self,
        head_dim: int,
        eps: float = 1e-6,
        *,
        rotary_dim: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(ck.qk_norm_rope, q_eps=eps, k_eps=eps, rotary_dim=rotary_dim)
        self.q_weight = filled(1, head_dim, device, dtype)
        self.k_weight = filled(1, head_dim, device, dtype)

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return ck.qk_norm_rope(q, k, cos, sin, self.q_weight, self.k_weight, **self.options)

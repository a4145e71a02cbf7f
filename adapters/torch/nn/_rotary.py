"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

import corekernels as ck

from ._base import OpModule

__all__ = ["Qwen2VLMRoPE", "RoPE"]


class RoPE(OpModule):
    """`rope` as a module."""

    def __init__(self, *, rotary_dim: int | None = None, interleaved: bool = False) -> None:
        super().__init__(ck.rope, rotary_dim=rotary_dim, interleaved=interleaved)

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return ck.rope(q, k, cos, sin, positions=positions, **self.options)


class Qwen2VLMRoPE(OpModule):
    """`qwen2vl_mrope` as a module."""

    def __init__(self, sections: Sequence[int]) -> None:
        super().__init__(ck.qwen2vl_mrope, sections=tuple(sections))

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return ck.qwen2vl_mrope(q, k, cos, sin, **self.options)

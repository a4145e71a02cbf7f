"""Liger's rotary embeddings. Unlike Liger's, they leave q and k as they were."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

import corekernels.adapters.torch as ck

from ._function import function_class

__all__ = [
    "LigerQwen2VLMRopeFunction",
    "LigerRopeFunction",
    "liger_multimodal_rotary_pos_emb",
    "liger_qwen2vl_mrope",
    "liger_rope",
    "liger_rotary_pos_emb",
]


def _check_layout(op: str, unsqueeze_dim: int) -> None:
    if unsqueeze_dim != 1:
        raise ValueError(
            f"{op}: unsqueeze_dim must be 1, for q and k of shape (batch, heads, tokens, dim), "
            f"got {unsqueeze_dim}"
        )


def liger_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`rope`. `position_ids` is ignored, and partial rotary needs `rotary_dim`."""
    _check_layout("rope", unsqueeze_dim)
    return ck.rope(q, k, cos, sin, rotary_dim=rotary_dim)


def liger_qwen2vl_mrope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    mrope_section: Sequence[int],
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """`qwen2vl_mrope`. The third section is whatever the first two leave."""
    _check_layout("qwen2vl_mrope", unsqueeze_dim)
    first = tuple(mrope_section[:2])
    return ck.qwen2vl_mrope(q, k, cos, sin, sections=(*first, q.shape[-1] // 2 - sum(first)))


liger_rotary_pos_emb, liger_multimodal_rotary_pos_emb = liger_rope, liger_qwen2vl_mrope
LigerRopeFunction = function_class("LigerRopeFunction", liger_rope)
LigerQwen2VLMRopeFunction = function_class("LigerQwen2VLMRopeFunction", liger_qwen2vl_mrope)

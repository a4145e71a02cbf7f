"""Liger's rotary embeddings. Unlike Liger's, they leave q and k as they were."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import corekernels.adapters.torch as ck
from corekernels.ops.shared.angles import warn_if_ambiguous

from ._function import function_class

__all__ = [
    "LigerQwen2VLMRopeFunction",
    "LigerRopeFunction",
    "liger_multimodal_rotary_pos_emb",
    "liger_qwen2vl_mrope",
    "liger_rope",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_gpt_oss",
    "liger_rotary_pos_emb_vision",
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
    """`rope` of as many channels as the tables are wide. `position_ids` is ignored.

    Unlike in Liger, tables of half a head's width rotate the whole head. They warn, once, unless
    `rotary_dim` says how many channels to rotate.
    """
    _check_layout("rope", unsqueeze_dim)
    if getattr(q, "ndim", 0) == 4 and getattr(cos, "ndim", 0) and getattr(sin, "ndim", 0):
        dim, width = q.shape[-1], cos.shape[-1]
        if cos.ndim == 4:  # already with an axis for the heads
            cos, sin = cos.squeeze(1), sin.squeeze(1)
        if rotary_dim is None:
            rotary_dim = _inferred_rotary_dim(dim, width)
        elif isinstance(rotary_dim, int) and rotary_dim // 2 < width < rotary_dim:
            cos, sin = cos[..., : rotary_dim // 2], sin[..., : rotary_dim // 2]
    return ck.rope(q, k, cos, sin, rotary_dim=rotary_dim)


def _inferred_rotary_dim(dim: int, width: int) -> int | None:
    if width != dim // 2:
        return width if 0 < width < dim and width % 2 == 0 else None
    if torch.compiler.is_compiling():  # a warning here would break the graph, so rope gives it
        return None
    warn_if_ambiguous("liger_rope", dim, width, whole=True, other="Liger 0.8.7")
    return 2 * width


def liger_rotary_pos_emb_gpt_oss(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """`liger_rope` of the whole head, with tables half as wide."""
    return liger_rope(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """`liger_rope` for q and k of shape (tokens, heads, dim), and tables (tokens, dim)."""
    q, k = liger_rope(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos, sin)
    return q[0].transpose(0, 1), k[0].transpose(0, 1)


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

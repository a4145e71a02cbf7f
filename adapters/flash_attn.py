"""flash-attn's two main functions, on our attention. Names, order and defaults are flash-attn's.

docs/migrating/flash-attn.md lists what differs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from corekernels.adapters import torch as ck

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def _refuse(function: str, **used: bool) -> None:
    for name in filter(used.get, used):
        raise NotImplementedError(f"{function}: {name} is not offered")


def _options(
    scale: float | None, causal: bool, window_size: Sequence[int], softcap: float
) -> dict[str, Any]:
    """flash-attn gives the furthest key that is seen, and we the nearest that is not."""
    window = tuple(None if reach < 0 else reach + 1 for reach in window_size)
    cap = softcap if softcap > 0 else None
    return {"scale": scale, "causal": causal, "window": window, "softcap": cap}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q (batch, tokens, heads, dim) to k and v (batch, keys, kv_heads, dim).

    `window_size` says how many earlier and later keys are seen, with -1 for all. The gradients are
    always `deterministic`. With `return_attn_probs` the result is (out, lse, None), where lse has
    shape (batch, heads, tokens).
    """
    _refuse("flash_attn_func", dropout_p=dropout_p != 0, alibi_slopes=alibi_slopes is not None)
    options = _options(softmax_scale, causal, window_size, softcap)
    found = ck.attention(q, k, v, return_lse=return_attn_probs, **options)
    return (found[0], found[1].transpose(1, 2), None) if return_attn_probs else found


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
) -> Any:
    """`flash_attn_func` of sequences that lie end to end in (tokens, heads, dim).

    The two maxima are not read. Any lse has shape (heads, tokens).
    """
    unoffered = {"alibi_slopes": alibi_slopes is not None, "block_table": block_table is not None}
    _refuse("flash_attn_varlen_func", dropout_p=dropout_p != 0, **unoffered)
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.ndim != 3:
            raise ValueError(
                f"flash_attn_varlen_func: {name} must have shape (tokens, heads, dim), "
                f"got {tuple(x.shape)}"
            )
    options = _options(softmax_scale, causal, window_size, softcap)
    options |= {"cu_seqlens": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    found = ck.attention(q[None], k[None], v[None], return_lse=return_attn_probs, **options)
    out = (found[0] if return_attn_probs else found).squeeze(0)
    return (out, found[1].squeeze(0).T, None) if return_attn_probs else out

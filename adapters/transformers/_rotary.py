"""RoPE. The op reads half of each table, which is enough only if the two halves are equal.

Comparing them would wait for the GPU. So the family's own rotary embedding marks the tables that it
makes, and any table that is not marked, or has been written to since, goes to the stock function.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import corekernels as ck

from ._binding import Fusion, bare, supported
from ._watch import Forward

ROPE = "apply_rotary_pos_emb"


def mark(table: Tensor) -> Tensor:
    """Vouch for a table's equal halves."""
    version = 0
    if not torch.compiler.is_compiling():
        if table.is_inference():  # it would not count writes
            with torch.inference_mode(False):
                table = table.clone()
        version = table._version
    table._equal_halves_at = version  # type: ignore[attr-defined]
    return table


def marked(table: Tensor) -> bool:
    version = getattr(table, "_equal_halves_at", None)
    return version is not None and (torch.compiler.is_compiling() or version == table._version)


def tables_forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Any:
    cos, sin = fusion.stock(self, *args, **kwargs)
    return (mark(cos), mark(sin)) if bare(self) else (cos, sin)


def _replaceable(stock: Forward, cos: Any, sin: Any) -> bool:
    """Whether an op may stand in for the stock function with these tables."""
    if isinstance(stock, nn.Module) and not bare(stock):  # it is one once `kernels` is installed
        return False
    if not (marked(cos) and marked(sin) and supported(cos, sin)):
        return False
    return not (cos.requires_grad or sin.requires_grad)


def fused_rope(stock: Forward) -> Forward:
    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = not args and not kwargs and _replaceable(stock, cos, sin) and supported(q, k)
        if not (usual and cos.ndim == 3 and cos.shape[1] == q.shape[2]):  # stock would broadcast
            return stock(q, k, cos, sin, *args, **kwargs)
        width = None if cos.shape[-1] == q.shape[-1] else int(cos.shape[-1])
        return ck.rope(q, k, cos, sin, rotary_dim=width)

    return rope


def turns_whole_heads(stock: Forward, cos: Any, sin: Any, shape: tuple[int, ...]) -> bool:
    """Whether an op may rotate heads of (batch, tokens, head_dim) in the stock function's place."""
    shapes = (shape, (1, *shape[1:]))
    return _replaceable(stock, cos, sin) and cos.shape == sin.shape and cos.shape in shapes

"""Liger's norms. `in_place` and `row_mode` are accepted and change nothing."""

from __future__ import annotations

from torch import Tensor

import corekernels.adapters.torch as ck

from ._function import function_class

__all__ = [
    "LigerFusedAddRMSNormFunction",
    "LigerRMSNormFunction",
    "liger_fused_add_rms_norm",
    "liger_rms_norm",
]


def _rounds_first(op: str, casting_mode: str | int) -> bool:
    if casting_mode not in ("llama", "gemma", "none", 0, 1, -1):
        raise ValueError(
            f"{op}: casting_mode must be 'llama', 'gemma' or 'none', got {casting_mode!r}"
        )
    return casting_mode in ("llama", 0)


def liger_rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
) -> Tensor:
    """`rms_norm`. The "llama" mode rounds before the weight; the others round once."""
    first = _rounds_first("rms_norm", casting_mode)
    return ck.rms_norm(X, W, eps=eps, offset=offset, round_before_weight=first)


def liger_fused_add_rms_norm(
    X: Tensor,
    R: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
) -> tuple[Tensor, Tensor]:
    """`fused_add_rms_norm`: returns (rms_norm(X + R), X + R)."""
    first = _rounds_first("fused_add_rms_norm", casting_mode)
    return ck.fused_add_rms_norm(X, R, W, eps=eps, offset=offset, round_before_weight=first)


def _rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
    row_mode: bool | None = None,
) -> Tensor:
    return liger_rms_norm(X, W, eps, offset, casting_mode)


LigerRMSNormFunction = function_class("LigerRMSNormFunction", _rms_norm)
LigerFusedAddRMSNormFunction = function_class(
    "LigerFusedAddRMSNormFunction", liger_fused_add_rms_norm
)

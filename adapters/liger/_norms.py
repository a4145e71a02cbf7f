"""Liger's norms. `in_place` and `row_mode` are accepted and change nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import corekernels.adapters.torch as ck
from corekernels.adapters.torch._dispatch import is_dtensor

from ._function import function_class

__all__ = [
    "LigerDyTFunction",
    "LigerFusedAddRMSNormFunction",
    "LigerGroupNormFunction",
    "LigerLayerNormFunction",
    "LigerPolyNormFunction",
    "LigerRMSNormFunction",
    "liger_dyt",
    "liger_fused_add_rms_norm",
    "liger_group_norm",
    "liger_layer_norm",
    "liger_poly_norm",
    "liger_rms_norm",
]


def _rounds_first(op: str, casting_mode: str | int) -> bool:
    if casting_mode not in ("llama", "gemma", "none", 0, 1, -1):
        raise ValueError(
            f"{op}: casting_mode must be 'llama', 'gemma' or 'none', got {casting_mode!r}"
        )
    return casting_mode in ("llama", 0)


def _gathered(t: Any) -> Tensor:
    return t.full_tensor() if is_dtensor(t) else t


def liger_rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str | int = "llama",
    in_place: bool = True,
) -> Tensor:
    """`rms_norm`. The "llama" mode rounds before the weight; the others round once.

    A DTensor is gathered, as in Liger, and the result is plain. `rms_norm` itself keeps the shards.
    """
    first = _rounds_first("rms_norm", casting_mode)
    y = ck.rms_norm(_gathered(X), W, eps=eps, offset=offset, round_before_weight=first)
    if is_dtensor(X) and y.requires_grad and not torch.compiler.is_compiling():
        y.register_hook(_gathered)
    return y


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


def liger_layer_norm(X: Tensor, W: Tensor | None, B: Tensor | None, eps: float) -> Tensor:
    """`layer_norm`."""
    return ck.layer_norm(X, W, B, eps=eps)


def liger_group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor | None,
    affine_shifting_bias: Tensor | None,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    """`group_norm` of X, whose shape is (batch, num_channels, ...)."""
    if X.shape[1:2] != (num_channels,):
        shape = tuple(X.shape)
        raise ValueError(f"group_norm: X must have shape (batch, {num_channels}, ...), got {shape}")
    return ck.group_norm(X, affine_scaling_weight, affine_shifting_bias, groups=num_groups, eps=eps)


def liger_poly_norm(
    X: Tensor, W: Tensor, B: Tensor | None, eps: float = 1e-6, in_place: bool = True
) -> Tensor:
    """`poly_norm`."""
    return ck.poly_norm(X, W, B, eps=eps)


def liger_dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    """gamma * tanh(alpha * x) + beta."""
    return ck.dyt(x, alpha, gamma, beta)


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
LigerLayerNormFunction = function_class("LigerLayerNormFunction", liger_layer_norm)
LigerGroupNormFunction = function_class("LigerGroupNormFunction", liger_group_norm)
LigerPolyNormFunction = function_class("LigerPolyNormFunction", liger_poly_norm)
LigerDyTFunction = function_class("LigerDyTFunction", liger_dyt)

"""Liger's cross entropies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import corekernels.adapters.torch as ck

from ._function import function_class

__all__ = [
    "CrossEntropyOutput",
    "LigerCrossEntropyFunction",
    "LigerFusedLinearCrossEntropyFunction",
    "liger_cross_entropy",
    "liger_fused_linear_cross_entropy",
]

Fields = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


@dataclass
class CrossEntropyOutput:
    """A loss with the metrics that were asked for; the others are None."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def _fields(found: Any, loss_dtype: torch.dtype, z_dtype: torch.dtype) -> Fields:
    loss, z_loss, accuracy, predicted = (
        found if isinstance(found, tuple) else (found, None, None, None)
    )
    return loss.to(loss_dtype), None if z_loss is None else z_loss.to(z_dtype), accuracy, predicted


def _output(fields: Fields) -> Tensor | CrossEntropyOutput:
    return fields[0] if all(f is None for f in fields[1:]) else CrossEntropyOutput(*fields)


def _check_matrix(op: str, input: Tensor) -> None:
    if input.ndim != 2:
        raise ValueError(f"{op}: input must have two axes, got shape {tuple(input.shape)}")


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Fields:
    _check_matrix("cross_entropy", input)
    if loss_dtype not in (None, torch.float32):
        raise ValueError(
            f"cross_entropy: loss_dtype must be None or torch.float32, got {loss_dtype}"
        )
    found = ck.cross_entropy(
        input,
        target,
        class_weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=lse_square_scale,
        softcap=softcap,
        return_z_loss=return_z_loss,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        overwrite_logits=in_place and reduction == "none",
    )
    # Liger's callers expect a bad target to raise here, at the price of waiting for the GPU.
    if (
        input.is_cuda
        and not torch.compiler.is_compiling()
        and not torch.cuda.is_current_stream_capturing()
    ):
        ck.check_errors()
    return _fields(found, loss_dtype or input.dtype, loss_dtype or input.dtype)


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:
    """`cross_entropy`, in the input's dtype. `size_average` and `reduce` are ignored."""
    options = (ignore_index, lse_square_scale, label_smoothing, reduction, softcap)
    metrics = (return_z_loss, return_token_accuracy, return_predicted_tokens)
    return _output(_cross_entropy(input, target, weight, *options, *metrics, loss_dtype, in_place))


def _fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    ce_impl: str | None = None,
    ce_mode: str | None = None,
    chunk_mem_const: int = 1,
) -> Fields:
    _check_matrix("fused_linear_cross_entropy", input)
    found = ck.fused_linear_cross_entropy(
        input,
        weight,
        target,
        bias,
        class_weight=ce_weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        lse_square_scale=lse_square_scale,
        softcap=softcap,
        token_scaling=use_token_scaling,
        return_z_loss=return_z_loss,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        accumulate_in_float32=accum_dtype not in (None, weight.dtype),
    )
    return _fields(found, torch.float32, input.dtype)


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    """`fused_linear_cross_entropy`. `chunk_mem_const` is accepted, but we size our own chunks."""
    fields = _fused_linear_cross_entropy(
        input,
        weight,
        target,
        bias,
        ce_weight,
        ignore_index,
        lse_square_scale,
        label_smoothing,
        reduction,
        softcap,
        return_z_loss,
        accum_dtype,
        use_token_scaling,
        return_token_accuracy,
        return_predicted_tokens,
    )
    return _output(fields)


LigerCrossEntropyFunction = function_class("LigerCrossEntropyFunction", _cross_entropy)
LigerFusedLinearCrossEntropyFunction = function_class(
    "LigerFusedLinearCrossEntropyFunction", _fused_linear_cross_entropy
)

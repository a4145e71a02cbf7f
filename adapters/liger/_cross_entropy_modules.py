"""Liger's cross entropy modules. Their class weights are buffers that checkpoints leave out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._losses import CrossEntropyOutput, liger_cross_entropy, liger_fused_linear_cross_entropy

__all__ = ["LigerCrossEntropyLoss", "LigerFusedLinearCrossEntropyLoss"]


class _Loss(torch.nn.Module):
    """Keeps each option as an attribute, which the caller may change between calls."""

    def __init__(self, weight_name: str, weight: Tensor | None, **options: Any) -> None:
        super().__init__()
        self.register_buffer(weight_name, weight, persistent=False)
        vars(self).update(options)
        self._names = (weight_name, *options)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}


class LigerCrossEntropyLoss(_Loss):
    """`liger_cross_entropy` as a module."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            "weight",
            weight,
            ignore_index=ignore_index,
            lse_square_scale=lse_square_scale,
            label_smoothing=label_smoothing,
            reduction=reduction,
            softcap=softcap,
            return_z_loss=return_z_loss,
            return_token_accuracy=return_token_accuracy,
            return_predicted_tokens=return_predicted_tokens,
            loss_dtype=loss_dtype,
            in_place=in_place,
        )

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        return liger_cross_entropy(_input, target, **self._options())


class LigerFusedLinearCrossEntropyLoss(_Loss):
    """`liger_fused_linear_cross_entropy` as a module, which is called with the weight first."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            "ce_weight",
            ce_weight,
            ignore_index=ignore_index,
            lse_square_scale=lse_square_scale,
            label_smoothing=label_smoothing,
            reduction=reduction,
            softcap=softcap,
            accum_dtype=accum_dtype,
            use_token_scaling=use_token_scaling,
            return_z_loss=return_z_loss,
            return_token_accuracy=return_token_accuracy,
            return_predicted_tokens=return_predicted_tokens,
        )

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        return liger_fused_linear_cross_entropy(_input, lin_weight, target, bias, **self._options())

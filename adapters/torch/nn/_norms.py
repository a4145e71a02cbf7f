"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import torch

import corekernels as ck

from ._base import OpModule, filled

__all__ = ["FusedAddRMSNorm", "RMSNorm"]


class _ScaledNorm(OpModule):
    def __init__(
        self,
        hidden_size: int,
        *,
        eps: float = 1e-6,
        offset: float = 0.0,
        round_before_weight: bool = False,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            ck.rms_norm, eps=eps, offset=offset, round_before_weight=round_before_weight
        )
        self.weight = filled(1 - offset, hidden_size, device, dtype) if elementwise_affine else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.options["offset"])


class RMSNorm(_ScaledNorm):
    """`rms_norm` with a learned weight, which starts so that `weight + offset` is 1."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.rms_norm(x, self.weight, **self.options)


class FusedAddRMSNorm(_ScaledNorm):
    """`fused_add_rms_norm` with a learned weight. Returns the normalised sum and the sum."""

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return ck.fused_add_rms_norm(x, residual, self.weight, **self.options)

"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import torch

import corekernels as ck

from ._base import OpModule, filled

__all__ = ["DyT", "FusedAddRMSNorm", "GroupNorm", "LayerNorm", "PolyNorm", "RMSNorm"]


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
        _reset((self.weight, 1 - self.options["offset"]))


class RMSNorm(_ScaledNorm):
    """`rms_norm` with a learned weight, which starts so that `weight + offset` is 1."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.rms_norm(x, self.weight, **self.options)


class FusedAddRMSNorm(_ScaledNorm):
    """`fused_add_rms_norm` with a learned weight. Returns the normalised sum and the sum."""

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return ck.fused_add_rms_norm(x, residual, self.weight, **self.options)


class _AffineNorm(OpModule):
    def _add_parameters(self, size: int, affine: bool, bias: bool, device: Any, dtype: Any) -> None:
        self.weight = filled(1, size, device, dtype) if affine else None
        self.bias = filled(0, size, device, dtype) if affine and bias else None

    def reset_parameters(self) -> None:
        _reset((self.weight, 1), (self.bias, 0))


class LayerNorm(_AffineNorm):
    """`layer_norm` with a learned weight and bias. It loads `torch.nn.LayerNorm`'s state."""

    def __init__(
        self,
        hidden_size: int,
        *,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(ck.layer_norm, eps=eps)
        self._add_parameters(hidden_size, elementwise_affine, bias, device, dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.layer_norm(x, self.weight, self.bias, **self.options)


class GroupNorm(_AffineNorm):
    """`group_norm` with a learned weight and bias. Arguments and state are as in torch's."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: num_groups must divide the {num_channels} channels, got {num_groups}"
            )
        super().__init__(ck.group_norm, groups=num_groups, eps=eps)
        self._add_parameters(num_channels, affine, bias, device, dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.group_norm(x, self.weight, self.bias, **self.options)


class PolyNorm(OpModule):
    """`poly_norm` with a learned weight, which starts at 1/3, and bias, which starts at 0."""

    def __init__(
        self, *, eps: float = 1e-6, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(ck.poly_norm, eps=eps)
        self.weight = filled(1 / 3, 3, device, dtype)
        self.bias = filled(0, 1, device, dtype) if bias else None

    def reset_parameters(self) -> None:
        _reset((self.weight, 1 / 3), (self.bias, 0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.poly_norm(x, self.weight, self.bias, **self.options)


class DyT(torch.nn.Module):
    """`dyt` with a learned alpha, gamma and beta."""

    def __init__(
        self,
        hidden_size: int,
        *,
        beta: bool = True,
        init_alpha: float = 0.5,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.init_alpha = init_alpha
        self.alpha = filled(init_alpha, 1, device, dtype)
        self.gamma = filled(1, hidden_size, device, dtype)
        self.beta = filled(0, hidden_size, device, dtype) if beta else None

    def reset_parameters(self) -> None:
        _reset((self.alpha, self.init_alpha), (self.gamma, 1), (self.beta, 0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.dyt(x, self.alpha, self.gamma, self.beta)


def _reset(*starts: tuple[torch.Tensor | None, float]) -> None:
    for parameter, value in starts:
        if parameter is not None:
            torch.nn.init.constant_(parameter, value)

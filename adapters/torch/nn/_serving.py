"""Packed activations and the norm of queries and keys."""

from __future__ import annotations

from typing import Any

import torch

import corekernels as ck

from ._base import OpModule, filled

__all__ = ["GeluAndMul", "GeluTanhAndMul", "QKNorm", "SiluAndMul"]


class SiluAndMul(torch.nn.Module):
    """`silu_and_mul` as a module."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.silu_and_mul(x)


class GeluAndMul(torch.nn.Module):
    """`gelu_and_mul` as a module."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.gelu_and_mul(x)


class GeluTanhAndMul(torch.nn.Module):
    """`gelu_tanh_and_mul` as a module."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.gelu_tanh_and_mul(x)


class QKNorm(OpModule):
    """`qk_norm` as a module, for inference. Its weights start at 1."""

    def __init__(
        self, head_dim: int, *, eps: float = 1e-6, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(ck.qk_norm, eps=eps)
        self.q_weight = filled(1, head_dim, device, dtype)
        self.k_weight = filled(1, head_dim, device, dtype)

    def forward(self, q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return ck.qk_norm(q, k, self.q_weight, self.k_weight, **self.options)

"""Activations."""

from __future__ import annotations

import torch

import corekernels as ck

from ._base import OpModule

__all__ = ["GeGLU", "Softmax", "Sparsemax", "SwiGLU"]


class SwiGLU(OpModule):
    """`swiglu` as a module."""

    def __init__(self, *, gate_scale: float = 1.0, out_scale: float = 1.0) -> None:
        super().__init__(ck.swiglu, gate_scale=gate_scale, out_scale=out_scale)

    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return ck.swiglu(gate, up, **self.options)


class GeGLU(torch.nn.Module):
    """`geglu` as a module."""

    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return ck.geglu(gate, up)


class Softmax(OpModule):
    """`softmax` as a module."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(ck.softmax, dim=dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.softmax(x, **self.options)


class Sparsemax(OpModule):
    """`sparsemax` as a module."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(ck.sparsemax, dim=dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ck.sparsemax(x, **self.options)

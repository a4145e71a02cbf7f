"""Liger's activations."""

from __future__ import annotations

import math

import torch
from torch import Tensor

import corekernels.adapters.torch as ck
from corekernels.ops.activations.gated import SwiGlu
from corekernels.runtime import gradients

from ._function import function_class

__all__ = [
    "LigerGELUMulFunction",
    "LigerSiLUMulFunction",
    "LigerSoftmax",
    "LigerSoftmaxFunction",
    "LigerSparsemax",
    "LigerSparsemaxFunction",
    "liger_geglu",
    "liger_softmax",
    "liger_sparsemax",
    "liger_swiglu",
    "swiglu_backward",
    "swiglu_forward",
]


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    """silu(a) * b."""
    return ck.swiglu(a, b)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    """gelu(a) * b, with GELU in its tanh form."""
    return ck.geglu(a, b)


def liger_softmax(x: Tensor) -> Tensor:
    """`softmax` over the last axis."""
    return ck.softmax(x)


def liger_sparsemax(input: Tensor, dim: int = -1) -> Tensor:
    """`sparsemax` along `dim`."""
    return ck.sparsemax(input, dim=dim)


class LigerSoftmax(torch.nn.Module):
    """`liger_softmax` as a module."""

    def forward(self, x: Tensor) -> Tensor:
        return liger_softmax(x)


class LigerSparsemax(torch.nn.Module):
    """`liger_sparsemax` as a module."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return liger_sparsemax(x, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@torch.no_grad()
def swiglu_forward(
    a: Tensor, b: Tensor, gate_multiplier: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Without autograd: a and b as (rows, hidden), and silu(a * gate_multiplier) * b."""
    result = ck.swiglu(a, b, gate_scale=gate_multiplier)
    return _as_rows(a), _as_rows(b), result


@torch.no_grad()
def swiglu_backward(
    a: Tensor, b: Tensor, dc: Tensor, gate_multiplier: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The gradients of the a and b that `swiglu_forward` returned, in dc's shape."""
    if a.shape != b.shape or _as_rows(a).shape != _as_rows(dc).shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (a, b, dc))
        raise ValueError(f"swiglu_backward: a, b and dc must have the same rows, got {shapes}")
    wants = [gradients.spec_of(x)._replace(shape=tuple(dc.shape)) for x in (a, b)]
    saved, scales = (a.reshape(dc.shape), b.reshape(dc.shape)), (gate_multiplier, 1.0)
    da, db = gradients.backward(gradients.run_stage, SwiGlu, scales, wants, (dc,), saved)
    return da, db


def _silu_mul(
    a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0
) -> Tensor:
    return ck.swiglu(a, b, gate_scale=gate_multiplier, out_scale=down_multiplier)


LigerSiLUMulFunction = function_class("LigerSiLUMulFunction", _silu_mul)
LigerGELUMulFunction = function_class("LigerGELUMulFunction", liger_geglu)
LigerSoftmaxFunction = function_class("LigerSoftmaxFunction", liger_softmax)
LigerSparsemaxFunction = function_class("LigerSparsemaxFunction", liger_sparsemax)

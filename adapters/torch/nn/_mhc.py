"""Hyper-connections."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import corekernels as ck
from corekernels.ops.mhc.mix import MAX_STREAMS

from ._base import OpModule

__all__ = ["MHC"]

Layer = Callable[[torch.Tensor], torch.Tensor]


def in_own_dtype(layer: Layer) -> Layer:
    """`layer`, with its input cast to the dtype of its first parameter, if that is floating."""
    first = next(layer.parameters(), None) if isinstance(layer, torch.nn.Module) else None
    if first is None or not first.is_floating_point():
        return layer
    return lambda x: layer(x.to(first.dtype))


class MHC(OpModule):
    """`layer` inside a hyper-connection: `mhc_forward` with learned phi, b and alphas.

    It maps (..., streams, hidden_size) to the same shape. `options` are those of `mhc_coeffs`.
    phi has `dtype` and starts normal with deviation 0.02. b and the alphas are float32, and start
    at 0 and 1.
    """

    def __init__(
        self,
        layer: torch.nn.Module,
        *,
        streams: int,
        hidden_size: int,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        if not 1 <= streams <= MAX_STREAMS:
            name = type(self).__name__
            raise ValueError(f"{name}: there must be 1 to {MAX_STREAMS} streams, got {streams}")
        super().__init__(ck.mhc_coeffs, **options)

        def empty(*shape: int, dtype: Any = torch.float32) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.layer, outputs = layer, streams * (streams + 2)
        self.phi, self.b = empty(streams * hidden_size, outputs, dtype=dtype), empty(outputs)
        self.alpha_pre, self.alpha_post, self.alpha_res = empty(), empty(), empty()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.phi, std=0.02)
        torch.nn.init.zeros_(self.b)
        for alpha in (self.alpha_pre, self.alpha_post, self.alpha_res):
            torch.nn.init.ones_(alpha)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parameters = (self.phi, self.b, self.alpha_pre, self.alpha_post, self.alpha_res)
        return ck.mhc_forward(x, in_own_dtype(self.layer), *parameters, **self.options)

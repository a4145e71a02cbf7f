"""Mixture of experts."""

from __future__ import annotations

from typing import Any

import torch

import corekernels as ck

from ._base import OpModule

__all__ = ["MoE"]


class MoE(OpModule):
    """A router and its experts: `linear`, `moe_route` and `moe`."""

    def __init__(
        self,
        hidden_size: int,
        inner_size: int,
        *,
        experts: int,
        top_k: int,
        renormalize: bool = True,
        activation: str = "silu",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(ck.moe_route, top_k=top_k, renormalize=renormalize)
        self.activation = activation

        def frozen(*shape: int) -> torch.nn.Parameter:
            values = torch.empty(experts, *shape, device=device, dtype=dtype)
            return torch.nn.Parameter(values, requires_grad=False)

        self.router = frozen(hidden_size)
        self.w_gate, self.w_up = frozen(inner_size, hidden_size), frozen(inner_size, hidden_size)
        self.w_down = frozen(hidden_size, inner_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, ids = ck.moe_route(ck.linear(x, self.router), **self.options)
        experts = (self.w_gate, self.w_up, self.w_down)
        return ck.moe(x, weights, ids, *experts, activation=self.activation)

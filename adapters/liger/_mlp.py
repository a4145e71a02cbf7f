"""Liger's gated MLPs, built from a Hugging Face config, with that model's parameter names."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.utils.checkpoint import checkpoint

import corekernels.adapters.torch as ck

__all__ = [
    "LigerBlockSparseTop2MLP",
    "LigerFalconH1SwiGLUMLP",
    "LigerGEGLUMLP",
    "LigerGEGLUMLPForGemma4",
    "LigerHunyuanV1SwiGLUMLP",
    "LigerPhi3SwiGLUMLP",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerSwiGLUMLP",
    "LigerSwiGLUMLPForMuseGlimmer",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
]


class _Configured(Module):
    """Takes its sizes from a config, and refuses one that asks for another activation."""

    _activations: ClassVar[tuple[str, ...]] = ("silu", "swish")

    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__()
        asked = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
        if asked is not None and asked not in self._activations:
            needed = f"the config's activation must be one of {self._activations}"
            raise ValueError(f"{type(self).__name__}: {needed}, got {asked!r}")
        self.config, self.hidden_size = config, config.hidden_size
        self.intermediate_size = intermediate_size or config.intermediate_size


class _GatedMLP(_Configured):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__(config, intermediate_size)
        sizes, bias = (self.hidden_size, self.intermediate_size), getattr(config, "mlp_bias", False)
        self.gate_proj, self.up_proj = Linear(*sizes, bias), Linear(*sizes, bias)
        self.down_proj = Linear(*sizes[::-1], bias)


class LigerSwiGLUMLP(_GatedMLP):
    """down_proj(silu(gate_proj(x)) * up_proj(x)), with biases if `config.mlp_bias` is set."""

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ck.swiglu(self.gate_proj(x), self.up_proj(x)))


class LigerQwen3MoeSwiGLUMLP(LigerSwiGLUMLP):
    """`LigerSwiGLUMLP`. An expert passes its own `intermediate_size`."""


class LigerSwiGLUMLPForMuseGlimmer(LigerSwiGLUMLP):
    """`LigerSwiGLUMLP`."""


class LigerHunyuanV1SwiGLUMLP(LigerSwiGLUMLP):
    """`LigerSwiGLUMLP` with Hunyuan's constructor."""

    def __init__(
        self, config: Any, layer_idx: int | None = None, is_shared_mlp: bool = False
    ) -> None:
        super().__init__(config)
        self.layer_idx = layer_idx


class LigerFalconH1SwiGLUMLP(_GatedMLP):
    """`LigerSwiGLUMLP` with `config.mlp_multipliers` on the gate and on the result."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_multiplier, self.down_multiplier = map(float, config.mlp_multipliers)

    def forward(self, x: Tensor) -> Tensor:
        # The second multiplier also scales down_proj's bias, so it can't go into the activation.
        gated = ck.swiglu(self.gate_proj(x), self.up_proj(x), gate_scale=self.gate_multiplier)
        return self.down_proj(gated) * self.down_multiplier


class LigerPhi3SwiGLUMLP(_Configured):
    """A SwiGLU MLP whose `gate_up_proj` gives the gate, then the other factor."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_up_proj = Linear(self.hidden_size, 2 * self.intermediate_size, bias=False)
        self.down_proj = Linear(self.intermediate_size, self.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ck.swiglu(*self.gate_up_proj(x).chunk(2, -1)))


class LigerBlockSparseTop2MLP(_Configured):
    """One expert of Mixtral: w2(silu(w1(x)) * w3(x))."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.hidden_dim, self.ffn_dim = sizes = self.hidden_size, self.intermediate_size
        self.w1, self.w2, self.w3 = (
            Linear(*sizes, False),
            Linear(*sizes[::-1], False),
            Linear(*sizes, False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(ck.swiglu(self.w1(x), self.w3(x)))


class LigerGEGLUMLP(_GatedMLP):
    """down_proj(gelu(gate_proj(x)) * up_proj(x)), with GELU always in its tanh form."""

    _activations = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")

    def __init__(self, config: Any) -> None:
        super().__init__(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ck.geglu(self.gate_proj(x), self.up_proj(x)))


class LigerGEGLUMLPForGemma4(LigerGEGLUMLP):
    """Twice as wide in the layers that share keys and values, if the config asks for that."""

    def __init__(self, config: Any, layer_idx: int | None = None) -> None:
        wide = False
        if layer_idx is not None and getattr(config, "use_double_wide_mlp", False):
            sharing = getattr(config, "num_kv_shared_layers", 0)
            wide = layer_idx >= config.num_hidden_layers - sharing
        _GatedMLP.__init__(self, config, config.intermediate_size * (1 + wide))


class _Tiled(_GatedMLP):
    """Runs the MLP after it in the class's bases on pieces of the sequence."""

    def __init__(self, config: Any, num_shards: int | None = None) -> None:
        super().__init__(config)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        shards = -(-x.shape[-2] // x.shape[-1]) if self.num_shards is None else self.num_shards
        whole, pieces = super().forward, x.chunk(max(shards, 1), -2)
        return torch.cat([checkpoint(whole, piece, use_reentrant=False) for piece in pieces], -2)


class LigerTiledSwiGLUMLP(_Tiled, LigerSwiGLUMLP):
    """`LigerSwiGLUMLP` on `num_shards` pieces of the sequence, each computed again in backward.

    By default a piece has at most as many tokens as x has columns.
    """


class LigerTiledGEGLUMLP(_Tiled, LigerGEGLUMLP):
    """`LigerGEGLUMLP`, in pieces as in `LigerTiledSwiGLUMLP`."""

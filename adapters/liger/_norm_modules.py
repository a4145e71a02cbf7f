"""Liger's norm modules, with its constructor arguments and parameter names."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from corekernels.adapters.torch.nn import DyT

from . import _norms

__all__ = [
    "LigerDyT",
    "LigerFusedAddRMSNorm",
    "LigerGroupNorm",
    "LigerLayerNorm",
    "LigerPolyNorm",
    "LigerRMSNorm",
    "LigerRMSNormForGemma",
    "LigerRMSNormForGemma2",
    "LigerRMSNormForGemma3",
    "LigerRMSNormForGemma4",
    "LigerRMSNormForGlm4",
    "LigerRMSNormForMuseGlimmer",
    "LigerRMSNormForMuseGlimmerTextCentered",
    "LigerRMSNormForOlmo2",
    "LigerRMSNormForQwen3Next",
]


class _Norm(Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.variance_epsilon = eps

    def _weight(self, size: int | None, init_fn: str) -> Parameter:
        name = type(self).__name__
        if init_fn not in ("ones", "zeros"):
            raise ValueError(f"{name}: init_fn must be 'ones' or 'zeros', got {init_fn!r}")
        if size is None:
            raise TypeError(f"{name}: a weight needs a size, got None")
        return Parameter(getattr(torch, init_fn)(size))

    def extra_repr(self) -> str:
        weight = getattr(self, "weight", None)
        return f"{None if weight is None else tuple(weight.shape)}, eps={self.variance_epsilon}"


class LigerRMSNorm(_Norm):
    """`liger_rms_norm` with a learned weight."""

    def __init__(
        self,
        hidden_size: int | None,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(eps)
        self.weight = self._weight(hidden_size, init_fn) if elementwise_affine else None
        self.offset, self.casting_mode, self.in_place = offset, casting_mode, in_place
        self.row_mode, self.elementwise_affine = row_mode, elementwise_affine

    def forward(self, hidden_states: Tensor) -> Tensor:
        options = (self.variance_epsilon, self.offset, self.casting_mode)
        return _norms.liger_rms_norm(hidden_states, self.weight, *options)


class LigerRMSNormForGemma(LigerRMSNorm):
    """The weight starts at 0 and has 1 added; the result is rounded once."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 1.0,
        casting_mode: str = "gemma",
        init_fn: str = "zeros",
        in_place: bool = True,
        row_mode: bool | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


class LigerRMSNormForGemma2(LigerRMSNorm):
    """Computes what `LigerRMSNormForGemma` does."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 1.0,
        casting_mode: str = "gemma",
        init_fn: str = "zeros",
        in_place: bool = False,
        row_mode: bool | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


class LigerRMSNormForQwen3Next(LigerRMSNormForGemma2):
    """Computes what `LigerRMSNormForGemma` does."""


class LigerRMSNormForMuseGlimmerTextCentered(LigerRMSNormForGemma2):
    """Computes what `LigerRMSNormForGemma` does."""


class LigerRMSNormForGemma3(LigerRMSNorm):
    """Computes what `LigerRMSNormForGemma` does. The size is called `dim`."""

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        offset: float = 1.0,
        casting_mode: str = "gemma",
        init_fn: str = "zeros",
        in_place: bool = False,
    ) -> None:
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place)


class LigerRMSNormForGemma4(LigerRMSNorm):
    """Rounds once. Without `with_scale` it has no weight and needs no `dim`."""

    def __init__(
        self,
        dim: int | None = None,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "gemma",
        init_fn: str = "ones",
        in_place: bool = False,
        with_scale: bool = True,
    ) -> None:
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place, None, with_scale)
        self.with_scale = with_scale


class LigerRMSNormForMuseGlimmer(LigerRMSNormForGemma4):
    """Computes what `LigerRMSNormForGemma4` does."""


class LigerRMSNormForOlmo2(LigerRMSNorm):
    """Computes what `LigerRMSNorm` does."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
        row_mode: bool | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


class LigerRMSNormForGlm4(LigerRMSNormForOlmo2):
    """Computes what `LigerRMSNorm` does."""


class LigerFusedAddRMSNorm(_Norm):
    """`liger_fused_add_rms_norm` with a learned weight."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
    ) -> None:
        super().__init__(eps)
        self.weight = self._weight(hidden_size, init_fn)
        self.offset, self.casting_mode, self.in_place = offset, casting_mode, in_place

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        options = (self.variance_epsilon, self.offset, self.casting_mode)
        return _norms.liger_fused_add_rms_norm(hidden_states, residual, self.weight, *options)


class _AffineNorm(_Norm):
    def __init__(self, size: int, eps: float, bias: bool, init_fn: str) -> None:
        super().__init__(eps)
        self.eps = eps
        self.weight = self._weight(size, init_fn)
        self.bias = Parameter((torch.randn if bias else torch.zeros)(size))


class LigerLayerNorm(_AffineNorm):
    """`liger_layer_norm` with a learned weight and bias.

    There is always a bias: `bias=True` starts it random, False at zero. `impl`, `mode` and
    `backend` choose among Liger's kernels, and change nothing here.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: str | None = None,
        mode: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, bias, init_fn)
        self.hidden_size, self.mode = hidden_size, mode
        self.impl = self.backend = backend if impl is None else impl

    def forward(self, hidden_states: Tensor) -> Tensor:
        return _norms.liger_layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)


class LigerGroupNorm(_AffineNorm):
    """`liger_group_norm` with a learned weight and bias. `bias` is as in `LigerLayerNorm`."""

    def __init__(
        self,
        num_channels: int,
        num_groups: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            needed = f"num_groups must divide the {num_channels} channels"
            raise ValueError(f"LigerGroupNorm: {needed}, got {num_groups}")
        super().__init__(num_channels, eps, bias, init_fn)
        self.num_channels, self.num_groups = num_channels, num_groups

    def forward(self, hidden_states: Tensor) -> Tensor:
        options = (self.num_channels, self.num_groups, self.variance_epsilon)
        return _norms.liger_group_norm(hidden_states, self.weight, self.bias, *options)


class LigerPolyNorm(_Norm):
    """`liger_poly_norm` with a learned weight, which starts at 1/3, and bias, which starts at 1."""

    def __init__(self, eps: float = 1e-6, in_place: bool = True) -> None:
        super().__init__(eps)
        self.weight, self.bias = Parameter(torch.ones(3) / 3), Parameter(torch.ones(()))
        self.in_place = in_place

    def forward(self, hidden_states: Tensor) -> Tensor:
        return _norms.liger_poly_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)


class LigerDyT(DyT):
    """`liger_dyt` with a learned alpha, gamma and beta."""

    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__(hidden_size, beta=beta, init_alpha=init_alpha)
        self.hidden_size = hidden_size

"""Liger's hyper-connections."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import corekernels.adapters.torch as ck
from corekernels.adapters.torch.nn._mhc import MHC, Layer, in_own_dtype

from ._function import function_class

__all__ = [
    "LigerMHC",
    "LigerMHCCoeffsFunction",
    "LigerMHCPostResFunction",
    "LigerMHCPreFunction",
    "liger_mhc_apply",
    "liger_mhc_coeffs",
    "liger_mhc_forward",
    "liger_mhc_post_res",
    "liger_mhc_pre",
]

_OPTIONS = ("tmax", "rms_eps", "pre_eps", "sinkhorn_eps", "post_mult")


class _Float32Error(TypeError, AssertionError):
    """A TypeError, as for any wrong dtype, and the AssertionError that Liger raises."""


def _options(allow_fp32: bool, x: Tensor, *values: Any) -> dict[str, Any]:
    if x.dtype == torch.float32 and not allow_fp32:
        raise _Float32Error(
            "mhc_coeffs: x must be bfloat16 or float16, got float32; pass allow_fp32=True"
        )
    return dict(zip(_OPTIONS, values))


def liger_mhc_coeffs(
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    allow_fp32: bool = False,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`mhc_coeffs`. A float32 x needs `allow_fp32`."""
    options = _options(allow_fp32, x, tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult)
    return ck.mhc_coeffs(x, phi, b, alpha_pre, alpha_post, alpha_res, **options)


def liger_mhc_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    """`mhc_pre`."""
    return ck.mhc_pre(x, h_pre)


def liger_mhc_post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    """`mhc_post_res`."""
    return ck.mhc_post_res(x, f_out, h_post, h_res)


def liger_mhc_apply(
    x: Tensor,
    f_out: Tensor,
    h_pre: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    *,
    return_x_in: bool = False,
) -> Any:
    """`mhc_apply`."""
    return ck.mhc_apply(x, f_out, h_pre, h_post, h_res, return_x_in=return_x_in)


def liger_mhc_forward(
    x: Tensor,
    layer: Layer,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    allow_fp32: bool = False,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
    return_coeffs: bool = False,
) -> Any:
    """`mhc_forward`, with the layer's input cast to the dtype of its first parameter."""
    options = _options(allow_fp32, x, tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult)
    parameters = (phi, b, alpha_pre, alpha_post, alpha_res)
    return ck.mhc_forward(
        x, in_own_dtype(layer), *parameters, return_coeffs=return_coeffs, **options
    )


def _coeffs(
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    allow_fp32: bool = False,
    *options: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`liger_mhc_coeffs`, with its options by position."""
    if len(options) > len(_OPTIONS):
        raise TypeError(f"mhc_coeffs: the options are {_OPTIONS}, got {len(options)} values")
    named = _options(allow_fp32, x, *options)
    return ck.mhc_coeffs(x, phi, b, alpha_pre, alpha_post, alpha_res, **named)


class LigerMHC(MHC):
    """`liger_mhc_forward` on (..., hc, c), with learned phi, b and alphas on the layer's device."""

    def __init__(
        self,
        layer: torch.nn.Module,
        *,
        hc: int,
        c: int,
        tmax: int = 20,
        rms_eps: float = 1e-6,
        pre_eps: float = 0.0,
        sinkhorn_eps: float = 1e-6,
        post_mult: float = 2.0,
        phi_dtype: torch.dtype = torch.float16,
        allow_fp32: bool = False,
    ) -> None:
        device = next((t.device for t in (*layer.parameters(), *layer.buffers())), None)
        super().__init__(layer, streams=hc, hidden_size=c, device=device, dtype=phi_dtype)
        self.hc, self.c, self.allow_fp32 = hc, c, allow_fp32
        self.tmax, self.rms_eps, self.pre_eps = tmax, rms_eps, pre_eps
        self.sinkhorn_eps, self.post_mult = sinkhorn_eps, post_mult

    def forward(self, x: Tensor) -> Tensor:
        parameters = (self.phi, self.b, self.alpha_pre, self.alpha_post, self.alpha_res)
        options = {name: getattr(self, name) for name in ("allow_fp32", *_OPTIONS)}
        return liger_mhc_forward(x, self.layer, *parameters, **options)

    def extra_repr(self) -> str:
        return f"hc={self.hc}, c={self.c}, tmax={self.tmax}"


LigerMHCCoeffsFunction = function_class("LigerMHCCoeffsFunction", _coeffs)
LigerMHCPreFunction = function_class("LigerMHCPreFunction", liger_mhc_pre)
LigerMHCPostResFunction = function_class("LigerMHCPostResFunction", liger_mhc_post_res)

"""FlashInfer's gated activations, on our kernels. Names, order and defaults are FlashInfer's.

docs/migrating/flashinfer.md lists what differs.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from corekernels.adapters import torch as ck
from corekernels.adapters.torch._inference import overwritten, read

__all__ = [
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "silu_and_mul",
    "silu_and_mul_scaled_nvfp4_experts_quantize",
]

_grad_enabled = torch.is_grad_enabled


def _activate(
    function: Callable[..., Tensor], x: Tensor, out: Tensor | None, enable_pdl: bool | None
) -> Tensor:
    overlap = True if enable_pdl is None else enable_pdl
    if out is None or not _grad_enabled():
        return function(x, enable_pdl=overlap, out=out)
    function(read(x), enable_pdl=overlap, out=overwritten(out))
    return out


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`silu(input[..., :d]) * input[..., d:]`, in a new tensor or in `out`."""
    return _activate(ck.silu_and_mul, input, out, enable_pdl)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`gelu(input[..., :d]) * input[..., d:]`, in a new tensor or in `out`."""
    return _activate(ck.gelu_and_mul, input, out, enable_pdl)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """`gelu_and_mul` with GELU in its tanh form."""
    return _activate(ck.gelu_tanh_and_mul, input, out, enable_pdl)


def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Tensor, mask: Tensor, a_global_sf: Tensor, nvfp4_4over6: None = None
) -> tuple[Tensor, Tensor]:
    """Quantise `silu_and_mul(a)` to NVFP4, for the first `mask[e]` rows of each expert e.

    Returns the uint8 codes and float8_e4m3fn scales of `corekernels.silu_and_mul_nvfp4`. The
    codes of the other rows are uninitialised, and their scales are 0. FlashInfer's "4 over 6"
    search for a group's scale is not offered, so `nvfp4_4over6` must be None.
    """
    if nvfp4_4over6 is not None:
        raise ValueError(
            "silu_and_mul_scaled_nvfp4_experts_quantize: nvfp4_4over6 must be None, since the "
            f"search for scales is not offered, got {nvfp4_4over6!r}"
        )
    codes, scales = ck.silu_and_mul_nvfp4(read(a), read(a_global_sf), mask, zero_masked_rows=False)
    return codes, scales.view(torch.float8_e4m3fn)

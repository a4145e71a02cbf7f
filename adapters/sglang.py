"""SGLang's norm kernels, on ours. Names, argument order and defaults are SGLang's.

They write in place and record no gradient. docs/migrating/sglang.md lists what differs.
"""

from __future__ import annotations

import functools
import logging

import torch
from torch import Tensor

from corekernels.adapters import torch as ck
from corekernels.adapters.torch._inference import overwritten, read
from corekernels.ops.norms.rms_norm import FusedAddRmsNorm
from corekernels.runtime.backend import CALLERS, find_caller
from corekernels.runtime.views import FLOATS, dtype_name

__all__ = [
    "can_use_fused_inplace_qknorm",
    "fused_add_rmsnorm",
    "fused_inplace_qknorm",
    "fused_inplace_qknorm_across_heads",
    "rmsnorm",
]

_grad_enabled = torch.is_grad_enabled


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    output: Tensor | None = None,
    eps: float = 1e-6,
    *,
    out: Tensor | None = None,
    cast_x_before_out_mul: bool = False,
) -> None:
    """Write `rms_norm(input, weight)` to `output`, or over `input` if that is None.

    `out` is SGLang's newer name for `output`. `cast_x_before_out_mul` rounds the normalised row to
    the input's dtype before the weight multiplies it, as Hugging Face's Llama does.
    """
    if output is None:
        output = input if out is None else out
    elif out is not None:
        raise TypeError("rmsnorm: out and output name the same argument, got both")
    if _grad_enabled():
        input, weight, output = read(input), read(weight), overwritten(output)
    ck.rms_norm(input, weight, eps=eps, round_before_weight=cast_x_before_out_mul, out=output)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    cast_x_before_out_mul: bool = False,
) -> None:
    """Overwrite `residual` with `input + residual`, and `input` with the norm of that sum.

    `cast_x_before_out_mul` rounds as Hugging Face's Llama does: the sum before its mean square is
    taken, and the normalised row before the weight multiplies it.
    """
    if _grad_enabled():
        input, residual, weight = overwritten(input), overwritten(residual), read(weight)
    # This is `ck.fused_add_rms_norm` without its two frames, which cost a tenth of the call.
    caller = CALLERS.get(type(input)) or find_caller(type(input))
    options = (eps, 0.0, cast_x_before_out_mul, cast_x_before_out_mul)
    caller(FusedAddRmsNorm, (input, residual, weight, input, residual), options)


def fused_inplace_qknorm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float = 1e-6,
    *,
    head_dim: int = 0,
) -> None:
    """Normalise each head of `q` and `k`, of shape (tokens, heads, head_dim), in place.

    They may be slices of one qkv buffer. `head_dim` is 0 or the size of their last axis.
    """
    if getattr(q, "ndim", 0) < 3 or getattr(k, "ndim", 0) < 3:
        raise ValueError(
            "fused_inplace_qknorm: q and k must have shape (tokens, heads, head_dim), "
            f"got {_shape(q)} and {_shape(k)}"
        )
    if head_dim and not head_dim == q.shape[-1] == k.shape[-1]:
        raise ValueError(
            "fused_inplace_qknorm: head_dim must be 0 or the last axis of q and k, "
            f"got {head_dim} for {_shape(q)} and {_shape(k)}"
        )
    fused_inplace_qknorm_across_heads(q, k, q_weight, k_weight, eps)


def _shape(tensor: Tensor) -> object:
    return tuple(tensor.shape) if hasattr(tensor, "shape") else type(tensor).__name__


def fused_inplace_qknorm_across_heads(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float = 1e-6
) -> None:
    """Normalise each token of `q` and `k`, of shape (tokens, heads * head_dim), in place."""
    if _grad_enabled():
        q, k, q_weight, k_weight = overwritten(q), overwritten(k), read(q_weight), read(k_weight)
    ck.qk_norm(q, k, q_weight, k_weight, eps=eps, out=(q, k))


@torch.compiler.assume_constant_result
def can_use_fused_inplace_qknorm(head_dim: int, dtype: torch.dtype) -> bool:
    """Whether `fused_inplace_qknorm` will work. If not, log why, once.

    It does for any positive `head_dim` in float32, float16 and bfloat16. Where there is a GPU,
    True also means that the kernel has been compiled and loaded on the current one.
    """
    return _can_use(head_dim, dtype)


@functools.cache
def _can_use(head_dim: int, dtype: torch.dtype) -> bool:
    try:
        if dtype_name(dtype) not in FLOATS or head_dim < 1:
            raise ValueError("it needs a positive head_dim and float32, float16 or bfloat16")
        if torch.cuda.is_available():
            ck.warm_up("qk_norm", head_dim, dtype, device=torch.cuda.current_device())
    except Exception as error:  # callers fall back on False, whatever the cause
        message = "fused_inplace_qknorm can't run with head_dim %s and %s: %s"
        logging.getLogger("corekernels").warning(message, head_dim, dtype, error)
        return False
    return True

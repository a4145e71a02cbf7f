"""Norms, activations and quantisation for inference engines."""

from .nvfp4 import dequantize_nvfp4, silu_and_mul_nvfp4
from .packed import (
    gelu_and_mul,
    gelu_and_mul_backward,
    gelu_and_mul_forward,
    gelu_tanh_and_mul,
    gelu_tanh_and_mul_backward,
    gelu_tanh_and_mul_forward,
    silu_and_mul,
    silu_and_mul_backward,
    silu_and_mul_forward,
)
from .qk_norm import qk_norm

__all__ = [
    "dequantize_nvfp4",
    "gelu_and_mul",
    "gelu_and_mul_backward",
    "gelu_and_mul_forward",
    "gelu_tanh_and_mul",
    "gelu_tanh_and_mul_backward",
    "gelu_tanh_and_mul_forward",
    "qk_norm",
    "silu_and_mul",
    "silu_and_mul_backward",
    "silu_and_mul_forward",
    "silu_and_mul_nvfp4",
]

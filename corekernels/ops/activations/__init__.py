"""Activations."""

from . import gated_replay
from .gated import geglu, geglu_backward, geglu_forward, swiglu, swiglu_backward, swiglu_forward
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
from .softmax import (
    softmax,
    softmax_backward,
    softmax_forward,
    sparsemax,
    sparsemax_backward,
    sparsemax_forward,
)

__all__ = [
    "dequantize_nvfp4",
    "geglu",
    "geglu_backward",
    "geglu_forward",
    "gelu_and_mul",
    "gelu_and_mul_backward",
    "gelu_and_mul_forward",
    "gelu_tanh_and_mul",
    "gelu_tanh_and_mul_backward",
    "gelu_tanh_and_mul_forward",
    "silu_and_mul",
    "silu_and_mul_backward",
    "silu_and_mul_forward",
    "silu_and_mul_nvfp4",
    "softmax",
    "softmax_backward",
    "softmax_forward",
    "sparsemax",
    "sparsemax_backward",
    "sparsemax_forward",
    "swiglu",
    "swiglu_backward",
    "swiglu_forward",
]

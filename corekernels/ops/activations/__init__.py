"""Activations."""

from . import gated_replay
from .gated import geglu, geglu_backward, geglu_forward, swiglu, swiglu_backward, swiglu_forward
from .softmax import (
    softmax,
    softmax_backward,
    softmax_forward,
    sparsemax,
    sparsemax_backward,
    sparsemax_forward,
)

__all__ = [
    "geglu",
    "geglu_backward",
    "geglu_forward",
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

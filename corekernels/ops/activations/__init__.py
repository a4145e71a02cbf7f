"""Activations."""

from .gated import geglu, geglu_backward, geglu_forward, swiglu, swiglu_backward, swiglu_forward

__all__ = [
    "geglu",
    "geglu_backward",
    "geglu_forward",
    "swiglu",
    "swiglu_backward",
    "swiglu_forward",
]

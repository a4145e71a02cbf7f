"""Normalisation layers."""

from .rms_norm import (
    fused_add_rms_norm,
    fused_add_rms_norm_backward,
    fused_add_rms_norm_forward,
    rms_norm,
    rms_norm_backward,
    rms_norm_forward,
)

__all__ = [
    "fused_add_rms_norm",
    "fused_add_rms_norm_backward",
    "fused_add_rms_norm_forward",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
]

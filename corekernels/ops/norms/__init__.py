"""Normalisation layers."""

from . import rms_norm_replay
from .dyt import dyt, dyt_backward, dyt_forward
from .gated_rms_norm import gated_rms_norm, gated_rms_norm_backward, gated_rms_norm_forward
from .group_norm import group_norm, group_norm_backward, group_norm_forward
from .layer_norm import layer_norm, layer_norm_backward, layer_norm_forward
from .poly_norm import poly_norm, poly_norm_backward, poly_norm_forward
from .qk_norm import qk_norm
from .rms_norm import (
    fused_add_rms_norm,
    fused_add_rms_norm_backward,
    fused_add_rms_norm_forward,
    rms_norm,
    rms_norm_backward,
    rms_norm_forward,
)

__all__ = [
    "dyt",
    "dyt_backward",
    "dyt_forward",
    "fused_add_rms_norm",
    "fused_add_rms_norm_backward",
    "fused_add_rms_norm_forward",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "gated_rms_norm_forward",
    "group_norm",
    "group_norm_backward",
    "group_norm_forward",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_forward",
    "poly_norm",
    "poly_norm_backward",
    "poly_norm_forward",
    "qk_norm",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
]

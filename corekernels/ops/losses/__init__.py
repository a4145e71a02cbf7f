"""Losses."""

from .cross_entropy import cross_entropy, cross_entropy_backward, cross_entropy_forward
from .fused_linear_cross_entropy import (
    fused_linear_cross_entropy,
    fused_linear_cross_entropy_backward,
    fused_linear_cross_entropy_forward,
)
from .label_loss import CrossEntropyResult

__all__ = [
    "CrossEntropyResult",
    "cross_entropy",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "fused_linear_cross_entropy",
    "fused_linear_cross_entropy_backward",
    "fused_linear_cross_entropy_forward",
]

"""Dense layers: matrix products with the work around them."""

from .gated_mlp import gated_mlp, gated_mlp_backward, gated_mlp_forward
from .linear import linear, linear_backward, linear_forward
from .qkv_projection import qkv_projection, qkv_projection_backward, qkv_projection_forward

__all__ = [
    "gated_mlp",
    "gated_mlp_backward",
    "gated_mlp_forward",
    "linear",
    "linear_backward",
    "linear_forward",
    "qkv_projection",
    "qkv_projection_backward",
    "qkv_projection_forward",
]

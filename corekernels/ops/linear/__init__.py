"""Dense layers: matrix products with the work around them."""

from . import favourites as favourites
from . import serving as serving
from .gated_mlp import gated_mlp, gated_mlp_backward, gated_mlp_forward
from .linear import linear, linear_backward, linear_forward, linear_fp8
from .lora import (
    lora_gated_mlp,
    lora_gated_mlp_backward,
    lora_gated_mlp_forward,
    lora_linear,
    lora_linear_backward,
    lora_linear_forward,
    lora_qkv_projection,
    lora_qkv_projection_backward,
    lora_qkv_projection_forward,
)
from .qkv_projection import qkv_projection, qkv_projection_backward, qkv_projection_forward

__all__ = [
    "gated_mlp",
    "gated_mlp_backward",
    "gated_mlp_forward",
    "linear",
    "linear_backward",
    "linear_forward",
    "linear_fp8",
    "lora_gated_mlp",
    "lora_gated_mlp_backward",
    "lora_gated_mlp_forward",
    "lora_linear",
    "lora_linear_backward",
    "lora_linear_forward",
    "lora_qkv_projection",
    "lora_qkv_projection_backward",
    "lora_qkv_projection_forward",
    "qkv_projection",
    "qkv_projection_backward",
    "qkv_projection_forward",
]

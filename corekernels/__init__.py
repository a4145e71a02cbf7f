"""Fused GPU kernels for training and serving language models.

Every op takes CuPy, NumPy, torch or other DLPack arrays and returns the same kind. Arrays on a
GPU run CUDA kernels; arrays in host memory run NumPy. A differentiable op also has
`<name>_forward` and `<name>_backward`, for training without autograd.

The public API is what this module exports, and the modules of `corekernels.adapters` whose
names have no leading underscore.
"""

from ._warming import warm_up
from .ops.activations import *
from .ops.attention import *
from .ops.linear import *
from .ops.linear_attention import *
from .ops.local_attention import *
from .ops.losses import *
from .ops.mhc import *
from .ops.moe import *
from .ops.norms import *
from .ops.optimizers import *
from .ops.rotary import *
from .runtime.gradients import Saved
from .runtime.index_errors import OutOfBoundsError, check_errors
from .runtime.toolchain import SetupError

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyResult",
    "KVCache",
    "OutOfBoundsError",
    "Saved",
    "SetupError",
    "adamw",
    "attention",
    "attention_backward",
    "attention_forward",
    "causal_conv",
    "check_errors",
    "cross_entropy",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "dequantize_nvfp4",
    "dyt",
    "dyt_backward",
    "dyt_forward",
    "fused_add_rms_norm",
    "fused_add_rms_norm_backward",
    "fused_add_rms_norm_forward",
    "fused_linear_cross_entropy",
    "fused_linear_cross_entropy_backward",
    "fused_linear_cross_entropy_forward",
    "fused_linear_jsd",
    "fused_linear_jsd_backward",
    "fused_linear_jsd_forward",
    "fused_neighborhood_attention",
    "fused_neighborhood_attention_backward",
    "fused_neighborhood_attention_forward",
    "gated_mlp",
    "gated_mlp_backward",
    "gated_mlp_forward",
    "geglu",
    "geglu_backward",
    "geglu_forward",
    "gelu_and_mul",
    "gelu_and_mul_backward",
    "gelu_and_mul_forward",
    "gelu_tanh_and_mul",
    "gelu_tanh_and_mul_backward",
    "gelu_tanh_and_mul_forward",
    "group_norm",
    "group_norm_backward",
    "group_norm_forward",
    "jsd",
    "jsd_backward",
    "jsd_forward",
    "kl_div",
    "kl_div_backward",
    "kl_div_forward",
    "kv_cache_append",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_forward",
    "linear",
    "linear_attention",
    "linear_backward",
    "linear_forward",
    "mhc_apply",
    "mhc_coeffs",
    "mhc_coeffs_backward",
    "mhc_coeffs_forward",
    "mhc_forward",
    "mhc_post_res",
    "mhc_post_res_backward",
    "mhc_post_res_forward",
    "mhc_pre",
    "mhc_pre_backward",
    "mhc_pre_forward",
    "moe",
    "moe_route",
    "multi_token_attention",
    "multi_token_attention_backward",
    "multi_token_attention_forward",
    "poly_norm",
    "poly_norm_backward",
    "poly_norm_forward",
    "qk_norm",
    "qk_norm_rope",
    "qk_norm_rope_backward",
    "qk_norm_rope_forward",
    "qkv_projection",
    "qkv_projection_backward",
    "qkv_projection_forward",
    "qwen2vl_mrope",
    "qwen2vl_mrope_backward",
    "qwen2vl_mrope_forward",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
    "rope",
    "rope_backward",
    "rope_forward",
    "short_conv",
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
    "tvd",
    "tvd_backward",
    "tvd_forward",
    "warm_up",
]

"""Losses."""

from .cross_entropy import cross_entropy, cross_entropy_backward, cross_entropy_forward
from .divergence import (
    jsd,
    jsd_backward,
    jsd_forward,
    kl_div,
    kl_div_backward,
    kl_div_forward,
    tvd,
    tvd_backward,
    tvd_forward,
)
from .fused_linear_cross_entropy import (
    fused_linear_cross_entropy,
    fused_linear_cross_entropy_backward,
    fused_linear_cross_entropy_forward,
)
from .fused_linear_jsd import fused_linear_jsd, fused_linear_jsd_backward, fused_linear_jsd_forward
from .head_shard import HeadShard
from .label_loss import CrossEntropyResult
from .log_probs import (
    LogProbs,
    fused_linear_log_probs,
    fused_linear_log_probs_backward,
    fused_linear_log_probs_forward,
)

__all__ = [
    "CrossEntropyResult",
    "LogProbs",
    "cross_entropy",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "fused_linear_cross_entropy",
    "fused_linear_cross_entropy_backward",
    "fused_linear_cross_entropy_forward",
    "fused_linear_jsd",
    "fused_linear_jsd_backward",
    "fused_linear_jsd_forward",
    "fused_linear_log_probs",
    "fused_linear_log_probs_backward",
    "fused_linear_log_probs_forward",
    "jsd",
    "jsd_backward",
    "jsd_forward",
    "kl_div",
    "kl_div_backward",
    "kl_div_forward",
    "tvd",
    "tvd_backward",
    "tvd_forward",
]

"""Attention that looks at a token's neighbours."""

from .multi_token import (
    multi_token_attention,
    multi_token_attention_backward,
    multi_token_attention_forward,
)
from .neighborhood import (
    fused_neighborhood_attention,
    fused_neighborhood_attention_backward,
    fused_neighborhood_attention_forward,
)

__all__ = [
    "fused_neighborhood_attention",
    "fused_neighborhood_attention_backward",
    "fused_neighborhood_attention_forward",
    "multi_token_attention",
    "multi_token_attention_backward",
    "multi_token_attention_forward",
]

"""Attention, its KV cache, and the norm and rotation that come before it."""

from . import next_token as next_token
from .attention import attention, attention_backward, attention_forward
from .cache import KVCache, kv_cache_append
from .qk_norm_rope import qk_norm_rope, qk_norm_rope_backward, qk_norm_rope_forward

__all__ = [
    "KVCache",
    "attention",
    "attention_backward",
    "attention_forward",
    "kv_cache_append",
    "qk_norm_rope",
    "qk_norm_rope_backward",
    "qk_norm_rope_forward",
]

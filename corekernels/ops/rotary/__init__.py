"""Rotary position embeddings."""

from .rope import (
    qwen2vl_mrope,
    qwen2vl_mrope_backward,
    qwen2vl_mrope_forward,
    rope,
    rope_backward,
    rope_forward,
)

__all__ = [
    "qwen2vl_mrope",
    "qwen2vl_mrope_backward",
    "qwen2vl_mrope_forward",
    "rope",
    "rope_backward",
    "rope_forward",
]

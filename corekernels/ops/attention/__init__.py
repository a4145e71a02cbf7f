"""Attention over a KV cache, and the fused QK norm and RoPE before it."""

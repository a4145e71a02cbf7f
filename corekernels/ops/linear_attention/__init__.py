"""Linear attention, and the causal convolutions that go before it."""

from .convolution import causal_conv, causal_conv_backward, causal_conv_forward, short_conv
from .recurrence import linear_attention, linear_attention_backward, linear_attention_forward

__all__ = [
    "causal_conv",
    "causal_conv_backward",
    "causal_conv_forward",
    "linear_attention",
    "linear_attention_backward",
    "linear_attention_forward",
    "short_conv",
]

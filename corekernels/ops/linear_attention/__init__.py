"""Linear attention, and the causal convolutions that go before it."""

from .convolution import causal_conv, short_conv
from .recurrence import linear_attention

__all__ = ["causal_conv", "linear_attention", "short_conv"]

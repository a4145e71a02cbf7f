"""Linear attention and its causal convolution."""

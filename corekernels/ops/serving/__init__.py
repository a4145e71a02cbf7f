"""Norms, activations and quantisation for inference engines."""

"""Whole training steps of transformers' models, as users time them."""

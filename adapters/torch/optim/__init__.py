"""Optimizers that stand in for those of `torch.optim`."""

from ._adamw import AdamW

__all__ = ["AdamW"]

"""Updates of a model's weights, on whole lists of arrays."""

from .adamw import adamw

__all__ = ["adamw"]

"""Matrix products with few rows."""

from .linear import linear

__all__ = ["linear"]

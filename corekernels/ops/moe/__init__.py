"""Mixture of experts."""

from .experts import moe
from .route import moe_route

__all__ = ["moe", "moe_route"]

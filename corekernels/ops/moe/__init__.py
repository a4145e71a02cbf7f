"""Mixtures of experts."""

from .experts import moe, moe_backward, moe_forward
from .route import moe_route, moe_route_backward, moe_route_forward

__all__ = [
    "moe",
    "moe_backward",
    "moe_forward",
    "moe_route",
    "moe_route_backward",
    "moe_route_forward",
]

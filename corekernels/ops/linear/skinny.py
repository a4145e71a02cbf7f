"""Launch settings for the kernels written with cuda/skinny.cuh."""

from __future__ import annotations

from typing import Any

from corekernels.runtime.views import VECTOR_BYTES, View, ceil_div, next_power_of_two

BAND = 16
"""Rows of a weight matrix that one block multiplies."""
MAX_ROWS = 16
MAX_WIDTH = 2**30

_LOADS = 8  # of weights, in flight in each thread
_WARPS_WANTED = 2048  # in the grid: about as many as a large card holds at once
_USUAL_WARPS = 4  # in a block, where the grid is large anyway
_MAX_WARPS = 16


def skinny_launch(weight: View, height: int, matrices: int = 1) -> tuple[int, dict[str, Any]]:
    """The threads of a block and the launch's keywords. Sums are ordered by the weight's shape."""
    cols, steps = weight.shape[-1], _LOADS // (2 * matrices)
    turns = ceil_div(cols * weight.itemsize, 4 * VECTOR_BYTES * steps)
    bands = max(weight.size // max(cols * BAND, 1), 1)
    warps = min(next_power_of_two(turns + 1) // 2, _MAX_WARPS) or 1
    fewest = min(max(warps // 2, 1), _USUAL_WARPS)
    while warps > fewest and bands * warps > _WARPS_WANTED:
        warps //= 2
    return 32 * warps, {
        "shared": 4 * warps * matrices * height * BAND,
        "HEIGHT": height,
        "STEPS": steps,
        "WHOLE": cols * weight.itemsize % VECTOR_BYTES == 0,
    }

"""Launch settings for the kernels written with cuda/skinny.cuh."""

from __future__ import annotations

from typing import Any

from corekernels.runtime.views import VECTOR_BYTES, View, ceil_div, next_power_of_two

BAND = 16
"""Rows of a weight matrix that one block multiplies."""
MAX_ROWS = 16
MAX_WIDTH = 2**30

_LOADS = 8  # of weights, in flight in each thread
_TURNS = 2  # of a warp's loop, at least, unless that leaves too few warps
_WARPS_WANTED = 2048
_MAX_WARPS = 16


def skinny_launch(weight: View, height: int, matrices: int = 1) -> tuple[int, dict[str, Any]]:
    """The threads of a block and the launch's keywords. Sums are ordered by the weight's shape."""
    cols, steps = weight.shape[-1], _LOADS // (2 * matrices)
    turns = ceil_div(cols * weight.itemsize, 4 * VECTOR_BYTES * steps)
    bands = max(weight.size // max(cols * BAND, 1), 1)
    warps = min(next_power_of_two(turns + 1) // 2, _MAX_WARPS) or 1
    if bands * warps > _WARPS_WANTED:
        warps = min(max(warps // _TURNS, 1), 4)
    return 32 * warps, {
        "shared": 4 * warps * matrices * height * BAND,
        "HEIGHT": height,
        "STEPS": steps,
        "WHOLE": cols * weight.itemsize % VECTOR_BYTES == 0,
    }

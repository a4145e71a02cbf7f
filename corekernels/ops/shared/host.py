"""Helpers for the NumPy paths, which compute in float32 as the kernels do."""

from __future__ import annotations

from typing import Any

import numpy as np

Floats = np.ndarray[Any, Any]

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def f32(array: Any, otherwise: float = 0.0) -> Floats:
    """A float32 copy, or `otherwise` for None.

    It is row-major, so a sum along the last axis has the same order whatever the strides were.
    """
    return np.array(otherwise if array is None else array, np.float32, order="C")


def rounded(values: Floats, dtype: Any) -> Floats:
    """`values` as they would be after a trip through an array of `dtype`."""
    return np.asarray(values).astype(dtype).astype(np.float32)


def put(target: Floats | None, values: Any) -> None:
    """Round into an output, if it is wanted."""
    if target is not None:
        target[...] = values


def row_sum(values: Floats) -> Floats:
    return values.sum(-1, keepdims=True)


def row_mean(values: Floats) -> Floats:
    return row_sum(values) / np.float32(values.shape[-1])


def column_sum(values: Floats) -> Floats:
    # NumPy adds down a column one element at a time, which float32 would not survive.
    return values.sum(tuple(range(values.ndim - 1)), np.float64)


def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def scrambled(x: Any) -> Any:
    """The output function of SplitMix64, as in cuda/splitmix.cuh."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)

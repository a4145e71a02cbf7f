"""What LayerNorm and GroupNorm share: their arrays, and the NumPy twin of standardize.cuh."""

from __future__ import annotations

import numpy as np

from corekernels.ops.shared.host import Floats, put, row_mean
from corekernels.runtime.op import Arrays, Op


class Standardizing(Op):
    inputs = differentiable = ("x", "weight", "bias")
    optional = ("weight", "bias")
    results = ("y",)
    extras = ("mean", "rstd")
    saves = ("x", "weight", "mean", "rstd")
    in_place = {"y": ("x",)}
    row_wise = ("x",)


def standardized(t: Arrays, rows: Floats, eps: float) -> Floats:
    """`rows` at zero mean and unit variance. Fills `t.mean` and `t.rstd`."""
    estimate = row_mean(rows)
    mean = estimate + row_mean(rows - estimate)
    centred = rows - mean
    rstd = 1 / np.sqrt(row_mean(centred * centred) + np.float32(eps))
    put(t.mean, mean[..., 0])
    put(t.rstd, rstd[..., 0])
    return centred * rstd


def standardized_backward(t: Arrays, rows: Floats, m: Floats) -> tuple[Floats, Floats]:
    """The standardized rows, and the gradient of `rows` if theirs is `m`."""
    rstd = t.rstd[..., None]
    h = (rows - t.mean[..., None]) * rstd
    return h, rstd * (m - row_mean(m) - h * row_mean(m * h))

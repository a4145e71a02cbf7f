"""A linear layer for inference: our kernel for a few rows, cuBLAS for more."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.copy import copy, operand
from corekernels.ops.shared.host import Floats, put
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, ceil_div

from .skinny import BAND, MAX_ROWS, MAX_WIDTH, skinny_launch

_kernel = kernels(__file__, "linear.cu")
_add_bias = kernels(__file__, "bias.cu")("linear_add_bias")

_PREFETCHED_BYTES = 512  # of each row of the weight


def affine(x: Floats, weight: Floats, bias: Floats | None) -> Floats:
    """x weight^T + bias on the host, in float32. A float32 weight is not copied."""
    y = np.asarray(x, np.float32) @ np.asarray(weight, np.float32).T
    return y if bias is None else y + np.asarray(bias, np.float32)


@dataclass(frozen=True)
class Linear(Op):
    name = "linear"
    inputs = ("x", "weight", "bias")
    optional = ("bias",)
    results = ("y",)
    row_wise = ("x",)

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., in_features")
        same = (t.x.dtype,)
        checks.array("weight", t.weight, dtypes=same, axes="out_features, in_features")
        outs, ins = t.weight.shape[0], t.x.shape[-1]
        checks.array("weight", t.weight, shape=(outs, ins), why="to match the last axis of x")
        checks.array("bias", t.bias, dtypes=same, shape=(outs,), why="to match weight")
        checks.number("in_features", ins, most=MAX_WIDTH)
        return {"y": Spec((*t.x.shape[:-1], outs), t.x.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        rows, (outs, ins) = math.prod(t.x.shape[:-1]), t.weight.shape
        if not t.y.size:
            return
        if not ins:
            copy(p, t.bias and t.bias.broadcast_to(t.y.shape), t.y)
        elif rows > MAX_ROWS:
            self._by_cublas(p, t, rows)
        else:
            threads, settings = skinny_launch(t.weight, 8 if rows <= 8 else MAX_ROWS)
            p.launch(
                _kernel("linear_few_rows"),
                ceil_div(outs, BAND),
                threads,
                x=t.x.merged(keep=1),
                weight=t.weight,
                bias=t.bias,
                y=t.y.merged(keep=1),
                rows=rows,
                ahead=_PREFETCHED_BYTES,
                **settings,
            )

    def _by_cublas(self, p: Plan, t: Arrays, rows: int) -> None:
        (outs, ins), dtype = t.weight.shape, t.x.dtype
        x, y = t.x.merged(keep=1), t.y.merged(keep=1)
        if x.ndim > 2:
            x = p.empty((rows, ins), dtype)
            copy(p, t.x, x.reshape(*t.x.shape))
        factors = operand(p, x, dtype), operand(p, t.weight, dtype).T
        if t.bias is None and y.ndim == 2 and y.dense_rows and y.strides[0] >= outs:
            p.product(*factors, y)
            return
        sums = p.empty((rows, outs), "float32")
        p.product(*factors, sums)
        arrays: Any = {"sums": sums.reshape(*t.y.shape).read_only(), "y": t.y}
        launch_rows(p, _add_bias, t.y, mode="split", parameters={"bias": t.bias}, **arrays)

    def forward_numpy(self, t: Arrays) -> None:
        x = t.x.reshape(math.prod(t.x.shape[:-1]), t.x.shape[-1])
        put(t.y, affine(x, t.weight, t.bias).reshape(t.y.shape))


def linear(
    x: Array, weight: Array, bias: Array | None = None, *, out: Array | None = None
) -> Array:
    """A linear layer, for inference.

        y = x @ weight.T + bias

    Up to 16 rows run on a kernel that is bound by reading the weight once; more go to cuBLAS.
    Both sum in float32, use no TF32 and can be captured in a CUDA graph, with CuPy too.

    Args:
        x: Shape (..., in_features).
        weight: Shape (out_features, in_features), in x's dtype.
        bias: Shape (out_features,), in x's dtype.
        out: Where to write the result.

    Returns:
        An array of shape (..., out_features) in x's dtype.

    Example:
        >>> linear(np.float32([[1, 2]]), np.float32([[1, 0], [1, 1]]), np.float32([0, 10]))
        array([[ 1., 13.]], dtype=float32)
    """
    return call(Linear, (x, weight, bias), (), out)[0]

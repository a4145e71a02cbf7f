"""A linear layer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared import fp8
from corekernels.ops.shared.fp8 import Coded
from corekernels.ops.shared.host import Floats, put, rounded
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, View, ceil_div

from .matrices import Dense, Operand, Term, matrix, multiply
from .skinny import BAND, MAX_ROWS, MAX_WIDTH, skinny_launch

_kernel = kernels(__file__, "linear.cu")

_PREFETCHED_BYTES = 512  # of each row of the weight


def affine(x: Floats, weight: Floats, bias: Floats | None) -> Floats:
    """x weight^T + bias on the host, in float32. A float32 weight is not copied."""
    y = np.asarray(x, np.float32) @ np.asarray(weight, np.float32).T
    return y if bias is None else y + np.asarray(bias, np.float32)


def project(
    p: Plan,
    x: Operand,
    weight: Operand,
    bias: View | None,
    y: View,
    dtype: str,
    tf32: bool = True,
    term: Term | None = None,
) -> None:
    """y = x weight^T + bias, with operands in `dtype`. `bias` may also be shaped like y."""
    if isinstance(x, Coded) or isinstance(weight, Coded):
        multiply(p, [x], [weight.T], y, bias, term=term)
        return
    rows, ins = math.prod(x.shape[:-1]), weight.shape[1]
    plain = not term and (bias is None or bias.ndim == 1)
    if (
        rows > MAX_ROWS
        or not (y.size and ins and plain)
        or {x.dtype, weight.dtype, y.dtype} != {dtype}
    ):
        operands = [matrix(p, x, dtype)], [matrix(p, weight, dtype).T]
        multiply(p, *operands, y, bias, tf32=tf32, term=term)
        return
    project_few_rows(p, x, weight, bias, y)


def project_few_rows(
    p: Plan,
    x: View,
    weight: View,
    bias: View | None,
    y: View,
    *,
    scales: View | None = None,
    gated: bool = False,
    residual: View | None = None,
    **block: int,
) -> None:
    """Launch linear.cu. If `gated`, the second half of each parameter is the up projection's."""
    rows, outs = math.prod(x.shape[:-1]), y.shape[-1]
    arrays: Any = {"weight": weight, "scales": scales, "bias": bias}
    if gated:
        named = zip(("up", "up_scales", "up_bias"), arrays.values(), strict=True)
        second = {name: view and view[outs:] for name, view in named}
        arrays = {name: view and view[:outs] for name, view in arrays.items()} | second
    threads, settings = skinny_launch(arrays["weight"], 8 if rows <= 8 else MAX_ROWS, 1 + gated)
    p.launch(
        _kernel("linear_few_rows"),
        ceil_div(outs, BAND),
        threads,
        x=x.merged(keep=1),
        y=y.merged(keep=1),
        residual=residual and residual.merged(keep=1),
        rows=rows,
        ahead=_PREFETCHED_BYTES,
        GATED=gated,
        **settings | arrays | block,
    )


@dataclass(frozen=True)
class Linear(Dense):
    name = "linear"
    inputs = differentiable = ("x", "weight", "bias")
    optional = ("bias",)
    results = ("y",)
    row_wise = ("x",)
    saves = ("x", "weight")
    accumulates = ("weight", "bias")
    tf32 = False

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
        project(p, t.x, t.weight, t.bias, t.y, t.x.dtype, self.tf32)

    def backward(self, p: Plan, t: Arrays) -> None:
        dy = matrix(p, t.dy, t.x.dtype)
        if t.dx:
            multiply(p, [dy], [matrix(p, t.weight, dy.dtype)], t.dx, tf32=self.tf32)
        if self.wants(t, "weight"):
            self.weight_gradients(p, t, weight=(dy.T, matrix(p, t.x, dy.dtype)))
        self.bias_gradient(p, t, "bias", dy)

    def forward_numpy(self, t: Arrays) -> None:
        x = t.x.reshape(math.prod(t.x.shape[:-1]), t.x.shape[-1])
        put(t.y, affine(x, t.weight, t.bias).reshape(t.y.shape))

    def backward_numpy(self, t: Arrays) -> None:
        dy = self.host_matrix(t, t.dy)
        if t.dx is not None:
            put(t.dx, (dy @ self.host_matrix(t, t.weight)).reshape(t.dx.shape))
        self.put_layer_gradients(t, "", dy, self.host_matrix(t, t.x))


@dataclass(frozen=True)
class LinearFp8(Op):
    block: tuple[int, ...] | None

    name = "linear_fp8"
    inputs = ("x", "weight", "weight_scales", "bias")
    optional = ("bias",)
    results = ("y",)
    row_wise = ("x",)

    def check(self, t: Arrays) -> Outputs:
        found = Linear().check(self.inputs_with(t, weight=t.weight._replace(dtype=t.x.dtype)))
        fp8.check_coded(("weight", "weight_scales"), t.weight, t.weight_scales, self.block)
        return found

    def read_directly(self, t: Arrays) -> dict[str, Any]:
        """The keywords with which `project_few_rows` reads the codes, if it can."""
        height, width = map(min, self.block or (1, MAX_WIDTH), (MAX_WIDTH, MAX_WIDTH))
        bits, few = int(width).bit_length() - 1, 0 < math.prod(t.x.shape[:-1]) <= MAX_ROWS
        if few and t.weight.size and 16 <= width == 1 << bits:
            return {"scales": t.weight_scales, "height": height, "width_bits": bits}
        return {}

    def forward(self, p: Plan, t: Arrays) -> None:
        if coded := self.read_directly(t):
            project_few_rows(p, t.x, t.weight, t.bias, t.y, **coded)
            return
        weight = fp8.widened(p, t.weight, t.weight_scales, t.x.dtype, self.block)
        project(p, t.x, weight, t.bias, t.y, t.x.dtype, tf32=False)

    def forward_numpy(self, t: Arrays) -> None:
        weight = fp8.dequantize_numpy(t.weight, t.weight_scales, self.block)
        weight = weight if t.x.dtype == np.float32 else rounded(weight, t.x.dtype)
        Linear().forward_numpy(self.inputs_with(t, weight=weight, y=t.y))


def linear(
    x: Array, weight: Array, bias: Array | None = None, *, out: Array | None = None
) -> Array:
    """A linear layer.

        y = x @ weight.T + bias

    Up to 16 rows run on a kernel that is bound by reading the weight once; more go to cuBLAS or
    to our own product. All sum in float32, use no TF32 and can be captured in a CUDA graph.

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


def linear_fp8(
    x: Array,
    weight: Array,
    weight_scales: Array,
    bias: Array | None = None,
    *,
    block: tuple[int, int] | None = None,
    out: Array | None = None,
) -> Array:
    """`linear` with a weight that is stored in FP8, for inference on any card.

    The weight is rounded to x's dtype, as by `dequantize_fp8`, and `x` is used as it is. Up to 16
    rows read only the codes, if the blocks are whole rows or 16, 32, 64... wide. Other calls
    first make a copy of the weight in x's dtype.

    Args:
        x, bias, out: As in `linear`.
        weight, weight_scales, block: As in `quantize_fp8`. The codes may be given as uint8.

    Example:
        >>> linear_fp8(np.float32([[1, 2]]), *quantize_fp8(np.float32([[448, 17]])))
        array([[480.]], dtype=float32)
    """
    return call(LinearFp8, (x, weight, weight_scales, bias), LinearFp8.options(block=block), out)[0]


linear_forward, linear_backward = explicit(Linear, linear)

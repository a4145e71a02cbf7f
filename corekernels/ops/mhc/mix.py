"""The two mixes of a hyper-connection: streams into a layer's input, and back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from corekernels.ops.shared.host import f32, put
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Array, Spec, View, ceil_div, next_power_of_two

_kernel = kernels(__file__, "mix.cu")

MAX_STREAMS = 16
_THREADS = 128
_COEFFICIENTS = 32  # that a thread holds at a time


class StreamOp(Op):
    """An op on x[..., streams, hidden] that treats each token by itself."""

    def check_streams(self, x: Spec) -> int:
        checks.array("x", x, axes="..., streams, hidden")
        if not 1 <= x.shape[-2] <= MAX_STREAMS:
            raise ValueError(f"x must have 1 to {MAX_STREAMS} streams, got shape {x.shape}")
        return x.shape[-2]

    def row_axes(self, ndim: int) -> range:
        return range(ndim - 2)


def _launch(p: Plan, direction: str, **matrices: View | None) -> None:
    """Each array holds one matrix for each token, in its last two axes."""
    arrays: Any = {name: view and view.merged(keep=2) for name, view in matrices.items()}
    *lead, streams, cols = arrays["x"].shape
    tokens, outputs = math.prod(lead), arrays["h"].shape[-2]
    vec = VECTOR_BYTES // arrays["x"].itemsize
    lanes = min(next_power_of_two(ceil_div(cols, vec)), _THREADS)
    blocks, shared = ceil_div(tokens, _THREADS // lanes), 0
    if direction == "forward":
        chunk = min(outputs, _COEFFICIENTS // streams)
        arrays["parts"] = ceil_div(cols, vec * lanes)
        blocks *= arrays["parts"]
    else:
        chunk = min(streams, _COEFFICIENTS // outputs)
        shared = 4 * (chunk + 1) * outputs * _THREADS // min(lanes, 32)
    p.launch(
        _kernel("mhc_mix_" + direction),
        blocks,
        _THREADS,
        shared=shared,
        STREAMS=streams,
        OUTPUTS=outputs,
        CHUNK=chunk,
        LANES=lanes,
        VEC=vec,
        WHOLE=cols % vec == 0,
        tokens=tokens,
        cols=cols,
        **arrays,
    )


def _row(vector: View | None) -> View | None:
    return vector and vector[..., None, :]


def _column(vector: View | None) -> View | None:
    return vector and vector[..., None]


class MhcPre(StreamOp):
    name = "mhc_pre"
    inputs = differentiable = saves = row_wise = ("x", "h_pre")
    results = ("y",)

    def check(self, t: Arrays) -> Outputs:
        self.check_streams(t.x)
        checks.array("h_pre", t.h_pre, shape=t.x.shape[:-1], why="to match x")
        return {"y": Spec((*t.x.shape[:-2], t.x.shape[-1]), t.x.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        _launch(p, "forward", x=t.x, h=_row(t.h_pre), y=_row(t.y), f=None, h_post=None)

    def backward(self, p: Plan, t: Arrays) -> None:
        absent = dict.fromkeys(("f", "df", "h_post", "dh_post"))
        rows = {"h": _row(t.h_pre), "dh": _row(t.dh_pre), "dy": _row(t.dy)}
        _launch(p, "backward", x=t.x, dx=t.dx, **rows, **absent)

    def forward_numpy(self, t: Arrays) -> None:
        put(t.y, (f32(t.h_pre)[..., None] * f32(t.x)).sum(-2))

    def backward_numpy(self, t: Arrays) -> None:
        dy = f32(t.dy)[..., None, :]
        put(t.dx, f32(t.h_pre)[..., None] * dy)
        put(t.dh_pre, (f32(t.x) * dy).sum(-1))


class MhcPostRes(StreamOp):
    name = "mhc_post_res"
    inputs = differentiable = saves = row_wise = ("x", "f_out", "h_post", "h_res")
    results = ("y",)
    in_place = {"y": ("x",)}

    def check(self, t: Arrays) -> Outputs:
        streams, (*lead, _, hidden) = self.check_streams(t.x), t.x.shape
        checks.array("f_out", t.f_out, shape=(*lead, hidden), why="to match x")
        checks.array("h_post", t.h_post, shape=(*lead, streams), why="to match x")
        checks.array("h_res", t.h_res, shape=(*lead, streams, streams), why="to match x")
        return {"y": t.x}

    def _inputs(self, t: Arrays) -> dict[str, View | None]:
        return {"x": t.x, "f": _row(t.f_out), "h": t.h_res, "h_post": _column(t.h_post)}

    def forward(self, p: Plan, t: Arrays) -> None:
        _launch(p, "forward", y=t.y, **self._inputs(t))

    def backward(self, p: Plan, t: Arrays) -> None:
        gradients = {"dx": t.dx, "df": _row(t.df_out), "dh": t.dh_res}
        _launch(p, "backward", dy=t.dy, dh_post=_column(t.dh_post), **gradients, **self._inputs(t))

    def forward_numpy(self, t: Arrays) -> None:
        added = f32(t.h_post)[..., None] * f32(t.f_out)[..., None, :]
        put(t.y, f32(t.h_res) @ f32(t.x) + added)

    def backward_numpy(self, t: Arrays) -> None:
        dy = f32(t.dy)
        put(t.dx, np.swapaxes(f32(t.h_res), -1, -2) @ dy)
        put(t.df_out, (f32(t.h_post)[..., None] * dy).sum(-2))
        put(t.dh_post, (dy * f32(t.f_out)[..., None, :]).sum(-1))
        put(t.dh_res, dy @ np.swapaxes(f32(t.x), -1, -2))


def mhc_pre(x: Array, h_pre: Array, *, out: Array | None = None) -> Array:
    """Mix the residual streams into the input of a layer.

        y = sum(h_pre[i] * x[i] for each stream i)

    Args:
        x: Shape (..., streams, hidden), with at most 16 streams.
        h_pre: Shape (..., streams), of any floating dtype.
        out: Where to write the result.

    Returns:
        Shape (..., hidden), in x's dtype.

    Example:
        >>> mhc_pre(np.float32([[1, 2], [10, 20]]), np.float32([1, 0.5]))
        array([ 6., 12.], dtype=float32)
    """
    return call(MhcPre, (x, h_pre), (), out)[0]


def mhc_post_res(
    x: Array, f_out: Array, h_post: Array, h_res: Array, *, out: Array | None = None
) -> Array:
    """Mix the residual streams with each other, and add the output of a layer to each.

        y[o] = sum(h_res[o, i] * x[i] for each stream i) + h_post[o] * f_out

    Args:
        x: Shape (..., streams, hidden), with at most 16 streams.
        f_out: Shape (..., hidden). It and the coefficients may have any floating dtype.
        h_post: Shape (..., streams).
        h_res: Shape (..., streams, streams).
        out: Where to write the result. It may be `x`.

    Returns:
        An array with the shape and dtype of `x`.

    Example:
        >>> x, swap = np.float32([[1], [2]]), np.float32([[0, 1], [1, 0]])
        >>> mhc_post_res(x, np.float32([10]), np.float32([1, 0]), swap)
        array([[12.],
               [ 1.]], dtype=float32)
    """
    return call(MhcPostRes, (x, f_out, h_post, h_res), (), out)[0]


mhc_pre_forward, mhc_pre_backward = explicit(MhcPre, mhc_pre)
mhc_post_res_forward, mhc_post_res_backward = explicit(MhcPostRes, mhc_post_res)

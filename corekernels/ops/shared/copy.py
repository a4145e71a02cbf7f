"""Copies, casts and scalings, for ops to use in their plans."""

from __future__ import annotations

from typing import Any

from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, View, round_up

from .rows import launch_elements

_kernel = kernels(__file__, "copy.cu")


def copy(
    p: Plan, x: View | None, y: View, factor: View | None = None, other_factor: View | None = None
) -> None:
    """y = x, or zeros for None, times the factors, which have one element each."""
    arrays: Any = {"x": x and x.read_only(), "y": y, "factor": factor, "other_factor": other_factor}
    launch_elements(p, _kernel("copy"), y, often_idle=bool(factor), **arrays)


def padded(p: Plan, shape: tuple[int, ...], dtype: str) -> View:
    """Scratch whose rows all start on 16 bytes."""
    whole = p.empty((*shape[:-1], round_up(shape[-1], VECTOR_BYTES // 2)), dtype)
    return unpadded(p, whole, shape[-1])


def unpadded(p: Plan, whole: View, width: int) -> View:
    """The first columns of `whole`.

    The others are zeroed: compute-sanitizer takes a copy of a row's last bytes for one of all 16.
    """
    copy(p, None, whole[..., width:])
    return whole[..., :width]


def aligned(p: Plan, x: View, dtype: str | None = None) -> View:
    """`x` in `dtype` with dense rows that start on 16 bytes: itself if it is so, else a copy."""
    if x.aligned and x.dtype == (dtype or x.dtype):
        return x
    y = padded(p, x.shape, dtype or x.dtype)
    copy(p, x, y)
    return y.read_only()


def operand(p: Plan, x: View, dtype: str) -> View:
    """The matrix `x` in `dtype` as `Plan.product` needs it: itself if it is so, else a copy."""
    for view in (x, x.T):
        if (
            x.dtype == dtype
            and view.dense_rows
            and min(x.shape) > 1
            and view.strides[0] >= view.shape[1]
        ):
            return x
    if x.dtype == dtype and x.contiguous:
        return x.reshape(*x.shape)
    y = padded(p, x.shape, dtype)
    copy(p, x, y)
    return y.read_only()

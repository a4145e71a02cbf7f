"""Values as FP8 codes and scales (cuda/fp8.cuh), in a plan and on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corekernels.runtime import checks
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Spec, View, ceil_div, numpy_dtype, round_up

from .host import Floats, f32

_kernel = kernels(__file__, "fp8.cu")

E4M3 = "float8_e4m3fn"
SIDE = 128
STRIP, SQUARE = (1, SIDE), (SIDE, SIDE)
"""The blocks of the product's left and right operands."""

Block = tuple[int, ...] | None
"""The rows and columns that share a scale. None is a whole row."""

_THREADS, _MOST_FOR_A_WARP = 256, 2048
_LARGEST, _LEAST_SCALE, _NAN = np.float32(448), np.float32(2.0**-80), 0x7F


class Coded(NamedTuple):
    """An operand of the product in FP8. It stands for a matrix of this shape and dtype."""

    codes: View
    """With a column for each term, also in a right operand."""
    scales: View
    shape: tuple[int, ...]
    dtype: str


def _sides(block: Block, columns: int) -> tuple[int, ...]:
    return block or (1, max(columns, 1))


def scales_of(name: str, x: Spec, block: Block) -> Spec:
    """Check a block, and describe the scales of the array `name`."""
    if block is not None and (len(block) != 2 or min(block) < 1):
        raise ValueError(f"block must be None or two positive sizes, got {block}")
    tall = block is not None and block[0] > 1
    checks.array(name, x, dtypes=(x.dtype,), axes=f"..., {'rows, ' * tall}columns")
    down = [ceil_div(rows, block[0] if block else 1) for rows in x.shape[-2:-1]]
    return Spec((*x.shape[:-2], *down, ceil_div(x.shape[-1], block[1]) if block else 1), "float32")


def check_coded(names: Sequence[str], codes: Spec, scales: Spec, block: Block) -> None:
    checks.array(names[0], codes, dtypes=("uint8", E4M3))
    why = f"to match {names[0]} with block={block}"
    shape = scales_of(names[0], codes, block).shape
    checks.array(names[1], scales, dtypes=("float32",), shape=shape, why=why)


def _stacked(block: Block, **arrays: View) -> dict[str, Any]:
    """As stacks of matrices. A row is a matrix of its own where it has its own scales."""
    tall = block is not None and block[0] > 1
    return {n: (v if tall else v[..., None, :]).merged(keep=2) for n, v in arrays.items()}


def _quantize_tiles(p: Plan, x: View, codes: View, scales: View, block: Block) -> None:
    flip = not x.dense_rows and x.T.dense_rows
    tiles = ceil_div(x.shape[0], SIDE) * scales.shape[1]
    arrays: Any = {"x": (x.T if flip else x).read_only(), "codes": codes, "scales": scales}
    arrays["WHOLE"] = arrays["x"].shape[1] % 8 == codes.shape[1] % 8 == 0
    kernel = _kernel("quantize_tiles")
    p.launch(
        kernel,
        tiles,
        _THREADS,
        shared=512,
        occupancy=3,
        FLIP=flip,
        SQUARE=block == SQUARE,
        **arrays,
    )


def quantize(p: Plan, x: View, codes: View, scales: View, block: Block) -> None:
    matrices = [v.merged(keep=1) if block == STRIP else v for v in (x, codes, scales)]
    if block in (STRIP, SQUARE) and all(v.ndim == 2 for v in matrices):
        _quantize_tiles(p, matrices[0], matrices[1], matrices[2], block)
        return
    height, width = _sides(block, x.shape[-1])
    lanes = 32 if height * width <= _MOST_FOR_A_WARP else _THREADS
    p.launch(
        _kernel("quantize_blocks"),
        ceil_div(scales.size, _THREADS // lanes),
        _THREADS,
        shared=512,
        **_stacked(block, x=x.read_only(), codes=codes, scales=scales),
        blocks=scales.size,
        height=height,
        width=width,
        LANES=lanes,
        WIDTH=8 if block is None or width % 8 == 0 else 1,
    )


def dequantize(p: Plan, codes: View, scales: View, y: View, block: Block) -> None:
    height, width = _sides(block, y.shape[-1])
    rows, vectors = math.prod(y.shape[:-1]), ceil_div(y.shape[-1], 8)
    p.launch(
        _kernel("dequantize_blocks"),
        ceil_div(rows * vectors, _THREADS),
        _THREADS,
        **_stacked(block, codes=codes.read_only(), scales=scales.read_only(), y=y),
        rows=rows,
        vectors=vectors,
        height=height,
        width=width,
        SHARED=block is None or width % 8 == 0,
    )


def widened(p: Plan, codes: View, scales: View, dtype: str, block: Block = None) -> View:
    """`dequantize` into scratch."""
    y = p.empty(codes.shape, dtype)
    dequantize(p, codes, scales, y, block)
    return y.read_only()


def _room(p: Plan, rows: int, terms: int, block: tuple[int, int]) -> tuple[View, View]:
    """Scratch for an operand's codes, whose rows are padded, and for its scales."""
    if p.device.arch != 90:
        found = f"{p.device.arch // 10}.{p.device.arch % 10}"
        raise ValueError(f"fp8 needs a Hopper GPU, of compute capability 9.0, got {found}")
    codes = p.empty((rows, round_up(terms, VECTOR_BYTES)), E4M3)
    return codes, p.empty((ceil_div(rows, block[0]), ceil_div(terms, SIDE)), "float32")


def empty_coded(p: Plan, rows: int, terms: int, dtype: str) -> Coded:
    """A left operand for a row kernel to write. `terms` is a multiple of 16."""
    return Coded(*_room(p, rows, terms, STRIP), (rows, terms), dtype)


def coded(p: Plan, x: View, *, right: bool = False) -> Coded:
    """Cast left[rows, terms], or right[terms, columns], of any layout."""
    own, block = (x.T, SQUARE) if right else (x, STRIP)
    codes, scales = _room(p, own.shape[0], own.shape[1], block)
    _quantize_tiles(p, own, codes, scales, block)  # which also zeroes the padding
    return Coded(codes[:, : own.shape[1]].read_only(), scales.read_only(), x.shape, x.dtype)


def coded_output(codes: View, scales: View, dtype: str) -> dict[str, Any]:
    """The arguments with which a row kernel writes its `y`, rounded to `dtype`, in STRIPs."""
    return {"y": codes, "y_scales": scales.merged(keep=1), "Y": dtype}


def _spread(scales: Floats, shape: Sequence[int], block: Block) -> Floats:
    """A scale for each element."""
    if block and block[0] > 1:
        scales = scales[..., np.arange(shape[-2]) // block[0], :]
    return scales[..., np.arange(shape[-1]) // block[1]] if block else scales


def quantize_numpy(x: Floats, block: Block) -> tuple[Floats, Floats]:
    """The codes as uint8, and the scales."""
    x = f32(x)
    finite = np.isfinite(x)
    peaks = np.where(finite, abs(x), 0)
    if block is None:
        peaks = peaks.max(-1, keepdims=True, initial=0)
    for axis, side in zip((-1, -2), (block or ())[::-1], strict=False):
        if side > 1:
            peaks = np.maximum.reduceat(peaks, np.arange(0, peaks.shape[axis], side), axis)
    scales = np.maximum(peaks / _LARGEST, _LEAST_SCALE)
    codes = (x / _spread(scales, x.shape, block)).astype(numpy_dtype(E4M3)).view(np.uint8)
    return np.where(finite, codes, np.uint8(_NAN)), scales


_VALUES = np.arange(256, dtype=np.uint8).view(numpy_dtype(E4M3)).astype(np.float32)


def dequantize_numpy(codes: Floats, scales: Floats, block: Block) -> Floats:
    return _VALUES[codes.view(np.uint8)] * _spread(scales, codes.shape, block)


def product_numpy(left: Floats, right: Floats) -> Floats:
    """left @ right, with the operands rounded as `coded` rounds them."""
    left = dequantize_numpy(*quantize_numpy(left, STRIP), STRIP)
    return left @ dequantize_numpy(*quantize_numpy(right, SQUARE), SQUARE)

"""Values as FP8 codes and scales (cuda/fp8.cuh), in a plan and on the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from corekernels.runtime import checks
from corekernels.runtime.op import Arrays
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import Kernel, kernels
from corekernels.runtime.views import (
    VECTOR_BYTES,
    Spec,
    View,
    ceil_div,
    numpy_dtype,
    round_up,
)

from .host import Floats, f32

_kernel = kernels(__file__, "fp8.cu")

E4M3 = "float8_e4m3fn"
KEPT = "_casts"
SIDE = 128
STRIP, SQUARE = (1, SIDE), (SIDE, SIDE)
"""The blocks by which the product's left and right operands store their scales."""
DOUBLE = 2 * SIDE
"""The usual span: the side of the blocks that share a scale, of which they store copies. Such
operands spare the product half of its float32 additions, and 6% of its time."""

Block = tuple[int, ...] | None
"""The rows and columns that share a scale. None is a whole row."""

_THREADS, _MOST_FOR_A_WARP = 256, 2048
_HEADER_BYTES = 4096  # HEADER in cuda/fp8_tiles.cuh
_LARGEST, _LEAST_SCALE, _NAN = np.float32(448), np.float32(2.0**-80), 0x7F


class Coded(NamedTuple):
    """An operand of the product in FP8. It stands for a matrix of this shape and dtype."""

    codes: View
    """With a column for each term, also in a right operand. Zeros pad the rows to 16 bytes."""
    scales: View
    shape: tuple[int, ...]
    dtype: str
    span: int = DOUBLE

    @property
    def T(self) -> Coded:
        """Only names it otherwise: the sum stays along the axis that it was cast for."""
        return self._replace(shape=_swapped(self.shape))

    def rows(self, own: slice) -> Coded:
        """Of a left operand."""
        codes = self.codes[own]
        shape = (codes.shape[0], self.shape[1])
        return self._replace(codes=codes, scales=self.scales[own], shape=shape)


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


def launch_tiles(
    p: Plan, kernel: Kernel, like: View, staged: int, span: int = DOUBLE, **arguments: Any
) -> None:
    """For a kernel written with cuda/fp8_tiles.cuh, which stages so many tiles of this matrix."""
    down, across = (ceil_div(size, SIDE) for size in like.shape[-2:])
    shared, parts = _HEADER_BYTES + staged * SIDE * SIDE * like.itemsize, span // SIDE
    blocks = math.prod(like.shape[:-2]) * round_up(down, parts) * round_up(across, parts)
    arguments |= {"down": down, "across": across, "DOUBLE": span == DOUBLE}
    p.launch(kernel, blocks, _THREADS, shared=shared, cluster=parts * parts, **arguments)


def _quantize_tiles(
    p: Plan,
    x: View,
    straight: Coded | None,
    flipped: Coded | None,
    *,
    square: bool,
    powers: bool = True,
    hashes: View | None = None,
) -> None:
    """The codes of `straight` have the axes of x, and those of `flipped` the reverse."""
    if not x.dense_rows and x.mT.dense_rows and not hashes:
        x, straight, flipped = x.mT, flipped, straight
    arrays: dict[str, Any] = {"x": x.read_only(), "hashes": hashes, "SQUARE": square}
    arrays["POWERS"] = powers
    for prefix, target in (("", straight), ("flipped_", flipped)):
        arrays[prefix + "codes"] = target and target.codes
        arrays[prefix + "scales"] = target and target.scales
    targets = [each for each in (straight, flipped) if each]
    widths = (x.shape[-1], *(each.codes.shape[-1] for each in targets))
    arrays["WHOLE"] = all(width % 8 == 0 for width in widths)
    arrays["occupancy"] = 4 if x.itemsize == 2 else 2
    launch_tiles(p, _kernel("quantize_tiles"), x, bool(flipped), targets[0].span, **arrays)


def quantize(p: Plan, x: View, codes: View, scales: View, block: Block) -> None:
    matrices = [v.merged(keep=1) if block == STRIP else v for v in (x, codes, scales)]
    if block in (STRIP, SQUARE) and all(v.ndim == 2 for v in matrices):
        x, target = matrices[0], Coded(matrices[1], matrices[2], x.shape, x.dtype, SIDE)
        _quantize_tiles(p, x, target, None, square=block == SQUARE, powers=False)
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


def _swapped(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def _specs(shape: Sequence[int], right: bool) -> tuple[Spec, Spec]:
    """Of an operand's codes and scales."""
    *stack, rows, terms = _swapped(shape) if right else shape
    scales = (*stack, ceil_div(rows, SIDE) if right else rows, ceil_div(terms, SIDE))
    return Spec((*stack, rows, round_up(terms, VECTOR_BYTES)), E4M3), Spec(scales, "float32")


def _require_hopper(p: Plan) -> None:
    if p.device.arch != 90:
        found = f"{p.device.arch // 10}.{p.device.arch % 10}"
        raise ValueError(f"fp8 needs a Hopper GPU, of compute capability 9.0, got {found}")


def room(
    p: Plan, shape: tuple[int, ...], dtype: str, *, right: bool = False, span: int = DOUBLE
) -> Coded:
    """Scratch for left[rows, terms], or right[terms, columns]."""
    _require_hopper(p)
    codes, scales = (p.empty(spec.shape, spec.dtype) for spec in _specs(shape, right))
    return Coded(codes, scales, shape, dtype, span)


def coded(p: Plan, x: View, *, right: bool = False, span: int = DOUBLE) -> Coded:
    """Cast left[rows, terms], or right[terms, columns], of any layout."""
    target = room(p, x.shape, x.dtype, right=right, span=span)
    _quantize_tiles(p, x.mT if right else x, target, None, square=right)
    return target


def both_lefts(p: Plan, x: View, flipped: Coded | None = None) -> tuple[Coded, Coded]:
    """x and x.T, from one reading. The second goes to `flipped`, if that is given."""
    straight, flipped = room(p, x.shape, x.dtype), flipped or room(p, x.T.shape, x.dtype)
    _quantize_tiles(p, x, straight, flipped, square=False)
    return straight, flipped


def _kept_specs(shape: Sequence[int]) -> list[Spec]:
    forward, backward = _specs(_swapped(shape), True), _specs(shape, True)
    return [*forward, *backward, Spec((math.prod(forward[1].shape),), "int64")]


def kept_bytes(shape: Sequence[int]) -> int:
    """The size of an array of uint8 that keeps the casts of such a weight. It starts as zeros."""
    return sum(round_up(spec.nbytes, SIDE) for spec in _kept_specs(shape))


def _kept_casts(
    p: Plan, kept: View, shape: tuple[int, ...], dtype: str, weight: View | None
) -> tuple[Coded, Coded]:
    """The right operands weight.T and weight, in `kept`. A given weight brings them up to date.

    That reads it once, and casts the blocks whose hash has changed. So no change is missed, be it
    made through `.data` or in a captured graph, and the host keeps no account.
    """
    _require_hopper(p)
    views, rest = [], replace(kept, writable=True)
    for spec in _kept_specs(shape):
        views.append(rest[: spec.nbytes].viewed_as(spec.dtype).split(0, *spec.shape))
        rest = rest[round_up(spec.nbytes, SIDE) :]
    forward = Coded(views[0], views[1], _swapped(shape), dtype)
    backward = Coded(views[2], views[3], shape, dtype)
    if weight:
        _quantize_tiles(p, weight, forward, backward, square=True, hashes=views[4])
    return forward, backward


def cast_weight(
    p: Plan,
    t: Arrays,
    name: str,
    dtype: str,
    values: Callable[[], View],
    *,
    transposed: bool,
    again: bool,
) -> Coded:
    """A weight or its transpose as a right operand. `values` gives the weight in `dtype`.

    If the op is one of `keeping_casts`, and has forward run, `again` needs no launch.
    """
    if kept := getattr(t, name + KEPT, None):
        shape = getattr(t, name).shape
        return _kept_casts(p, kept, shape, dtype, None if again else values())[not transposed]
    return coded(p, values().mT if transposed else values(), right=True)


@functools.cache
def keeping_casts(op: Any) -> Any:
    """The same op, with an input of `kept_bytes` for each weight: its name and KEPT."""
    more = tuple(n + KEPT for n in op.inputs if n.endswith("weight") or n.startswith("w_"))
    return op.variant(
        **{kind: getattr(op, kind) + more for kind in ("inputs", "optional", "saves")}
    )


def coded_output(codes: View, scales: View, dtype: str) -> dict[str, Any]:
    """The arguments with which a row kernel writes its `y`, rounded to `dtype`, in STRIPs."""
    return {"y": codes, "y_scales": scales.merged(keep=1), "Y": dtype}


def _spread(scales: Floats, shape: Sequence[int], block: Block) -> Floats:
    """A scale for each element."""
    if block and block[0] > 1:
        scales = scales[..., np.arange(shape[-2]) // block[0], :]
    return scales[..., np.arange(shape[-1]) // block[1]] if block else scales


def quantize_numpy(x: Floats, block: Block, powers: bool = False) -> tuple[Floats, Floats]:
    """The codes as uint8, and the scales, perhaps rounded up to `powers` of two."""
    x = f32(x)
    finite = np.isfinite(x)
    peaks = np.where(finite, abs(x), 0)
    if block is None:
        peaks = peaks.max(-1, keepdims=True, initial=0)
    for axis, side in zip((-1, -2), (block or ())[::-1]):
        if side > 1:
            peaks = np.maximum.reduceat(peaks, np.arange(0, peaks.shape[axis], side), axis)
    scales = np.maximum(peaks / _LARGEST, _LEAST_SCALE)
    if powers:
        scales = np.ldexp(np.float32(1), np.frexp(np.nextafter(scales, np.float32(0)))[1])
    codes = (x / _spread(scales, x.shape, block)).astype(numpy_dtype(E4M3)).view(np.uint8)
    return np.where(finite, codes, np.uint8(_NAN)), scales


_VALUES = np.arange(256, dtype=np.uint8).view(numpy_dtype(E4M3)).astype(np.float32)


def dequantize_numpy(codes: Floats, scales: Floats, block: Block) -> Floats:
    return _VALUES[codes.view(np.uint8)] * _spread(scales, codes.shape, block)


def product_numpy(left: Floats, right: Floats, spans: tuple[int, int] = (DOUBLE, DOUBLE)) -> Floats:
    """left @ right, with the operands rounded as `coded` rounds them."""
    strip, square = (1, spans[0]), (spans[1], spans[1])
    left = dequantize_numpy(*quantize_numpy(left, strip, powers=True), strip)
    return left @ dequantize_numpy(*quantize_numpy(right, square, powers=True), square)

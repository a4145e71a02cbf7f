"""The convolution of multi-token attention and its gradients, on a device and in NumPy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from corekernels.ops.shared.host import Floats
from corekernels.ops.shared.rows import column_sum
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View, ceil_div, round_up

_kernel = kernels(__file__, "masked_conv.cu")

_HEIGHT, _WIDTH = 16, 64  # of a tile
_MAX_HALO = 16  # rows or columns that a patch has beyond its tile
_MAX_PATCH = 12288  # floats
_MAX_SUMS = 72  # that a thread of the weight's gradient holds


class Axis(NamedTuple):
    """Position i and tap u meet the source at (i * step + u * dilation + origin) / divisor."""

    taps: int
    step: int
    dilation: int
    origin: int
    divisor: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation

    def transposed(self) -> Axis:
        """The way back from the source, with the taps reversed."""
        return Axis(self.taps, self.divisor, self.dilation, -self.origin - self.span, self.step)

    def pieces(self) -> list[int]:
        """The numbers of taps that can share a patch."""
        return _divisors(self.taps, 1 + (self.step == 1) * (_MAX_HALO // self.dilation))


Axes = Sequence[Axis]


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, most + 1) if number % n == 0]


def _reach(shift: int = 0, rows: int = 1, columns: int = 1, extra: int = 0) -> dict[str, Any]:
    """The arguments of reach.cuh. By default a row ends on the diagonal."""
    return {
        "reach_shift": shift,
        "reach_rows": rows,
        "reach_columns": columns,
        "reach_extra": extra,
    }


def input_reach(axes: Axes) -> dict[str, Any]:
    """Where each row of the input stops feeding outputs on or below the diagonal."""
    down, across = axes
    return _reach(-down.origin, down.step, across.step, across.origin + across.span)


def _layout(axes: Axes, outs: int, ins: int, taps: int, grid: View) -> tuple[dict[str, Any], int]:
    """The arguments that both kernels take, and the floats in a patch of at most `taps` taps."""
    down, across = axes
    pieces = itertools.product(down.pieces(), across.pieces())
    piece = max((n for n in pieces if n[0] * n[1] <= taps), key=lambda n: (n[0] * n[1], n[0]))
    area = (_HEIGHT + (piece[0] - 1) * down.dilation) * (_WIDTH + (piece[1] - 1) * across.dilation)
    ins = _divisors(ins, min(8, _MAX_PATCH // area))[-1]
    arguments = {
        "OUTS": outs,
        "INS": ins,
        "tiles_y": ceil_div(grid.shape[2], _HEIGHT),
        "tiles_x": ceil_div(grid.shape[3], _WIDTH),
    }
    for name, axis, count in zip("yx", axes, piece, strict=True):
        arguments |= {
            f"taps_{name}".upper(): count,
            f"dilation_{name}".upper(): axis.dilation if count > 1 else 1,
            f"divisor_{name}".upper(): axis.divisor,
            f"step_{name}": axis.step,
            f"dilation_{name}": axis.dilation,
            f"origin_{name}": axis.origin,
        }
    return arguments, round_up(ins * area, 4)


def _convolve(p: Plan, axes: Axes, x: View, weight: View, y: View, **more: Any) -> None:
    groups, outs, ins = weight.shape[:3]
    layout, patch = _layout(axes, _divisors(outs, 8)[-1], ins, 81, y)
    weights = math.prod(layout[name] for name in ("OUTS", "INS", "TAPS_Y", "TAPS_X"))
    p.launch(
        _kernel("masked_conv"),
        y.shape[0] * groups * outs // layout["OUTS"] * layout["tiles_y"] * layout["tiles_x"],
        128,
        shared=4 * (patch + weights),
        occupancy=4,
        x=x.read_only(),
        weight=weight,
        y=y,
        **layout,
        **more,
    )


def forward(p: Plan, axes: Axes, x: View, weight: View, bias: View | None, y: View) -> None:
    """y = the convolution of x, and 0 above the diagonal. `weight` has an axis for the groups."""
    _convolve(p, axes, x, weight, y, bias=bias, MASK_X=False, **_reach())


def input_gradient(p: Plan, axes: Axes, dy: View, weight: View, dx: View) -> None:
    """Fill each row of dx as far as `input_reach`. The rest stands for zeros and is left alone."""
    turned = weight.permute(0, 2, 1, 3, 4)[..., ::-1, ::-1]
    back = [axis.transposed() for axis in axes]
    _convolve(p, back, dy, turned, dx, bias=None, MASK_X=True, **input_reach(axes))


def parameter_gradients(
    p: Plan, axes: Axes, x: View, dy: View, weight: View, dweight: View | None, dbias: View | None
) -> None:
    outs = _divisors(weight.shape[1], 8)[-1]
    layout, patch = _layout(axes, outs, weight.shape[2], _MAX_SUMS // outs, dy)
    sharers = {1: 4, 2: 2, 3: 2}.get(layout["INS"], 1)
    warps = layout["INS"] * sharers
    pieces = weight.size // math.prod(layout[n] for n in ("OUTS", "INS", "TAPS_Y", "TAPS_X"))
    tiles = dy.shape[0] * layout["tiles_y"] * layout["tiles_x"]
    slices = max(1, min(tiles // 4, p.device.multiprocessors * (16 // warps) // pieces))
    while math.gcd(slices, layout["tiles_x"]) > 1:  # or some would get more of the masked tiles
        slices -= 1
    weight_sums = p.empty((slices * sharers, *weight.shape), "float32")
    bias_sums = dbias and p.empty((slices * warps, dy.shape[1]), "float32")
    p.launch(
        _kernel("masked_conv_weight"),
        slices * pieces,
        32 * warps,
        shared=4 * (patch + outs * _HEIGHT * _WIDTH),
        occupancy=16 // warps,
        x=x,
        dy=dy,
        dweight=weight_sums,
        dbias=bias_sums,
        MASK_X=False,
        tiles=tiles,
        slices=slices,
        **layout,
    )
    if dweight:
        column_sum(p, weight_sums.reshape(slices * sharers, weight.size), dweight)
    if dbias and bias_sums:
        column_sum(p, bias_sums, dbias)


def taps(axes: Axes, size: int, grid: Sequence[int]) -> Iterator[tuple[Any, Any, Any]]:
    """For each tap, the indices of itself, the outputs that it feeds, and their inputs."""

    def along(axis: Axis, count: int) -> Iterator[tuple[int, slice, slice]]:
        for tap in range(axis.taps):
            origin = tap * axis.dilation + axis.origin
            first = max(0, ceil_div(-origin, axis.step))
            end = min(count, ceil_div(size - origin, axis.step))
            if first < end:
                start, stop = (i * axis.step + origin for i in (first, end))
                yield tap, slice(first, end), slice(start, stop, axis.step)

    for down, across in itertools.product(*map(along, axes, grid)):
        tap, outputs, inputs = ((..., *pair) for pair in zip(down, across, strict=True))
        yield tap, outputs, inputs


def mix_channels(weight: Floats, x: Floats) -> Floats:
    """weight (groups, outputs, inputs) on x (batch, groups, inputs, rows, columns)."""
    flat = x.reshape(*x.shape[:3], x.shape[3] * x.shape[4])
    mixed = np.ascontiguousarray(weight) @ np.ascontiguousarray(flat)
    return mixed.reshape(*mixed.shape[:3], *x.shape[3:])
